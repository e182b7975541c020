"""Calendar months, and counts that outlive a crash."""

import asyncio
from datetime import datetime

import psycopg
import pytest

from tests.support.services import Postgres

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


def go_to(shop, moment):
    shop.wait(datetime.fromisoformat(moment).timestamp() - shop.clock.now())


async def test_a_quota_lasts_for_a_calendar_month_in_utc(start, store, algorithm, warnings):
    shop = await start(**store, rate_limit="2/month, 9/hour", rate_limit_algorithm=algorithm)
    go_to(shop, "2032-02-01T00:00:00Z")
    first = await shop.get("/me", "ana")
    assert f'"default-2";q=2;w={29 * 86400}' in first.headers["ratelimit-policy"]
    go_to(shop, "2032-02-29T23:59:58Z")
    assert await shop.statuses(1, "/me", "ana") == [200]
    refused = await shop.get("/me", "ana")
    error = refused.json()["error"]
    assert (refused.status_code, error["code"], error["retryable"]) == (
        429,
        "QUOTA_EXCEEDED",
        False,
    )
    assert error["details"]["resetAt"] == "2032-03-01T00:00:00Z"
    assert refused.headers["x-ratelimit-reset"] == "2032-03-01T00:00:00Z"
    assert ["2/month" in each and "runbook QUOTA_EXCEEDED" in each for each in warnings()] == [True]
    shop.wait(refused.headers["retry-after"])
    assert await shop.statuses(3, "/me", "ana") == [200, 200, 429]


async def test_decembers_quota_ends_with_the_year(start):
    shop = await start(rate_limit="1 per Month")
    go_to(shop, "2031-12-31T12:00:00Z")
    assert (await shop.get("/status")).headers["x-ratelimit-reset"] == "2032-01-01T00:00:00Z"


async def test_counts_of_a_day_or_more_survive_a_crash_of_postgresql(start):
    with Postgres() as server:
        shop = await start(database=server.url, rate_limit="3/month")
        assert await shop.statuses(2, "/me", "ana") == [200, 200]
        assert await shop.surefoot.hit("bob", "sms", "5/day, 9/hour", cost=4)
        assert not await shop.surefoot.hit("bob", "sms", "5/day, 9/hour", cost=4)
        await shop.statuses(3, "/me", "eve")
        await shop.surefoot.reset_usage("eve")
        await asyncio.sleep(1)
        server.crash()
        server.start()
        assert shop.counter_names() == []
        await shop.until_counted()
        assert await shop.statuses(2, "/me", "ana") == [200, 429]
        assert [(each.window, each.used) for each in await shop.surefoot.usage("bob")] == [
            ("86400s", 4)
        ]
        assert await shop.remaining("/me", "eve") == 2


async def test_a_long_count_is_shared_with_workers_of_the_first_release(start, postgres_url):
    """They know only the unlogged table."""
    shop = await start(database=postgres_url, rate_limit="9/day")
    await shop.get("/me", "ana")
    with psycopg.connect(postgres_url) as connection:
        connection.execute("UPDATE surefoot.counters SET hits = hits + 3")
    assert await shop.remaining("/me", "ana") == 4


async def test_on_sqlite_a_long_count_reaches_the_file_itself(start, tmp_path):
    """Until then it is only in the write-ahead log, which nothing has flushed."""
    shop = await start(rate_limit="3/month")
    await shop.get("/me", "ana")
    (name,) = shop.counter_names()
    side = tmp_path / "app.db-surefoot"
    async with asyncio.timeout(20):
        while name.encode() not in await asyncio.to_thread(side.read_bytes):
            await asyncio.sleep(0.1)
    assert await shop.remaining("/me", "ana") == 1
