"""A writing transaction has its locks and its idle limit from its first statement on."""

import pytest
from sqlalchemy import event, text
from sqlalchemy.util import await_only

from tests.db.conftest import execute
from tests.faults.relay import Link, Relay
from tests.idempotency.shop import create, write

pytestmark = pytest.mark.anyio

BOUNDS = text("""
    SELECT count(*), current_setting('idle_in_transaction_session_timeout') FROM pg_locks
    WHERE pid = pg_backend_pid() AND locktype = 'advisory'
""")
LOCKING = "FUNCTION pg_try_advisory_xact_lock_shared(int, int)"


@pytest.mark.parametrize("url", ["postgres_url", "pgbouncer_url"])
@pytest.mark.parametrize("first", [None, "SELECT 1", "SET LOCAL work_mem = '1MB'"])
@pytest.mark.parametrize(("key", "locks"), [(None, 1), ("k", 2)])
async def test_each_write_is_bounded(open_shop, request, url, first, key, locks):
    def work(session):
        # The transaction that follows has no claim to bound it.
        session.connection()
        session.rollback()
        if first:
            session.execute(text(first))
        write(session, "a")
        bounds = session.execute(BOUNDS).one()
        session.commit()
        return list(bounds)

    shop = open_shop(request.getfixturevalue(url), database_idle_timeout="7s")
    shop.route(work)
    assert (await shop.post(key=key)).json()["data"] == [locks, "7s"]
    assert shop.titles() == ["a"]


async def test_a_statement_that_is_never_sent_bounds_no_later_request(open_shop, postgres_url):
    def refuse_to_delete(_connection, _cursor, statement, *_):
        assert "DELETE FROM orders" not in statement

    def delete(session):
        event.listen(session.get_bind(), "before_cursor_execute", refuse_to_delete)
        session.execute(text("DELETE FROM orders"))

    shop = open_shop(postgres_url, database_pool_size=1)
    shop.route(lambda session: list(session.execute(BOUNDS).one()))
    shop.route(delete, path="/deletions")
    assert (await shop.post(path="/deletions", key=None)).status_code == 500
    assert (await shop.post(key=None)).json()["data"] == [0, "0"]


async def test_a_bound_that_fails_spoils_no_later_write(open_shop, postgres_url, role):
    execute(postgres_url, f"CREATE SCHEMA surefoot AUTHORIZATION {role.name}")
    shop = open_shop(role.url, database_pool_size=1)
    shop.route(create)
    execute(postgres_url, f"REVOKE EXECUTE ON {LOCKING} FROM PUBLIC")
    assert (await shop.post(key=None)).status_code >= 500
    execute(postgres_url, f"GRANT EXECUTE ON {LOCKING} TO PUBLIC")
    assert (await shop.post(key=None)).status_code == 201
    assert shop.titles() == ["a"]


@pytest.mark.parametrize("is_async", [True])
async def test_a_transaction_of_the_apps_own_on_the_driver_is_left_alone(open_shop, postgres_url):
    def work(session):
        connection = session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})
        write(session, "a")
        status = await_only(connection.connection.driver_connection.execute("BEGIN; COMMIT"))
        session.commit()
        return status

    shop = open_shop(postgres_url)
    shop.route(work)
    assert ((await shop.post(key=None)).json()["data"], shop.titles()) == ("COMMIT", ["a"])


@pytest.mark.parametrize("is_async", [True])
async def test_on_asyncpg_it_costs_no_round_trip(open_shop, postgres_url):
    sent = []

    class Listening(Link):
        def from_client(self, data):
            sent.append(data)
            super().from_client(data)

    with Relay(postgres_url, Listening) as relay:
        shop = open_shop(relay.url)
        shop.route(create)
        assert (await shop.post(key=None)).status_code == 201
        await shop.surefoot.aclose()
    assert [b"BEGIN" in data for data in sent if b"lock_shared" in data] == [True]
