"""Counters in Redis or Valkey."""

import asyncio
import inspect
import itertools
import re
from bisect import bisect
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic_core import to_json

from surefoot.core.counters import Changes, CounterStore
from surefoot.core.errors import ConfigurationError, import_extra

T = TypeVar("T")

_PREFIX = "surefoot:"
# One script applies a whole batch, because each command costs the client more time than it costs
# Redis.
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
            if counts[n] < 0 then
                counts[n] = redis.call('INCRBY', KEYS[n], -counts[n])
            end
        end
    end
    return counts
"""
# The changes that test a connection. They use each command of the script, and their keys are in
# different hash slots, so a cluster refuses them.
_PROBE = {"{a}:probe": (1, 1), "{b}:probe": (0, 1)}
# A cluster's MOVED or ASK error. Some releases of redis-py leave its first word out.
_REDIRECT = re.compile(r"(?:MOVED |ASK )?[0-9]+ (?P<host>\S*):(?P<port>[0-9]+)")

_BAD_URL = "APP_RATE_LIMIT_STORE is not a valid Redis URL."
# Configuration mistakes, which waiting will not fix. Each message maps to words that appear in the
# server's or the client's error.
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
    f"on the keys {_PREFIX}*, SELECT for a database other than 0, and in a cluster CLUSTER|SLOTS "
    "and ASKING.": ("nopermission", "no permissions", "can't run", "unknown command"),
    "APP_RATE_LIMIT_STORE names a database number that Redis does not have.": ("db index",),
    # An option that the client does not know is found only as it connects.
    _BAD_URL: ("typeerror",),
}


def make_redis_counters(url: str) -> "RedisCounters | ClusterCounters":
    scheme, _, rest = url.replace("valkey", "redis", url.startswith("valkey")).partition(":")
    scheme, is_cluster, _ = scheme.partition("+cluster")
    return (ClusterCounters if is_cluster else RedisCounters)(f"{scheme}:{rest}")


class RedisCounters:
    """Counters on a single server."""

    def __init__(self, url: str) -> None:
        self._redis = _make_client(url)
        self._read_only: type[Exception] = import_extra("redis", "redis").ReadOnlyError

    async def connect(self) -> None:
        async with _as_configuration_errors(self):
            await self.add(_PROBE)

    async def add(self, changes: Changes) -> Mapping[str, int]:
        try:
            counts = await _run_script(self._redis, changes)
        except self._read_only:
            # After a failover, open connections still lead to the old primary. Reconnect to reach
            # the new one.
            await self._redis.connection_pool.disconnect()
            counts = await _run_script(self._redis, changes)
        return dict(zip(changes, counts, strict=True))

    async def names(self, prefix: str) -> Sequence[str]:
        return list(await _scan(self._redis, prefix))

    async def reap(self) -> int:
        """Do nothing, because Redis expires its keys itself."""
        return 0

    async def close(self) -> None:
        await self._redis.aclose()


class ClusterCounters:
    """Counters in a cluster. The `{tag}` in their names keeps a caller's counters on one shard.

    Each node has a plain client. redis-py's cluster client drops its connections to every node
    when one fails, and may wait for the failed node before it serves the others again.
    """

    def __init__(self, url: str) -> None:
        self._key_slot = import_extra("redis.crc", "redis").key_slot
        first = _make_client(url)
        if first.connection_pool.connection_kwargs.get("db"):
            raise ConfigurationError(
                "A Redis cluster has only database 0; leave the number out of APP_RATE_LIMIT_STORE."
            )
        self._url = urlsplit(url)
        # A client for each node, by its `host:port`.
        self._clients: dict[str, Any] = {self._url.netloc.rpartition("@")[2]: first}
        # The first hash slot of each range, in order, and the address of the range's primary.
        self._starts: list[int] = [0]
        self._primaries: list[str] = [""]
        # The nodes whose last round trip failed, which may mean that the cluster has changed.
        self._failed = {""}

    def shard_of(self, name: str) -> str:
        return self._primaries[bisect(self._starts, self._key_slot(name.encode())) - 1]

    async def connect(self) -> None:
        async with _as_configuration_errors(self):
            await self._read_layout()
            # One shard that answers is enough to show the user's permissions, and to start.
            await _first_success([self._probe(address) for address in set(self._primaries)])

    async def add(self, changes: Changes) -> Mapping[str, int]:
        by_tag: dict[str, dict[str, tuple[int, int]]] = {}
        for name, change in changes.items():
            by_tag.setdefault(name.partition("}")[0] + "}", {})[name] = change
        if not self._failed.isdisjoint(map(self.shard_of, by_tag)):
            await self._read_layout()
        by_shard: dict[str, list[Changes]] = {}
        for tag, scripts in by_tag.items():
            by_shard.setdefault(self.shard_of(tag), []).append(scripts)
        counts: dict[str, int] = {}
        # The meter sends one shard's changes at a time, so this loop seldom runs twice.
        for address, all_changes in by_shard.items():
            counts |= await self._add_on(address, all_changes)
        return counts

    async def names(self, prefix: str) -> Sequence[str]:
        """List the counters with this prefix. It includes a tag, so they are all on one shard."""
        await self._read_layout()
        return list(await _scan(self._client(self.shard_of(prefix)), prefix))

    async def reap(self) -> int:
        """Do nothing, because Redis expires its keys itself."""
        return 0

    async def close(self) -> None:
        for client in list(self._clients.values()):
            await client.aclose()

    async def _add_on(self, address: str, scripts: list[Changes]) -> dict[str, int]:
        """Run a script for each tag's changes, in one round trip to the node."""
        # The node counts as failed until it answers, which also covers a trip that is cancelled.
        self._failed.add(address)
        pipeline = self._client(address).pipeline(transaction=False)
        for changes in scripts:
            _run_script(pipeline, changes)
        outcomes = await pipeline.execute(raise_on_error=False)
        if not any(isinstance(outcome, Exception) for outcome in outcomes):
            self._failed.discard(address)
        counts: dict[str, int] = {}
        for changes, outcome in zip(scripts, outcomes, strict=True):
            if isinstance(outcome, Exception):
                outcome = await self._follow_redirect(outcome, address, changes)
            counts.update(zip(changes, outcome, strict=True))
        return counts

    async def _follow_redirect(self, error: Exception, sender: str, changes: Changes) -> Any:
        """Run a script on the node that a MOVED or ASK error names. Raise any other error."""
        if (redirect := _REDIRECT.fullmatch(str(error))) is None:
            raise error
        address = _address(redirect["host"], redirect["port"], sender)
        pipeline = self._client(address).pipeline(transaction=False)
        pipeline.execute_command("ASKING")
        _run_script(pipeline, changes)
        return (await pipeline.execute())[1]

    async def _read_layout(self) -> None:
        """Ask every known node which primary has which hash slots, and take the first answer."""

        async def ask(node: str) -> list[tuple[int, str]]:
            ranges = await self._client(node).execute_command("CLUSTER", "SLOTS")
            if not ranges:
                raise ConnectionError("The cluster has assigned no hash slots.")
            return sorted(
                (start, _address(host, port, node)) for start, _, (host, port, *_), *_ in ranges
            )

        layout = await _first_success([ask(node) for node in self._clients])
        self._starts, self._primaries = map(list, zip(*layout, strict=True))
        for address in self._primaries:
            self._client(address)

    async def _probe(self, address: str) -> None:
        """Use each command of the script, under a tag that this node holds."""
        tags = (f"{{{number}}}" for number in itertools.count())
        tag = next(each for each in tags if self.shard_of(each) == address)
        await self._add_on(address, [{f"{tag}:probe": (1, 1), f"{tag}:read": (0, 1)}])

    def _client(self, address: str) -> Any:
        if address not in self._clients:
            user, at, _ = self._url.netloc.rpartition("@")
            url = self._url._replace(netloc=user + at + address).geturl()
            self._clients[address] = _make_client(url)
        return self._clients[address]


def _make_client(url: str) -> Any:
    redis = import_extra("redis.asyncio", "redis")
    # Turn off the client's timeouts and retries. `Meter` has its own, and a retry here could count
    # a request twice.
    once = redis.retry.Retry(import_extra("redis.backoff", "redis").NoBackoff(), 0)
    options = {"retry": once, "socket_timeout": None}
    if "driver_info" in inspect.signature(redis.Redis).parameters:
        # Without this, each new connection would read the client's version from disk.
        options["driver_info"] = None
    if url.startswith("rediss:"):
        # This is the default only from redis-py 6.
        options["ssl_check_hostname"] = "ssl_cert_reqs=none" not in url.lower()
    try:
        return redis.Redis.from_url(url, **options)
    except (ValueError, TypeError):
        raise ConfigurationError(_BAD_URL) from None


def _run_script(client: Any, changes: Changes) -> Any:
    keys = [_PREFIX + name for name in changes]
    return client.eval(_ADD, len(keys), *keys, to_json(list(changes.values())))


async def _scan(client: Any, prefix: str) -> set[str]:
    keys = client.scan_iter(match=f"{_PREFIX}{prefix}*", count=1000)
    return {key.decode().removeprefix(_PREFIX) async for key in keys}


def _address(host: bytes | str | None, port: int | str, sender: str) -> str:
    """Format a node's address for a URL. A missing host means the host of `sender`."""
    name = host.decode() if isinstance(host, bytes) else host
    name = name if name and name != "?" else str(urlsplit(f"//{sender}").hostname)
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


async def _first_success(calls: list[Coroutine[Any, Any, T]]) -> T:
    """Run the calls side by side, and return the first result, or else the first call's error."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        for finished in asyncio.as_completed(tasks):
            with suppress(Exception):
                return await finished
        return await tasks[0]
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                # Mark the error as seen, or asyncio would log it.
                task.exception()


@asynccontextmanager
async def _as_configuration_errors(store: CounterStore) -> AsyncIterator[None]:
    """Turn a failure that comes from the settings into a `ConfigurationError`."""
    try:
        yield
    except Exception as error:
        told = " ".join(f"{type(each).__name__} {each}" for each in _causes(error)).lower()
        for advice, signs in _LASTING_FAULTS.items():
            if any(sign in told for sign in signs):
                await store.close()
                raise ConfigurationError(advice) from None
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
