"""Workers: how one process can tell whether another is still working on a key or an operation.

A worker is one event loop of one process. Each claim or running operation is stored with a token,
`<worker id>:<number>`. The worker has one row in the table `workers`. While it has live tokens, a
thread renews that row and lists their numbers in it. So a token is dead once a later renewal leaves
it out, or once the renewals stop.

The worker also holds a lock that is released when its process dies, so that a crash is noticed at
once. The lock is only a hint: it is missing behind a pooler such as PgBouncer, and for a moment
after a database restart.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection
from sqlalchemy.util import await_only

from surefoot.core.blocking import is_blocking
from surefoot.core.logs import logger
from surefoot.core.portal import Portal
from surefoot.db.backend import Backend
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import BatchSql, Sql

T = TypeVar("T")

_RENEWAL_INTERVAL = 0.5
_KEEP_IDLE_ROW_MS = 3600 * 1000

_RENEWAL = """
    INSERT INTO {own}workers (id, renewed_at, has_lock, issued, live)
    VALUES (:id, {now}, :has_lock, :issued, :live)
    ON CONFLICT (id) DO UPDATE SET renewed_at = excluded.renewed_at, has_lock = excluded.has_lock,
        issued = excluded.issued, live = excluded.live
"""
# Renewals do not wait for the disk: if a database crash loses one, the next soon replaces it.
_RENEW = Sql(
    _RENEWAL, postgresql=_RENEWAL + " RETURNING set_config('synchronous_commit', 'off', true)"
)
_READ = BatchSql(
    "id text",
    """SELECT workers.id, {now} - renewed_at, has_lock, issued, live
    FROM {given} JOIN {own}workers AS workers ON workers.id = given.id""",
)
_REAP = Sql("DELETE FROM {own}workers WHERE renewed_at < {now} - :kept_ms")


class Standing(NamedTuple):
    """The evidence on whether the work behind a token is still running."""

    # Milliseconds since the last sign of life. None if the worker has dropped the token.
    silence_ms: float | None
    # Whether the worker took its lock and nobody holds it now, which suggests that it has died.
    has_lost_lock: bool = False


class _Row(NamedTuple):
    """Another worker's row, as of its last renewal."""

    silence_ms: int
    has_lost_lock: bool
    # The highest token number that the worker had issued, and the numbers that were still live.
    issued: int
    live: set[str]


class Worker:
    """One event loop's worker. Its thread and its connection start when they are first needed."""

    def __init__(
        self,
        backend: Backend,
        reader: EngineRunner,
        make_runner: Callable[[], EngineRunner],
        lease: float,
    ) -> None:
        """`reader` reads other workers' rows. `make_runner` makes the renewal thread's runner."""
        # The id has 60 bits, so that it also fits the key of a PostgreSQL advisory lock.
        self.id = os.urandom(8).hex()[:15]
        self.live: set[str] = set()
        # After this long without a sign of life, any token counts as dead.
        self.lease_ms = int(lease * 1000)
        self.renewal_interval = min(_RENEWAL_INTERVAL, lease / 4)
        self._backend = backend
        self._reader = reader
        self._make_runner = make_runner
        self._issued = 0
        self._tokens_lock = threading.Lock()
        self._thread: _Renewer | None = None

    def hold(self) -> str:
        """Return a new token, which counts as live until it is dropped."""
        with self._tokens_lock:
            self._issued += 1
            self.live.add(token := f"{self.id}:{self._issued}")
            self._thread = self._thread or _Renewer(self, self._backend, self._make_runner())
        return token

    def drop(self, token: str, *, at_once: bool = False) -> None:
        """Mark a token as dead. `at_once` tells other workers now, and not at the next renewal."""
        with self._tokens_lock:
            self.live.discard(token)
        if at_once and self._thread is not None:
            self._thread.wake()

    async def wait_until_started(self) -> None:
        """After the first `hold`, wait for the lock and the first renewal, or for their failure."""
        if self._thread is not None and not (started := self._thread.started).done():
            if is_blocking():
                started.result()
            else:
                await asyncio.shield(asyncio.wrap_future(started))

    def run_from_event(self, is_async: bool, function: Callable[..., T], *args: Any) -> T:
        """Run `function(connection, *args)` and wait for it, from inside a SQLAlchemy event.

        The event may fire in a greenlet, in a thread, or on the event loop itself with a blocking
        driver. The function runs on the renewal thread, because all three can wait for that.
        """
        assert self._thread is not None
        outcome = self._thread.submit(function, *args)
        return await_only(asyncio.wrap_future(outcome)) if is_async else outcome.result()

    async def look_up(self, tokens: Iterable[tuple[str, float]]) -> list[Standing]:
        """Return each token's standing. A token comes with the milliseconds since it was stored."""
        tokens = list(tokens)
        others = {token.partition(":")[0] for token, _ in tokens} - {self.id}
        rows = await self._reader.transact_retrying(self._read, others) if others else {}
        return [self._standing(token, age_ms, rows) for token, age_ms in tokens]

    def listing(self) -> tuple[int, str]:
        """The highest token number issued and the live numbers, as a renewal stores them."""
        with self._tokens_lock:
            return self._issued, " ".join(sorted(each.partition(":")[2] for each in self.live))

    async def reap(self) -> int:
        """Delete the rows and lock files of workers that have long been idle or dead."""
        await self._reader.transact(
            lambda c: c.run(_REAP, kept_ms=_KEEP_IDLE_ROW_MS + self.lease_ms)
        )
        await asyncio.to_thread(self._backend.reap_locks)
        return 0

    async def close(self) -> None:
        if self._thread is not None:
            await asyncio.wrap_future(self._thread.stop())

    def _standing(self, token: str, age_ms: float, rows: dict[str, _Row]) -> Standing:
        worker, _, number = token.partition(":")
        if worker == self.id:
            return Standing(0 if token in self.live else None)
        if (row := rows.get(worker)) is None:
            return Standing(age_ms)
        if int(number) > row.issued:
            # The token is newer than the last renewal, so storing it was the last sign of life.
            return Standing(age_ms, row.has_lost_lock)
        silence_ms = min(age_ms, row.silence_ms) if number in row.live else None
        return Standing(silence_ms, row.has_lost_lock)

    def _read(self, connection: DriverConnection, ids: set[str]) -> dict[str, _Row]:
        rows, workers = {}, sorted(ids)
        for first in range(0, len(workers), 32):
            batch = [(id,) for id in workers[first : first + 32]]
            for id, silence_ms, has_lock, issued, live in connection.run_batch(_READ, batch):
                is_lost = bool(has_lock) and not self._backend.is_locked(connection, id)
                rows[id] = _Row(silence_ms, is_lost, issued, set(live.split()))
        return rows


class _Renewer:
    """The thread that renews a worker's row, even while the app blocks its own event loop."""

    def __init__(self, worker: Worker, backend: Backend, runner: EngineRunner) -> None:
        self.started: Future[None] = Future()
        self._worker = worker
        self._backend = backend
        self._runner = runner
        # This connection stays open, because on PostgreSQL closing it would release the worker's
        # lock.
        self._connection: Connection | None = None
        self._has_lock = False
        self._last_listing: tuple[int, str] | None = None
        self._is_stopping = False
        self._connection_lock = asyncio.Lock()
        self._woken = asyncio.Event()
        self._portal = Portal()
        self._loop = self._portal.running_loop()
        self._running = asyncio.run_coroutine_threadsafe(self._keep_renewing(), self._loop)
        self._running.add_done_callback(lambda _: self._portal.stop())

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop has stopped.
            self._loop.call_soon_threadsafe(self._woken.set)

    def stop(self) -> Future[None]:
        self._is_stopping = True
        self.wake()
        return self._running

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(self._transact(function, *args), self._loop)

    async def _keep_renewing(self) -> None:
        watching = asyncio.ensure_future(self._backend.watch_server(lambda: [self._runner]))
        is_failing = False
        try:
            while True:
                is_last = self._is_stopping
                try:
                    await self._renew_if_needed()
                    is_failing = False
                except Exception as error:
                    if not (is_failing or is_last) and self._worker.live:
                        logger.warning(
                            "This worker could not renew its lease in the database (%s). If that "
                            "goes on, other workers will take it for dead.",
                            type(error).__name__,
                        )
                    is_failing = True
                if not self.started.done():
                    self.started.set_result(None)
                if is_last:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), self._worker.renewal_interval)
                # A renewal lists every live token, and each refused request asks for one. With
                # thousands of tokens that would use up the CPU, so pause longer the more tokens
                # there are.
                hundreds = len(self._worker.live) // 100
                await asyncio.sleep(min(hundreds * 0.005, self._worker.renewal_interval / 2))
                self._woken.clear()
        finally:
            with suppress(Exception):
                await self._call(self._disconnect)
                await self._runner.dispose()
            watching.cancel()
            await asyncio.wait([watching])
            self._backend.unlock(self._worker.id)

    async def _renew_if_needed(self) -> None:
        """Renew the row. An idle worker skips this, unless it must reconnect to retake its lock."""
        listing = self._worker.listing()
        if (
            listing[1]
            or listing != self._last_listing
            or (self._has_lock and not self._is_connected())
        ):
            await self._transact(self._renew, listing)
            self._last_listing = listing

    def _renew(self, connection: DriverConnection, listing: tuple[int, str]) -> None:
        (issued, live), id = listing, self._worker.id
        connection.run(_RENEW, id=id, has_lock=int(self._has_lock), issued=issued, live=live)

    async def _transact(self, function: Callable[..., T], *args: Any) -> T:
        async with self._connection_lock:
            return await self._call(self._transact_here, function, *args)

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        # SQLite is called directly on this thread. It has no server that could hang, and a thread
        # pool would refuse the last renewal once the interpreter is exiting.
        if self._backend.name == "sqlite":
            return function(*args)
        return await self._runner.call(function, *args)

    def _transact_here(self, function: Callable[..., T], *args: Any) -> T:
        """Run a transaction on the thread's connection. A new connection takes the lock first."""
        if self._connection is None or not self._is_connected():
            self._disconnect()
            connection = self._connection = Connection(self._runner.engine)
            try:
                lock = self._backend.lock
                self._has_lock = self._runner.transact_on(connection, lock, self._worker.id)
            except BaseException:
                self._disconnect()
                raise
        return self._runner.transact_on(self._connection, function, *args)

    def _is_connected(self) -> bool:
        connection = self._connection
        if connection is None or connection.invalidated:
            return False
        return self._backend.is_alive(connection.connection.driver_connection)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            # Invalidate the connection, because back in the pool it would go on holding the lock.
            connection.invalidate()
            connection.close()
