"""Counter stores: a table beside the app's database, or Redis."""

import json
from collections.abc import Mapping
from typing import Any

from surefoot.errors import ConfigurationError, import_extra
from surefoot.storage.lane import Lane
from surefoot.storage.sql import Sql

_UPSERT = """
    INSERT INTO {{own}}counters AS c (name, hits, expires_at) {rows}
    ON CONFLICT (name) DO UPDATE SET hits = c.hits + excluded.hits
    RETURNING name, hits
"""
_ADD = Sql(
    _UPSERT.format(
        rows="""SELECT key, json_extract(value, '$[0]'), {now} + json_extract(value, '$[1]')
        FROM json_each(:changes) WHERE true"""
    ),
    # In one order, so that two workers' batches cannot deadlock.
    postgresql=_UPSERT.format(
        rows="""SELECT key, CAST(value ->> 0 AS bigint), {now} + CAST(value ->> 1 AS bigint)
        FROM json_each(CAST(CAST(:changes AS text) AS json)) ORDER BY key"""
    ),
)
_REAP = Sql("""
    DELETE FROM {own}counters WHERE name IN (
        SELECT name FROM {own}counters WHERE expires_at <= (SELECT {now}) LIMIT 1000
    ) RETURNING 1
""")


class DatabaseCounters:
    def __init__(self, side_lane: Lane) -> None:
        self._lane = side_lane

    async def add(self, changes: Mapping[str, tuple[int, int]]) -> Mapping[str, int]:
        batch = json.dumps(changes)
        rows = await self._lane.transact(lambda connection: connection.run(_ADD, changes=batch))
        return {row[0]: row[1] for row in rows}

    async def reap(self) -> int:
        return len(await self._lane.transact(lambda connection: connection.run(_REAP)))

    async def close(self) -> None:
        """The lane is not this store's to close."""


class RedisCounters:
    """Each command names one key, so a cluster may place keys as it likes."""

    def __init__(self, url: str) -> None:
        redis = import_extra("redis.asyncio", "redis")
        scheme, _, rest = url.replace("valkey", "redis", url.startswith("valkey")).partition(":")
        scheme, cluster, _ = scheme.partition("+cluster")
        client = redis.RedisCluster if cluster else redis.Redis
        # The meter keeps the time and tries again; a retry down here could count a hit twice.
        once = redis.retry.Retry(import_extra("redis.backoff", "redis").NoBackoff(), 0)
        try:
            self._redis: Any = client.from_url(f"{scheme}:{rest}", retry=once, socket_timeout=None)
        except ValueError:
            raise ConfigurationError("APP_RATE_LIMIT_STORE is not a valid Redis URL.") from None

    async def add(self, changes: Mapping[str, tuple[int, int]]) -> Mapping[str, int]:
        pipeline = self._redis.pipeline(transaction=False)
        added = [name for name, (amount, _) in changes.items() if amount]
        # Reads go last: of two racing requests, at least one then sees the other.
        read = [name for name, (amount, _) in changes.items() if not amount]
        for name in added:
            pipeline.execute_command("INCRBY", f"surefoot:{name}", changes[name][0])
        for name in read:
            pipeline.execute_command("GET", f"surefoot:{name}")
        for name in added:
            pipeline.execute_command("PEXPIRE", f"surefoot:{name}", changes[name][1])
        replies = await pipeline.execute()
        return {name: int(reply or 0) for name, reply in zip(added + read, replies, strict=False)}

    async def reap(self) -> int:
        """Redis expires its keys itself."""
        return 0

    async def close(self) -> None:
        await self._redis.aclose()
