"""A process that stops in mid-write, or whose host is lost, must not hold its locks for ever."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import httpx
import pytest

from tests.faults.relay import Link, Relay, is_commit
from tests.faults.support import (
    HANDLERS,
    HANG,
    assert_told_to_retry,
    create_ledger,
    enter,
    enter_until_done,
    entries,
    is_frozen,
    serve,
)
from tests.support.services import wait_until

_SYNC, _FLUSH = b"S\0\0\0\4", b"H\0\0\0\4"


class Fading(Link):
    """Silences its host once a transaction has asked for its `relay.last`-th reply."""

    asked = 0

    def from_client(self, data):
        relay = self.relay
        if relay.last and (self.asked or b"BEGIN" in data):
            self.asked += data.startswith(b"Q") or data.endswith((_SYNC, _FLUSH))
            if self.asked == relay.last or is_commit(data):
                relay.last, relay.is_refusing = 0, True
                for link in list(relay.links):
                    link.is_silent = True
                relay.faded.set_result(data)
        super().from_client(data)


@pytest.fixture(scope="module", params=["postgres", "pgbouncer"])
def pair(request):
    """Two servers on one database: the victim, which reaches it through a relay, and its peer."""
    cluster = request.getfixturevalue(request.param)
    url = create_ledger(cluster.create_database())
    settings = {
        "database_idle_timeout": "500ms",
        "idempotency_lease": "1s",
        "rate_limit_enabled": False,
    }
    with Relay(url, Fading) as relay:
        relay.last = 0
        with serve(relay.url, **settings) as victim, serve(url, **settings) as peer:
            yield url, relay, victim, peer
    cluster.drop_database(url)


@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "unkeyed"])
@pytest.mark.parametrize("handler", HANDLERS)
def test_a_frozen_process_loses_its_key_and_row_locks_on_postgresql(pair, handler, keyed):
    (url, _, victim, peer), name = pair, f"frozen-{handler}-{keyed}"
    with ThreadPoolExecutor() as threads:
        first = threads.submit(enter, victim, handler, name, keyed=keyed, freeze=1)
        try:
            wait_until(lambda: is_frozen(victim), HANG, "not frozen")
            retry = enter_until_done(peer, handler, name, keyed=keyed)
        finally:
            victim.thaw()
        assert_told_to_retry(first.result())
    assert entries(url, name) == [name]
    if keyed:
        assert enter_until_done(victim, handler, name).content == retry.content
        assert entries(url, name) == [name]


@pytest.mark.parametrize(("handler", "keyed"), [("async", True), ("async", False), ("sync", True)])
def test_a_host_lost_at_any_step_of_a_write_loses_its_locks(pair, handler, keyed):
    url, relay, victim, peer = pair
    last, message = 1, b""
    # An engine's first connection runs transactions of its own.
    enter_until_done(victim, handler, f"warm-{handler}-{keyed}")
    while not is_commit(message):
        name = f"lost-{handler}-{keyed}-{last}-"
        relay.faded, relay.last = Future(), last
        with ThreadPoolExecutor() as threads:
            first = threads.submit(enter, victim, handler, name, keyed=keyed)
            try:
                # On a busy machine the idle time-out can end the write before it gets that far.
                wait([first, relay.faded], return_when=FIRST_COMPLETED)
                relay.last = 0
                enter_until_done(peer, handler, name)
            finally:
                relay.is_refusing = False
                relay.cut()
            if "idempotent-replayed" not in first.result().headers:
                assert_told_to_retry(first.result())
        # The cut took the victim's other connections too.
        enter_until_done(victim, handler, name)
        message = relay.faded.result() if relay.faded.done() else b""
        # Without a key, nothing ties the retry to a write whose COMMIT got through.
        assert entries(url, name) == [name] * (2 if is_commit(message) and not keyed else 1)
        last += 1
    assert last > 3


def test_on_sqlite_a_frozen_writer_blocks_writes_until_it_is_killed(sqlite_url):
    url = create_ledger(sqlite_url)
    with (
        serve(url, database_idle_timeout="500ms") as victim,
        serve(url, database_idle_timeout="500ms", idempotency_wait="5s") as peer,
        ThreadPoolExecutor() as threads,
    ):
        earlier = enter_until_done(peer, "async", "earlier")
        first = threads.submit(enter, victim, "async", "frozen", freeze=1)
        try:
            wait_until(lambda: is_frozen(victim), HANG, "not frozen")
            retry = threads.submit(enter, peer, "async", "frozen")
            unkeyed = threads.submit(enter, peer, "sync", "other", keyed=False)
            assert enter(peer, "async", "earlier").content == earlier.content
            assert httpx.get(f"{peer.url}/v1/total", trust_env=False).json()["data"] == 1
            assert_told_to_retry(retry.result())
            assert_told_to_retry(unkeyed.result())
        finally:
            victim.kill()
        assert isinstance(first.exception(), httpx.TransportError)
        assert enter(peer, "async", "frozen").status_code == 201
    assert entries(url) == ["earlier", "frozen"]
