"""Concurrency slots: how many requests a caller has running at once, across workers.

Time is cut into slices, each a third of the lease long, and each slice has a counter. A request
that takes a slot adds itself to the current slice and the next two. While it runs, its worker keeps
adding it to later slices. A dead worker stops doing so, and its slots are free again within a
lease. This needs nothing but counters, so it works on every store.
"""

import asyncio
import contextvars

from surefoot.core.clock import Clock
from surefoot.ratelimit.meter import Change, Counts, Meter

_SLICES = 3
# The seconds between checks, while a request waits for a slot whose holder has already responded.
_PAUSES = (0.005, 0.015, 0.03, 0.05)


class Slots:
    """The slots that one worker holds. A single timer renews them all, while there are any."""

    def __init__(self, meter: Meter, clock: Clock, lease_ms: int) -> None:
        self.meter = meter
        self.slice_ms = max(lease_ms // _SLICES, 1)
        self._clock = clock
        self._held: set[Slot] = set()
        self._timer: asyncio.TimerHandle | None = None

    def slices_ahead(self) -> range:
        current = int(self._clock.now() * 1000) // self.slice_ms
        return range(current, current + _SLICES)

    def start_renewing(self, slot: "Slot") -> None:
        self._held.add(slot)
        if self._timer is None:
            self._set_timer()

    def stop_renewing(self, slot: "Slot") -> None:
        self._held.discard(slot)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _set_timer(self) -> None:
        # The timer serves every request, so it must not keep the context of the first one alive.
        self._timer = asyncio.get_running_loop().call_later(
            self.slice_ms / 2000, self._renew, context=contextvars.Context()
        )

    def _renew(self) -> None:
        self._timer = None
        # The meter sends all these changes in one round trip.
        for slot in self._held:
            slot.extend()
        if self._held:
            self._set_timer()


class Slot:
    """One request's hold on a concurrency limit. Releasing it twice does no harm.

    `name` is the start of the limit's counter names, and `size` is how much the request adds.
    """

    def __init__(self, slots: Slots, name: str, size: int) -> None:
        self._slots = slots
        self._name = name
        self._size = size
        self._slices: list[int] = []
        # This request's entry in a second count, which has only the holders that have responded.
        self._answered: Slot | None = None

    async def take(self, most: int) -> int | None:
        """Try to take the slot, and return the total size of all holders, this request included.

        If the total is above `most`, the slot was not taken. None means that the store is down.
        """
        # Read before adding. If every request added itself first, those about to be refused would
        # inflate the count, and could make a free slot look taken.
        if (running := await self._read_total(most)) is None or running > most:
            return running
        if (counts := await self._hold()) is None:
            # The store may have missed the addition, and subtracting it would then free one slot
            # too many.
            self._slices = []
        if counts is None or max(counts) > most:
            await self.release()
        return max(counts) if counts else None

    async def mark_answered(self) -> None:
        """Note that the response is about to be sent, while a background task may still follow.

        The client's next request can reach another worker before this one has released its slot.
        That request sees the mark, and waits a moment instead of being refused.
        """
        if self._slices and self._answered is None:
            self._answered = answered = self._answered_slot()
            if await answered._hold() is None:
                answered._slices = []

    def release(self) -> Counts:
        """Give the slot back. It needs no await, so a request that is cancelled can call it."""
        if self._answered is not None:
            self._answered.release()
        self._slots.stop_renewing(self)
        held, self._slices = self._slices, []
        return self._slots.meter.add(self._changes(-self._size, held))

    def extend(self) -> Counts:
        """Add the slot to those of the current and coming slices that do not count it yet."""
        ahead = self._slots.slices_ahead()
        new = [each for each in ahead if each not in self._slices]
        self._slices = [each for each in self._slices if each >= ahead.start - 1] + new
        return self._slots.meter.add(self._changes(self._size, new))

    def _hold(self) -> Counts:
        self._slots.start_renewing(self)
        return self.extend()

    async def _read_total(self, most: int) -> int | None:
        """Return the total that taking this slot would make, or None if the store is down.

        If the total is above `most` only because of holders that have already responded, wait
        briefly for them to release their slots.
        """
        for pause in (*_PAUSES, None):
            ahead = list(self._slots.slices_ahead())
            reads = self._changes(0, ahead) + self._answered_slot()._changes(0, ahead)
            if (counts := await self._slots.meter.add(reads)) is None:
                return None
            running, answered = max(counts[:_SLICES]) + self._size, max(counts[_SLICES:])
            if pause is None or not running - answered <= most < running:
                break
            await asyncio.sleep(pause)
        return running

    def _answered_slot(self) -> "Slot":
        return Slot(self._slots, f"{self._name}:answered", self._size)

    def _changes(self, amount: int, slices: list[int]) -> list[Change]:
        length = self._slots.slice_ms
        lifetime = 2 * _SLICES * length + 1000
        return [(f"{self._name}:{length}ms:{each}", amount, lifetime) for each in slices]
