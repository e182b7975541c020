"""One call of an operation's function, in a transaction that only the library commits."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from sqlalchemy import event

from surefoot.db.joined import JoinedScope
from surefoot.operations.context import OperationContext, Stopped
from surefoot.operations.definitions import Operation

# How long a function has to stop at shutdown before it is left behind.
_GRACE = 3.0


class Call:
    def __init__(self, operation: Operation, context: OperationContext, scope: JoinedScope) -> None:
        self._operation, self._context, self._scope = operation, context, scope
        self._task: asyncio.Task[Any] | None = None
        self._thread: Future[Any] | None = None

    async def run(self, input: Any) -> Any:
        context, scope = self._context, self._scope
        context.check_cancelled()
        arguments = self._operation.arguments(input, session=scope.session, context=context)
        running: asyncio.Future[Any]
        if self._operation.is_async:
            running = self._task = asyncio.create_task(self._await(arguments))
        else:
            # A thread cannot be interrupted, so it stops when it next uses its session.
            for moment in ("do_orm_execute", "before_flush"):
                event.listen(scope.sync_session, moment, lambda *_: context.check_cancelled())
            self._thread = in_thread(self._operation.function, **arguments)
            running = asyncio.wrap_future(self._thread)
        # After a stop nobody asks how it ended, and asyncio would log that.
        running.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            self.stop()
            await asyncio.wait([running], timeout=_GRACE)
            raise
        context.check_cancelled()
        if running.cancelled():
            raise RuntimeError("The function was cancelled from within.")
        return running.result()

    def stop(self) -> None:
        self._context._must_stop = True
        if self._task is not None:
            self._task.cancel()

    async def close(self) -> None:
        if self._thread is None or self._thread.done():
            return await self._scope.close()
        # The session is still the thread's, and the event loop may be gone by the time it ends.
        closer = threading.Thread(target=lambda: asyncio.run(self._scope.close()), daemon=True)
        return self._thread.add_done_callback(lambda _: closer.start())

    async def _await(self, arguments: dict[str, Any]) -> Any:
        try:
            return await self._operation.function(**arguments)
        except SystemExit as error:
            raise RuntimeError("The function tried to exit.") from error


def raise_if_cancelling() -> None:
    """A driver that is interrupted may raise an error of its own in place of the cancellation."""
    if (task := asyncio.current_task()) is not None and task.cancelling():
        raise asyncio.CancelledError


def in_thread(function: Callable[..., Any], /, **arguments: Any) -> Future[Any]:
    """A daemon, unlike an executor's thread, lets the process exit while it runs."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(**arguments))
        except BaseException as error:
            if not isinstance(error, Exception | Stopped) or isinstance(error, StopIteration):
                cause, error = error, RuntimeError(f"The function raised {type(error).__name__}.")
                error.__cause__ = cause
            future.set_exception(error)

    in_context = contextvars.copy_context().run
    threading.Thread(target=in_context, args=[run], name="surefoot-operation", daemon=True).start()
    return future
