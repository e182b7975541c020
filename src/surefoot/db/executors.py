"""Running blocking database code from an event loop: in a greenlet, or in a thread."""

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import greenlet
from sqlalchemy.util import await_only, greenlet_spawn

from surefoot.core.blocking import is_blocking

T = TypeVar("T")

_MOST_IDLE = 32
_IDLE = object()


class _Workers(threading.local):
    """The thread's, not a pool's: a greenlet that the collector ends would interrupt another."""

    def __init__(self) -> None:
        self.idle: list[Coroutine[Any, Any, None]] = []


_workers = _Workers()


@types.coroutine
def run_in_greenlet(function: Callable[..., T], *args: Any) -> Generator[Any, None, T]:
    """`greenlet_spawn`, but greenlets are used again, as CPython maps memory for each new one.

    A worker is a `greenlet_spawn` that never ends. It is sent a call, yields each future that the
    call waits for, which this task then waits for in its place, and yields `_IDLE` when it is done.
    """
    caller, idle = greenlet.getcurrent(), _workers.idle
    # A worker returns to the greenlet that made it, so only the thread's first has any.
    if caller.parent is not None:
        return (yield from greenlet_spawn(function, *args).__await__())
    if idle:
        worker = idle.pop()
    else:
        (worker := _worker()).send(None)
    call = _Call(function, args, caller.gr_context)
    awaited = worker.send(call)
    while awaited is not _IDLE:
        try:
            yield awaited
        except BaseException as interruption:
            awaited = worker.throw(interruption)
        else:
            awaited = worker.send(None)
    if len(idle) < _MOST_IDLE:
        idle.append(worker)
    else:
        worker.close()
    try:
        if call.error is not None:
            raise call.error
        return call.result  # type: ignore[no-any-return]
    finally:
        # The worker must not keep the request alive, nor a traceback the worker.
        del call.function, call.args, call.context, call.result, call.error
        del worker


@dataclass(slots=True)
class _Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    context: Context | None
    result: Any = None
    error: BaseException | None = None


async def _worker() -> None:
    # When the process exits, the main thread closes a daemon thread's workers, and cannot.
    with suppress(greenlet.error):
        await greenlet_spawn(_work)


def _work() -> None:
    while True:
        call: _Call = await_only(_next_call())
        greenlet.getcurrent().gr_context = call.context
        try:
            call.result = call.function(*call.args)
        except BaseException as error:
            call.error = error
        greenlet.getcurrent().gr_context = None


@types.coroutine
def _next_call() -> Generator[object, _Call, _Call]:
    return (yield _IDLE)


class ThreadExecutor:
    """For a blocking driver. A caller that has no event loop runs the function itself."""

    def __init__(self, size: int) -> None:
        self._threads = ThreadPoolExecutor(size, "surefoot")

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        if is_blocking():
            return function(*args)
        job = self._threads.submit(copy_context().run, function, *args)
        try:
            await _end_of(job)
        finally:
            # A thread runs on when its task is cancelled, and any clean-up must come after it.
            while not job.done():
                with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
                    await _end_of(job)
        return job.result()


def _end_of(job: Future[Any]) -> asyncio.Future[None]:
    """Unlike with `asyncio.wrap_future`, cancelling this leaves the job alone."""
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def wake() -> None:
        if not ended.done():
            ended.set_result(None)

    job.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(wake))
    return ended
