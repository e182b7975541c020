"""Access to claims and records from one event loop, outside any handler's transaction."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import TypeVar

from sqlalchemy.exc import DBAPIError

from surefoot.core.batching import Batcher
from surefoot.core.clock import Clock
from surefoot.core.logs import logger
from surefoot.core.telemetry import Telemetry
from surefoot.db.faults import is_missing_table, is_read_only
from surefoot.db.pools import Pools
from surefoot.db.workers import Standing, Worker
from surefoot.idempotency import claims, records
from surefoot.idempotency.claims import Claim, KeyClaim
from surefoot.idempotency.codec import ResultCodec
from surefoot.idempotency.records import Entry, Record, Scope

T = TypeVar("T")

# If a key's work may run again, the key is taken over once its worker has been silent for this
# long, which is five missed renewals. Taking over from a live worker by mistake cannot duplicate
# rows, because only one attempt's record can commit.
_SHORT_LEASE_MS = 2500
_MOST_UNFINISHED, _TRIES, _PAUSE = 1000, 120, 0.5


class KeyStore:
    """Reads and writes claims and records. Concurrent calls share a statement; none is cached."""

    # Creates Surefoot's tables if they are missing. The runtime sets this when it starts.
    set_up_tables: Callable[[], Awaitable[object]]

    def __init__(
        self,
        pools: Pools,
        worker: Worker,
        codec: ResultCodec,
        clock: Clock,
        telemetry: Telemetry,
        wait: float,
    ) -> None:
        self.database = pools.database
        # Records go through `own`. Claims have a runner of their own only on SQLite.
        self.own, self.claims_runner = pools.own, pools.claims
        self.worker = worker
        self.codec = codec
        self.clock = clock
        self.telemetry = telemetry
        # How many seconds a duplicate waits for the request that is running.
        self.wait = wait
        # The digests of the keys whose work is running here. A duplicate of one of them can wait
        # without asking the database.
        self.running: set[bytes] = set()
        take = partial(claims.take, lock=int(worker.id, 16))
        self.taking = Batcher[KeyClaim, tuple[bool, Record | None]](
            partial(self.claims_runner.transact_retrying, take)
        )
        self.saving = Batcher[Entry, bool](partial(self.own.transact_retrying, records.save))
        self._finding = Batcher[Scope, Claim | None](
            partial(self.claims_runner.transact_retrying, claims.find)
        )
        self._deleting = Batcher[KeyClaim, bool](
            partial(self.claims_runner.transact_retrying, claims.delete)
        )
        self._loop = asyncio.get_running_loop()
        self._unfinished: set[asyncio.Task[None]] = set()

    async def take(self, wanted: KeyClaim) -> tuple[bool, Record | None]:
        """Try to claim a key. Returns whether that worked, and the key's record if it has one."""
        try:
            return await self.taking.submit(wanted)
        except DBAPIError as error:
            # A database that takes no writes can still replay.
            if is_read_only(error) and (record := await self.find_record(wanted.scope)):
                return False, record
            raise

    async def with_tables(self, call: Callable[[], Awaitable[T]]) -> T:
        """Run `call`, and once more if the tables had to be made again first.

        An app that restores a backup may drop every table that it finds, the library's too.
        """
        try:
            return await call()
        except DBAPIError as error:
            if not is_missing_table(error):
                raise
        logger.warning("Surefoot's tables are gone, and its keys with them. Making them again.")
        await self.set_up_tables()
        return await call()

    def find_record(self, scope: Scope) -> Awaitable[Record | None]:
        return self.own.transact_retrying(records.find, scope)

    def find_claim(self, scope: Scope) -> Awaitable[Claim | None]:
        return self._finding.submit(scope)

    def delete_claim(self, scope: Scope, claim: Claim, committed: bool = False) -> Awaitable[bool]:
        """Delete a claim. One that is marked as committed is deleted only with `committed`."""
        return self._deleting.submit(KeyClaim(scope, claim._replace(committed=committed)))

    async def free(self, scope: Scope, claim: Claim, record: Record | None) -> bool:
        """Delete the claim and record that were read. Returns False if they have changed since."""
        if record is None:
            return await self.delete_claim(scope, claim, claim.committed)
        if is_deleted := await self.own.transact_retrying(records.delete, scope, record):
            await self.delete_claim(scope, claim, committed=True)
        return is_deleted

    async def are_running(self, found: Sequence[Claim]) -> list[bool]:
        """Whether each claim's attempt is under way, rather than over or dead."""
        unended = {claim.owner: claim.age for claim in found if claim.age is not None}
        standings = dict(zip(unended, await self.worker.look_up(unended.items()), strict=True))
        return [self._is_running(claim, standings.get(claim.owner)) for claim in found]

    def finish_later(self, token: str, finish: Callable[[], Awaitable[object]]) -> None:
        """Keep trying to finish an attempt, so that a short outage leaves no unknown outcome.

        The attempt's token is dropped afterwards.
        """
        self._loop.call_soon_threadsafe(self._start_finishing, token, finish, context=Context())

    async def stop_saving(self) -> None:
        for task in self._unfinished:
            task.cancel()
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    async def close(self) -> None:
        await self.stop_saving()
        for batcher in (self.taking, self.saving, self._finding, self._deleting):
            await batcher.close()

    async def reap_claims(self) -> int:
        """Delete old claims. Call it before `reap_records`: a record shows that a claim is done."""
        return await self.claims_runner.transact(claims.reap)

    async def reap_records(self) -> int:
        names = await self.own.transact(records.reap)
        if self.codec.objects is not None:
            await self.codec.objects.delete([name for name in names if name])
        return len(names)

    def _is_running(self, claim: Claim, standing: Standing | None) -> bool:
        if standing is None or standing.silence_ms is None:
            return False
        if not claim.may_rerun:
            return standing.silence_ms < self.worker.lease_ms
        if claim.has_lock and standing.has_lost_lock:
            return False
        return standing.silence_ms < min(self.worker.lease_ms, _SHORT_LEASE_MS)

    def _start_finishing(self, token: str, finish: Callable[[], Awaitable[object]]) -> None:
        if len(self._unfinished) >= _MOST_UNFINISHED:
            return self.worker.drop(token, at_once=True)
        self._unfinished.add(task := self._loop.create_task(_keep_trying(finish)))
        task.add_done_callback(self._unfinished.discard)
        return task.add_done_callback(lambda _: self.worker.drop(token, at_once=True))


async def _keep_trying(finish: Callable[[], Awaitable[object]]) -> None:
    for _ in range(_TRIES):
        with suppress(Exception):
            await finish()
            return
        await asyncio.sleep(_PAUSE)
