"""An operation's steps in one run: each is read back from the journal, or tried and recorded.

A step that only writes keeps its transaction open until the function's next move, and commits
with that: the mark that the next step has begun, or the operation's result. If the function waits
for anything else instead, it commits at once.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from surefoot.core.errors import ApiError, Failure
from surefoot.core.logs import log_unhandled, logger
from surefoot.db.joined import JoinedScope
from surefoot.operations.calls import Call, raise_if_cancelling, report
from surefoot.operations.digests import CallOrder
from surefoot.operations.journal import UNDO, UNDOING, Journal, StepRecord, StepState, derived_key
from surefoot.operations.stops import Cancelled, Failed, NeedsOperator, Paused, Stopped, is_in_step
from surefoot.operations.threads import Submit, in_thread
from surefoot.operations.tries import Kind, Step, after_error, why_not_again

# How long an operation waits for a worker whose code has all of its steps.
_LONGEST_DEPLOY = 900
# How long a `def` function has for its next move before the last step commits without it.
_NEXT_MOVE = 0.01

Work = Callable[[], Awaitable[Any]]
# Where the function waits for the work: in a task, or in a thread.
Answer = TypeVar("Answer", asyncio.Future[Any], Future[Any])


class _Uncommitted(NamedTuple):
    scope: JoinedScope
    step: Step
    before: StepRecord
    done: StepRecord


class Steps:
    def __init__(
        self, journal: Journal, doing: str, open_scope: Callable[[bool], JoinedScope]
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self._journal = journal
        self._store = journal.store
        self._control = journal.control
        self._doing = doing
        self._open_scope = open_scope
        self._counts: dict[str, int] = {}
        self._counting = threading.Lock()
        # The steps that must be settled or undone before it can end, and are yet to be met again.
        self._unreached = {id for id, record in journal.records.items() if record.binds}
        self._order = CallOrder()
        self._undoable: list[tuple[Step, str]] = []
        self._uncommitted: _Uncommitted | None = None
        self._idle: asyncio.Handle | None = None
        self._function: Call | None = None
        self._has_returned = False
        self._has_given_up = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._turn = asyncio.Lock()

    # For the function

    def identify(self, name: str) -> str:
        if is_in_step.get():
            raise TypeError("A step cannot run another step, or sleep.")
        self._control.begin_acting()
        with self._counting:
            self._counts[name] = count = self._counts.get(name, 0) + 1
        return f"{name}#{count}"

    async def run(self, step: Step) -> Any:
        known = self._journal.records.get(step.id)
        try:
            return await self.start(partial(self.take, step), self.loop.create_future())
        except asyncio.CancelledError:
            # The function has given up on it, but it may act all the same.
            self._has_given_up |= not (known and known.is_final)
            raise

    def start(self, work: Work, answer: Answer) -> Answer:
        """Cancelling the answer leaves the work alone: a step that has begun must be recorded."""
        if self._has_returned:
            # A task that the function has left behind.
            answer.set_exception(Stopped())
            return answer
        return self._spawn(self._start_again if self._has_given_up else work, answer)

    def check_cancelled(self) -> None:
        if self._counts and not (self._tasks or self._has_returned or is_in_step.get()):
            self._stop_if_ending()

    # For the job

    async def supervise(self, function: Call, work: Awaitable[Any]) -> Any:
        """Give the function's result. If it fails or is cancelled, undo its steps first."""
        self._function = function
        result, error = None, None
        try:
            result = await work
        except (Exception, Stopped, BaseExceptionGroup) as raised:
            raise_if_cancelling()
            error = raised
            await self._let_branches_catch_up()
        self._has_returned = True
        while self._tasks:
            await asyncio.wait(self._tasks)
        reason = self._control.reason
        if reason or error or UNDOING in self._journal.records:
            has_steps = self._journal.records or self._uncommitted
            if has_steps and (reason is None or isinstance(reason, Cancelled)):
                raise Failed(await self._undo(reason or error))
            raise reason or error or Stopped
        if self._has_given_up:
            await self._start_again()
        if any(self._journal.records[id].is_unclear for id in self._unreached):
            await self._wait_for_unreached()
        return result

    async def close(self) -> None:
        """At shutdown, a step that is under way gets a moment to have its answer recorded."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=self._control.grace_left())
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        if self._uncommitted is not None:
            await self._uncommitted.scope.close()

    # One at a time

    def _spawn(self, work: Work, answer: Answer) -> Answer:
        if self._idle is not None:
            self._idle.cancel()
        self._tasks.add(self.loop.create_task(self._take_turn(work, answer)))
        return answer

    async def _take_turn(self, work: Work, answer: Answer) -> None:
        task = asyncio.current_task()
        try:
            async with self._turn:
                self._control.check()
                is_in_step.set(True)
                settle = partial(answer.set_result, await work())
        except Stopped as reason:
            settle = partial(answer.set_exception, self._control.stop(reason))
        except asyncio.CancelledError:
            settle = partial(answer.set_exception, self._control.stop(Stopped()))
        except BaseException as error:
            settle = partial(answer.set_exception, error)
        self._tasks.discard(task)
        if not answer.cancelled():
            settle()
        if self._uncommitted is not None:
            # The answer has woken an async function, whose next move so comes first.
            delay = _NEXT_MOVE if isinstance(answer, Future) else 0
            self._idle = self.loop.call_later(delay, self._commit_if_idle)

    def _commit_if_idle(self) -> None:
        self._idle = None
        if self._uncommitted and not (self._tasks or (self._function and self._function.is_over)):
            self._spawn(self._save, self.loop.create_future()).cancel()

    async def _start_again(self) -> None:
        """The step that was given up has ended, so from the top the function gets its answer."""
        await self._save()
        raise Paused(0)

    async def take(self, step: Step, submit: Submit = in_thread) -> Any:
        """In its turn: give the step's result, from the journal or from a try."""
        self._unreached.discard(step.id)
        try:
            return await self._take(step, submit)
        except Exception as error:
            if not ((record := self._journal.records.get(step.id)) and record.binds):
                raise
            # The function would fail, or go on, as if the step had done nothing.
            raise_if_cancelling()
            log_unhandled(error, f"step {step.id} of {self._doing}")
            raise Stopped from None

    async def _take(self, step: Step, submit: Submit) -> Any:
        record = self._journal.records.get(step.id)
        digests, has_undo = step.digests(), step.undo is not None
        call = " ".join(digests)
        if record and (record.is_unclear or record.state == StepState.DONE):
            if record.call and not step.is_undo:
                self._order.meet(step.id, digests, record.call)
            has_undo |= record.has_undo or step.id + UNDO in self._journal.records
        elif record:
            record = record._replace(call=call)
        if record and record.is_final:
            result = await self._read_back(step, record)
        elif not step.is_undo and (first := self._order.made_as(step.id, digests)):
            await self._save()
            raise NeedsOperator(None, f"would repeat {first} as {step.id}: its order changed")
        else:
            now = self._store.clock.now()
            record = record or StepRecord(step.id, StepState.WAITING, now, call=call)
            record, result = await self._try(step, record._replace(has_undo=has_undo), submit)
        if has_undo:
            self._undoable.append((step, record.result or ""))
        return result

    async def _read_back(self, step: Step, record: StepRecord) -> Any:
        if record.result is None:
            raise record.as_failure().as_error()
        try:
            return step.decode(record.result)
        except ValidationError:
            if record.is_accepted:
                raise NeedsOperator(step.id, "was given a result that is not of its type") from None
        await self._wait_for_other_code()
        raise NeedsOperator(step.id, "has a stored result that is not of its type")

    async def sleep(self, id: str, seconds: float) -> None:
        """In its turn."""
        now = self._store.clock.now()
        known = self._journal.records.get(id)
        record = known or StepRecord(id, StepState.WAITING, now, now + seconds)
        if record.state == StepState.DONE:
            return
        await self._save(*([] if known else [record]))
        self._stop_if_ending()
        if record.until > now and not self._is_ending():
            raise Paused(record.until - now)
        await self._save(record._replace(state=StepState.DONE))

    async def _try(self, step: Step, record: StepRecord, submit: Submit) -> tuple[StepRecord, Any]:
        """Give the step's final record and its result, raise its failure, or stop the function."""
        await self._begin(step, record)
        scope = self._open_scope(step.is_async) if step.takes_session else None
        # Only a thread of its own can be left behind when its time is up.
        call = Call(scope, self._control, in_thread if step.timeout else submit)
        try:
            try:
                done, result = await self._call(step, record, call)
                if scope is not None and step.kind is Kind.TRANSACTION:
                    self._uncommitted = _Uncommitted(scope, step, record, done)
                elif scope is not None:
                    await self._journal.save(done, scope=scope)
            finally:
                if self._uncommitted is None:
                    await call.close()
        except Exception as error:
            if scope is not None and step.timeout and not (step.is_async or call.is_over):
                # Its thread hangs on, and its locks would hold up the next try or the undos.
                scope.give_up_writer()
                await self._journal.end_transactions()
            record = await self._record_error(step, record, error)
        else:
            if scope is None:
                await self._save(done)
            return done, result
        if record.state == StepState.FAILED:
            # From the record, so that a run which reads it back meets the same error.
            raise record.as_failure().as_error()
        if not (record.is_unclear or step.is_undo):
            self._stop_if_ending()
        await self._pause_until_due(step, record)
        raise Paused(0)

    async def _begin(self, step: Step, record: StepRecord) -> None:
        """Commit the step before it, and the mark of one that acts outside."""
        may_stop = not (record.is_unclear or step.is_undo)
        if may_stop:
            self._stop_if_ending()
        if record.tries:
            await self._pause_until_due(step, record)
        if step.kind is Kind.TRANSACTION:
            await self._save()
        else:
            await self._save(record.tried(StepState.BEGUN, is_unclear=True))
        # That commit may have brought word of a cancellation.
        if may_stop and self._is_ending() and not self._unreached:
            await self._save(record)
            raise Cancelled

    async def _call(self, step: Step, record: StepRecord, call: Call) -> tuple[StepRecord, Any]:
        supplied: dict[str, Any] = {}
        if call.scope is not None:
            supplied["session"] = call.scope.session
        if step.takes_key:
            supplied["derived_key"] = derived_key(self._store.keyring, self._journal.id, step.id)
        if step.is_async and not step.timeout:
            value = await call.run_here(step.bind(supplied))
        else:
            value = await call.run(step.bind(supplied), step.timeout)
        if call.scope is not None:
            await call.scope.flush()
        stored, result = step.encode(value)
        return record.tried(StepState.DONE, is_unclear=False, result=stored), result

    async def _record_error(self, step: Step, before: StepRecord, error: Exception) -> StepRecord:
        raise_if_cancelling()
        failure = report(error, self._store.errors, f"step {step.id} of {self._doing}")
        record = after_error(step.kind, before, error, failure, self._store.clock.now())
        await self._save(record)
        return record

    async def _pause_until_due(self, step: Step, record: StepRecord) -> None:
        now = self._store.clock.now()
        if (reason := why_not_again(step.kind, record, now)) or record.until > now:
            await self._save()
            raise NeedsOperator(step.id, reason) if reason else Paused(record.until - now)

    # Committing

    async def _save(self, *records: StepRecord) -> None:
        """Commit the records, with the step that is still open."""
        journal = self._journal
        if self._uncommitted is not None:
            await self.commit_open_step(lambda s, done: journal.save(done, *records, scope=s))
            return
        try:
            if records:
                await journal.save(*records)
        except Exception as error:
            raise_if_cancelling()
            logger.warning("A step of %s was not recorded (%s).", self._doing, type(error).__name__)
            raise Paused(1) from None

    async def commit_open_step(
        self, commit: Callable[[JoinedScope, StepRecord], Awaitable[None]]
    ) -> bool:
        """Hand `commit` the step that has yet to commit. False means that there is none."""
        uncommitted, self._uncommitted = self._uncommitted, None
        if uncommitted is None:
            return False
        try:
            try:
                await commit(uncommitted.scope, uncommitted.done)
            finally:
                await uncommitted.scope.close()
        except Exception as error:
            # The function has gone on as if it had succeeded, so it starts again from the top.
            # A cancellation must wait for that too, or it would undo rows that were never kept.
            await self._record_error(uncommitted.step, uncommitted.before, error)
            raise Paused(0) from None
        return True

    # Ending without success

    def _is_ending(self) -> bool:
        return self._control.is_cancel_asked or UNDOING in self._journal.records

    def _stop_if_ending(self) -> None:
        """A step that a deploy has put before finished ones runs, as the way to their undos."""
        if self._is_ending() and not self._unreached:
            raise self._control.stop(Cancelled())

    async def _let_branches_catch_up(self) -> None:
        """Results are read back at once, so one branch may fail before another is where it was."""
        left = None
        while self._unreached and left != len(self._unreached) and not self._control.reason:
            left = len(self._unreached)
            await asyncio.sleep(0.1)

    async def _undo(self, cause: BaseException | None) -> Failure:
        if self._unreached:
            await self._wait_for_unreached()
        errors, records = self._store.errors, self._journal.records
        if UNDOING not in records:
            if cause is None or isinstance(cause, Cancelled):
                failure = errors.resolve(ApiError("OPERATION_CANCELLED"))
            else:
                failure = report(cause, errors, self._doing)
            now = self._store.clock.now()
            await self._save(StepRecord(UNDOING, StepState.FAILED, now, failure=vars(failure)))
        self._control.reason = None
        for step, result in reversed(self._undoable):
            self._control.check()
            await (self._run_undo(step.undoing(result)) if step.undo else self._miss_undo(step))
        return records[UNDOING].as_failure()

    async def _run_undo(self, undo: Step) -> None:
        try:
            await self._spawn(partial(self.take, undo), self.loop.create_future())
        except ApiError as error:
            raise NeedsOperator(undo.id, f"failed with {error.code}") from None

    async def _miss_undo(self, step: Step) -> None:
        """The step had an undo when it acted, and this worker's code gives it none."""
        record = self._journal.records.get(id := step.id + UNDO)
        if record is None or record.state != StepState.DONE:
            await self._wait_for_other_code()
            # With a record, an operator can accept it as done.
            await self._save(record or StepRecord(id, StepState.WAITING, self._store.clock.now()))
            raise NeedsOperator(id, "is no longer in the code")

    async def _wait_for_other_code(self) -> None:
        """Pause for as long as a deploy may be under way."""
        await self._save()
        latest = max(max(record.since, record.until) for record in self._journal.records.values())
        if self._store.clock.now() - latest < _LONGEST_DEPLOY:
            logger.warning("%s waits for a worker that has its other steps.", self._doing)
            raise Paused(2)

    async def _wait_for_unreached(self) -> None:
        await self._wait_for_other_code()
        records = reversed(self._journal.records.values())
        failed = (record.id for record in records if record.state == StepState.FAILED)
        missed = sorted(self._unreached)
        raise NeedsOperator(
            next((id for id in failed if id != UNDOING), missed[0]),
            f"ended the function before it came to {', '.join(missed)}",
        )
