"""Ten times more writes at once than the pool has connections."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice

import pytest

from tests.faults.support import (
    HANDLERS,
    assert_told_to_retry,
    create_ledger,
    enter,
    enter_until_done,
    entries,
    serve,
)

POOL = 15
WRITES = 10 * POOL


@pytest.mark.parametrize("handler", HANDLERS)
def test_overload_is_shed_with_503_and_the_service_recovers(database_url, handler, tmp_path):
    url, gate = create_ledger(database_url), tmp_path / "gate"
    names = [f"{number:03}" for number in range(WRITES)]
    with serve(url, database_pool_size=POOL) as server, ThreadPoolExecutor(WRITES) as threads:
        writes = [threads.submit(enter, server, handler, name, gate=gate) for name in names]
        try:
            # No write can finish yet, so whoever has no connection is refused without one.
            for write in islice(as_completed(writes), WRITES - POOL):
                assert_told_to_retry(write.result())
        finally:
            gate.touch()
        answers = dict(zip(names, (write.result() for write in writes), strict=True))
        served = [name for name in names if answers[name].status_code == 201]
        assert served
        assert entries(url) == served
        for name in set(names) - set(served):
            assert_told_to_retry(answers[name])
        list(threads.map(lambda name: enter_until_done(server, handler, name), names))
        assert enter(server, handler, "after").status_code == 201
    assert entries(url) == [*names, "after"]
