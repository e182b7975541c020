"""Counters in a table beside the app's database, which is where they live by default."""

import asyncio
import json
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from sqlalchemy.exc import DBAPIError

from surefoot.core.clock import Clock
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql
from surefoot.ratelimit.meter import Changes, CounterStore
from surefoot.ratelimit.redis_counters import RedisCounters

T = TypeVar("T")


def make_counters(redis_url: str | None, side: EngineRunner, clock: Clock) -> CounterStore:
    if redis_url:
        return RedisCounters(redis_url)
    on_sqlite = side.engine.name == "sqlite"
    return SqliteCounters(side, clock) if on_sqlite else PostgresCounters(side)


class SqliteCounters:
    """Each write is one statement that returns nothing, so it locks the file and lets go of it
    within one call into SQLite. A busy process, whose threads wait for the GIL between calls,
    then never keeps the other workers waiting.
    """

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
    _REAP = """
        DELETE FROM surefoot_counters
        WHERE name IN (SELECT name FROM surefoot_counters WHERE expires_at <= ? LIMIT 1000)
    """

    def __init__(self, side: EngineRunner, clock: Clock) -> None:
        self._side = side
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "surefoot-counters")

    async def connect(self) -> None:
        await self.add({})

    async def add(self, changes: Changes) -> Mapping[str, int]:
        return await self._call(lambda: self._add(json.dumps(changes)))

    async def reap(self) -> int:
        return await self._call(lambda: self._file.execute(self._REAP, (self._now(),)).rowcount)

    async def close(self) -> None:
        if "_file" in vars(self):
            await self._call(vars(self).pop("_file").close)
        self._thread.shutdown(wait=False)

    @cached_property
    def _file(self) -> sqlite3.Connection:
        pooled = self._side.engine.raw_connection()
        file: Any = pooled.driver_connection
        pooled.detach()
        file.isolation_level = None
        file.executescript(self._SET_UP)
        return file  # type: ignore[no-any-return]

    def _add(self, batch: str) -> dict[str, int]:
        self._file.execute("UPDATE batch SET changes = ?, now = ?", (batch, self._now()))
        return dict(json.loads(self._file.execute("SELECT counts FROM batch").fetchall()[0][0]))

    def _now(self) -> int:
        return int(self._clock.now() * 1000)

    def _call(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, function)


class PostgresCounters:
    # In one order, so that two workers' batches cannot deadlock. Reads take the row's lock too:
    # a snapshot could miss a racing request.
    _ADD = Sql("""
        INSERT INTO {own}counters AS c (name, hits, expires_at)
        SELECT key, CAST(value ->> 0 AS bigint), {now} + CAST(value ->> 1 AS bigint)
        FROM json_each(CAST(CAST(:changes AS text) AS json)) ORDER BY key
        ON CONFLICT (name) DO UPDATE SET hits = c.hits + excluded.hits
        RETURNING name, hits
    """)
    _REAP = Sql("""
        DELETE FROM {own}counters WHERE name IN (
            SELECT name FROM {own}counters WHERE expires_at <= (SELECT {now})
            LIMIT 1000 FOR UPDATE SKIP LOCKED
        ) RETURNING 1
    """)

    def __init__(self, side: EngineRunner) -> None:
        self._side = side

    async def connect(self) -> None:
        await self.add({})

    async def add(self, changes: Changes) -> Mapping[str, int]:
        batch, has_reconnected = json.dumps(changes), False
        while True:
            try:
                rows = await self._side.transact(lambda c: c.run(self._ADD, changes=batch))
                return {row[0]: row[1] for row in rows}
            except DBAPIError as error:
                # Neither is an outage: a connection that was closed while it sat idle, or a race
                # lost where the database's default isolation is above READ COMMITTED.
                if error.connection_invalidated and not has_reconnected:
                    has_reconnected = True
                elif getattr(error.orig, "sqlstate", None) != "40001":
                    raise

    async def reap(self) -> int:
        return len(await self._side.transact(lambda connection: connection.run(self._REAP)))

    async def close(self) -> None:
        """The pool is not this store's to close."""
