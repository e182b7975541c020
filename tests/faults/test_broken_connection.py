"""PostgreSQL ends a connection at each of its replies in turn, from the greeting to the COMMIT."""

import itertools

import pytest

from tests.faults.relay import Link, Relay
from tests.faults.support import (
    HANDLERS,
    assert_told_to_retry,
    create_ledger,
    enter,
    enter_until_done,
    entries,
    serve,
)

_FIELDS = b"SFATAL\0VFATAL\0C57P01\0Mterminating connection due to administrator command\0\0"
_FATAL = b"E" + (len(_FIELDS) + 4).to_bytes(4) + _FIELDS
_READY = b"Z\0\0\0\5"

# What arrives in place of the reply, before the connection closes.
LAST_WORDS = {
    "nothing": lambda reply: b"",
    "error": lambda reply: _FATAL,
    "result-then-error": lambda reply: (reply[:-6] if reply[-6:-1] == _READY else reply) + _FATAL,
    "reply-then-error": lambda reply: reply + _FATAL,
}


class Dying(Link):
    def from_server(self, data):
        self.relay.replies_left -= 1
        if self.relay.replies_left:
            super().from_server(data)
        else:
            super().from_server(self.relay.last_words(data))
            self.cut()


@pytest.fixture(scope="module")
def service(postgres):
    url = create_ledger(postgres.create_database())
    with Relay(url, Dying) as relay:
        relay.replies_left = 0
        with serve(relay.url, rate_limit_enabled=False) as server:
            yield url, relay, server
    postgres.drop_database(url)


@pytest.mark.parametrize("ending", LAST_WORDS)
@pytest.mark.parametrize("handler", HANDLERS)
def test_a_connection_that_breaks_at_any_reply_is_a_503_and_one_row(service, handler, ending):
    url, relay, server = service
    relay.last_words = LAST_WORDS[ending]
    # The first connection of all runs extra statements.
    enter_until_done(server, handler, "first")
    for reply in itertools.count(1):
        name = f"{handler}-{ending}-{reply}-"
        # The pool finds its connections dead, and opens new ones.
        relay.cut()
        relay.replies_left = reply
        response = enter(server, handler, name)
        left, relay.replies_left = relay.replies_left, 0
        if response.status_code != 201:
            assert_told_to_retry(response)
        enter_until_done(server, handler, name)
        assert entries(url, name) == [name]
        if left > 0:
            break
    assert reply > 5
