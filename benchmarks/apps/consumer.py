"""A queue consumer with no HTTP: `consumer {bare,protected} {async,sync} SECONDS` prints JSON."""

import asyncio
import json
import os
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from benchmarks.apps import database
from benchmarks.apps.shop import Order

CONCURRENT_TASKS = 16
WARM_UP_SECONDS = 1
LEAVES_COMMIT = os.environ.get("BENCH_COMMIT") == "surefoot"
PAYLOAD = {"title": "A dozen pencils", "quantity": 12}


async def handle(payload: dict[str, Any], session: AsyncSession) -> dict[str, int]:
    session.add(order := Order(owner=0, **payload))
    await (session.flush() if LEAVES_COMMIT else session.commit())
    return {"id": order.id}


def handle_sync(payload: dict[str, Any], session: Session) -> dict[str, int]:
    session.add(order := Order(owner=0, **payload))
    session.flush() if LEAVES_COMMIT else session.commit()
    return {"id": order.id}


def bare() -> tuple[Callable[[], Awaitable[object]], Callable[[], object]]:
    async def consume() -> object:
        async with database.sessions()() as session:
            return await handle(PAYLOAD, session)

    def consume_sync() -> object:
        with database.sync_sessions()() as session:
            return handle_sync(PAYLOAD, session)

    return consume, consume_sync


def protected() -> tuple[Callable[[], Awaitable[object]], Callable[[], object]]:
    from benchmarks.apps.protected import create_surefoot

    surefoot = create_surefoot()
    message = {"principal": "queue", "use_case": "create-order", "payload": PAYLOAD}
    message["commit_on_success"] = LEAVES_COMMIT
    return (
        lambda: surefoot.run_once(handle, key=str(uuid.uuid4()), **message),
        lambda: surefoot.run_once_sync(handle_sync, key=str(uuid.uuid4()), **message),
    )


def repeat_sync(consume: Callable[[], object], seconds: float) -> int:
    deadline, calls = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        consume()
        calls += 1
    return calls


async def repeat(consume: Callable[[], Awaitable[object]], seconds: float) -> int:
    async def task() -> int:
        deadline, calls = time.monotonic() + seconds, 0
        while time.monotonic() < deadline:
            await consume()
            calls += 1
        return calls

    return sum(await asyncio.gather(*(task() for _ in range(CONCURRENT_TASKS))))


def main(app: str, style: str, seconds: str) -> None:
    consume, consume_sync = {"bare": bare, "protected": protected}[app]()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:

        def run(seconds: float) -> int:
            if style == "sync":
                return repeat_sync(consume_sync, seconds)
            return runner.run(repeat(consume, seconds))

        warm_up_calls = run(WARM_UP_SECONDS)
        started, cpu_before = time.monotonic(), time.process_time()
        calls = run(float(seconds))
        elapsed, cpu = time.monotonic() - started, time.process_time() - cpu_before
    print(json.dumps({"calls": calls, "rows": calls + warm_up_calls, "s": elapsed, "cpu_s": cpu}))


if __name__ == "__main__":
    main(*sys.argv[1:])
