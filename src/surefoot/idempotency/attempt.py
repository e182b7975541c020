"""One attempt at keyed work: claim or replay, then record what came of it."""

import asyncio
import time
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from surefoot.core.errors import ApiError
from surefoot.core.logs import logger
from surefoot.db.commits import CommitObserver
from surefoot.db.connection import ManagedConnection
from surefoot.db.faults import error_state
from surefoot.db.unit import Unit
from surefoot.idempotency import records
from surefoot.idempotency.inflight import Line
from surefoot.idempotency.keys import ScopedKey
from surefoot.idempotency.records import Record, State
from surefoot.idempotency.result import Result

if TYPE_CHECKING:
    from surefoot.runtime import Runtime

# A unique violation, or above READ COMMITTED a serialization failure.
_MET_A_TWIN = ("23505", "SQLITE_CONSTRAINT_UNIQUE", "40001")


class Ending(Enum):
    SUCCESS = auto()
    # A 4xx, or a 503 raised on purpose: the work says that nothing happened.
    REFUSAL = auto()
    FAULT = auto()

    @classmethod
    def of(cls, status: int, on_purpose: bool, outside_effects: bool) -> "Ending":
        if status < 400:
            return cls.SUCCESS
        if status >= 500:
            return cls.REFUSAL if status == 503 and on_purpose else cls.FAULT
        # An escaped database error reads as a 4xx, yet says nothing of a card charged before it.
        return cls.REFUSAL if on_purpose or not outside_effects else cls.FAULT


class KeyedRequest(NamedTuple):
    key: ScopedKey
    hash: bytes
    ttl: float
    rerun_safe: bool


class Attempt(ABC):
    """Call `begin`. If it gives no result, do the work and call `finish`. Always `close`."""

    def __init__(self, runtime: "Runtime", request: KeyedRequest, unit: Unit) -> None:
        self.request = request
        self._runtime, self._unit = runtime, unit
        self._scope = request.key.scope
        self._line: Line | None = None
        self._has_turn = self._is_new = False
        # The owner whose unfinished record this attempt may replace.
        self._fence: str | None = None

    async def begin(self) -> Result | None:
        """Give the stored result, or None once the key is this attempt's."""
        deadline = time.monotonic() + self._runtime.settings.idempotency_wait
        self._line = line = self._runtime.twins.join(self._scope.key_digest)
        finished_earlier = line.finished
        if line.length > 1:
            await self._unit.step_aside()
        self._has_turn = await line.turn.enter(deadline - time.monotonic())
        # Only a record read or written during the wait is fresh enough to share.
        if line.finished is not None and line.finished is not finished_earlier:
            return await self._replay(line.finished)
        lookups, pause = self._runtime.lookups, 0.005
        if self._has_turn and (record := await lookups.find(self._scope)) and record.is_replayable:
            return await self._replay(record)
        while self._has_turn:
            self._unit.hold()
            locked, record = await self._unit.run(records.claim, self._scope)
            if record is not None and record.is_replayable:
                return await self._replay(record)
            lookups.last_was_replay, self._is_new = False, record is None
            if await self._is_free(record) and locked and await self._take():
                return None
            await self._unit.step_aside()
            if (left := deadline - time.monotonic()) <= 0:
                break
            await asyncio.sleep(min(pause := pause * 2, left))
        raise self._refusal("IDEMPOTENT_IN_FLIGHT", "idempotency.in_flight_conflicts")

    @abstractmethod
    def will_store(self, ending: Ending) -> bool:
        """Whether a retry will be told of this ending, rather than run."""

    @abstractmethod
    async def finish(self, ending: Ending, result: Result) -> Result | None:
        """Record the ending. Gives a result only where another attempt's stands instead."""

    async def withdraw(self) -> None:  # noqa: B027 - only a committed claim needs undoing
        """Free the key, as the work could not be started."""

    def close(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            if self._has_turn:
                line.turn.leave()
            self._runtime.twins.leave(self._scope.key_digest)

    @abstractmethod
    async def _take(self) -> bool:
        """Make the claim, whose lock is held, this attempt's."""

    async def _is_free(self, record: Record | None) -> bool:
        """Judge a record that has no result to replay."""
        if record is None or record.state == State.DONE:
            return True
        expired = record.expires_in <= 0
        if not expired:
            self._check_same_request(record)
        if await self._runtime.leases.is_running(record):
            return False
        if not (expired or self.request.rerun_safe):
            logger.error(
                "The outcome of a keyed request to %s is unknown. Check what it did and run "
                "`surefoot keys release`, or declare rerun_safe=True.",
                self._scope.use_case,
            )
            raise self._refusal("IDEMPOTENT_OUTCOME_UNKNOWN", "idempotency.unknown_outcomes")
        self._fence = record.owner
        return True

    async def _replay(self, record: Record) -> Result:
        self._runtime.lookups.last_was_replay = True
        self._share(record)
        await self._unit.release()
        self._check_same_request(record)
        result = await self._runtime.vault.open(self.request.key, record)
        self._runtime.telemetry.count("idempotency.replays", use_case=self._scope.use_case)
        return result

    async def _replay_winner(self) -> Result | None:
        record = await self._unit.transact(records.find, self._scope)
        if record is not None and record.is_replayable:
            return await self._replay(record)
        return None

    async def _give_way(self) -> Result:
        if (winner := await self._replay_winner()) is None:
            raise self._refusal("IDEMPOTENT_IN_FLIGHT", "idempotency.in_flight_conflicts")
        return winner

    async def _seal(self, result: Result) -> Record:
        key, request_hash, ttl, _ = self.request
        return await self._runtime.vault.seal(key, request_hash, result, ttl)

    def _save(self, connection: ManagedConnection, record: Record) -> bool:
        """Write the record, by the commit at the latest, unless another attempt's stands."""
        if not self._is_new:
            return records.save(connection, self._scope, record, self._fence)
        records.insert_at_commit(connection, self._scope, record)
        return True

    def _share(self, record: Record) -> None:
        if self._line is not None:
            self._line.finished = record
        self.close()

    def _check_same_request(self, record: Record) -> None:
        if record.request_hash != self.request.hash:
            raise self._refusal("IDEMPOTENT_REQUEST_MISMATCH", "idempotency.mismatches")

    def _refusal(self, code: str, event: str) -> ApiError:
        self._runtime.telemetry.count(event, use_case=self._scope.use_case)
        return ApiError(code)


class Transactional(Attempt):
    """Exactly once: the record commits in the work's own transaction, or neither does."""

    def will_store(self, ending: Ending) -> bool:
        return ending is Ending.SUCCESS or self._unit.state.committed

    async def finish(self, ending: Ending, result: Result) -> Result | None:
        if not self.will_store(ending):
            await self._unit.release()
            # A rollback() lets the lock go, so this refusal may be a twin's commit, seen as a
            # conflict. So may one at an isolation level whose snapshot precedes the lock.
            return await self._replay_winner() if result.status == 409 else None
        record = await self._seal(result)
        try:
            saved = await self._unit.commit(lambda connection: self._save(connection, record))
        except Exception as error:
            if error_state(error) in _MET_A_TWIN and (winner := await self._replay_winner()):
                return winner
            raise
        if not saved:
            return await self._give_way()
        self._share(record)
        return None

    async def _take(self) -> bool:
        return True


class Leased(Attempt):
    """Never twice: the claim commits before the work starts, and outlives a crash."""

    def __init__(self, runtime: "Runtime", request: KeyedRequest, unit: Unit) -> None:
        super().__init__(runtime, request, unit)
        self.witness = CommitObserver()
        self._owner = runtime.leases.take()

    def will_store(self, ending: Ending) -> bool:
        return ending is Ending.SUCCESS or (ending is Ending.REFUSAL and self.witness.saw_commit)

    async def finish(self, ending: Ending, result: Result) -> Result | None:
        try:
            if self.will_store(ending):
                record = (await self._seal(result))._replace(owner=self._owner)
                if await self._unit.transact(records.settle, self._scope, record):
                    self._share(record)
                    return None
            else:
                conclude = records.free if ending is Ending.REFUSAL else records.doubt
                await self._unit.transact(conclude, self._scope, self._owner)
                return None
        except Exception as error:
            # The work is done whatever the table says, so its caller hears the truth.
            logger.error(
                "The outcome of a keyed request to %s could not be recorded (%s); "
                "a retry will find it unknown.",
                self._scope.use_case,
                type(error).__name__,
            )
            return None
        return await self._give_way()

    async def withdraw(self) -> None:
        await self.finish(Ending.REFUSAL, Result(503))

    async def doubt(self) -> None:
        """Withdraw a stored result: something failed after it was sent."""
        await self._unit.transact(records.doubt, self._scope, self._owner)

    def close(self) -> None:
        self._runtime.leases.drop(self._owner)
        self.witness.is_dismissed = True
        super().close()

    async def _take(self) -> bool:
        _, request_hash, ttl, _ = self.request
        lease = self._runtime.leases.duration_ms
        claim = Record(request_hash, State.RUNNING, int(ttl * 1000), self._owner, lease)
        self._unit.carry_settings()
        try:
            return await self._unit.run(self._commit_claim, claim)
        except Exception as error:
            if error_state(error) in _MET_A_TWIN:
                return False
            raise
        finally:
            await self._unit.release()

    def _commit_claim(self, connection: ManagedConnection, claim: Record) -> bool:
        if saved := self._save(connection, claim):
            connection.commit_for_real()
        return saved
