"""Surefoot's own statements reuse a connection for a moment, in place of a checkout for each."""

import asyncio
import time

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import create_async_engine

from surefoot.db.sql import Sql
from tests.idempotency.shop import opened
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio

PID = Sql("SELECT pg_backend_pid()")
ALIVE = text("SELECT count(*) FROM pg_stat_activity WHERE pid = :pid")


def read_pid(connection):
    return connection.run(PID)[0][0]


@pytest.fixture
async def own(postgres_url):
    async with opened(postgres_url, True) as shop:
        yield (await runtime_of(shop.app)).pools.own


async def test_statements_in_a_row_share_a_checkout_but_not_for_long(own):
    checkouts, statements = [], 0
    event.listen(own.engine, "checkout", lambda *_: checkouts.append(time.monotonic()))
    deadline = time.monotonic() + 30
    while len(checkouts) < 4 and time.monotonic() < deadline:
        await own.transact_retrying(read_pid)
        statements += 1
    assert 4 <= len(checkouts) < statements


async def test_a_kept_connection_that_the_server_has_ended_is_replaced(own, postgres_url):
    engine = create_engine(postgres_url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.connect() as admin:
        ended = await own.transact_retrying(read_pid)
        admin.execute(text("SELECT pg_terminate_backend(:pid)"), {"pid": ended})
        while admin.scalar(ALIVE, {"pid": ended}):
            admin.rollback()
        assert await own.transact_retrying(read_pid) != ended
    engine.dispose()


async def test_kept_connections_leave_room_for_other_statements(own):
    await asyncio.gather(*(own.transact_retrying(read_pid) for _ in range(20)))
    pids = await asyncio.gather(*(own.transact(read_pid) for _ in range(20)))
    assert len(set(pids)) <= own.slots.capacity


async def test_a_kept_connection_holds_up_nobody_in_a_pool_of_one(postgres_url):
    url = postgres_url.replace("postgresql:", "postgresql+asyncpg:")
    engine = create_async_engine(url, pool_size=1, max_overflow=0)
    async with opened(engine, True, keep_rows=True) as shop:
        own = (await runtime_of(shop.app)).pools.own
        pids = await asyncio.gather(*(own.transact_retrying(read_pid) for _ in range(4)))
        assert (len(set(pids)), own.slots.capacity) == (1, 1)
    await engine.dispose()
