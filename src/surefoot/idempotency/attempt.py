"""One attempt at keyed work: claim the key or replay its answer, then record what came of it.

The rule that makes it safe: the key's record commits with the work's first write, whoever commits,
or that commit is refused.
"""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from enum import Enum, auto

from sqlalchemy.exc import DBAPIError

from surefoot.core.blocking import sleep
from surefoot.core.endings import Ending
from surefoot.core.errors import ApiError
from surefoot.core.logs import logger
from surefoot.core.semaphore import FairSemaphore, Permit
from surefoot.db.commits import CommitObserver
from surefoot.db.connection import DriverConnection
from surefoot.db.faults import is_aborted, lost_a_race
from surefoot.db.scope import OUTLIVED, SessionScope
from surefoot.idempotency import records
from surefoot.idempotency.decision import Decision, KeyedRequest, decide
from surefoot.idempotency.inflight import KeyQueue
from surefoot.idempotency.records import Change, Record, State
from surefoot.idempotency.result import Result
from surefoot.idempotency.store import KeyStore

# Gives whether the key is this attempt's to take, and the record that it has.
Look = Callable[[], Awaitable[tuple[bool, Record | None]]]


class Phase(Enum):
    WAITING = auto()
    CLAIMED = auto()
    # Some of the work's rows are committed, and the record with them.
    COMMITTED = auto()
    ANSWERED = auto()
    # A commit was refused, as another attempt's record stands.
    LOST = auto()


class Attempt:
    """Call `begin`. If it gives no result, do the work and call `finish`. Always `close`.

    `scopes` hold the library's sessions that the work uses. Without a lease there is just one.
    `others` are the request's further ones, which only authentication or a guard uses.
    """

    def __init__(
        self,
        store: KeyStore,
        request: KeyedRequest,
        scopes: Sequence[SessionScope],
        observer: CommitObserver,
        others: Iterable[SessionScope] = (),
    ) -> None:
        self.request = request
        self.phase = Phase.WAITING
        self._store = store
        self._sessions = scopes
        self._neighbours = {*scopes, *others}
        self._observer = observer
        self._key_scope = request.key.scope
        self._owner = store.leases.take()
        ttl, lease = int(request.ttl * 1000), store.leases.duration_ms
        self._claim = Record(request.hashes[0], State.RUNNING, ttl, self._owner, lease)
        self._queue: KeyQueue | None = None
        self._is_first = False
        self._turn: Permit | None = None
        # The dead owner whose record this attempt replaces.
        self._replaces: str | None = None
        # The record that the commit under way carries.
        self._carried: Record | None = None
        self._answer: Record | None = None
        self._is_closed = False

    async def begin(self) -> Result | None:
        """Give the stored result, or None once the key is this attempt's."""
        store = self._store
        deadline = time.monotonic() + store.wait
        self._queue, turns = store.in_flight.join(self._key_scope.key_digest)
        self._is_first = turns is None
        record = None if turns is None else await self._wait_for_turn(self._queue, turns)
        if record is None and not self.request.is_leased:
            record = await store.peek(self._key_scope)
        if record is not None and record.has_answer and record.expires_in > 0:
            return await self._replay(record)
        look = self._look_under_lease if self.request.is_leased else self._look_under_lock
        if (result := await self._settle(look, deadline)) is None:
            self._start_work()
        return result

    @property
    def has_begun(self) -> bool:
        return self.phase is not Phase.WAITING

    @property
    def saw_commit(self) -> bool:
        """Whether the work is known to have committed anything, here or on an engine of its own."""
        return self.phase in (Phase.COMMITTED, Phase.ANSWERED) or self._observer.saw_commit

    @property
    def _has_rows(self) -> bool:
        """Whether rows are certain to have been committed."""
        return self.phase is Phase.COMMITTED or self._observer.saw_rows

    def is_final(self, ending: Ending) -> bool:
        """Whether a retry will be told of this ending, or that it is unknown, rather than run."""
        if self.request.is_leased and ending is Ending.FAULT:
            return self._has_rows or not self.request.rerun_safe
        return ending is Ending.SUCCESS or self.saw_commit

    async def has_written(self) -> bool:
        return any([await scope.has_written() for scope in self._sessions])

    async def commit(self, result: Result) -> None:
        """Commit for work that has succeeded. The last of its commits carries the answer."""
        *others, last = [scope for scope in self._sessions if scope.state.commits_on_success]
        for scope in others:
            await scope.commit()
        answer = await self._store.codec.seal(self.request.key, self._claim, result)
        await last.commit(lambda connection: self._carry(connection, answer))

    async def finish(self, ending: Ending, result: Result) -> Result | None:
        """Record the ending. Gives a result only where another attempt's stands instead."""
        await self.end_work(ending, is_stream=result.body is None)
        try:
            stands = await self._record(ending, result)
        except Exception as error:
            # The work is done whatever the table says, so its caller hears the truth.
            logger.error(
                "The outcome of a keyed request to %s could not be recorded yet (%s).",
                self._key_scope.use_case,
                type(error).__name__,
            )
            if self._answer is not None and (self.saw_commit or self.request.is_leased):
                self._store.keep_saving(Change(self._key_scope, self._answer, self._replaces))
            return None
        if stands:
            return None
        return await self._settle(self._look, time.monotonic() + self._store.wait)

    async def end_work(self, ending: Ending, *, is_stream: bool = False) -> None:
        """Drop what the work has not committed. A stream may go on reading from its cursor."""
        for scope in self._sessions:
            if is_stream and not await scope.has_written():
                await scope.give_up_claim()
            else:
                await scope.release(drop_pending=ending is not Ending.SUCCESS)

    def let_sessions_go(self) -> None:
        """What is committed from now on, by a stream or a background task, is no part of it."""
        for scope in self._sessions:
            scope.state.before_commit = scope.state.after_commit = scope.state.lock = None

    async def withdraw(self) -> None:
        """Make a stored answer unknown, as the app has failed after all."""
        committed = self._has_rows
        await self._store.runner.transact(
            records.doubt, self._key_scope, self._owner, committed, True
        )

    def close(self) -> None:
        self._is_closed = True
        self._store.leases.drop(self._owner)
        self._leave_queue()

    # Claiming

    async def _wait_for_turn(self, queue: KeyQueue, turns: FairSemaphore) -> Record | None:
        """Behind a duplicate in this process. Gives its answer, if it has got one meanwhile."""
        earlier = queue.answered
        await self._give_up_claim()
        self._turn = await turns.acquire(None, self._store.wait)
        if queue.answered is not earlier:
            return queue.answered
        if self._turn is None:
            raise self._refusal(Decision.WAIT)
        return None

    async def _settle(self, look: Look, deadline: float) -> Result | None:
        """Look until the key can be taken or replayed, or must be refused."""
        pause = 0.005
        while True:
            may_take, record = await look()
            is_running = record is not None and await self._store.is_running(record)
            decision = decide(record, self.request, is_running)
            if record is not None and decision is Decision.REPLAY:
                return await self._replay(record)
            if decision is Decision.RUN and may_take and await self._take(record):
                return None
            if decision in (Decision.MISMATCH, Decision.UNKNOWN):
                raise self._refusal(decision, record)
            await self._give_up_claim()
            if (left := deadline - time.monotonic()) <= 0:
                raise self._refusal(Decision.WAIT)
            await sleep(min(pause := pause * 2, left))

    async def _look_under_lock(self) -> tuple[bool, Record | None]:
        [scope] = self._sessions
        scope.state.lock = self._key_scope.lock
        if scope.has_snapshot:
            # A read of the table in that transaction would conflict with other keys' records.
            locked = await scope.run_on_claim_connection(lambda connection: connection.try_lock())
            return locked, await self._store.find(self._key_scope)
        for other in self._neighbours - {scope}:
            await other.free_writer()
        return await scope.run_on_claim_connection(
            lambda connection: records.claim(connection, self._key_scope)
        )

    async def _look_under_lease(self) -> tuple[bool, Record | None]:
        return True, await self._store.find(self._key_scope)

    async def _look(self) -> tuple[bool, Record | None]:
        return False, await self._store.find(self._key_scope)

    async def _take(self, record: Record | None) -> bool:
        self._replaces = record.owner if record else None
        if not self.request.is_leased:
            return True
        for scope in self._neighbours:
            await scope.free_writer()
        if saved := await self._store.save(Change(self._key_scope, self._claim, self._replaces)):
            for scope in self._sessions:
                # Authentication may have taken its snapshot, in which the claim is missing.
                await scope.renew_snapshot()
        return saved

    async def _give_up_claim(self) -> None:
        for scope in self._sessions:
            await scope.give_up_claim()

    def _start_work(self) -> None:
        self.phase = Phase.CLAIMED
        self._store.last_was_replay = False
        self._observer.reset()
        for scope in self._sessions:
            scope.state.before_commit = self._carry_if_written
            scope.state.after_commit = self._note_commit

    async def _replay(self, record: Record) -> Result:
        self._store.last_was_replay = True
        self._share(record)
        if record.request_hash not in self.request.hashes:
            raise self._refusal(Decision.MISMATCH)
        result = await self._store.codec.open(self.request.key, record)
        self._store.telemetry.count("idempotency.replays", use_case=self._key_scope.use_case)
        return result

    # Committing. These run inside the session's commit(), in its thread or greenlet.

    def _carry_if_written(self, connection: DriverConnection) -> None:
        self._carried = None
        if self.phase is Phase.ANSWERED:
            return
        if self._is_closed:
            raise RuntimeError(OUTLIVED)
        try:
            if connection.has_written():
                self._carry(connection, self._claim.committed())
        except DBAPIError as error:
            # The work has swallowed an error. As without a key, its COMMIT keeps nothing.
            if connection.is_promised or not is_aborted(error):
                raise

    def _carry(self, connection: DriverConnection, record: Record) -> None:
        self._carried = None
        try:
            connection.leave_read_only()
            saved = records.save(connection, [(*self._key_scope, *record)], self._replaces)
        except DBAPIError as error:
            if lost_a_race(error) and self.phase is Phase.CLAIMED:
                self.phase = Phase.LOST
            raise
        if not saved:
            self.phase = Phase.LOST
            raise ApiError("IDEMPOTENT_IN_FLIGHT")
        self._carried = record

    def _note_commit(self) -> None:
        if (record := self._carried) is not None:
            self.phase = Phase.ANSWERED if record.has_answer else Phase.COMMITTED
            self._answer = record if record.has_answer else None
            for scope in self._sessions:
                scope.state.lock = None

    # Recording

    async def _record(self, ending: Ending, result: Result) -> bool:
        """False means that another attempt's record stands."""
        store, scope = self._store, self._key_scope
        # A failure that cannot be stored as the answer: under a lease, or after a success.
        is_unknown = ending is Ending.FAULT and (self.request.is_leased or result.status < 400)
        if self.phase is Phase.ANSWERED and self._answer is not None:
            # The answer has committed with the work, so there is nothing left to record.
            self._share(self._answer)
        elif is_unknown and self.phase is not Phase.LOST:
            await store.runner.transact(records.doubt, scope, self._owner, self._has_rows, False)
        elif not is_unknown and (ending is Ending.SUCCESS or self.saw_commit):
            self._answer = await store.codec.seal(self.request.key, self._claim, result)
            if not await store.save(Change(scope, self._answer, self._replaces)):
                return False
            self.phase = Phase.ANSWERED
            self._share(self._answer)
        elif self.phase is Phase.LOST or (result.status == 409 and not self.request.is_leased):
            # A rollback() lets the lock go, so this conflict may be with a duplicate's rows.
            return (record := await store.find(scope)) is None or record.expires_in <= 0
        elif self.request.is_leased:
            await store.runner.transact(records.free, scope, self._owner)
        return True

    def _share(self, record: Record) -> None:
        if self._queue is not None:
            self._queue.answered = record
        self._leave_queue()

    def _leave_queue(self) -> None:
        queue, self._queue = self._queue, None
        if queue is not None:
            if self._turn is not None:
                self._turn.release()
            self._store.in_flight.leave(self._key_scope.key_digest, self._is_first)

    def _refusal(self, decision: Decision, record: Record | None = None) -> ApiError:
        code, event = _REFUSALS[decision]
        use_case, details = self._key_scope.use_case, {}
        self._store.telemetry.count(event, use_case=use_case)
        if decision is Decision.UNKNOWN:
            details = {"committed": True} if record and record.state == State.DONE else {}
            logger.error(_COMMITTED_ADVICE if details else _ADVICE, use_case)
        return ApiError(code, details=details)


_REFUSALS = {
    Decision.WAIT: ("IDEMPOTENT_IN_FLIGHT", "idempotency.in_flight_conflicts"),
    Decision.MISMATCH: ("IDEMPOTENT_REQUEST_MISMATCH", "idempotency.mismatches"),
    Decision.UNKNOWN: ("IDEMPOTENT_OUTCOME_UNKNOWN", "idempotency.unknown_outcomes"),
}
_ADVICE = (
    "The outcome of a keyed request to %s is unknown. Check what it did and run "
    "`surefoot keys release`, or declare rerun_safe=True."
)
_COMMITTED_ADVICE = (
    "A keyed request to %s committed rows, but its answer was lost. rerun_safe=True does not "
    "apply, and `surefoot keys release` needs --force, as a rerun would repeat the rows."
)
