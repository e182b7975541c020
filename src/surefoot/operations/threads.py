"""The two places where a blocking function of the app's can run."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from surefoot.operations.stops import Stopped

T = TypeVar("T")
Submit = Callable[[Callable[[], Any]], Future[Any]]


def in_thread(function: Callable[[], Any]) -> Future[Any]:
    """A daemon, unlike an executor's thread, lets the process exit while it runs."""
    future, run = _prepare(function)
    threading.Thread(target=run, name="surefoot-operation", daemon=True).start()
    return future


class WaitingThread:
    """A thread that waits for the event loop, and meanwhile runs blocking functions for it.

    So they see its thread-locals, and a signal such as Celery's time limit reaches them.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future, run = _prepare(function)
        self._calls.put(run)
        return future

    def wait(self, work: Future[T], on_signal: Callable[[], object] = lambda: None) -> T:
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


def _prepare(function: Callable[[], Any]) -> tuple[Future[Any], Callable[[], None]]:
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
