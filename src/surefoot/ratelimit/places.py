"""Places: how much a caller has running at once, across workers.

Time is cut into slices, three to a lease, and each slice has a counter. A holder adds itself to the
present slice and the next two, and to further ones for as long as it lives. So a dead worker's
places come back within a lease, and any store of counters will do.
"""

import asyncio

from surefoot.core.clock import Clock
from surefoot.ratelimit.meter import Counts, Meter

_SLICES = 3


class Places:
    def __init__(self, meter: Meter, clock: Clock, lease_ms: int) -> None:
        self.meter = meter
        self.slice_ms = max(lease_ms // _SLICES, 1)
        self._clock = clock

    def slices_ahead(self) -> range:
        present = int(self._clock.now() * 1000) // self.slice_ms
        return range(present, present + _SLICES)


class Place:
    """One request's share of what may run under a name. Releasing it twice does no harm."""

    def __init__(self, places: Places, name: str, size: int) -> None:
        self._places = places
        self._name = name
        self._size = size
        self._slices: list[int] = []
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, most: int) -> int | None:
        """Give how much is running, this included: above `most`, the place is not held.

        None means that the store is down.
        """
        # Read first: a crowd that added itself only to be refused would keep a free place shut.
        if (counts := await self._add(0, list(self._places.slices_ahead()))) is None:
            return None
        if (running := max(counts) + self._size) > most:
            return running
        if (counts := await self._extend()) is None:
            # It may not have been added, and taking it away would then make a place too many.
            self._slices = []
        if counts is None or max(counts) > most:
            await self.release()
        return max(counts) if counts else None

    def release(self) -> Counts:
        """It needs no await, so a request that is being cancelled can call it."""
        if self._timer is not None:
            self._timer.cancel()
        held, self._slices = self._slices, []
        return self._add(-self._size, held)

    def _extend(self) -> Counts:
        places, ahead = self._places, self._places.slices_ahead()
        new = [each for each in ahead if each not in self._slices]
        self._slices = [each for each in self._slices if each >= ahead.start - 1] + new
        self._timer = asyncio.get_running_loop().call_later(places.slice_ms / 2000, self._extend)
        return self._add(self._size, new)

    def _add(self, amount: int, slices: list[int]) -> Counts:
        length = self._places.slice_ms
        lifetime = 2 * _SLICES * length + 1000
        names = [f"{self._name}:{length}ms:{each}" for each in slices]
        return self._places.meter.add([(name, amount, lifetime) for name in names])
