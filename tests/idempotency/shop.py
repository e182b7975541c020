"""A small service whose handlers are written once, as blocking code, and served either way."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPBearer
from sqlalchemy import (
    ForeignKey,
    NullPool,
    QueuePool,
    create_engine,
    insert,
    inspect,
    make_url,
    select,
    text,
)
from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker
from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from surefoot import Caller, Surefoot
from surefoot.db.sql import Sql
from tests.support.parts import runtime_of, service_of

PATIENCE = 30


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str]
    reference: Mapped[str | None] = mapped_column(unique=True)
    parent: Mapped[int | None] = mapped_column(
        ForeignKey("orders.id", deferrable=True, initially="DEFERRED")
    )


async def current_user(credentials: Annotated[object, Depends(HTTPBearer())]):
    """A token reads `[tenant/]name[.nonce]`."""
    tenant, _, name = credentials.credentials.partition(".")[0].rpartition("/")
    if credentials.credentials.endswith(".expired"):
        raise HTTPException(401)
    return Caller(name, tenant or None)


User = Annotated[Caller, Depends(current_user)]


def headers(key="k", token="ana"):
    named = {"idempotency-key": key, "authorization": token and f"Bearer {token}"}
    return {name: value for name, value in named.items() if value is not None}


def create(session, title="a", **columns):
    session.add(order := Order(title=title, **columns))
    session.commit()
    return {"id": order.id}


def write(session, title, **columns):
    session.execute(insert(Order).values(title=title, **columns))


def fail(error):
    raise error


def pause(seconds):
    await_only(asyncio.sleep(seconds)) if in_greenlet() else time.sleep(seconds)


def code(response):
    body = response.json()
    return response.status_code, body.get("error", body).get("code")


def replayed(response):
    return response.headers.get("idempotent-replayed") == "true"


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.005)


class Gate:
    """Stops the first handler that reaches it, in a thread or on the loop, until it is opened."""

    def __init__(self):
        self.arrivals = 0
        self._open = threading.Event()

    def stop(self):
        self.arrivals += 1
        if self.arrivals == 1 and in_greenlet():
            await_only(until(self._open.is_set))
        elif self.arrivals == 1:
            assert self._open.wait(PATIENCE)

    async def reached(self):
        await until(lambda: self.arrivals)

    def open(self):
        self._open.set()

    async def cancel(self, request):
        """Cancel a request that is stopped here, then let its handler go on until the request ends.

        Some releases of the libraries end the request only once its thread has, hence the time-out.
        """
        await self.reached()
        request.cancel()
        await asyncio.wait([request], timeout=1)
        self.open()
        await until(request.done)


class Shop:
    def __init__(self, database, is_async, **options):
        options = {
            "authenticate": current_user,
            "rate_limit_enabled": False,
            **options,
        }
        self.surefoot = Surefoot(database, **options)
        self.app = FastAPI()
        self.is_async = is_async
        self.session = self.surefoot.session if is_async else self.surefoot.sync_session
        if options["authenticate"]:
            self.surefoot.install(self.app)
        self.runs = 0
        self.client = httpx.AsyncClient(
            transport=httpx.ASGITransport(self.app, raise_app_exceptions=False),
            base_url="http://shop",
        )

    def using_session(self, work, session=None):
        """A handler or dependency that calls `work(session)`."""
        marker = Depends(session or self.session)

        async def on_the_loop(session=marker):
            return await session.run_sync(work)

        def in_a_thread(session=marker):
            return work(session)

        return on_the_loop if self.is_async else in_a_thread

    def route(self, work=create, *dependencies, path="/orders", session=None, **options):
        def counted(session):
            self.runs += 1
            return work(session)

        self.add(self.using_session(counted, session), *dependencies, path=path, **options)

    def leased_route(self, work=create, *dependencies, **options):
        """The handler has a session of its own."""

        def handler():
            self.runs += 1
            with self.surefoot.open_sync_session() as session:
                return work(session)

        async def async_handler():
            self.runs += 1
            async with self.surefoot.open_session() as session:
                return await session.run_sync(work)

        self.add(async_handler if self.is_async else handler, *dependencies, **options)

    def add(self, handler, *dependencies, path="/orders", **options):
        options = {"methods": ["POST"], "status_code": 201, **options}
        guards = [Depends(current_user), *dependencies]
        self.app.add_api_route(path, handler, dependencies=guards, **options)

    async def post(self, key="k", token="ana", path="/orders", method="POST", **request):
        request["headers"] = {**headers(key, token), **request.get("headers", {})}
        return await self.client.request(method, path, **request)

    def start(self, *arguments, **request):
        return asyncio.create_task(self.post(*arguments, **request))

    def titles(self):
        with self.surefoot.engine.connect() as connection:
            return connection.scalars(select(Order.title).order_by(Order.id)).all()

    def query(self, statement):
        """`{own}` prefixes a table of the library's."""
        engine = self.surefoot.engine
        own = "surefoot_" if engine.name == "sqlite" else "surefoot."
        with engine.begin() as connection:
            result = connection.execute(text(statement.format(own=own)))
            return result.all() if result.returns_rows else None

    def records(self):
        return self.query("SELECT * FROM {own}idempotency_keys")

    async def claims(self, statement="SELECT owner, may_rerun, committed FROM {own}claims"):
        """On SQLite they are in the side file, so this goes through the service."""
        runner = (await runtime_of(self.app)).pools.claims
        return await runner.transact(lambda connection: connection.run(Sql(statement)))

    def advance(self, seconds):
        service_of(self.app).clock.skew_ms += int(seconds * 1000)

    async def leaks(self):
        """Whatever is still held although no request runs."""
        runtime = await runtime_of(self.app)
        held = {"keys": len(runtime.keys.running), "tokens": len(runtime.worker.live)}
        for number, runner in enumerate(runtime.pools.runners()):
            if isinstance(runner.engine.pool, QueuePool):
                held[f"connections of {number}"] = runner.engine.pool.checkedout() - len(
                    runner.kept
                )
            held[f"slots of {number}"] = runner.slots.in_use
            held[f"writer of {number}"] = runner.writer and runner.writer.in_use
        held["threads"] = runtime.pools.threads.in_use
        return {name: count for name, count in held.items() if count}


def empty(engine):
    """Cheaper than a new database for each test."""
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(text("DELETE FROM orders"))
        if engine.name != "sqlite" and inspect(engine).has_schema("surefoot"):
            connection.execute(text("DELETE FROM surefoot.idempotency_keys"))
            connection.execute(text("DELETE FROM surefoot.claims"))
            connection.execute(text("DELETE FROM surefoot.aliases"))


@asynccontextmanager
async def opened(database, is_async, keep_rows=False, **options):
    """A shop on empty tables. Leaving it proves that nothing has leaked."""
    shop = Shop(database, is_async, **options)
    Base.metadata.create_all(shop.surefoot.engine) if keep_rows else empty(shop.surefoot.engine)
    try:
        yield shop
        # The runner of operations takes a connection now and then; a leak stays.
        for _ in range(500):
            if not (leaks := await shop.leaks()):
                break
            await asyncio.sleep(0.01)
        assert leaks == {}
    finally:
        await shop.surefoot.aclose()
        shop.surefoot.close()


def giving(maker):
    """The `get_db` dependency of an app that makes its own sessions."""

    async def get_async_db():
        async with maker() as session:
            yield session

    def get_db():
        with maker() as session:
            yield session

    return get_async_db if isinstance(maker, async_sessionmaker) else get_db


def engine_for(url, is_async, **options):
    """An engine as an app would make it. It pools nothing, so it needs no closing."""
    address = make_url(url)
    drivers = {"sqlite": ("pysqlite", "aiosqlite"), "postgresql": ("psycopg", "asyncpg")}
    address = address.set(
        drivername=f"{address.drivername}+{drivers[address.drivername][is_async]}"
    )
    make = create_async_engine if is_async else create_engine
    return make(address, **{"poolclass": NullPool, **options})


def sessions_of(engine, **options):
    maker = async_sessionmaker if isinstance(engine, AsyncEngine) else sessionmaker
    return maker(engine, expire_on_commit=False, **options)
