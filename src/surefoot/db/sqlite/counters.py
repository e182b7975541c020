"""Rate-limit counters in SQLite's side file."""

import asyncio
import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from surefoot.core.clock import Clock
from surefoot.core.counters import Changes, durable_among, subtracts
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql

T = TypeVar("T")

# Updating the one row of the temporary table `batch` fires a trigger, which adds to the counters
# and leaves their new values in that row. See `SqliteCounters` for the reason.
_SET_UP = """
    PRAGMA temp_store = MEMORY;
    CREATE TEMP TABLE batch (
        id INTEGER PRIMARY KEY, changes TEXT, subtracts INTEGER, now INTEGER, counts TEXT
    );
    CREATE TEMP TRIGGER count_batch AFTER UPDATE OF changes ON batch BEGIN
        INSERT INTO surefoot_counters (name, hits, expires_at)
        SELECT key, json_extract(value, '$[0]'), new.now + json_extract(value, '$[1]')
        FROM json_each(new.changes) WHERE json_extract(value, '$[0]') != 0
        ON CONFLICT (name) DO UPDATE SET hits = hits + excluded.hits;
        UPDATE surefoot_counters SET hits = 0
        WHERE new.subtracts AND hits < 0 AND name IN (SELECT key FROM json_each(new.changes));
        UPDATE batch SET counts = (
            SELECT json_group_object(key, coalesce(hits, 0))
            FROM json_each(new.changes) LEFT JOIN surefoot_counters ON name = key
        );
    END;
    INSERT INTO batch (id) VALUES (1);
"""
_NAMES = Sql("SELECT name FROM {own}counters WHERE name >= :prefix AND name < :prefix || '~'")
_REAP = """
    DELETE FROM surefoot_counters
    WHERE name IN (SELECT name FROM surefoot_counters WHERE expires_at <= ? LIMIT 1000)
"""
_FLUSH_DELAY = 0.5


class SqliteCounters:
    """The `CounterStore` for SQLite.

    Each write is one statement that returns no rows, so it takes and releases the file's write lock
    within one call into SQLite. With RETURNING or a transaction, a busy process would hold the lock
    while its thread waits for the GIL, and keep the other workers waiting.
    """

    def __init__(self, side: EngineRunner, clock: Clock) -> None:
        self._side = side
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "surefoot-counters")
        self._is_flushed = True
        self._flushing: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        await self.add({})

    async def add(self, changes: Changes) -> Mapping[str, int]:
        counts = await self._call(lambda: self._add(changes))
        if durable_among(changes):
            self._is_flushed = False
            if self._flushing is None or self._flushing.done():
                self._flushing = asyncio.create_task(self._flush_to_disk())
        return counts

    async def names(self, prefix: str) -> Sequence[str]:
        return [row[0] for row in await self._side.transact(lambda c: c.run(_NAMES, prefix=prefix))]

    async def reap(self) -> int:
        return await self._call(lambda: self._connection.execute(_REAP, (self._now(),)).rowcount)

    async def close(self) -> None:
        if self._flushing is not None:
            self._flushing.cancel()
        if "_connection" in vars(self):
            await self._call(vars(self).pop("_connection").close)
        self._thread.shutdown(wait=False)

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        """The counting thread's own connection, which is in autocommit and outside the pool."""
        pooled = self._side.engine.raw_connection()
        connection: Any = pooled.driver_connection
        pooled.detach()
        connection.isolation_level = None
        connection.executescript(_SET_UP)
        return connection  # type: ignore[no-any-return]

    def _add(self, changes: Changes) -> dict[str, int]:
        batch = json.dumps(changes), subtracts(changes), self._now()
        self._connection.execute("UPDATE batch SET changes = ?, subtracts = ?, now = ?", batch)
        return dict(
            json.loads(self._connection.execute("SELECT counts FROM batch").fetchall()[0][0])
        )

    async def _flush_to_disk(self) -> None:
        """Run a checkpoint in the background, so that daily and monthly counts reach the disk."""
        while not self._is_flushed:
            await asyncio.sleep(_FLUSH_DELAY)
            self._is_flushed = True
            # Ignore an error here: if the file is failing, the next `add` reports it.
            with suppress(Exception):
                await self._side.transact(lambda c: c.run_text("PRAGMA wal_checkpoint(PASSIVE)"))

    def _now(self) -> int:
        return int(self._clock.now() * 1000)

    def _call(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, function)
