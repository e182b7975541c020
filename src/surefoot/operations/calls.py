"""One call of an operation's function or of a step, in a task or a thread of its own."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from surefoot.db.joined import JoinedScope
from surefoot.operations.stops import Control, Paused, Stopped
from surefoot.operations.threads import Submit

# How long a function that is interrupted has to clean up before it is left behind.
CLEAN_UP_TIME = 1.0


class Call:
    """A call that can be stopped or left behind. It closes `scope`, which holds its session."""

    def __init__(self, scope: JoinedScope | None, control: Control, submit: Submit) -> None:
        self.scope = scope
        # The function runs in this context, so the variables that it sets can be read here.
        self.context = contextvars.Context()
        self._control = control
        self._submit = submit
        self._task: asyncio.Task[Any] | None = None
        self._thread: Future[Any] | None = None
        self._is_closed = False

    @property
    def is_left_behind(self) -> bool:
        running = self._task or self._thread
        return running is not None and not running.done()

    async def run(self, function: Callable[[], Any], timeout: float | None = None) -> Any:
        if not (self._task or self._thread):
            self.context = contextvars.copy_context()
        running = self._begin(function)
        try:
            await asyncio.wait([running], timeout=timeout)
        except asyncio.CancelledError:
            self._control.stop(Paused(0))
            await self._leave(running, CLEAN_UP_TIME)
            raise
        if not running.done():
            await self._leave(running, CLEAN_UP_TIME if self._task else 0)
            raise TimeoutError(f"It took longer than {timeout:g}s.")
        if running.cancelled():
            raise RuntimeError("The function was cancelled from within.")
        if inspect.iscoroutine(result := running.result()):
            # The function was a plain decorator, or an object, around an async one.
            return await self.run(partial(_without_exit, lambda: result), timeout)
        return result

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
        elif self.scope is not None:
            # A thread cannot be interrupted, so it stops when it next uses its session.
            self.scope.interruption = Stopped

    async def close(self) -> None:
        if (scope := self.scope) is None or self._is_closed:
            return
        self._is_closed = True
        if self._thread is None or self._thread.done():
            await scope.close()
            return
        # The thread still has the session, and the event loop may be gone when the thread ends.
        scope.abandon()
        closer = threading.Thread(target=lambda: asyncio.run(scope.close()), daemon=True)
        self._thread.add_done_callback(lambda _: closer.start())

    def _begin(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        if inspect.iscoroutinefunction(function):
            self._task = asyncio.create_task(_without_exit(function), context=self.context)
            return self._task
        self._thread = self._submit(partial(self.context.run, function))
        return asyncio.wrap_future(self._thread)

    async def _leave(self, running: asyncio.Future[Any], patience: float) -> None:
        self.stop()
        # Retrieve the exception, or asyncio would log that nobody did.
        running.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        await asyncio.wait([running], timeout=patience)


def raise_if_cancelling() -> None:
    """Raise this task's cancellation, which a driver may have replaced with its own error."""
    if (task := asyncio.current_task()) is not None and task.cancelling():
        raise asyncio.CancelledError


async def _without_exit(function: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await function()
    except SystemExit as error:
        raise RuntimeError("The function tried to exit.") from error
