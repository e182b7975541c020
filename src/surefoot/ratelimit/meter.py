"""The way to the counter store: hits share round trips, and an outage delays nobody."""

import asyncio
import contextvars
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from surefoot.logs import logger
from surefoot.telemetry import Telemetry

# A counter's name, the amount to add (0 reads it), and how long it must live, in milliseconds.
Change = tuple[str, int, int]
_Request = tuple[Sequence[Change], "asyncio.Future[list[int] | None]"]

# The 200 ms of patience are spent in ticks, so that a busy event loop is not taken for an outage.
_TICK, _TICKS = 0.025, 8
_RETRY_AFTER = 0.5


class CounterStore(Protocol):
    async def add(self, changes: Mapping[str, tuple[int, int]]) -> Mapping[str, int]:
        """Atomically add to each counter, given `(amount, lifetime)`, and return the counts."""

    async def reap(self) -> int:
        """Delete a batch of old counters and say how many."""

    async def close(self) -> None: ...


class Meter:
    def __init__(self, store: CounterStore, telemetry: Telemetry) -> None:
        self.store = store
        self._telemetry = telemetry
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Request] = []
        self._sent: list[_Request] = []
        self._sender: asyncio.Task[None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._ticks = 0
        self._down_until: float | None = None

    def add(self, changes: Sequence[Change]) -> "asyncio.Future[list[int] | None]":
        """Give each counter's value just after its change, or None while the store is down."""
        counts: asyncio.Future[list[int] | None] = self._loop.create_future()
        if self._down_until is not None and time.monotonic() < self._down_until:
            counts.set_result(None)
            return counts
        self._waiting.append((changes, counts))
        if self._sender is None:
            # The round trip serves many requests, so it runs in the context of none.
            self._sender = self._loop.create_task(self._send(), context=contextvars.Context())
            self._ticks = 0
            self._watchdog = self._watchdog or self._loop.call_later(_TICK, self._tick)
        return counts

    async def close(self) -> None:
        self._stop_sending()
        await self.store.close()

    async def _send(self) -> None:
        while self._waiting:
            self._sent, self._waiting, self._ticks = self._waiting, [], 0
            totals: dict[str, tuple[int, int]] = {}
            for changes, _ in self._sent:
                for name, amount, lifetime in changes:
                    totals[name] = (
                        totals[name][0] + amount if name in totals else amount,
                        lifetime,
                    )
            try:
                after = await self.store.add(totals)
            except Exception as error:
                if self._sender is asyncio.current_task():
                    self._go_down(type(error).__name__)
                return
            if self._sender is not asyncio.current_task():
                return
            self._share_out({name: after[name] - total for name, (total, _) in totals.items()})
        self._sender = None

    def _share_out(self, running: dict[str, int]) -> None:
        """Answer the requests as if they had reached the store one by one."""
        for changes, counts in self._sent:
            values = []
            for name, amount, _ in changes:
                running[name] += amount
                values.append(running[name])
            if not counts.done():
                counts.set_result(values)
        self._sent = []
        if self._down_until is not None:
            self._down_until = None
            logger.info("The rate-limit store answers again; counting has resumed.")

    def _tick(self) -> None:
        self._watchdog = None
        if self._sender is None:
            return
        self._ticks += 1
        if self._ticks < _TICKS:
            self._watchdog = self._loop.call_later(_TICK, self._tick)
        else:
            self._go_down("no answer in 200 ms")

    def _go_down(self, cause: str) -> None:
        if self._down_until is None:
            logger.warning("The rate-limit store is down (%s); requests are not counted.", cause)
            self._telemetry.count("store.outages", store="counters")
        self._down_until = time.monotonic() + _RETRY_AFTER
        self._stop_sending()

    def _stop_sending(self) -> None:
        if self._sender is not None:
            self._sender.cancel()
        for _, counts in self._sent + self._waiting:
            if not counts.done():
                counts.set_result(None)
        self._sender, self._sent, self._waiting = None, [], []
