"""One engine, and the way to run code on it from an event loop.

Database logic is written once, as plain blocking code. A lane runs it in a greenlet where the
driver is async and in a thread where it is not.
"""

import asyncio
import contextvars
import os
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from sqlalchemy import Engine, QueuePool

from surefoot.core.clock import Clock
from surefoot.core.semaphore import FairSemaphore
from surefoot.db.connection import ManagedConnection, TransactionState
from surefoot.db.drivers import driver_for
from surefoot.db.greenlets import Greenlets
from surefoot.db.watchdog import Watchdog

T = TypeVar("T")

# Below the 40 threads that FastAPI runs `def` handlers in, so that a holder always finds one.
_MOST_SYNC_PLACES = 32


class EngineRunner:
    def __init__(
        self,
        engine: Engine,
        clock: Clock,
        *,
        writer: FairSemaphore | None,
        idle_limit: float,
        sessions: Callable[..., Any] | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        self.engine = engine
        self.clock = clock
        self.writer = writer
        self.idle_limit_ms = int(idle_limit * 1000)
        self.sessions = sessions
        self.watchdog = watchdog
        self.driver = driver_for(engine.dialect, clock)
        self.is_async = engine.dialect.is_async
        # Only a QueuePool can say whether it has a connection to spare.
        self.queues_for_writer_first = (
            self.is_async and writer is not None and isinstance(engine.pool, QueuePool)
        )
        capacity = _capacity(engine)
        if not self.is_async:
            capacity = min(capacity, _MOST_SYNC_PLACES)
        self._capacity = capacity
        self._greenlets = Greenlets()
        self._open()
        if not self.is_async and hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=_weakly(self._before_fork), after_in_child=_weakly(self._after_fork)
            )

    @property
    def is_exhausted(self) -> bool:
        """Whether taking a connection from the pool might mean waiting for one."""
        return cast(QueuePool, self.engine.pool).checkedout() >= self._capacity

    def call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        if self.is_async:
            return self._greenlets.run(function, *args)
        run = contextvars.copy_context().run
        return asyncio.get_running_loop().run_in_executor(self._threads, run, function, *args)

    def transact(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Run `function(connection, *args)` in a transaction of its own."""
        return self.call(self.transact_here, function, *args)

    def transact_here(self, function: Callable[..., T], *args: Any) -> T:
        connection = ManagedConnection(self.engine, self, self.new_state())
        try:
            result = function(connection, *args)
            connection.commit_for_real()
            return result
        finally:
            connection.release()

    def new_state(self) -> TransactionState:
        return TransactionState(idle_limit=self.idle_limit_ms)

    async def close(self, *, dispose: bool = True) -> None:
        """An engine that is the app's own is not the lane's to dispose of."""
        if dispose and self.is_async:
            await self.call(self.engine.dispose)
        elif dispose:
            # No thread can be started once the interpreter is exiting.
            self.engine.dispose()
        self._greenlets.close()

    def _open(self) -> None:
        # Requests queue here rather than in the pool, where each would block a thread.
        self.places = FairSemaphore(self._capacity)
        self._threads = ThreadPoolExecutor(self._capacity + 8, "surefoot")

    def _before_fork(self) -> None:
        # A child must not so much as close a SQLite connection that it inherited.
        if self.writer is not None:
            self.engine.dispose()

    def _after_fork(self) -> None:
        """A child has none of its parent's threads, and must not speak on its connections."""
        self.engine.dispose(close=False)
        self._open()
        if self.writer is not None:
            self.writer.reset()


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)
    return lambda: alive() if (alive := reference()) else None


def _capacity(engine: Engine) -> int:
    pool = engine.pool
    if isinstance(pool, QueuePool) and pool.size() > 0 and pool._max_overflow >= 0:
        return pool.size() + pool._max_overflow
    return 100
