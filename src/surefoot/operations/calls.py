"""Calling the app's code: an async function in a task of its own, and a `def` one in a thread."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from surefoot.db.joined import JoinedScope
from surefoot.operations.stops import Control, Paused, Stopped

T = TypeVar("T")
# Runs a blocking function in some thread: `in_thread`, or `WaitingThread.submit`.
Submit = Callable[[Callable[[], Any]], Future[Any]]

# The seconds that an interrupted function gets to clean up, before the run goes on without it.
CLEAN_UP_TIME = 1.0


class Call:
    """One call of an operation's function or of a step. `scope` holds its session, if it has one.

    A call that times out or is interrupted is asked to stop. If it does not, it is left behind:
    nobody waits for it, and its session can commit nothing.
    """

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
            raise RuntimeError("The function raised CancelledError, or its task was cancelled.")
        if inspect.iscoroutine(result := running.result()):
            # The function was a `def` wrapper around an async one, whose coroutine is yet to run.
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


def in_thread(function: Callable[[], Any]) -> Future[Any]:
    """Run a function in a new daemon thread. An executor's thread would delay the exit."""
    future, run = _prepare(function)
    threading.Thread(target=run, name="surefoot-operation", daemon=True).start()
    return future


class WaitingThread:
    """A thread that waits for the event loop, and meanwhile runs blocking functions for it.

    Those functions then see this thread's thread-locals, and a signal such as Celery's time limit
    reaches them.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future, run = _prepare(function)
        self._calls.put(run)
        return future

    def wait(self, work: Future[T], on_signal: Callable[[], object] = lambda: None) -> T:
        """Run the submitted functions until `work` is done, and return its result."""
        work.add_done_callback(lambda _: self._calls.put(None))
        try:
            self._serve(work)
        except BaseException:
            on_signal()
            self._serve(work)
            raise
        return work.result()

    def _serve(self, work: Future[Any]) -> None:
        while not work.done() and (run := self._calls.get()):
            run()


def raise_if_cancelling() -> None:
    """Raise this task's cancellation, which a driver may have replaced with its own error."""
    if (task := asyncio.current_task()) is not None and task.cancelling():
        raise asyncio.CancelledError


async def _without_exit(function: Callable[[], Awaitable[Any]]) -> Any:
    """Turn `sys.exit()` into an error, because in a task it would stop the event loop."""
    try:
        return await function()
    except SystemExit as error:
        raise RuntimeError("The function tried to exit.") from error


def _prepare(function: Callable[[], Any]) -> tuple[Future[Any], Callable[[], None]]:
    """Return a future, and a callable that runs the function and puts its outcome there."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            if not isinstance(error, Exception | Stopped) or isinstance(error, StopIteration):
                cause, error = error, RuntimeError(f"The function raised {type(error).__name__}.")
                error.__cause__ = cause
            future.set_exception(error)

    return future, partial(contextvars.copy_context().run, run)
