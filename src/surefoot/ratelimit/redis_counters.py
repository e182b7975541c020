"""Counters in Redis or Valkey."""

import asyncio
import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_json

from surefoot.core.counters import Changes
from surefoot.core.errors import ConfigurationError, import_extra

_PREFIX = "surefoot:"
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
# It uses each command of the script, on keys that a cluster keeps in different slots.
_PROBE = {"{a}:probe": (1, 1), "{b}:probe": (0, 1)}

_BAD_URL = "APP_RATE_LIMIT_STORE is not a valid Redis URL."
# Faults that waiting will not mend, and the words by which the server or the client tells them.
_LASTING_FAULTS = {
    "Redis refused the user or password in APP_RATE_LIMIT_STORE.": ("authenticationerror",),
    "The certificate of the Redis in APP_RATE_LIMIT_STORE is not trusted; "
    "name its authority with ?ssl_ca_certs=FILE.": ("certificate verify failed",),
    "APP_RATE_LIMIT_STORE names a Redis that is no cluster; leave +cluster out.": (
        "cluster mode is not enabled",
        "cluster support disabled",
    ),
    "APP_RATE_LIMIT_STORE names a Redis cluster; write redis+cluster:// or rediss+cluster://.": (
        *("crossslot", "same slot", "movederror", "not allowed in cluster mode"),
    ),
    "The Redis user in APP_RATE_LIMIT_STORE may not count; allow it EVAL, GET, INCRBY and PEXPIRE "
    f"on the keys {_PREFIX}*.": ("nopermission", "no permissions", "can't run", "unknown command"),
    "APP_RATE_LIMIT_STORE names a database number that Redis does not have.": ("db index",),
    # An option that the client does not know is found only as it connects.
    _BAD_URL: ("typeerror",),
}


class RedisCounters:
    """A name's `{tag}` keeps a caller's counters on one node of a cluster."""

    def __init__(self, url: str) -> None:
        redis = import_extra("redis.asyncio", "redis")
        scheme, _, rest = url.replace("valkey", "redis", url.startswith("valkey")).partition(":")
        scheme, cluster, _ = scheme.partition("+cluster")
        client = redis.RedisCluster if cluster else redis.Redis
        # The meter keeps the time and tries again; a retry down here could count a hit twice.
        once = redis.retry.Retry(import_extra("redis.backoff", "redis").NoBackoff(), 0)
        options = {"retry": once, "socket_timeout": None}
        if "driver_info" in inspect.signature(client).parameters:
            # Else each new connection would read the client's version from disk.
            options["driver_info"] = None
        if scheme == "rediss":
            # The default only from redis-py 6.
            options["ssl_check_hostname"] = "ssl_cert_reqs=none" not in rest.lower()
        if cluster and int(import_extra("redis", "redis").__version__.partition(".")[0]) < 6:
            # Later versions take it from `retry`.
            options["cluster_error_retry_attempts"] = 0
        self._make_client = partial(client.from_url, f"{scheme}:{rest}", **options)
        try:
            self._redis: Any = self._make_client()
        except (ValueError, TypeError, redis.cluster.RedisClusterException):
            raise ConfigurationError(_BAD_URL) from None
        self._read_only: type[Exception] = redis.ReadOnlyError
        self._is_cluster = bool(cluster)

    async def connect(self) -> None:
        try:
            await self._redis.initialize()
            await self.add(_PROBE)
        except Exception as error:
            told = " ".join(f"{type(each).__name__} {each}" for each in _causes(error)).lower()
            for advice, signs in _LASTING_FAULTS.items():
                if any(sign in told for sign in signs):
                    await self.close()
                    raise ConfigurationError(advice) from None
            raise

    async def add(self, changes: Changes) -> Mapping[str, int]:
        if self._is_cluster:
            return await self._add_by_tag(changes)
        try:
            counts = await self._run_script(changes)
        except self._read_only:
            # After a failover the connection stays with the old primary. A new one finds the new.
            await self._redis.connection_pool.disconnect()
            counts = await self._run_script(changes)
        return dict(zip(changes, counts, strict=True))

    async def names(self, prefix: str) -> Sequence[str]:
        keys = self._redis.scan_iter(match=f"{_PREFIX}{prefix}*", count=1000)
        return list({key.decode().removeprefix(_PREFIX) async for key in keys})

    async def reap(self) -> int:
        """Redis expires its keys itself."""
        return 0

    async def close(self) -> None:
        await self._redis.aclose()

    async def _add_by_tag(self, changes: Changes) -> Mapping[str, int]:
        by_tag: dict[str, dict[str, tuple[int, int]]] = {}
        for name, change in changes.items():
            by_tag.setdefault(name.partition("}")[0], {})[name] = change
        scripts = map(self._run_script, by_tag.values())
        outcomes = await asyncio.gather(*scripts, return_exceptions=True)
        counts: dict[str, int] = {}
        for names, outcome in zip(by_tag.values(), outcomes, strict=True):
            if isinstance(outcome, BaseException):
                # A client may forget a node that has failed, even the only one that it knew.
                failed, self._redis = self._redis, self._make_client()
                await failed.aclose()
                raise outcome
            counts.update(zip(names, outcome, strict=True))
        return counts

    def _run_script(self, changes: Changes) -> Any:
        keys = [_PREFIX + name for name in changes]
        return self._redis.eval(_ADD, len(keys), *keys, to_json(list(changes.values())))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
