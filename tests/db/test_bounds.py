"""A transaction that idles while it holds locks is ended. No other transaction is."""

import pytest
from sqlalchemy import select, text

from tests.idempotency.shop import Order, code, engine_for, pause, write

pytestmark = pytest.mark.anyio

LIMIT = {"database_idle_timeout": "200ms"}


def idling_after(first):
    def work(session):
        first(session)
        pause(1)
        session.execute(text("SELECT 1"))
        session.commit()

    return work


def writes(session):
    write(session, "a")


@pytest.mark.parametrize("database", ["direct", "pgbouncer", "named", "given"])
async def test_a_write_that_idles_is_ended(open_shop, request, is_async, database):
    url = request.getfixturevalue("pgbouncer_url" if database == "pgbouncer" else "postgres_url")
    given = {"named": f"{url}?application_name=shop", "given": engine_for(url, is_async)}
    shop = open_shop(given.get(database, url), **LIMIT)
    shop.route(idling_after(writes))
    assert (code(await shop.post(None)), shop.titles()) == ((503, "DEPENDENCY_UNAVAILABLE"), [])


async def test_a_read_may_idle_and_so_may_a_script(open_shop, postgres_url):
    shop = open_shop(postgres_url, **LIMIT)
    shop.route(idling_after(lambda session: session.scalar(select(Order.id))))
    shop.leased_route(idling_after(writes), path="/script")
    for path in "/orders", "/script":
        assert (await shop.post(None, path=path)).status_code == 201
    assert shop.titles() == ["a"]
