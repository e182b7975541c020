"""`run_once` and `run_once_sync`, beside the same function in a plain session."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import uvloop
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from benchmarks.apps.database import engine_options
from benchmarks.apps.shop import Order
from benchmarks.deployment import Deployment
from benchmarks.features.pairs import Pair, document, timed
from surefoot import Surefoot


async def record(payload: dict[str, Any], session: AsyncSession) -> int:
    session.add(order := Order(owner=0, title="message", quantity=len(payload["lines"])))
    await session.flush()
    return order.id


def record_sync(payload: dict[str, Any], session: Session) -> int:
    session.add(order := Order(owner=0, title="message", quantity=len(payload["lines"])))
    session.flush()
    return order.id


def pairs(deployment: Deployment) -> Iterator[Pair]:
    url = deployment.env["BENCH_DATABASE_URL"]
    engine = create_async_engine(**engine_options(url, "asyncpg", "aiosqlite"))
    sync_engine = create_engine(**engine_options(url, "psycopg", "pysqlite"))

    async def plain(payload: object) -> None:
        async with AsyncSession(engine) as session, session.begin():
            await record(payload, session)

    def plain_sync(payload: object) -> None:
        with Session(sync_engine) as session, session.begin():
            record_sync(payload, session)

    def once(run: Callable[..., Any], function: Callable[..., Any], payload: object) -> Any:
        key = str(uuid.uuid4())
        return run(function, principal="queue", use_case="record", key=key, payload=payload)

    async def seconds_of(work: Callable[[], Awaitable[object]]) -> float:
        started = time.perf_counter()
        await work()
        return time.perf_counter() - started

    with (
        closing(Surefoot(url, commit_on_success=True)) as surefoot,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        for lines, size in {1: "1 line", 1000: "1,000 lines"}.items():
            payload = document(lines)
            works = partial(plain, payload), partial(once, surefoot.run_once, record, payload)
            samples = [lambda work=work: runner.run(seconds_of(work)) for work in works]
            yield Pair("run_once", size, "async", *samples, ("orders", 1))
            ours = timed(partial(once, surefoot.run_once_sync, record_sync, payload))
            yield Pair(
                "run_once", size, "def", timed(partial(plain_sync, payload)), ours, ("orders", 1)
            )
        runner.run(surefoot.aclose())
        runner.run(engine.dispose())
    sync_engine.dispose()
