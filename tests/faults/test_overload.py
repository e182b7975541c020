"""Ten times more writes at once than the pool has connections."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice

from tests.faults.support import (
    HANDLERS,
    assert_told_to_retry,
    create_ledger,
    enter,
    enter_until_done,
    entries,
    serve,
)

POOL = 8
# Async and sync handlers have a pool each, and both are overloaded at once.
WRITES = {f"{handler}-{n:03}": handler for handler in HANDLERS for n in range(10 * POOL)}


def test_overload_is_shed_with_503_and_the_service_recovers(database_url, tmp_path):
    url, gate = create_ledger(database_url), tmp_path / "gate"
    with serve(url, database_pool_size=POOL) as server, ThreadPoolExecutor(len(WRITES)) as threads:
        writes = {
            name: threads.submit(enter, server, handler, name, gate=gate)
            for name, handler in WRITES.items()
        }
        try:
            # No write can finish yet, so these are refused rather than queued behind the rest.
            for write in islice(as_completed(writes.values()), len(WRITES) - len(HANDLERS) * POOL):
                assert_told_to_retry(write.result())
        finally:
            gate.touch()
        served = [name for name, write in writes.items() if write.result().status_code == 201]
        assert served
        assert entries(url) == served
        for name in WRITES.keys() - served:
            assert_told_to_retry(writes[name].result())
        list(threads.map(lambda name: enter_until_done(server, WRITES[name], name), WRITES))
        for handler in HANDLERS:
            assert enter(server, handler, f"then-{handler}").status_code == 201
    assert entries(url) == [*WRITES, "then-async", "then-sync"]
