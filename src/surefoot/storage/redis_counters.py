"""Counters in Redis or Valkey."""

import asyncio
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from surefoot.errors import ConfigurationError, import_extra
from surefoot.ratelimit.meter import Changes

_BAD_URL = "APP_RATE_LIMIT_STORE is not a valid Redis URL."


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
