"""One attempt at keyed work: claim the key or replay its answer, then store the outcome.

One rule makes this safe. Whoever commits the work's first write, the key's record is committed with
it, or else that commit is refused.
"""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from sqlalchemy import Dialect
from sqlalchemy.exc import DBAPIError

from surefoot.core.blocking import sleep
from surefoot.core.endings import Ending
from surefoot.core.errors import ApiError, ConfigurationError
from surefoot.core.logs import logger
from surefoot.db.faults import is_aborted, is_forbidden, lost_a_race
from surefoot.db.scope import SessionScope
from surefoot.db.tracking import TrackedTransaction
from surefoot.idempotency import claims, records
from surefoot.idempotency.claims import Claim, KeyClaim
from surefoot.idempotency.decision import Decision, KeyedRequest, as_claim, decide, frees_key
from surefoot.idempotency.records import Entry, Record, State
from surefoot.idempotency.result import Result
from surefoot.idempotency.store import KeyStore

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.025


class Attempt:
    """One try at running the work for an idempotency key.

    Call `begin`. If that returns no result, do the work and call `finish`. Always call `close`.
    While the work runs, the attempt is the `CommitHook` of its sessions and of its context.
    """

    # Whether the work is known to have committed, with the record or without.
    has_committed = False
    # Whether the attempt's answer is known to be stored.
    is_answered = False
    # Whether another attempt has taken the key, so that a commit had to be refused.
    is_lost = False

    # Whether the record is known to be committed, and whether it has been sent with any COMMIT.
    _has_record = _has_sent_record = False
    # While `commit` runs: the scope that it commits, and the record, with the answer, to insert.
    _answer: tuple[SessionScope, Record] | None = None
    # Whether the attempt has put its key in `KeyStore.running`.
    _is_running = False
    # Whether the attempt is known to leave no claim behind, because it was refused, has replayed or
    # has deleted its claim.
    _leaves_no_claim = False
    # Until this time on the monotonic clock, commits in the attempt's context belong to it.
    _open_until = 0.0

    def __init__(
        self, store: KeyStore, request: KeyedRequest, enclosing: "Attempt | None" = None
    ) -> None:
        """`enclosing` is the attempt whose work has called `run_once`, if any."""
        self.request = request
        # The transactions on the service's engines in which the work has run a statement. Each maps
        # to its count of possible writes from before the work first used it.
        self.transactions: dict[TrackedTransaction, int] = {}
        self._enclosing = enclosing
        self._store = store
        self._scope = request.key.scope
        self._token: str | None = store.worker.hold()
        may_rerun = frees_key(Ending.DEATH, request.rerun, committed=False)
        self._claim = Claim(request.hashes[0], self._token, int(request.ttl * 1000), may_rerun)
        self._record = Record(request.hashes[0], State.DONE, self._claim.expires_in, self._token)

    @property
    def is_open(self) -> bool:
        """Whether the work may be running, so that its commits are this attempt's."""
        return time.monotonic() < self._open_until

    async def begin(self) -> Result | None:
        """Return the key's stored result, or None once the key is this attempt's."""
        store = self._store
        await store.worker.wait_until_started()
        try:
            result = await store.with_tables(partial(self._wait_for_key, may_claim=True))
        except BaseException as error:
            # The claim may have been made although its statement failed or was cancelled. A claim
            # that may run again is free once its token is dropped; any other must be deleted.
            if not self._claim.may_rerun and type(error) is not ApiError:
                self._finish_later(self._withdraw_claim)
            raise
        if result is None:
            self._is_running, self._open_until = True, math.inf
            store.running.add(self._scope.key_digest)
        return result

    async def commit(self, scope: SessionScope, result: Result) -> None:
        """Commit successful work. If this is its first commit, store the answer in it too."""
        if scope.is_in_transaction and not (self.has_committed or scope.uses_other_engines):
            self._answer = (
                scope,
                await self._store.codec.seal(self.request.key, self._record, result),
            )
        try:
            await scope.commit()
        finally:
            self._answer = None

    async def leaves_changes(self, besides: SessionScope | None) -> bool:
        """Whether the work has uncommitted writes in any transaction but that of `besides`."""
        for transaction, earlier_writes in [*self.transactions.items()]:
            is_others = besides is None or transaction.owner is not besides
            has_written = is_others and transaction.possible_writes > earlier_writes
            if has_written and await transaction.has_changed_rows():
                return True
        return False

    async def forget_reads(self) -> None:
        """Stop following the transactions that have only read. Call it while none is in use."""
        for transaction in [*self.transactions]:
            # Keep following a SQLite transaction: it holds the writer even if it has changed no
            # row.
            if transaction.connection.dialect.name != "sqlite":
                with suppress(DBAPIError):
                    if transaction.may_have_written and not await transaction.has_changed_rows():
                        self.transactions.pop(transaction, None)

    async def will_be_stored(self, ending: Ending) -> bool:
        """Whether this ending will be stored as the key's answer, so that a retry replays it."""
        self._notice_unseen_commits()
        with suppress(Exception):
            await self._check_failed_commit()
            return not (self.is_answered or self._frees_key(ending))
        return not self._frees_key(ending)

    async def finish(self, ending: Ending, result: Result) -> Result | None:
        """Store the result or free the key, as the ending requires.

        Returns None, unless another attempt has taken the key and stored a result. That result is
        then returned, and is the one to send.
        """
        self._notice_unseen_commits()
        self._open_until = 0.0
        try:
            stands = self.is_answered or await self._store_ending(ending, result)
        except Exception as error:
            # The work has happened even though storing its outcome failed. Give the caller the real
            # result, and keep trying to store it in the background.
            logger.error(_NOT_STORED_YET, self._scope.use_case, type(error).__name__)
            self._finish_later(partial(self._store_ending, ending, result))
            stands = True
        self._stop_running()
        return None if stands else await self._wait_for_key(may_claim=False)

    async def replace_answer(self, failure: Result) -> None:
        """Store a failure in place of this attempt's success, which the app has failed to keep."""
        await self._store.own.transact(records.replace, await self._seal(Ending.FAULT, failure))

    def close(self) -> None:
        """Give up the key. If the attempt has not finished, it now counts as dead.

        The work's thread may still be running. So for one more lease, its commits still insert the
        record or are refused.
        """
        self._stop_running()
        if self._open_until == math.inf:
            self._open_until = time.monotonic() + self._store.worker.lease_ms / 1000
        if (token := self._token) is not None:
            self._token = None
            # A claim without an answer makes retries wait until its token is gone, so tell other
            # workers at once.
            blocks_retries = not (self.is_answered or self._leaves_no_claim)
            self._store.worker.drop(token, at_once=blocks_retries)

    # Claiming

    async def _wait_for_key(self, *, may_claim: bool) -> Result | None:
        """Poll the key until it can be claimed or replayed, or the request must be refused.

        Returns the result to replay, or None once the key is claimed. Without `may_claim`, None
        means that there is nothing to replay.
        """
        store, scope = self._store, self._scope
        deadline, pause, dead_owner = time.monotonic() + store.wait, _FIRST_PAUSE, None
        while True:
            claim = record = None
            if not may_claim:
                record = await store.find_record(scope)
            elif scope.key_digest not in store.running:
                is_taken, record = await store.take(KeyClaim(scope, self._claim))
                if is_taken and record is None:
                    return None
            if record is not None:
                claim = as_claim(record)
            elif scope.key_digest not in store.running:
                claim = await store.find_claim(scope)
                if claim is None and not may_claim:
                    return None
            if claim is not None and claim.owner == self._claim.owner:
                # The claim is this attempt's own, as when `take` was retried after a lost reply.
                return None
            if claim is not None:
                has_answer = record is not None and record.has_answer
                is_known_dead = has_answer or claim.owner == dead_owner
                if not is_known_dead and not (await store.are_running([claim]))[0]:
                    # Look once more, as that attempt may have stored its answer just now.
                    dead_owner = claim.owner
                    continue
                decision = decide(claim, has_answer, not is_known_dead, self.request)
                if decision is Decision.REPLAY and record is not None:
                    return await self._replay(record)
                if decision is Decision.RUN and not may_claim:
                    return None
                if decision is Decision.RUN:
                    await store.free(scope, claim, record)
                    continue
                if decision is not Decision.WAIT:
                    raise self._refusal(decision, claim.committed)
            if (left := deadline - time.monotonic()) <= 0:
                raise self._refusal(Decision.WAIT)
            await sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _replay(self, record: Record) -> Result:
        self._leaves_no_claim = True
        result = await self._store.codec.open(self.request.key, record)
        self._store.telemetry.count("idempotency.replays", use_case=self._scope.use_case)
        return result

    async def _withdraw_claim(self) -> None:
        await self._store.taking.wait_until_sent()
        await self._store.delete_claim(self._scope, self._claim)

    def _refusal(self, decision: Decision, committed: bool = False) -> ApiError:
        code, event = _REFUSALS[decision]
        use_case, details, self._leaves_no_claim = self._scope.use_case, {}, True
        self._store.telemetry.count(event, use_case=use_case)
        if decision is Decision.UNKNOWN:
            details = {"committed": True} if committed else {}
            logger.error(_ANSWER_LOST if committed else _UNKNOWN, use_case)
        return ApiError(code, details=details)

    # As a commit hook. These run inside SQLAlchemy's events, in the app's thread or greenlet.

    def is_ours(self, dialect: Dialect) -> bool:
        return dialect in self._store.database.dialects

    def watch(self, transaction: TrackedTransaction) -> None:
        if transaction not in self.transactions:
            still_open = {each: n for each, n in [*self.transactions.items()] if each.is_open}
            self.transactions = still_open | {transaction: transaction.possible_writes}

    def before_commit(self, transaction: TrackedTransaction) -> None:
        """Insert the key's record into the transaction, unless it is known to be committed."""
        owner, outer = transaction.owner, self._enclosing
        if outer is not None and outer.is_open and not (owner and owner.hook is self):
            # This is not the work's own session, so it may also hold rows of the enclosing attempt,
            # whose record must then commit too.
            outer.before_commit(transaction)
        if self._has_record:
            return
        store, connection, record = self._store, transaction.connection, self._record
        if self._answer is not None and self._answer[0] is transaction.owner:
            record = self._record if self._answer[0].uses_other_engines else self._answer[1]
        connection.clock = store.clock
        limits = store.worker.lease_ms, store.database.idle_limit_ms
        try:
            is_inserted = records.carry(connection, Entry(self._scope, record), *limits)
        except DBAPIError as error:
            # The work has caught a database error, which aborted the transaction. Let the COMMIT go
            # ahead and save nothing, as it would without a key.
            if is_aborted(error) and not transaction.is_promised:
                return
            if is_forbidden(error):
                raise ConfigurationError(_NEEDS_GRANTS) from error
            self.is_lost |= lost_a_race(error)
            raise
        if is_inserted:
            self._has_sent_record = True
            transaction.on_commit += (partial(self._note_record, record),)
        elif is_inserted is not None:
            # Another attempt's record is there. None would mean that there was nothing to commit.
            self.is_lost = True
            raise ApiError("IDEMPOTENT_IN_FLIGHT")

    def note_other_commit(self, is_async: bool) -> None:
        """Mark the claim, so that no retry runs the work again even if this process dies now."""
        if self.has_committed:
            return
        mark = claims.mark_committed, KeyClaim(self._scope, self._claim)
        self.has_committed = True
        if not self._store.worker.run_from_event(is_async, *mark):
            self.is_lost = True
            raise ApiError("IDEMPOTENT_IN_FLIGHT")

    def _note_record(self, record: Record) -> None:
        self._has_record = self.has_committed = True
        self.is_answered |= record.has_answer

    # Ending

    def _frees_key(self, ending: Ending) -> bool:
        return frees_key(ending, self.request.rerun, self.has_committed)

    def _notice_unseen_commits(self) -> None:
        """Look for a commit made directly on the driver, which fires no SQLAlchemy event."""
        for transaction in [*self.transactions]:
            if transaction.is_open and transaction.connection.has_committed_unseen():
                self.has_committed = True

    async def _check_failed_commit(self) -> None:
        """Look up the record after a COMMIT that raised, because it may have succeeded anyway."""
        if self._has_sent_record and not self._has_record:
            record = await self._store.find_record(self._scope)
            self._has_sent_record = False
            if record is not None and record.owner == self._claim.owner:
                self._note_record(record)

    async def _store_ending(self, ending: Ending, result: Result) -> bool:
        """Store the result or delete the claim. Returns False if another attempt has the key."""
        store, scope, claim = self._store, self._scope, self._claim
        await self._check_failed_commit()
        if self.is_answered:
            return True
        if not self._frees_key(ending):
            self.is_answered = await store.saving.submit(await self._seal(ending, result))
            if self.is_answered and ending not in (Ending.SUCCESS, Ending.REFUSAL):
                logger.warning(
                    _STORED_AFTER_COMMIT if self.has_committed else _STORED, scope.use_case
                )
            if not self.is_answered:
                await store.delete_claim(scope, claim, committed=True)
            return self.is_answered
        if ending is Ending.OUTAGE and not self.is_lost:
            # Leave the claim: asking the database to delete it would delay the 503, and dropping
            # the attempt's token frees the key anyway.
            return True
        was_held = await store.delete_claim(scope, claim)
        self._leaves_no_claim = True
        return was_held and not self.is_lost

    async def _seal(self, ending: Ending, result: Result) -> Entry:
        state = State.DONE if self.has_committed or ending is Ending.SUCCESS else State.FAILED
        record = self._record._replace(state=state)
        if result.failure is not None:
            result = result._replace(failure=result.failure.final())
        return Entry(self._scope, await self._store.codec.seal(self.request.key, record, result))

    def _finish_later(self, finish: Callable[[], Awaitable[object]]) -> None:
        if (token := self._token) is not None:
            self._token = None
            self._store.finish_later(token, finish)

    def _stop_running(self) -> None:
        if self._is_running:
            self._is_running = False
            self._store.running.discard(self._scope.key_digest)


class CommitRefuser:
    """A hook that refuses to commit writes, for a session whose attempt has failed or died.

    The attempt's thread may still be running, and must not commit while a retry does the same work.
    """

    is_open = True

    def is_ours(self, dialect: Dialect) -> bool:
        return True

    def watch(self, transaction: TrackedTransaction) -> None:
        pass

    def before_commit(self, transaction: TrackedTransaction) -> None:
        if transaction.connection.holds_locks():
            raise RuntimeError(
                "This session's request or call has failed, and a retry may be running. Work that "
                "outlives it needs a session from surefoot.open_session() or open_sync_session()."
            )

    def note_other_commit(self, is_async: bool) -> None:
        pass


class CommitDiscarder(CommitRefuser):
    """The hook for access checks before a replay. It turns each commit into a rollback."""

    def __init__(self, store: KeyStore) -> None:
        self._dialects = store.database.dialects

    def is_ours(self, dialect: Dialect) -> bool:
        return dialect in self._dialects

    def before_commit(self, transaction: TrackedTransaction) -> None:
        transaction.connection.roll_back()


_REFUSALS = {
    Decision.WAIT: ("IDEMPOTENT_IN_FLIGHT", "idempotency.in_flight_conflicts"),
    Decision.MISMATCH: ("IDEMPOTENT_REQUEST_MISMATCH", "idempotency.mismatches"),
    Decision.UNKNOWN: ("IDEMPOTENT_OUTCOME_UNKNOWN", "idempotency.unknown_outcomes"),
}
_UNKNOWN = (
    "The outcome of a keyed request to %s is unknown. Check what it did and run "
    "`surefoot keys release`, or declare rerun_safe=True."
)
_ANSWER_LOST = (
    "A keyed request to %s committed rows, but its answer was lost. rerun_safe=True does not "
    "apply, and `surefoot keys release` needs --force, as a rerun would repeat the rows."
)
_STORED = (
    "A keyed request to %s failed and may have acted, so its retries get the same failure. To let "
    "them run, declare outside_effects=False or rerun_safe=True, raise "
    "ApiError(..., nothing_happened=True), or run `surefoot keys release`."
)
_STORED_AFTER_COMMIT = (
    "A keyed request to %s failed after a commit, so its retries get the same failure. "
    "outside_effects=False, rerun_safe=True and nothing_happened apply only before a commit. To "
    "let a retry run, remove its rows and run `surefoot keys release --force`."
)
_NOT_STORED_YET = "The outcome of a keyed request to %s could not be recorded yet (%s)."
_NEEDS_GRANTS = (
    "The role of this transaction may not write the idempotency record. Run: "
    "GRANT USAGE ON SCHEMA surefoot TO the_role; "
    "GRANT SELECT, INSERT, UPDATE ON surefoot.idempotency_keys TO the_role; "
    "GRANT EXECUTE ON FUNCTION surefoot.record_key TO the_role;"
)
