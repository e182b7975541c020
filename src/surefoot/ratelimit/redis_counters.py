"""Counters in Redis or Valkey."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, starmap
from typing import Any

from pydantic_core import to_json

from surefoot.core.errors import ConfigurationError, import_extra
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
                if counts[n] == change[1] then
                    redis.call('PEXPIRE', KEYS[n], change[2])
                end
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
        self._pack = import_extra("hiredis", "redis").pack_command
        self._idle: Any = None

    async def connect(self) -> None:
        try:
            if self._is_cluster:
                await self._redis.ping(target_nodes="primaries")
            else:
                await self._send(("PING",))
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
            return dict(zip(changes, await self._send(self._command(changes)), strict=True))
        by_tag: dict[str, dict[str, tuple[int, int]]] = {}
        for name, change in changes.items():
            by_tag.setdefault(name.partition("}")[0], {})[name] = change
        commands = map(self._command, by_tag.values())
        counts = await asyncio.gather(*starmap(self._redis.execute_command, commands))
        return dict(zip(chain(*by_tag.values()), chain(*counts), strict=True))

    def _command(self, changes: Changes) -> tuple[Any, ...]:
        keys = [f"surefoot:{name}" for name in changes]
        return "EVAL", self._ADD, len(keys), *keys, to_json(list(changes.values()))

    async def _send(self, command: tuple[Any, ...]) -> Any:
        """Past the client's pool and bookkeeping, which cost as much as the trip itself."""
        connection, self._idle = self._idle, None
        if connection is None or await self._was_closed(connection):
            connection = self._redis.connection_pool.make_connection()
        # A connection that fails or is cancelled in either call closes itself.
        await connection.send_packed_command(self._pack(command), check_health=False)
        try:
            return await connection.read_response()
        finally:
            if self._idle is None and connection.is_connected:
                self._idle = connection
            else:
                await connection.disconnect(nowait=True)

    async def _was_closed(self, connection: Any) -> bool:
        """Redis closes idle connections, and that is no outage."""
        with suppress(Exception):
            if not await connection.can_read():
                return False
        await connection.disconnect(nowait=True)
        return True

    async def reap(self) -> int:
        """Redis expires its keys itself."""
        return 0

    async def close(self) -> None:
        if self._idle is not None:
            await self._idle.disconnect(nowait=True)
        await self._redis.aclose()
