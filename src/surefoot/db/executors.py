"""Running blocking database code from an event loop: in a greenlet, or in a thread."""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
from greenlet import getcurrent
from sqlalchemy.util import await_only, greenlet_spawn

from surefoot.core.blocking import is_blocking

T = TypeVar("T")

_IDLE = object()


class GreenletExecutor:
    """For an async driver. It uses its greenlets again, as CPython maps memory for each new one."""

    def __init__(self, size: int) -> None:
        self._size = size
        # A greenlet can only return to the one that made it.
        self._parent = getcurrent()
        self._idle: list[Coroutine[Any, Any, None]] = []

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Like `greenlet_spawn`: what the function awaits, the calling task waits for."""
        if getcurrent() is not self._parent:
            return await greenlet_spawn(function, *args)
        if self._idle:
            worker = self._idle.pop()
        else:
            (worker := greenlet_spawn(_work)).send(None)
        call = _Call(function, args, self._parent.gr_context)
        awaited = worker.send(call)
        while awaited is not _IDLE:
            try:
                await _suspend(awaited)
            except BaseException as interruption:
                awaited = worker.throw(interruption)
            else:
                awaited = worker.send(None)
        if len(self._idle) < self._size:
            self._idle.append(worker)
        else:
            worker.close()
        try:
            if call.error is not None:
                raise call.error
            return call.result  # type: ignore[no-any-return]
        finally:
            # The idle greenlet still has the call, and must keep nothing of the request alive.
            vars(call).clear()

    def close(self) -> None:
        """Here, as no other thread could end them."""
        self._size = 0
        while self._idle:
            self._idle.pop().close()


@dataclass
class _Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    context: Context | None
    result: Any = None
    error: BaseException | None = None


def _work() -> None:
    while True:
        call: _Call = await_only(_suspend(_IDLE))
        getcurrent().gr_context = call.context
        try:
            call.result = call.function(*call.args)
        except BaseException as error:
            call.error = error
        getcurrent().gr_context = None


@types.coroutine
def _suspend(value: object) -> Generator[object, Any, Any]:
    return (yield value)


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

    def close(self) -> None:
        """The threads serve every event loop of the process."""


def _end_of(job: Future[Any]) -> asyncio.Future[None]:
    """Unlike with `asyncio.wrap_future`, cancelling this leaves the job alone."""
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def wake() -> None:
        if not ended.done():
            ended.set_result(None)

    job.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(wake))
    return ended
