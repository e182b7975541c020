"""Calendar months, and counts that outlive a crash."""

import asyncio
from datetime import datetime

import psycopg
import pytest

from surefoot import policy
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


async def test_a_quota_starts_again_on_its_billing_day(start, store):
    shop = await start(**store, rate_limit="2/month from 17, 9/month")
    go_to(shop, "2032-01-31T12:00:00Z")
    assert await shop.statuses(1, "/me", "ana") == [200]
    go_to(shop, "2032-02-16T23:59:59Z")
    assert await shop.statuses(1, "/me", "ana") == [200]
    refused = await shop.get("/me", "ana")
    assert refused.json()["error"]["details"]["resetAt"] == "2032-02-17T00:00:00Z"
    assert f"q=2;w={31 * 86400}" in refused.headers["ratelimit-policy"]
    usages = await shop.surefoot.usage("ana")
    assert [(each.window, each.used, each.reset.day) for each in usages] == [
        ("month", 1, 1),
        ("month from 17", 2, 17),
    ]
    shop.wait(1)
    assert await shop.statuses(3, "/me", "ana") == [200, 200, 429]


@pytest.mark.parametrize(
    ("now", "reset"),
    [
        ("2031-01-31", "2031-02-28"),
        ("2031-02-28", "2031-03-31"),
        ("2032-02-28", "2032-02-29"),
        ("2031-04-01", "2031-04-30"),
        ("2032-01-30", "2032-01-31"),
    ],
)
async def test_a_shorter_month_starts_again_on_its_last_day(start, now, reset):
    shop = await start(rate_limit="1/month from 31")
    go_to(shop, f"{now}T00:00:00Z")
    assert (await shop.get("/status")).headers["x-ratelimit-reset"] == f"{reset}T00:00:00Z"


@pytest.mark.parametrize(
    ("limit", "code"), [("0/month", "QUOTA_EXCEEDED"), ("0/hour", "RATE_LIMIT_EXCEEDED")]
)
async def test_a_plan_of_nothing_answers_429(start, algorithm, limit, code):
    def plan(caller):
        return "9/hour" if caller and caller.org == "pro" else limit

    shop = await start(rate_limit=plan, rate_limit_algorithm=algorithm)
    shop.add("/big", policy(cost=5))
    for path, token in [("/me", "ana"), ("/big", "ana"), ("/status", None), ("/me", "wrong")]:
        refused = await shop.get(path, token)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, code)
        assert refused.headers["x-ratelimit-remaining"] == "0"
    assert await shop.statuses(1, "/me", "bob,org=pro") == [200]
    assert not await shop.surefoot.hit("ana", "sms", limit, cost=2)


async def test_guessing_is_limited_although_anonymous_callers_get_nothing(start):
    shop = await start(rate_limit=lambda caller: "9/hour" if caller else "0/month")
    await asyncio.gather(*(shop.get("/me", "wrong") for _ in range(600)))
    assert await shop.statuses(1, "/me", "ana") == [429]
    shop.wait(60)
    assert await shop.statuses(1, "/me", "ana") == [200]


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
