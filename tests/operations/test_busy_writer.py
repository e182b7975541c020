"""On SQLite, an operation's session waits for the write lock that another process holds."""

import sqlite3
import threading
import time
from contextlib import closing

import pytest
from sqlalchemy import make_url, text

from surefoot import OperationContext
from tests.operations.checkout import Checkout
from tests.operations.conftest import SUCCEEDED, ending, eventually
from tests.operations.shop import Note

# SQLite itself gives up on the lock after this many seconds, in place of its usual five.
BUSY_TIMEOUT = 0.1


@pytest.fixture
def shop(sqlite_url, open_shop):
    return open_shop(f"{sqlite_url}?timeout={BUSY_TIMEOUT}", make=Checkout, serve=False)


@pytest.fixture
def other(sqlite_url, shop):
    """A connection that Surefoot's queue for the writer does not know, like another process's."""
    with closing(sqlite3.connect(make_url(sqlite_url).database, check_same_thread=False)) as other:
        yield other


@pytest.fixture(params=["in the step", "after its own BEGIN", "at its commit"])
def start_blocked(request, shop, other, kind):
    """Start a never-twice step that finds the lock taken, and return once it has had to wait."""

    def mail(session) -> None:
        shop.threads.append(threading.current_thread())
        other.execute("BEGIN IMMEDIATE")
        shop.at("mail")
        if request.param == "after its own BEGIN":
            session.execute(text("BEGIN"))
        session.add(Note(text="sent"))
        if request.param != "at its commit":
            session.flush()

    async def mail_async(session) -> None:
        await session.run_sync(mail)

    async def operation(context: OperationContext) -> None:
        await context.step(mail if kind == "sync" else mail_async, outside_effects=True)

    def start():
        shop.threads = []
        url = shop.run(operation)
        eventually(lambda: shop.times("mail"))
        time.sleep(5 * BUSY_TIMEOUT)
        return url

    return start


def test_a_never_twice_step_waits_for_the_lock_while_reads_are_served(shop, other, start_blocked):
    with shop.client:
        url = start_blocked()
        assert shop.client.look(url)["status"] == "RUNNING"
        other.rollback()
        assert ending(shop.client.outcome(url)) == SUCCEEDED
    assert (shop.times("mail"), shop.books()[0]) == (1, ["sent"])


def test_a_shutdown_ends_the_wait_for_the_lock(shop, other, start_blocked):
    with shop.client:
        start_blocked()
        began = time.monotonic()
    # A shutdown gives up on a task that has not stopped after ten seconds.
    assert time.monotonic() - began < 9
    eventually(lambda: not shop.threads[0].is_alive(), timeout=10)
    other.rollback()
    assert shop.books()[0] == []
