"""One engine, and the way to run code on it from an event loop.

Database logic is written once, as plain blocking code. It runs in a greenlet where the driver is
async, and in a thread where it is not.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import anyio
from sqlalchemy import Connection, Engine, QueuePool
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util import await_only, greenlet_spawn

from surefoot.core.blocking import is_blocking
from surefoot.core.clock import Clock
from surefoot.core.errors import Overload
from surefoot.core.semaphore import FairSemaphore, Permit
from surefoot.db.connection import ACQUIRE_TIMEOUT, DriverConnection
from surefoot.db.faults import lost_a_race
from surefoot.db.watchdog import Watchdog

T = TypeVar("T")

# For how many seconds `transact_retrying` retries a transaction that keeps losing races.
_LONGEST_RACE = 1.0
# For how many seconds after its checkout a connection may be used again. It is short, so that the
# pool's checks and its `pool_recycle` still apply.
_LONGEST_REUSE = 0.1


class EngineRunner:
    """An engine, with the queue for its connections and the threads for a blocking driver."""

    def __init__(
        self,
        engine: Engine,
        connection_class: type[DriverConnection],
        clock: Clock,
        watchdog: Watchdog,
        *,
        capacity: int,
        writer: FairSemaphore | None,
        acquire_timeout: float = ACQUIRE_TIMEOUT,
        limits_idling: bool = False,
        is_private: bool = False,
    ) -> None:
        """`is_private` says that nothing but this runner takes connections from the engine."""
        self.engine = engine
        self.is_async = engine.dialect.is_async
        self.watchdog = watchdog
        self.writer = writer
        # Requests queue for a connection here, fairly, rather than in the pool.
        self.slots = FairSemaphore(capacity)
        self.acquire_timeout = acquire_timeout
        # Whether APP_DATABASE_IDLE_TIMEOUT applies to the requests that use this engine.
        self.limits_idling = limits_idling
        self._connection_class = connection_class
        self._clock = clock
        self._threads = self._make_threads()
        self._isolated: dict[str, Engine] = {}
        # Idle connections that are still checked out, each with the time until which it may be used
        # again. A checkout costs as much as a short statement does.
        self.kept: deque[tuple[Connection, float]] = deque()
        self._keeps_connections = is_private and isinstance(engine.pool, QueuePool)

    def engine_at(self, isolation: str | None) -> Engine:
        """Return the engine set to this isolation level. SQLite's one writer meets every level."""
        if isolation is None or self.writer is not None:
            return self.engine
        if isolation not in self._isolated:
            self._isolated[isolation] = self.engine.execution_options(isolation_level=isolation)
        return self._isolated[isolation]

    def call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Run a function that may block on this engine."""
        return (greenlet_spawn if self.is_async else self._in_thread)(function, *args)

    async def transact(
        self, function: Callable[..., T], *args: Any, patience: float = ACQUIRE_TIMEOUT
    ) -> T:
        """Run one of Surefoot's functions, as `function(connection, *args)`, in a new transaction.

        `patience` is how many seconds to wait for a connection, and for SQLite's writer.
        """
        return await self.call(partial(self.transact_here, function, *args, patience=patience))

    async def transact_retrying(self, function: Callable[..., T], *args: Any) -> T:
        """Like `transact`, but retry after two kinds of error that do not mean an outage.

        One is a connection that was closed while it sat idle. The other is a lost race, where the
        database's default isolation level is above READ COMMITTED.
        """
        has_reconnected, deadline = False, time.monotonic() + _LONGEST_RACE
        while True:
            try:
                # A kept connection may have been closed, so only a call that can retry takes one.
                reuse = self._keeps_connections and not has_reconnected
                return await self.call(partial(self.transact_here, function, *args, reuse=reuse))
            except DBAPIError as error:
                if error.connection_invalidated and not has_reconnected:
                    has_reconnected = True
                elif not lost_a_race(error) or time.monotonic() > deadline:
                    raise

    def transact_here(
        self,
        function: Callable[..., T],
        *args: Any,
        patience: float = ACQUIRE_TIMEOUT,
        reuse: bool = False,
    ) -> T:
        """Like `transact`, for code that is already in a greenlet or a thread.

        With `reuse`, it may take a kept connection, and it keeps its connection for the next call.
        """
        slot = self.take_slot(None, patience)
        try:
            connection, reuse_until = self._connect(reuse)
            try:
                result = self.transact_on(connection, function, *args, patience=patience)
            except BaseException:
                connection.close()
                raise
            if reuse:
                self.kept.append((connection, reuse_until))
            else:
                connection.close()
            return result
        finally:
            slot.release()

    def transact_on(
        self,
        connection: Connection,
        function: Callable[..., T],
        *args: Any,
        patience: float = ACQUIRE_TIMEOUT,
    ) -> T:
        """Like `transact_here`, but on a connection that the caller keeps open."""
        driver = self._connection_class(connection)
        self.equip(driver, None, patience)
        try:
            result = function(driver, *args)
            driver.commit()
            return result
        except BaseException:
            driver.roll_back()
            raise
        finally:
            driver.release_writer()

    def equip(self, connection: DriverConnection, caller: Hashable, patience: float) -> None:
        """Give a connection this engine's clock, watchdog and queue for the writer."""
        connection.clock, connection.watchdog = self._clock, self.watchdog
        connection.writer, connection.caller, connection.patience = self.writer, caller, patience

    def take_slot(self, caller: Hashable, timeout: float) -> Permit:
        """Wait for the right to one of the pool's connections."""
        slot = self.slots.try_acquire(caller) or wait_for(
            self.slots, caller, timeout, self.is_async
        )
        if slot is None:
            raise Overload("no database connection came free")
        return slot

    async def dispose(self) -> None:
        if self.is_async:
            await self.call(self._dispose)
        else:
            # Dispose in this thread, because no thread can be started once the interpreter is
            # exiting.
            self._dispose()

    def before_fork(self) -> None:
        self._return_kept()
        # Close SQLite's connections now, because a child process must not touch one that it has
        # inherited, even to close it.
        if self.engine.name == "sqlite":
            self.engine.dispose()

    def after_fork(self) -> None:
        """Forget the parent process's threads and connections, which a child cannot use."""
        self.engine.dispose(close=False)
        # Another thread may have kept a connection just before the fork.
        self._inherited, self.kept = self.kept, deque()
        self._threads = self._make_threads()
        for semaphore in filter(None, (self.slots, self.writer)):
            semaphore.reset()

    def _connect(self, reuse: bool) -> tuple[Connection, float]:
        """Return a connection, and the time until which it may be used again."""
        if (kept := self._take_kept()) is not None:
            if reuse and time.monotonic() < kept[1]:
                return kept
            # A kept connection holds no slot, so the pool may have no other connection to give.
            kept[0].close()
        return Connection(self.engine), time.monotonic() + _LONGEST_REUSE

    def _take_kept(self) -> tuple[Connection, float] | None:
        try:
            return self.kept.pop()
        except IndexError:
            return None

    def _return_kept(self) -> None:
        while kept := self._take_kept():
            kept[0].close()

    def _dispose(self) -> None:
        self._return_kept()
        self.engine.dispose()

    def _make_threads(self) -> ThreadPoolExecutor:
        # There are more threads than slots, so that whoever holds a slot always finds a thread.
        return ThreadPoolExecutor(2 * self.slots.capacity + 8, "surefoot")

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        if is_blocking():
            return function(*args)
        job = self._threads.submit(copy_context().run, function, *args)
        try:
            await _end_of(job)
        finally:
            # Cancelling a task does not stop its thread. Wait for the thread, so that clean-up
            # cannot run while it still uses the connection.
            while not job.done():
                with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
                    await _end_of(job)
        return job.result()


def wait_for(
    semaphore: FairSemaphore, caller: Hashable, timeout: float, is_async: bool
) -> Permit | None:
    """Acquire a slot from blocking code: in a greenlet if `is_async`, and otherwise in a thread."""
    if is_async:
        return await_only(semaphore.acquire(caller, timeout))
    return semaphore.acquire_blocking(caller, timeout)


def _end_of(job: Future[Any]) -> asyncio.Future[None]:
    """Return a future that is done when the job is. Cancelling it does not cancel the job."""
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def wake() -> None:
        if not ended.done():
            ended.set_result(None)

    job.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(wake))
    return ended
