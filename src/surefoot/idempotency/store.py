"""The keys of one service, as one event loop reaches them outside any handler's transaction."""

import asyncio
from contextlib import suppress
from contextvars import Context
from functools import partial

from surefoot.core.batching import Batcher
from surefoot.core.blocking import is_blocking
from surefoot.core.telemetry import Telemetry
from surefoot.db.leases import Leases
from surefoot.db.runner import EngineRunner
from surefoot.idempotency import records
from surefoot.idempotency.codec import ResultCodec
from surefoot.idempotency.inflight import InFlightKeys
from surefoot.idempotency.records import Change, Record, Scope

_PEEK_TIMEOUT = 1.0
_MOST_UNSAVED, _SAVING_TRIES = 1000, 120


class KeyStore:
    """Look-ups that arrive together share a round trip, and so do records. Nothing is cached."""

    def __init__(
        self,
        runner: EngineRunner,
        leases: Leases,
        codec: ResultCodec,
        telemetry: Telemetry,
        wait: float,
    ) -> None:
        self.runner = runner
        self.leases = leases
        self.codec = codec
        self.telemetry = telemetry
        # How long a duplicate waits for the request that is running.
        self.wait = wait
        self.in_flight = InFlightKeys()
        self.last_was_replay = False
        self._loop = asyncio.get_running_loop()
        self._saving: set[asyncio.Task[None]] = set()
        send = runner.transact_retrying
        self.find = Batcher[Scope, Record | None](partial(send, records.find)).submit
        self.save = Batcher[Change, bool](partial(send, records.save_batch)).submit

    async def peek(self, scope: Scope) -> Record | None:
        """Look before claiming, so that a replay needs no transaction. None proves nothing.

        Where the claim must queue for the one writer that always pays. Elsewhere the claim finds
        the record too, so it pays only while retries are coming in.
        """
        if self.last_was_replay or self.runner.writer is not None:
            with suppress(Exception):
                if is_blocking() or not self.runner.is_async:
                    return await self.find(scope)
                async with asyncio.timeout(_PEEK_TIMEOUT):
                    return await self.find(scope)
        return None

    def keep_saving(self, change: Change) -> None:
        """Go on trying to save an answer, so that a passing outage leaves no unknown outcome."""
        self._loop.call_soon_threadsafe(self._start_saving, change, context=Context())

    async def stop_saving(self) -> None:
        for task in self._saving:
            task.cancel()
        await asyncio.gather(*self._saving, return_exceptions=True)

    def _start_saving(self, change: Change) -> None:
        if len(self._saving) < _MOST_UNSAVED:
            self._saving.add(task := self._loop.create_task(self._save_eventually(change)))
            task.add_done_callback(self._saving.discard)

    async def _save_eventually(self, change: Change) -> None:
        owner = change.record.owner or ""
        try:
            for _ in range(_SAVING_TRIES):
                await asyncio.sleep(0.5)
                self.leases.held.add(owner)
                with suppress(Exception):
                    await self.save(change)
                    return
        finally:
            self.leases.drop(owner)

    async def is_running(self, record: Record) -> bool:
        """Whether a key's work is under way, rather than over or cut short."""
        if record.lease_left is None or record.state == records.State.UNKNOWN:
            return False
        return await self.leases.is_alive(record.owner or "", record.lease_left)

    async def reap(self) -> int:
        names = await self.runner.transact(records.reap)
        if self.codec.objects is not None:
            await self.codec.objects.delete([name for name in names if name])
        return len(names)
