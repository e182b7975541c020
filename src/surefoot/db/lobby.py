"""Where requests gather while many are queueing for SQLite's writer.

Writers leave one by one, so new ones arrive one by one, and each would have a trip to the counters
and a look-up to itself. Let in together, they share both. They would have queued anyway.
"""

import asyncio
import time

from surefoot.core.semaphore import FairSemaphore

# With so many still queueing, the writer has work until the newcomers reach it.
_CROWD = 3
# A replay or a refusal has no need of the writer, and loses this much at most.
_LONGEST_STAY = 0.02
_GLANCE = 0.002


class Lobby:
    def __init__(self, writer: FairSemaphore) -> None:
        self._writer = writer
        self._door: asyncio.Event | None = None

    async def pass_through(self) -> None:
        if (door := self._door) is None:
            if self._writer.queue_length <= _CROWD:
                return
            door = self._door = asyncio.Event()
            self._open_when_due(door, time.monotonic() + _LONGEST_STAY)
        await door.wait()

    def _open_when_due(self, door: asyncio.Event, latest: float) -> None:
        if self._writer.queue_length > _CROWD and time.monotonic() < latest:
            asyncio.get_running_loop().call_later(_GLANCE, self._open_when_due, door, latest)
        else:
            self._door = None
            door.set()
