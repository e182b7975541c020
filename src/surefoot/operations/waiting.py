"""Waiting for operations to end, wherever they run, with one poll for all who wait."""

import asyncio
from collections.abc import Callable, Container, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from surefoot.operations import table
from surefoot.operations.store import OperationStore

Outcome = dict[str, Any]
Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.01, 0.25
# When more operations than this are waited for, the intervals grow in proportion.
_MANY_WAITERS = 500


@dataclass
class _Wait:
    """Everyone who waits for one operation. The operation is polled less often over time."""

    answers: set[asyncio.Future[Outcome]] = field(default_factory=set)
    interval: float = _SHORTEST_INTERVAL
    next_poll: float = 0


class Waiters:
    """The requests and scripts that wait for operations in one event loop."""

    def __init__(self, store: OperationStore, running_here: Container[str], spawn: Spawn) -> None:
        self._store = store
        self._running_here = running_here
        self._spawn = spawn
        self._waits: dict[str, _Wait] = {}
        self._poller: asyncio.Task[None] | None = None

    async def wait(self, id: str, seconds: float | None) -> Outcome | None:
        """Return the operation's outcome, or None if it has none in time."""
        answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        (wait := self._waits.setdefault(id, _Wait())).answers.add(answer)
        if self._poller is None or self._poller.done():
            self._poller = self._spawn(self._poll())
        try:
            await asyncio.wait([answer], timeout=seconds)
        finally:
            wait.answers.discard(answer)
            if not wait.answers:
                del self._waits[id]
        return answer.result() if answer.done() else None

    def announce(self, id: str, outcome: Outcome) -> None:
        for answer in wait.answers if (wait := self._waits.get(id)) else ():
            if not answer.done():
                answer.set_result(outcome)

    def give_up(self) -> None:
        """End every wait with an empty outcome."""
        for id in self._waits:
            self.announce(id, {})

    async def _poll(self) -> None:
        """Poll for outcomes. An operation that runs here is skipped, as its run announces it."""
        loop, store = asyncio.get_running_loop(), self._store
        while self._waits:
            now, slowdown, ids = loop.time(), max(1, len(self._waits) / _MANY_WAITERS), []
            for id, wait in self._waits.items():
                if wait.next_poll <= now and id not in self._running_here:
                    ids.append(id)
                    wait.interval = min(wait.interval * 1.5, _LONGEST_INTERVAL)
                    wait.next_poll = now + wait.interval * slowdown
            # If the database cannot say, the waits run out and their requests answer 202.
            with suppress(Exception):
                for id, sealed in (await store.run(table.outcomes, ids) if ids else {}).items():
                    self.announce(id, store.seal(id).decrypt_json("outcome", sealed))
            await asyncio.sleep(_SHORTEST_INTERVAL * max(slowdown, min(len(self._waits), 5)))
