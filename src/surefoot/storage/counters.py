"""Counter stores: a table beside the app's database, or Redis."""

import asyncio
import json
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from pydantic_core import to_json
from sqlalchemy.exc import DBAPIError

from surefoot.errors import ConfigurationError, import_extra
from surefoot.ratelimit.meter import CounterStore
from surefoot.storage.lane import Lane
from surefoot.storage.sql import Sql

T = TypeVar("T")
Changes = Mapping[str, tuple[int, int]]

_BAD_URL = "APP_RATE_LIMIT_STORE is not a valid Redis URL."


def make_counters(redis_url: str | None, side_lane: Lane) -> CounterStore:
    if redis_url:
        return RedisCounters(redis_url)
    on_sqlite = side_lane.engine.name == "sqlite"
    return SqliteCounters(side_lane) if on_sqlite else PostgresCounters(side_lane)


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

    def __init__(self, side_lane: Lane) -> None:
        self._lane = side_lane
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
        pooled = self._lane.engine.raw_connection()
        file: Any = pooled.driver_connection
        pooled.detach()
        file.isolation_level = None
        file.executescript(self._SET_UP)
        return file  # type: ignore[no-any-return]

    def _add(self, batch: str) -> dict[str, int]:
        self._file.execute("UPDATE batch SET changes = ?, now = ?", (batch, self._now()))
        return dict(json.loads(self._file.execute("SELECT counts FROM batch").fetchall()[0][0]))

    def _now(self) -> int:
        return int(self._lane.clock.now() * 1000)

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

    def __init__(self, side_lane: Lane) -> None:
        self._lane = side_lane

    async def connect(self) -> None:
        await self.add({})

    async def add(self, changes: Changes) -> Mapping[str, int]:
        batch, has_reconnected = json.dumps(changes), False
        while True:
            try:
                rows = await self._lane.transact(lambda c: c.run(self._ADD, changes=batch))
                return {row[0]: row[1] for row in rows}
            except DBAPIError as error:
                # Neither is an outage: a connection that was closed while it sat idle, or a race
                # lost where the database's default isolation is above READ COMMITTED.
                if error.connection_invalidated and not has_reconnected:
                    has_reconnected = True
                elif getattr(error.orig, "sqlstate", None) != "40001":
                    raise

    async def reap(self) -> int:
        return len(await self._lane.transact(lambda connection: connection.run(self._REAP)))

    async def close(self) -> None:
        """The lane is not this store's to close."""


class RedisCounters:
    """A name's `{tag}` keeps a caller's counters on one node of a cluster."""

    # One command for a whole batch: the client spends more time on a command than Redis does.
    _ADD = b"""
        local counts = {}
        for n, change in ipairs(cjson.decode(ARGV[1])) do
            if change[1] == 0 then
                counts[n] = tonumber(redis.call('GET', KEYS[n]) or 0)
            else
                counts[n] = redis.call('INCRBY', KEYS[n], change[1])
                redis.call('PEXPIRE', KEYS[n], change[2])
            end
        end
        return counts
    """

    def __init__(self, url: str) -> None:
        redis = import_extra("redis.asyncio", "redis")
        scheme, _, rest = url.replace("valkey", "redis", url.startswith("valkey")).partition(":")
        scheme, cluster, _ = scheme.partition("+cluster")
        client = redis.RedisCluster if cluster else redis.Redis
        # The meter keeps the time and tries again; a retry down here could count a hit twice.
        once = redis.retry.Retry(import_extra("redis.backoff", "redis").NoBackoff(), 0)
        # With `driver_info`, each new connection would read the client's version from disk.
        options = {"retry": once, "socket_timeout": None, "driver_info": None}
        try:
            self._redis: Any = client.from_url(f"{scheme}:{rest}", **options)
        except (ValueError, TypeError, redis.cluster.RedisClusterException):
            raise ConfigurationError(_BAD_URL) from None
        self._refused: type[Exception] = redis.AuthenticationError
        self._is_cluster = bool(cluster)

    async def connect(self) -> None:
        try:
            await self._redis.ping(**{"target_nodes": "primaries"} if self._is_cluster else {})
        except TypeError:
            # An option that the client does not know is found only as it connects.
            raise ConfigurationError(_BAD_URL) from None
        except Exception as error:
            if isinstance(error, self._refused) or isinstance(error.__cause__, self._refused):
                raise ConfigurationError(
                    "Redis refused the user or password in APP_RATE_LIMIT_STORE."
                ) from None
            raise

    async def add(self, changes: Changes) -> Mapping[str, int]:
        if not self._is_cluster:
            return await self._add(changes)
        by_tag: dict[str, dict[str, tuple[int, int]]] = {}
        for name, change in changes.items():
            by_tag.setdefault(name.partition("}")[0], {})[name] = change
        groups = await asyncio.gather(*map(self._add, by_tag.values()))
        return {name: count for group in groups for name, count in group.items()}

    async def _add(self, changes: Changes) -> dict[str, int]:
        keys = [f"surefoot:{name}" for name in changes]
        amounts = to_json(list(changes.values()))
        counts = await self._redis.execute_command("EVAL", self._ADD, len(keys), *keys, amounts)
        return dict(zip(changes, counts, strict=True))

    async def reap(self) -> int:
        """Redis expires its keys itself."""
        return 0

    async def close(self) -> None:
        await self._redis.aclose()
