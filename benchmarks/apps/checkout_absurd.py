"""The checkout as an Absurd task, in its fastest set-up that is still correct.

Absurd's workers poll for tasks, and its clients poll for results. Here neither has to: a request
spawns its task and then runs the oldest task in the queue, and results are handed over in memory.
Each write commits together with its checkpoint, on Absurd's own connection, because a write on
another connection could commit twice. No request is rate limited.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Annotated, Any

import psycopg
from absurd_sdk import AsyncAbsurd, AsyncTaskContext
from fastapi import FastAPI, Header
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine

from benchmarks.apps import checkout
from benchmarks.apps.checkout import Paid
from benchmarks.apps.shop import POOL_SIZE, CurrentUser, NewOrder

# Absurd's default. A request polls only if no other request has run its task by then.
POLL_SECONDS = 0.25

# The requests that wait for a result, by their task's idempotency key.
_waiting: dict[str, asyncio.Future[Paid]] = {}


class Worker:
    """An Absurd client, and the one connection that it shares with the steps' sessions."""

    def __init__(self, connection: AsyncConnection, driver: psycopg.AsyncConnection) -> None:
        self.connection, self.driver = connection, driver
        self.client = AsyncAbsurd(driver)
        self.client.register_task("place")(self._place)

    async def _place(self, basket: dict[str, Any], context: AsyncTaskContext) -> dict[str, int]:
        async def reserve(session: AsyncSession) -> int:
            return await checkout.reserve(basket["owner"], NewOrder(**basket["new"]), session)

        async def charge() -> dict[str, int]:
            return (await checkout.charge(order, str(context.task_id))).model_dump()

        async def confirm(session: AsyncSession) -> dict[str, int]:
            return (await checkout.confirm(paid, session)).model_dump()

        order = await self._write(context, "reserve", reserve)
        paid = Paid(**await context.step("charge", charge))
        result = await self._write(context, "confirm", confirm)
        # Every step has committed, so the request need not wait for the task's last update.
        if waiter := _waiting.pop(basket["key"], None):
            waiter.set_result(paid)
        return result

    async def _write(
        self, context: AsyncTaskContext, name: str, write: Callable[[AsyncSession], Awaitable[Any]]
    ) -> Any:
        async with AsyncSession(self.connection) as session, self.driver.transaction():
            return await context.step(name, lambda: write(session))


def create_app() -> FastAPI:
    idle: asyncio.Queue[Worker] = asyncio.Queue()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        url = make_url(os.environ["BENCH_DATABASE_URL"]).set(drivername="postgresql+psycopg")
        engine = create_async_engine(url, isolation_level="AUTOCOMMIT", poolclass=NullPool)
        async with AsyncExitStack() as stack:
            for _ in range(POOL_SIZE):
                connection = await stack.enter_async_context(engine.connect())
                driver = (await connection.get_raw_connection()).driver_connection
                idle.put_nowait(worker := Worker(connection, driver))
            await worker.client.create_queue()
            yield

    @asynccontextmanager
    async def borrow_client() -> AsyncIterator[AsyncAbsurd]:
        worker = await idle.get()
        try:
            yield worker.client
        finally:
            idle.put_nowait(worker)

    app = FastAPI(lifespan=lifespan)

    @app.post("/v1/checkouts", status_code=201)
    async def check_out(
        new: NewOrder, user: CurrentUser, idempotency_key: Annotated[str, Header()]
    ) -> Paid:
        # Absurd's keys have one namespace, in which users would get each other's results.
        key = f"{user.id}:{idempotency_key}"
        basket = {"key": key, "owner": user.id, "new": new.model_dump()}
        result = _waiting.setdefault(key, asyncio.Future())
        async with borrow_client() as client:
            task = await client.spawn("place", basket, idempotency_key=key)
            await client.work_batch()
        while True:
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.shield(result), POLL_SECONDS)
            # This request is a retry of a finished task, or its task is still in the queue.
            async with borrow_client() as client:
                stored = await client.fetch_task_result(task["task_id"])
                if stored.state == "completed":
                    _waiting.pop(key, None)
                    return Paid(**stored.result)
                if stored.state in ("failed", "cancelled"):
                    raise RuntimeError(f"The checkout ended as {stored.state}: {stored.failure}")
                await client.work_batch()

    return app
