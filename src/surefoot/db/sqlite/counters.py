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
from surefoot.core.counters import Changes, durable_among
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql

T = TypeVar("T")

_SET_UP = """
    PRAGMA temp_store = MEMORY;
    CREATE TEMP TABLE batch (id INTEGER PRIMARY KEY, changes TEXT, now INTEGER, counts TEXT);
    CREATE TEMP TRIGGER count_batch AFTER UPDATE OF changes ON batch BEGIN
        INSERT INTO surefoot_counters (name, hits, expires_at)
        SELECT key, json_extract(value, '$[0]'), new.now + json_extract(value, '$[1]')
        FROM json_each(new.changes) WHERE json_extract(value, '$[0]') != 0
        ON CONFLICT (name) DO UPDATE SET hits = hits + excluded.hits;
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
_SYNC_DELAY = 0.5


class SqliteCounters:
    """Each write is one statement that returns nothing, so it locks the file and lets go of it
    within one call into SQLite. A busy process, whose threads wait for the GIL between calls,
    then never keeps the other workers waiting.
    """

    def __init__(self, side: EngineRunner, clock: Clock) -> None:
        self._side = side
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "surefoot-counters")
        self._is_synced = True
        self._syncing: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        await self.add({})

    async def add(self, changes: Changes) -> Mapping[str, int]:
        counts = await self._call(lambda: self._add(json.dumps(changes)))
        if durable_among(changes):
            self._is_synced = False
            if self._syncing is None or self._syncing.done():
                self._syncing = asyncio.create_task(self._sync())
        return counts

    async def names(self, prefix: str) -> Sequence[str]:
        return [row[0] for row in await self._side.transact(lambda c: c.run(_NAMES, prefix=prefix))]

    async def reap(self) -> int:
        return await self._call(lambda: self._file.execute(_REAP, (self._now(),)).rowcount)

    async def close(self) -> None:
        if self._syncing is not None:
            self._syncing.cancel()
        if "_file" in vars(self):
            await self._call(vars(self).pop("_file").close)
        self._thread.shutdown(wait=False)

    @cached_property
    def _file(self) -> sqlite3.Connection:
        pooled = self._side.engine.raw_connection()
        file: Any = pooled.driver_connection
        pooled.detach()
        file.isolation_level = None
        file.executescript(_SET_UP)
        return file  # type: ignore[no-any-return]

    def _add(self, batch: str) -> dict[str, int]:
        self._file.execute("UPDATE batch SET changes = ?, now = ?", (batch, self._now()))
        return dict(json.loads(self._file.execute("SELECT counts FROM batch").fetchall()[0][0]))

    async def _sync(self) -> None:
        """Commits to the side file reach the disk at a checkpoint, which no request waits for."""
        while not self._is_synced:
            await asyncio.sleep(_SYNC_DELAY)
            self._is_synced = True
            # Counting itself reports a file that fails.
            with suppress(Exception):
                await self._side.transact(lambda c: c.run_text("PRAGMA wal_checkpoint(PASSIVE)"))

    def _now(self) -> int:
        return int(self._clock.now() * 1000)

    def _call(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, function)
