"""One call of an operation's function or of a step, and what its exception means."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from surefoot.core.errors import ApiError, Failure, Registry, from_status
from surefoot.core.logs import log_refusal, log_unhandled
from surefoot.db.faults import explain
from surefoot.db.joined import JoinedScope
from surefoot.operations.stops import Control, Paused, Stopped
from surefoot.operations.threads import Submit

_CANCELLED_FROM_WITHIN = "The function was cancelled from within."


class Call:
    """`scope` has the function's session, if it takes one, and is closed with the call."""

    def __init__(self, scope: JoinedScope | None, control: Control, submit: Submit) -> None:
        self.scope = scope
        self._control = control
        self._submit = submit
        self._task: asyncio.Task[Any] | None = None
        self._thread: Future[Any] | None = None

    @property
    def is_over(self) -> bool:
        running = self._task or self._thread
        return running is not None and running.done()

    async def run(self, function: Callable[[], Any], timeout: float | None = None) -> Any:
        """Call it in a task or a thread of its own, which can be stopped or left behind."""
        running = self._begin(function)
        try:
            await asyncio.wait([running], timeout=timeout)
        except asyncio.CancelledError:
            self._control.stop(Paused(0))
            await self._leave(running, self._control.grace_left())
            raise
        if not running.done():
            await self._leave(running, 1 if self._task else 0)
            raise TimeoutError(f"It took longer than {timeout:g}s.")
        if running.cancelled():
            raise RuntimeError(_CANCELLED_FROM_WITHIN)
        if inspect.iscoroutine(result := running.result()):
            # A plain function that wraps an async one.
            return await self.run(partial(_without_exit, lambda: result), timeout)
        return result

    async def run_here(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """Await it in this task, which must be one that only the end of the run cancels."""
        task: Any = asyncio.current_task()
        try:
            return await _without_exit(function)
        except asyncio.CancelledError:
            if task.cancelling():
                self._control.stop(Stopped())
            raise RuntimeError(_CANCELLED_FROM_WITHIN) from None
        finally:
            # Before Python 3.13, a TaskGroup that fails leaves its task marked as cancelling.
            while self._control.reason is None and task.uncancel():
                pass
            raise_if_cancelling()

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
        elif self.scope is not None:
            # A thread cannot be interrupted, so it stops when it next uses its session.
            self.scope.interruption = Stopped

    async def close(self) -> None:
        if (scope := self.scope) is None:
            return
        if self._thread is None or self._thread.done():
            await scope.close()
        else:
            # The session is still the thread's, and the event loop may be gone when it ends.
            closer = threading.Thread(target=lambda: asyncio.run(scope.close()), daemon=True)
            self._thread.add_done_callback(lambda _: closer.start())

    def _begin(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        if inspect.iscoroutinefunction(function):
            self._task = asyncio.create_task(_without_exit(function))
            return self._task
        self._thread = self._submit(function)
        return asyncio.wrap_future(self._thread)

    async def _leave(self, running: asyncio.Future[Any], patience: float) -> None:
        self.stop()
        # Nobody asks how it ended, and asyncio would log that.
        running.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        await asyncio.wait([running], timeout=patience)


def raise_if_cancelling() -> None:
    """A driver that is interrupted may raise an error of its own in place of the cancellation."""
    if (task := asyncio.current_task()) is not None and task.cancelling():
        raise asyncio.CancelledError


def as_raised_on_purpose(error: Any) -> ApiError | None:
    """Helpers that handlers share raise `HTTPException`, known by name as a worker loads none."""
    if isinstance(error, ApiError):
        return error
    if any(kind.__module__ == "starlette.exceptions" for kind in type(error).__mro__) and (
        getattr(error, "status_code", 0) >= 400
    ):
        return from_status(error.status_code, error.detail, error.headers)
    return None


def report(error: BaseException, errors: Registry, doing: str) -> Failure:
    """Log a function's exception, and give what the client is told of it."""
    # A TaskGroup wraps the failure of its task.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    known = as_raised_on_purpose(error) or explain(error)
    # Only a batch's own ending has this code. From a function, it is a fault.
    if known is None or known.code == "BATCH_PARTIAL_FAILURE":
        log_unhandled(error, doing)
        return errors.resolve(ApiError("INTERNAL_ERROR"))
    log_refusal(known, errors.entry(known), doing)
    return errors.resolve(known)


async def _without_exit(function: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await function()
    except SystemExit as error:
        raise RuntimeError("The function tried to exit.") from error
