"""Sending changes to the counter store, in shared round trips that no request waits long for."""

import asyncio
import contextvars
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import cast

from surefoot.core.counters import CounterStore, ShardedStore
from surefoot.core.errors import ConfigurationError, Outage
from surefoot.core.logs import logger
from surefoot.core.telemetry import Telemetry

# A counter's name, the amount to add (0 reads it), and how long it must live, in milliseconds.
Change = tuple[str, int, int]
Counts = asyncio.Future[list[int] | None]
_Request = tuple[Sequence[Change], Counts]

# The time-out is counted in timer ticks of this length, so that a busy event loop is not mistaken
# for an outage.
_TICK = 0.025
# A round trip is cancelled after this long. Requests stop waiting much sooner, but a slow
# connection needs time to open.
_LONGEST_TRIP = 5.0
_LONGEST_LOOK_UP = 30.0
_RETRY_AFTER = 0.25


class Meter:
    """Sends the changes that are waiting in one round trip, and notices when the store is down."""

    def __init__(
        self, store: CounterStore, telemetry: Telemetry, timeout: float, shard: str = ""
    ) -> None:
        self.store = store
        self._telemetry = telemetry
        self._timeout = timeout
        # For the log, where this meter serves one shard of the store.
        self._at_shard = f" at {shard}" if shard else ""
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Request] = []
        self._sent: list[_Request] = []
        self._sender: asyncio.Task[None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._most_ticks = max(round(timeout / _TICK), 1)
        self._longest_trip = max(timeout, _LONGEST_TRIP)
        self._ticks = 0
        self._trip_time = self._skip_store_until = 0.0
        self._is_down = False

    async def start(self) -> None:
        """Connect now, so that the first requests do not spend their time-out on it."""
        try:
            async with asyncio.timeout(_LONGEST_TRIP):
                await self.store.connect()
        except ConfigurationError:
            raise
        except Exception as error:
            self._go_down(type(error).__name__, _RETRY_AFTER)

    def add(self, changes: Sequence[Change]) -> Counts:
        """Queue the changes, and return a future for each counter's value after its change.

        The future's result is None if the store is down.
        """
        counts: Counts = self._loop.create_future()
        if not changes or (self._is_down and time.monotonic() < self._skip_store_until):
            counts.set_result(None)
            return counts
        self._waiting.append((changes, counts))
        if self._sender is None:
            # The task serves many requests, so it must not inherit this request's context.
            self._sender = self._loop.create_task(self._send(), context=contextvars.Context())
            self._ticks, self._trip_time = 0, 0.0
            if self._watchdog is None:
                self._watch()
        return counts

    async def add_patiently(self, changes: Sequence[Change]) -> list[int]:
        """Like `add`, for an operator's command: wait longer, and raise if the store is down."""
        async with _reporting_outage():
            counts = await self.store.add({name: (amount, life) for name, amount, life in changes})
        return [counts[name] for name, _, _ in changes]

    async def names(self, prefix: str) -> Sequence[str]:
        async with _reporting_outage():
            return await self.store.names(prefix)

    async def close(self) -> None:
        self.stop()
        await self.store.close()

    def stop(self) -> None:
        self._abandon_trip()
        self._release_uncounted()

    async def _send(self) -> None:
        while self._waiting:
            self._sent, self._waiting = self._waiting, []
            self._ticks, self._trip_time = 0, 0.0
            totals: dict[str, tuple[int, int]] = {}
            for changes, _ in self._sent:
                for name, amount, lifetime in changes:
                    totals[name] = (
                        totals[name][0] + amount if name in totals else amount,
                        lifetime,
                    )
            try:
                after = await self.store.add(totals)
                before = {name: after[name] - total for name, (total, _) in totals.items()}
            except Exception as error:
                if self._sender is asyncio.current_task():
                    self._sender = None
                    self._go_down(type(error).__name__, _RETRY_AFTER)
                return
            if self._sender is not asyncio.current_task():
                return
            self._answer_requests(before)
        self._sender = None

    def _answer_requests(self, running: dict[str, int]) -> None:
        """Answer the requests as if they had reached the store one by one."""
        for changes, counts in self._sent:
            values = []
            for name, amount, _ in changes:
                running[name] += amount
                values.append(running[name])
            if not counts.done():
                counts.set_result(values)
        # An answer that comes after the requests gave up (`_sent` is then empty) lets the next
        # request try the store. Only an answer in time ends the outage.
        if self._is_down and self._sent:
            self._is_down = False
            logger.info(
                "The rate-limit store answers again%s; counting has resumed.", self._at_shard
            )
        self._sent, self._skip_store_until = [], 0.0

    def _watch(self) -> None:
        self._watchdog = self._loop.call_later(_TICK, self._tick, time.monotonic())

    def _tick(self, set_at: float) -> None:
        self._watchdog = None
        if self._sender is None:
            return
        elapsed = time.monotonic() - set_at
        # A late tick shows that this process was busy, and says nothing about the store.
        self._ticks += elapsed < 2 * _TICK
        self._trip_time += min(elapsed, 2 * _TICK)
        if self._trip_time > self._longest_trip:
            self._abandon_trip()
            self._go_down("no answer", 0)
            return
        if self._sent and self._ticks >= self._most_ticks:
            self._go_down("no answer in time", math.inf)
        self._watch()

    def _go_down(self, cause: str, rest: float) -> None:
        """Mark the store as down, release the waiting requests, and skip it for `rest` seconds."""
        if not self._is_down:
            logger.warning(
                "The rate-limit store is down%s (%s); %s are not counted.",
                self._at_shard,
                cause,
                "the callers on that shard" if self._at_shard else "requests",
            )
            self._telemetry.count("store.outages", store="counters")
        self._is_down, self._skip_store_until = True, time.monotonic() + rest
        self._release_uncounted()

    def _abandon_trip(self) -> None:
        # Do not await the cancelled task: a driver may need an answer from the hung server in order
        # to cancel.
        if self._sender is not None:
            self._sender.cancel()
        self._sender = None

    def _release_uncounted(self) -> None:
        for _, counts in self._sent + self._waiting:
            if not counts.done():
                counts.set_result(None)
        self._sent, self._waiting = [], []


class ShardedMeter(Meter):
    """A meter for each shard of the store, so that a shard that fails or hangs delays no other."""

    def __init__(self, store: CounterStore, telemetry: Telemetry, timeout: float) -> None:
        super().__init__(store, telemetry, timeout)
        self._shard_of = cast(ShardedStore, store).shard_of
        self._meters: dict[str, Meter] = {}

    def add(self, changes: Sequence[Change]) -> Counts:
        shards = [self._shard_of(name) for name, _, _ in changes]
        if not any(shards):
            # The store has not learned its shards yet, as it was down at start-up.
            return super().add(changes)
        if len(set(shards)) == 1:
            return self._meter(shards[0]).add(changes)
        # An anonymous request has counters for its route and for shared limits, which may be on
        # different shards.
        parts = [self._meter(s).add([change]) for s, change in zip(shards, changes, strict=True)]
        return self._loop.create_task(_combine_counts(parts), context=contextvars.Context())

    def stop(self) -> None:
        super().stop()
        for meter in self._meters.values():
            meter.stop()

    def _meter(self, shard: str) -> Meter:
        if shard not in self._meters:
            self._meters[shard] = Meter(self.store, self._telemetry, self._timeout, shard)
        return self._meters[shard]


async def _combine_counts(parts: list[Counts]) -> list[int] | None:
    """Combine the counts from several shards. Returns None if any of those shards is down."""
    counts = [count for part in parts for count in await part or ()]
    return counts if len(counts) == len(parts) else None


@asynccontextmanager
async def _reporting_outage() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_LONGEST_LOOK_UP):
            yield
    except Exception as error:
        raise Outage(f"the rate-limit store failed with {type(error).__name__}") from error
