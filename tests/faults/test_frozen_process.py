"""A process that stops in mid-write, or whose host is lost, must not hold its locks for ever."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor

import httpx
import pytest

from tests.faults.relay import Link, Relay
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


class Fading(Link):
    """Falls silent after the `relay.last`-th message of the first transaction that it sees."""

    sent = 0

    def from_client(self, data):
        relay = self.relay
        if relay.last and (self.sent or b"BEGIN" in data):
            self.sent += 1
            if self.sent == relay.last:
                relay.last, self.is_silent = 0, True
                relay.faded.set_result(data)
        super().from_client(data)


@pytest.fixture(scope="module", params=["postgres", "pgbouncer"])
def pair(request):
    """Two servers on one database: the victim, which reaches it through a relay, and its peer."""
    cluster = request.getfixturevalue(request.param)
    url = create_ledger(cluster.create_database())
    settings = {"database_idle_timeout": "500ms", "rate_limit_enabled": False}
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


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_host_lost_after_any_message_of_a_write_loses_its_locks(pair, handler):
    url, relay, victim, peer = pair
    for last in itertools.count(1):
        name = f"lost-{handler}-{last}-"
        relay.faded, relay.last = Future(), last
        with ThreadPoolExecutor() as threads:
            first = threads.submit(enter, victim, handler, name)
            try:
                message = relay.faded.result(HANG)
                enter_until_done(peer, handler, name)
            finally:
                relay.cut()
            assert_told_to_retry(first.result())
        assert entries(url, name) == [name]
        # The cut took the victim's other connections too.
        enter_until_done(victim, handler, name)
        if b"COMMIT\0" in message or b"COMMIT;" in message:
            break
    assert last > 3


@pytest.mark.parametrize("handler", HANDLERS)
def test_on_sqlite_a_frozen_writer_blocks_writes_until_it_is_killed(sqlite_url, handler):
    url = create_ledger(sqlite_url)
    with (
        serve(url, database_idle_timeout="500ms") as victim,
        serve(url, database_idle_timeout="500ms") as peer,
        ThreadPoolExecutor() as threads,
    ):
        earlier = enter_until_done(peer, handler, "earlier")
        first = threads.submit(enter, victim, handler, "frozen", freeze=1)
        try:
            wait_until(lambda: is_frozen(victim), HANG, "not frozen")
            writes = [threads.submit(enter, peer, handler, name) for name in ("frozen", "other")]
            assert enter(peer, handler, "earlier").content == earlier.content
            assert httpx.get(f"{peer.url}/v1/total", trust_env=False).json()["data"] == 1
            for write in writes:
                assert_told_to_retry(write.result())
        finally:
            victim.kill()
        assert isinstance(first.exception(), httpx.TransportError)
        assert enter(peer, handler, "frozen").status_code == 201
    assert entries(url) == ["earlier", "frozen"]
