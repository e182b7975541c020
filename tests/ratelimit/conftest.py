import asyncio
import logging
import sqlite3
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from types import SimpleNamespace

import httpx
import psycopg
import pytest
from fastapi import Depends, Response
from redis import Redis

from tests.ratelimit.shop import DAY, make_app
from tests.support.parts import service_of

PUBLIC = "203.0.113.7"


class Shop:
    """A running app, and its clients."""

    def __init__(self, app):
        self.app, self.calls, self.surefoot = app, app.state.calls, app.state.surefoot
        self.clock = service_of(self.app).clock

    async def get(
        self, path="/me", token=None, *, method="GET", peer=PUBLIC, port=50000, headers=(), **more
    ):
        headers = httpx.Headers(headers)
        if token:
            headers["authorization"] = f"Bearer {token}"
        transport = httpx.ASGITransport(self.app, raise_app_exceptions=False, client=(peer, port))
        request = httpx.Request(method, f"http://shop{path}", headers=headers, **more)
        response = await transport.handle_async_request(request)
        await response.aread()
        return response

    async def order(self, key, token="ana"):
        headers = {"idempotency-key": key}
        return await self.get("/orders", token, method="POST", headers=headers, json={})

    async def statuses(self, times, *args, **kwargs):
        return [(await self.get(*args, **kwargs)).status_code for _ in range(times)]

    async def remaining(self, *args, **kwargs):
        return int((await self.get(*args, **kwargs)).headers["x-ratelimit-remaining"])

    async def used(self, caller):
        return {usage.name: usage.used for usage in await self.surefoot.usage(caller)}

    async def until_counted(self):
        async with asyncio.timeout(20):
            while "x-ratelimit-limit" not in (await self.get("/me", "probe")).headers:
                await asyncio.sleep(0.05)

    def wait(self, seconds):
        self.clock.skew_ms += round(float(seconds) * 1000)

    def counter_names(self):
        settings = service_of(self.app).settings
        if url := settings.rate_limit_store:
            with Redis.from_url(url, decode_responses=True) as client:
                return client.keys()
        if settings.database_url.startswith("sqlite"):
            path = settings.database_url.removeprefix("sqlite:///")
            with closing(sqlite3.connect(f"{path}-surefoot")) as side:
                return [name for (name,) in side.execute("SELECT name FROM surefoot_counters")]
        with psycopg.connect(settings.database_url) as connection:
            return [name for (name,) in connection.execute("SELECT name FROM surefoot.counters")]

    def lose_counters(self):
        settings = service_of(self.app).settings
        if url := settings.rate_limit_store:
            with Redis.from_url(url) as client:
                client.flushdb()
        elif settings.database_url.startswith("sqlite"):
            path = settings.database_url.removeprefix("sqlite:///")
            with closing(sqlite3.connect(f"{path}-surefoot")) as side, side:
                side.execute("DELETE FROM surefoot_counters")
        else:
            with psycopg.connect(settings.database_url) as connection:
                connection.execute("TRUNCATE surefoot.counters, surefoot.durable_counters")

    def add(self, path, *policies, handler=None, signed_in=True):
        """Another route, whose plain handler answers with the `status` that the query asks for."""

        async def plain(status: int = 200):
            self.calls[path] += 1
            return Response(status_code=status)

        dependencies = [Depends(self.app.state.user)] * signed_in + [*policies]
        self.app.add_api_route(path, handler or plain, dependencies=dependencies)


@asynccontextmanager
async def lifespan(app):
    to_app, from_app = asyncio.Queue(), asyncio.Queue()
    task = asyncio.create_task(app({"type": "lifespan", "state": {}}, to_app.get, from_app.put))
    await to_app.put({"type": "lifespan.startup"})
    if (await from_app.get())["type"] == "lifespan.startup.failed":
        await task
    try:
        yield
    finally:
        await to_app.put({"type": "lifespan.shutdown"})
        await task


@pytest.fixture
def midnight(monkeypatch):
    """Time stands at the start of a day, and moves only by `Shop.wait`."""
    start = time.time() // DAY * DAY
    monkeypatch.setattr("surefoot.core.clock.time", SimpleNamespace(time=lambda: start))
    return start


@pytest.fixture
def patient(monkeypatch):
    """A loaded test machine can stall a healthy store for longer than a request would wait."""
    monkeypatch.setenv("APP_RATE_LIMIT_TIMEOUT", "20s")


@pytest.fixture
async def start(sqlite_url, midnight):
    async with AsyncExitStack() as stack:

        async def start(**settings):
            app = make_app(**{"database": sqlite_url, "rate_limit": "3/hour", **settings})
            await stack.enter_async_context(lifespan(app))
            return Shop(app)

        yield start


@pytest.fixture(scope="session")
def shared_databases():
    return {}


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer", "redis"])
def store(request, sqlite_url, shared_databases):
    """The settings that choose an empty store."""
    if request.param == "sqlite":
        return {"database": sqlite_url}
    if request.param == "redis":
        return {"database": sqlite_url, "rate_limit_store": request.getfixturevalue("redis_url")}
    if request.param not in shared_databases:
        server = request.getfixturevalue(request.param)
        shared_databases[request.param] = server.create_database()
    with psycopg.connect(shared_databases[request.param]) as connection:
        if connection.execute("SELECT to_regclass('surefoot.counters')").fetchone()[0]:
            tables = ("counters", "durable_counters", "idempotency_keys", "claims")
            connection.execute("TRUNCATE " + ", ".join(f"surefoot.{name}" for name in tables))
    return {"database": shared_databases[request.param]}


@pytest.fixture(params=["fixed-window", "sliding-window"])
def algorithm(request):
    return request.param


@pytest.fixture
async def shop(start, store, algorithm, patient):
    """Three requests an hour, on every store with every algorithm."""
    return await start(**store, rate_limit_algorithm=algorithm)


@pytest.fixture
async def roomy(start, store, patient):
    """On every store, with a limit of the service's own that is out of the way."""
    return await start(**store, rate_limit="1000/hour")


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.DEBUG, "surefoot")
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
