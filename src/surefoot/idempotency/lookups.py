"""Looking for a finished record before claiming, so that a replay needs no transaction.

Look-ups that arrive together share a round trip. Nothing is cached.
"""

import asyncio
import contextvars
from collections.abc import Sequence
from contextlib import suppress

from surefoot.db.runner import EngineRunner
from surefoot.idempotency import records
from surefoot.idempotency.records import Record, Scope

_TIMEOUT = 1.0


class Lookups:
    def __init__(self, lane: EngineRunner) -> None:
        self.lane = lane
        # On PostgreSQL the claim finds the record too, so looking first pays only while retries
        # are coming in. On SQLite it always does, as the claim must queue for the writer.
        self._always = lane.writer is not None
        self.last_was_replay = False
        self._waiting: list[tuple[Scope, asyncio.Future[Record | None]]] = []
        self._reader: asyncio.Task[None] | None = None

    async def find(self, scope: Scope) -> Record | None:
        """None also where it did not look, or could not; the claim that follows has the truth."""
        if not (self._always or self.last_was_replay):
            return None
        loop = asyncio.get_running_loop()
        self._waiting.append((scope, found := loop.create_future()))
        self._reader = self._reader or loop.create_task(self._read(), context=contextvars.Context())
        return await found  # type: ignore[no-any-return]

    async def _read(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            results: Sequence[Record | None] = [None] * len(batch)
            with suppress(Exception):
                async with asyncio.timeout(_TIMEOUT):
                    results = await self.lane.transact(records.find_all, [s for s, _ in batch])
            for (_, found), record in zip(batch, results, strict=True):
                if not found.done():
                    found.set_result(record)
        self._reader = None
