"""One engine, and the way to run code on it from an event loop.

Database logic is written once, as plain blocking code. It runs in a greenlet where the driver is
async, and in a thread where it is not.
"""

import time
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util import await_only

from surefoot.core.clock import Clock
from surefoot.core.errors import Outage, WriterBusy
from surefoot.core.semaphore import FairSemaphore, Permit
from surefoot.db.connection import DriverConnection
from surefoot.db.executors import ThreadExecutor, run_in_greenlet
from surefoot.db.faults import lost_a_race
from surefoot.db.state import ACQUIRE_TIMEOUT, TransactionState
from surefoot.db.watchdog import Watchdog

T = TypeVar("T")

_LONGEST_RACE = 1.0


class EngineRunner:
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
        idle_limit: int = 0,
        lock_idle_limit: int = 0,
    ) -> None:
        self.engine = engine
        self.is_async = engine.dialect.is_async
        self.watchdog = watchdog
        self.writer = writer
        # Connections are queued for here, fairly, rather than in the pool.
        self.places = FairSemaphore(capacity)
        # Milliseconds that a transaction may idle while it holds a key's lock.
        self.lock_idle_limit = lock_idle_limit
        self._connection_class = connection_class
        self._clock = clock
        self.acquire_timeout = acquire_timeout
        self._idle_limit = idle_limit
        self._threads = self._make_threads()

    def new_state(self) -> TransactionState:
        return TransactionState(writer=self.writer, idle_limit=self._idle_limit)

    def call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Run a function that may block on this engine."""
        return (run_in_greenlet if self.is_async else self._threads.run)(function, *args)

    async def transact(
        self, function: Callable[..., T], *args: Any, patience: float = ACQUIRE_TIMEOUT
    ) -> T:
        """Run `function(connection, *args)`, the library's own, in a transaction of its own."""
        return await self.call(partial(self.transact_here, function, *args, patience=patience))

    async def transact_retrying(self, function: Callable[..., T], *args: Any) -> T:
        """`transact`, again after what is no outage: a connection that was closed while it sat
        idle, or a race lost where the database's default isolation is above READ COMMITTED.
        """
        has_reconnected, deadline = False, time.monotonic() + _LONGEST_RACE
        while True:
            try:
                return await self.transact(function, *args)
            except DBAPIError as error:
                if error.connection_invalidated and not has_reconnected:
                    has_reconnected = True
                elif not lost_a_race(error) or time.monotonic() > deadline:
                    raise

    def transact_here(
        self, function: Callable[..., T], *args: Any, patience: float = ACQUIRE_TIMEOUT
    ) -> T:
        state = TransactionState(writer=self.writer, writer_timeout=patience)
        with self.connect(self.engine, state) as connection:
            result = function(connection, *args)
            connection.commit_on_driver()
            return result

    def connect(
        self, engine: Engine, state: TransactionState, place: Permit | None = None
    ) -> DriverConnection:
        """Take a connection from the pool. Call it where blocking code may run."""
        # A connection that outlives its request may never be closed, so it takes no place.
        if place is None and state.connections is not None:
            if (place := self.places.try_acquire(state.caller)) is None:
                place = wait_for(self.places, state.caller, self.acquire_timeout, self.is_async)
            if place is None:
                raise _no_connection()
        try:
            connection = self._connection_class(engine, state, self._clock, self.watchdog)
        except BaseException:
            if place is not None:
                place.release()
            raise
        connection.place = place
        if state.connections is not None:
            state.connections.append(connection)
        if state.isolation is not None:
            connection.isolate(state.isolation)
        return connection

    async def queue_to_write(self, state: TransactionState) -> tuple[Permit, Permit | None]:
        """Wait, holding no thread, for a place in the pool and for a turn as the one writer."""
        deadline = time.monotonic() + state.writer_timeout
        if self.writer is not None:
            # The writer first, so that those who queue for it leave the pool to readers.
            if (turn := await self.writer.acquire(state.caller, state.writer_timeout)) is None:
                raise WriterBusy
            if (place := self.places.try_acquire(state.caller)) is not None:
                return place, turn
            # Those who hold the places may be waiting for the writer themselves.
            turn.release()
            state.writer_timeout = deadline - time.monotonic()
        if (place := await self.places.acquire(state.caller, self.acquire_timeout)) is None:
            raise _no_connection()
        return place, None

    async def dispose(self) -> None:
        if self.is_async:
            await self.call(self.engine.dispose)
        else:
            # No thread can be started once the interpreter is exiting.
            self.engine.dispose()

    def before_fork(self) -> None:
        # A child must not so much as close a connection to a file that it inherited.
        if self.writer is not None:
            self.engine.dispose()

    def after_fork(self) -> None:
        """A child has none of its parent's threads, and must not speak on its connections."""
        self.engine.dispose(close=False)
        self._threads = self._make_threads()
        for semaphore in filter(None, (self.places, self.writer)):
            semaphore.reset()

    def _make_threads(self) -> ThreadExecutor:
        # More than there are places, so that whoever holds one always finds a thread.
        return ThreadExecutor(2 * self.places.capacity + 8)


def wait_for(
    semaphore: FairSemaphore, caller: Hashable, timeout: float, is_async: bool
) -> Permit | None:
    """Acquire from blocking code: in a greenlet where the driver is async, else in a thread."""
    if is_async:
        return await_only(semaphore.acquire(caller, timeout))
    return semaphore.acquire_blocking(caller, timeout)


def _no_connection() -> Outage:
    return Outage("no database connection came free")
