"""Whose operation runs next, and how many at once."""

import asyncio

import pytest
from sqlalchemy import text

from surefoot import Caller, ConfigurationError
from tests.operations.conftest import eventually


def start(shop, operation, caller, *inputs):
    with shop.surefoot.open_sync_session() as session:
        return [operation.start_sync(session, each, caller=caller).status_url for each in inputs]


def test_one_callers_backlog_does_not_hold_up_anothers(database_url, open_shop):
    shop, order = open_shop(database_url, serve=False, operations_concurrency=1), []

    async def note(who: str) -> None:
        order.append(who)

    first, second = (shop.surefoot.operation(name)(note) for name in ("first", "second"))
    start(shop, first, Caller("ana"), *(f"ana {n:02}" for n in range(30)))
    start(shop, first, Caller("ben"), "ben")
    start(shop, first, Caller("ana", tenant="south"), "the other ana")
    start(shop, second, Caller("cy"), "cy")
    with shop.client:
        eventually(lambda: len(order) == 33)
    assert {"ben", "the other ana", "cy"} <= set(order[:4])
    assert order[4:] == sorted(order[4:])


@pytest.mark.parametrize(
    "state", ["'SUCCEEDED', NULL", "'PENDING', 4e12"], ids=["finished", "asleep"]
)
def test_taking_an_operation_reads_neither_the_backlog_nor_the_rest(postgres_url, open_shop, state):
    shop, done, queued = open_shop(postgres_url, serve=False), [], 300

    async def note(number: int) -> None:
        done.append(number)

    def execute(statement):
        with shop.surefoot.engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.one() if result.returns_rows else None

    operation = shop.surefoot.operation("note")(note)
    start(shop, operation, Caller("ana"), 0)
    execute(f"""
        INSERT INTO surefoot.operations (id, name, tenant, principal, created_at, status, wake_at)
        SELECT n, '+note', '', '', 0, {state} FROM generate_series(1, 20000) AS n
    """)
    # As in any table that has been in use, the planner now believes that nothing is ever due.
    execute("ANALYZE surefoot.operations")
    execute("ALTER TABLE surefoot.operations SET (autovacuum_enabled = false)")
    start(shop, operation, Caller("ana"), *range(1, queued))
    with shop.client:
        eventually(lambda: len(done) == queued)
    counts = """SELECT n_tup_upd, seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables
        WHERE relname = 'operations'"""
    eventually(lambda: execute(counts)[0] >= 2 * queued)
    assert execute(counts)[1] < 20 * queued


def test_a_table_that_has_just_grown_is_not_read_whole(postgres_url, open_shop):
    shop = open_shop(postgres_url, serve=False)
    child = shop.surefoot.operation("child")(lambda: None)
    parent = shop.surefoot.operation("parent")(
        lambda count, context: context.map_sync(child, [None] * count)
    )
    with shop.client:
        with shop.surefoot.engine.begin() as connection:
            connection.execute(
                text("ALTER TABLE surefoot.operations SET (autovacuum_enabled = off)")
            )
        # The first map leaves PostgreSQL with plans for a table that is nearly empty.
        for count in (60, 600):
            shop.client.outcome(*start(shop, parent, Caller("ana"), count))

    def counts():
        query = (
            "SELECT n_tup_upd, seq_tup_read FROM pg_stat_user_tables WHERE relname = 'operations'"
        )
        with shop.surefoot.engine.connect() as connection:
            return connection.exec_driver_sql(query).one()

    eventually(lambda: counts()[0] >= 3 * 660)
    assert counts()[1] < 20 * 660


def test_an_operations_own_limit_holds_across_workers_and_holds_up_no_other(
    database_url, open_shop
):
    shops, running, seen = [open_shop(database_url) for _ in range(2)], set(), []

    async def export(number: int) -> None:
        running.add(number)
        seen.append(len(running))
        while not (shops[0].directory / "go").exists():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.02)
        running.remove(number)

    operation, _ = (shop.surefoot.operation("export", concurrency=2)(export) for shop in shops)
    urls = start(shops[0], operation, Caller("ana"), *range(12))
    eventually(lambda: len(running) == 2)
    assert shops[0].client.outcome(shops[0].client.start("async"))["status"] == "SUCCEEDED"
    shops[0].open("go")
    assert {shops[0].client.outcome(url)["status"] for url in urls} == {"SUCCEEDED"}
    assert (len(seen), max(seen)) == (12, 2)


@pytest.mark.parametrize("limit", [0, True, "2"])
def test_a_limit_that_is_no_count_is_refused(sqlite_url, open_shop, limit):
    with pytest.raises(ConfigurationError, match="must be 1 or more"):
        open_shop(sqlite_url).surefoot.operation("export", concurrency=limit)(lambda: None)
