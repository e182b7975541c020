"""A store that is down or hangs, and the things that only look like it."""

import asyncio
import sqlite3
import time
from contextlib import asynccontextmanager, closing, suppress
from itertools import pairwise

import httpx
import psycopg
import pytest
from blockbuster import blockbuster_ctx

from tests.support.services import HOST, Postgres, Redis

pytestmark = pytest.mark.anyio


@pytest.fixture
def own_redis():
    with Redis() as server:
        yield server


async def assert_served_uncounted(shop):
    for _ in range(3):
        answers = await asyncio.gather(*(shop.get("/me", "ana") for _ in range(3)))
        assert [answer.status_code for answer in answers] == [200] * 3
        assert not any("x-ratelimit-limit" in answer.headers for answer in answers)
        await asyncio.sleep(0.15)
    status = await shop.surefoot.hit("ana", "sms", "1/day")
    assert (status.allowed, status.remaining) == (True, None)


async def assert_counted_again(shop, token="bob"):
    await shop.until_counted()
    assert await shop.statuses(4, "/me", token) == [200, 200, 200, 429]


def close_connections(postgres_url):
    with psycopg.connect(postgres_url) as connection:
        connection.execute(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )


def outages(warnings):
    return sum("store is down" in warning for warning in warnings())


@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("freeze", "thaw")])
async def test_requests_are_served_throughout_a_redis_outage(
    start, own_redis, warnings, fail, recover
):
    shop = await start(rate_limit_store=own_redis.url)
    for outage in (1, 2):
        getattr(own_redis, fail)()
        with blockbuster_ctx("surefoot"):
            await assert_served_uncounted(shop)
        assert outages(warnings) == outage
        getattr(own_redis, recover)()
        with blockbuster_ctx("surefoot"):
            await assert_counted_again(shop, f"user{outage}")


async def test_a_hung_store_costs_one_wait_of_less_than_250_ms(start, own_redis, monkeypatch):
    shop = await start(rate_limit_store=own_redis.url)
    own_redis.freeze()
    # The timers that were asked for are added up, because a loaded machine runs them late.
    loop, asked = asyncio.get_running_loop(), []
    call_later = loop.call_later

    def noting(delay, callback, *args, **kwargs):
        if "Meter" in getattr(callback, "__qualname__", ""):
            asked.append((delay, time.monotonic()))
        return call_later(delay, callback, *args, **kwargs)

    monkeypatch.setattr(loop, "call_later", noting)
    assert await shop.statuses(1, "/me", "ana") == [200]
    on_time = [delay for (delay, at), (_, then) in pairwise(asked) if then - at < 2 * delay]
    assert 0.1 < sum(on_time) < 0.25
    # An answer that needs no turn of the event loop has waited for nothing.
    with pytest.raises(StopIteration):
        shop.surefoot.hit("ana", "sms", "1/day").send(None)


async def test_the_setting_turns_an_outage_into_503(start, own_redis):
    shop = await start(rate_limit_store=own_redis.url, rate_limit_on_outage="refuse")
    own_redis.kill()
    for refused in (await shop.order("k"), await shop.get("/status"), await shop.get("/no")):
        assert refused.status_code == 503
        assert refused.json()["error"]["code"] == "DEPENDENCY_UNAVAILABLE"
        assert int(refused.headers["retry-after"]) >= 1
    assert shop.calls["handler"] == 0
    assert await shop.statuses(1, "/health") == [200]
    own_redis.start()
    await shop.until_counted()
    assert (await shop.order("k")).status_code == 201


async def test_a_service_starts_while_redis_is_down(start, own_redis, warnings):
    own_redis.kill()
    shop = await start(rate_limit_store=own_redis.url)
    await assert_served_uncounted(shop)
    assert outages(warnings) == 1
    own_redis.start()
    await assert_counted_again(shop)


async def test_a_redis_that_closed_an_idle_connection_is_not_down(start, own_redis, patient):
    shop = await start(rate_limit_store=own_redis.url)
    await shop.get("/status")
    await asyncio.to_thread(own_redis.restart)
    assert await shop.statuses(4, "/me", "ana") == [200, 200, 200, 429]


async def test_requests_are_served_while_postgresql_is_down_or_hangs(start, warnings):
    with Postgres(fsync=False) as server:
        shop = await start(database=server.url)
        server.crash()
        await assert_served_uncounted(shop)
        assert outages(warnings) == 1
        server.start()
        await assert_counted_again(shop)
        with psycopg.connect(server.url) as connection:
            connection.execute("LOCK TABLE surefoot.counters")
            await assert_served_uncounted(shop)
        await assert_counted_again(shop, "eve")


@pytest.mark.parametrize("driver", ["postgresql", "postgresql+psycopg"])
async def test_a_postgresql_that_closed_an_idle_connection_is_not_down(
    start, postgres_url, patient, driver
):
    shop = await start(database=postgres_url.replace("postgresql", driver, 1))
    await shop.get("/me", "ana")
    close_connections(postgres_url)
    assert await shop.statuses(3, "/me", "ana") == [200, 200, 429]


async def test_races_on_a_serializable_database_are_not_an_outage(start, postgres_url, patient):
    with psycopg.connect(postgres_url) as connection:
        name = connection.info.dbname
        connection.execute(
            f"ALTER DATABASE {name} SET default_transaction_isolation = serializable"
        )
    shops = [await start(database=postgres_url) for _ in range(3)]

    async def hits(shop):
        return [await shop.surefoot.hit("ana", "sms", "100/day") for _ in range(50)]

    statuses = [status for each in await asyncio.gather(*map(hits, shops)) for status in each]
    assert sorted(status.remaining for status in statuses if status) == list(range(100))


async def test_requests_are_served_while_the_sqlite_side_file_is_locked(start, tmp_path, warnings):
    shop = await start()
    with closing(sqlite3.connect(tmp_path / "app.db-surefoot")) as other:
        other.execute("BEGIN IMMEDIATE")
        await assert_served_uncounted(shop)
    assert outages(warnings) == 1
    await assert_counted_again(shop)


async def assert_exact_on_a_saturated_loop(shop):
    async def hog():
        while True:
            until = time.perf_counter() + 0.06
            while time.perf_counter() < until:
                pass
            await asyncio.sleep(0)

    hogging = asyncio.create_task(hog())
    try:
        hits = [shop.surefoot.hit(f"user{n % 30}", "sms", "2/day") for n in range(90)]
        assert sum(map(bool, await asyncio.gather(*hits))) == 60
    finally:
        hogging.cancel()


async def test_a_saturated_event_loop_is_not_an_outage(start, store, warnings):
    shop = await start(**store, rate_limit_algorithm="sliding-window")
    await assert_exact_on_a_saturated_loop(shop)
    assert outages(warnings) == 0


async def test_a_saturated_event_loop_gets_the_time_to_reconnect(start, postgres_url, warnings):
    shop = await start(database=postgres_url)
    close_connections(postgres_url)
    await assert_exact_on_a_saturated_loop(shop)
    assert outages(warnings) == 0


@asynccontextmanager
async def relay(choose_port, delay=0):
    """Passes each new connection on to the port that is chosen then, after a delay."""
    relays = []

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def pass_on(reader, writer):
        relays.append(asyncio.current_task())
        with suppress(asyncio.CancelledError, ConnectionError), closing(writer):
            await asyncio.sleep(delay)
            far_reader, far_writer = await asyncio.open_connection(HOST, choose_port())
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server = await asyncio.start_server(pass_on, HOST, 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for each in relays:
            each.cancel()


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
async def test_the_first_requests_are_counted_where_connecting_is_slow(
    start, request, warnings, kind
):
    setting, fixture = {
        "redis": ("rate_limit_store", "redis_url"),
        "postgresql": ("database", "postgres_url"),
    }[kind]
    url = httpx.URL(request.getfixturevalue(fixture))
    async with relay(lambda: url.port, delay=0.5) as port:
        shop = await start(**{setting: str(url.copy_with(port=port))})
        burst = await asyncio.gather(*(shop.get("/me", "ana") for _ in range(10)))
    assert sum(answer.status_code == 200 for answer in burst) == 3
    assert outages(warnings) == 0


async def test_counting_resumes_where_connecting_is_slow(start, own_redis):
    async with relay(lambda: own_redis.port, delay=0.5) as port:
        shop = await start(rate_limit_store=f"redis://{HOST}:{port}")
        await asyncio.to_thread(own_redis.restart)
        await assert_counted_again(shop)
