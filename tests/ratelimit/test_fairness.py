"""Sharing the database's connections between callers, and the budget for them."""

import asyncio
import logging
import re
from typing import Annotated

import psycopg
import pytest
from fastapi import Depends, Request
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from surefoot import ApiError
from tests.support.parts import runtime_of
from tests.support.services import Postgres

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]
POOL = 8


class Work:
    """A keyed write that holds its connection until the gate that it names is opened."""

    def __init__(self, shop):
        self.app, self._shop, self._tasks = shop.app, shop, []
        self.gates = {"slow": asyncio.Semaphore(0), "brief": asyncio.Semaphore(0)}
        self.inside = dict.fromkeys(self.gates, 0)

        async def write(
            request: Request, session: Annotated[AsyncSession, Depends(shop.surefoot.session)]
        ):
            await session.execute(text("SELECT 1"))
            if gate := request.query_params["gate"]:
                self.inside[gate] += 1
                await self.gates[gate].acquire()
                self.inside[gate] -= 1
            await session.commit()

        shop.app.post("/write", dependencies=[Depends(shop.app.state.user)])(write)
        shop.app.post("/anonymous")(write)

    def send(self, token, gate="", path="/write", **options):
        headers = {"idempotency-key": str(len(self._tasks))} if token else {}
        options = {"method": "POST", "headers": headers, **options}
        request = self._shop.get(f"{path}?gate={gate}", token, **options)
        self._tasks.append(asyncio.create_task(request))
        return self._tasks[-1]

    async def until(self, gate, count):
        async with asyncio.timeout(20):
            while self.inside[gate] != count:
                await asyncio.sleep(0.005)

    def open(self, gate, times=10_000):
        for _ in range(times):
            self.gates[gate].release()


async def statuses(tasks):
    return {answer.status_code for answer in await asyncio.gather(*tasks)}


@pytest.fixture
async def open_work(start, postgres_url):
    """`timeout` is how long a request waits for a connection."""
    engines = []

    async def open_work(timeout=60):
        url = postgres_url.replace("postgresql", "postgresql+asyncpg", 1)
        engines.append(
            create_async_engine(url, pool_size=POOL, max_overflow=0, pool_timeout=timeout)
        )
        return Work(await start(database=engines[-1], rate_limit="9999/hour"))

    yield open_work
    for engine in engines:
        await engine.dispose()


async def test_a_flood_of_slow_writes_has_three_quarters_of_the_pool_but_holds_nobody_up(open_work):
    work = await open_work()
    flood = [work.send("flooder", "slow") for _ in range(200)]
    await work.until("slow", POOL * 3 // 4)
    assert await statuses(work.send(f"user{n % 10}") for n in range(30)) == {200}
    assert not any(task.done() for task in flood)
    work.open("slow")
    assert await statuses(flood) == {200}


async def test_a_connection_that_comes_free_goes_to_the_caller_who_holds_fewest(open_work):
    work = await open_work()
    floods = [work.send(f"flooder{n % 2}", "slow") for n in range(30)]
    await work.until("slow", POOL)
    other = work.send("ana", "brief")
    slots = (await runtime_of(work.app)).pools.main.slots
    while slots.waiting < len(floods) - POOL + 1:
        await asyncio.sleep(0.005)
    work.open("slow", times=1)
    await work.until("brief", 1)
    work.open("brief"), work.open("slow")
    assert await statuses([other, *floods]) == {200}


async def test_an_anonymous_flood_is_one_caller_whatever_its_cookies(open_work):
    work = await open_work()
    flood = [
        work.send(None, "slow", "/anonymous", headers={"cookie": f"n={n}"}) for n in range(2 * POOL)
    ]
    await work.until("slow", POOL * 3 // 4)
    assert await statuses([work.send("ana")]) == {200}
    work.open("slow")
    assert await statuses(flood) == {200}


async def test_past_a_full_queue_only_the_caller_with_most_waiting_is_refused(open_work, warnings):
    work = await open_work()
    flood = [work.send("flooder", "slow") for _ in range(1020)]
    refused = await next(asyncio.as_completed(flood))
    assert (refused.status_code, refused.json()["error"]["retryable"]) == (503, True)
    assert 5 <= int(refused.headers["retry-after"]) <= 20
    assert await statuses([work.send(f"user{n}") for n in range(10)]) == {200}
    work.open("slow")
    assert await statuses(flood) == {200, 503}
    assert 1000 < sum(task.result().status_code == 200 for task in flood) <= 1000 + POOL
    assert any("too many requests wait" in warning for warning in warnings())


async def test_four_workers_fit_a_default_postgresql_and_each_says_so(start, postgres_url, caplog):
    caplog.set_level(logging.INFO, "surefoot")
    await start(database=postgres_url)
    (most,) = re.findall(r"may open (\d+) database connections", caplog.text)
    # Of its 100 connections, 3 are kept for superusers.
    assert 4 * int(most) <= 97


async def test_counting_goes_on_when_the_server_has_no_connection_left(start, warnings):
    with Postgres(fsync=False, settings={"max_connections": 12}) as server:
        shop, taken = await start(database=server.url), []
        try:
            with pytest.raises(psycopg.OperationalError, match="too many clients"):
                taken.extend(psycopg.connect(server.url) for _ in range(12))
            probes = [shop.surefoot.check_ready() for _ in range(5)]
            burst = asyncio.gather(*(shop.get("/me", "ana") for _ in range(9)))
            outcomes = await asyncio.gather(*probes, return_exceptions=True)
            assert any(isinstance(outcome, ApiError) for outcome in outcomes)
            assert sum(answer.status_code == 200 for answer in await burst) == 3
        finally:
            for connection in taken:
                connection.close()
    assert not any("store is down" in warning for warning in warnings())
