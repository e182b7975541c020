"""An operation's steps in one run: each is read back from the journal, or tried and recorded.

A step that only writes keeps its transaction open until the function's next move, and commits
with that: the mark that the next step has begun, or the operation's result. If the function waits
for anything else instead, it commits at once.
"""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, NoReturn

from pydantic import ValidationError

from surefoot.core.errors import ApiError, Failure
from surefoot.core.logs import logger
from surefoot.db.joined import JoinedScope
from surefoot.operations.calls import Call, raise_if_cancelling, report
from surefoot.operations.journal import UNDOING, Journal, StepRecord, StepState, derived_key
from surefoot.operations.stops import Cancelled, Control, NeedsOperator, Paused, Stopped
from surefoot.operations.store import OperationStore
from surefoot.operations.threads import Submit, in_thread
from surefoot.operations.tries import Kind, Step, after_error, why_not_again

# How long an operation waits for a worker whose code has all of its steps.
_LONGEST_DEPLOY = 900

_is_in_step = ContextVar("surefoot_in_step", default=False)


class Failed(Stopped):
    """The operation's steps are undone, and it ends with this failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _Uncommitted(NamedTuple):
    call: Call
    step: Step
    before: StepRecord
    done: StepRecord


class Steps:
    def __init__(
        self,
        store: OperationStore,
        journal: Journal,
        control: Control,
        *,
        id: str,
        doing: str,
        open_scope: Callable[[bool], JoinedScope],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._store = store
        self._journal = journal
        self._control = control
        self._id = id
        self._doing = doing
        self._open_scope = open_scope
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        # The steps that must be settled or undone before it can end, and are yet to be met again.
        self._unreached = {id for id, record in journal.records.items() if _binds(record)}
        # Calls that an earlier run made under a count which has now gone to another.
        self._displaced: dict[tuple[str, str], str] = {}
        self._undoable: list[tuple[Step, str]] = []
        self._uncommitted: _Uncommitted | None = None
        self._function: Call | None = None
        self._has_returned = False
        self._given_up: list[str] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._turn = asyncio.Lock()

    # For the function

    def identify(self, name: str) -> str:
        if _is_in_step.get():
            raise TypeError("A step cannot run another step, or sleep.")
        self._control.begin_acting()
        with self._counting:
            self._counts[name] += 1
            return f"{name}#{self._counts[name]}"

    async def run(self, step: Step, submit: Submit = in_thread) -> Any:
        known = self._journal.records.get(step.id)
        try:
            return await self._in_turn(partial(self._run, step, submit))
        except asyncio.CancelledError:
            # The function has given up on it, but it may act all the same.
            if known is None or known.state not in (StepState.DONE, StepState.FAILED):
                self._given_up.append(step.id)
            raise

    async def sleep(self, id: str, seconds: float) -> None:
        await self._in_turn(partial(self._sleep, id, seconds))

    def commit_if_idle(self) -> None:
        if self._uncommitted and not (self._tasks or (self._function and self._function.is_over)):
            self._start(self._save)

    def check_cancelled(self) -> None:
        if self._counts and not (self._tasks or self._has_returned or _is_in_step.get()):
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
        if self._given_up:
            await self._start_again()
        if any(self._journal.records[id].is_unclear for id in self._unreached):
            await self._wait_for_other_code()
        return result

    async def close(self) -> None:
        """At shutdown, a step that is under way gets a moment to have its answer recorded."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=self._control.grace_left())
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self._uncommitted is not None:
            await self._uncommitted.call.close()

    # One at a time

    async def _in_turn(self, work: Callable[[], Awaitable[Any]]) -> Any:
        if self._has_returned:
            # A task that the function has left behind.
            raise Stopped
        # Shielded, as a step that has begun must be recorded even if the function gives up on it.
        return await asyncio.shield(self._start(work))

    def _start(self, work: Callable[[], Awaitable[Any]]) -> asyncio.Task[Any]:
        is_after_giving_up = bool(self._given_up) and not self._has_returned

        async def in_turn() -> Any:
            try:
                async with self._turn:
                    self._control.check()
                    if is_after_giving_up and work != self._save:
                        await self._start_again()
                    _is_in_step.set(True)
                    return await work()
            except Stopped as reason:
                raise self._control.stop(reason) from None
            finally:
                self._tasks.discard(task)

        task = asyncio.create_task(in_turn())
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        self._tasks.add(task)
        return task

    async def _start_again(self) -> None:
        """The step that was given up has ended, so from the top the function gets its answer."""
        await self._save()
        raise Paused(0)

    async def _run(self, step: Step, submit: Submit) -> Any:
        self._unreached.discard(step.id)
        record = self._journal.records.get(step.id)
        name = step.id.rpartition("#")[0]
        has_acted = record is not None and (record.is_unclear or record.state == StepState.DONE)
        call = record.call if record and has_acted else step.call
        if call and call != step.call and not step.id.endswith(":undo"):
            self._displaced[name, call] = step.id
        if record is None or record.state not in (StepState.DONE, StepState.FAILED):
            if not step.id.endswith(":undo") and (first := self._displaced.get((name, step.call))):
                await self._save()
                raise NeedsOperator(None, f"would repeat {first} as {step.id}: its order changed")
            has_undo, now = "undo" in step.options, self._store.clock.now()
            record = record or StepRecord(step.id, StepState.WAITING, now)
            record = await self._try(step, record._replace(has_undo=has_undo, call=call), submit)
        if record.result is None:
            raise _as_error(record)
        try:
            result = step.decode(record.result)
        except ValidationError:
            if record.is_accepted:
                raise NeedsOperator(step.id, "was given a result that is not of its type") from None
            await self._wait_for_other_code(step.id)
        if "undo" in step.options:
            self._undoable.append((step, record.result))
        return result

    async def _sleep(self, id: str, seconds: float) -> None:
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

    async def _try(self, step: Step, record: StepRecord, submit: Submit) -> StepRecord:
        """Give the step's final record, or stop the function."""
        await self._begin(step, record)
        is_async = inspect.iscoroutinefunction(step.function)
        scope = self._open_scope(is_async) if step.takes("session") else None
        # Only a thread of its own can be left behind when its time is up.
        call = Call(scope, self._control, in_thread if step.timeout else submit)
        try:
            try:
                done = await self._call(step, record, call)
                if scope is not None and step.kind is Kind.TRANSACTION:
                    self._uncommitted = _Uncommitted(call, step, record, done)
                elif scope is not None:
                    await self._journal.save(done, scope=scope)
            finally:
                if self._uncommitted is None:
                    await call.close()
        except Exception as error:
            record = await self._record_error(step, record, error)
            if record.state != StepState.FAILED:
                await self._try_again_later(step, record)
            return record
        if scope is None:
            await self._save(done)
        return done

    async def _begin(self, step: Step, record: StepRecord) -> None:
        """Commit the step before it, and the mark of one that acts outside."""
        may_stop = not (record.is_unclear or step.id.endswith(":undo"))
        if may_stop:
            self._stop_if_ending()
        if record.tries:
            await self._pause_until_due(step, record)
        if step.kind is Kind.TRANSACTION:
            await self._save()
        else:
            tries = record.tries + 1
            await self._save(record._replace(state=StepState.BEGUN, is_unclear=True, tries=tries))
        # That commit may have brought word of a cancellation.
        if may_stop and self._is_ending() and not self._unreached:
            await self._save(record)
            raise Cancelled

    async def _call(self, step: Step, record: StepRecord, call: Call) -> StepRecord:
        supplied: dict[str, Any] = {"session": call.scope.session} if call.scope else {}
        if step.takes("derived_key"):
            supplied["derived_key"] = derived_key(self._store.keyring, self._id, step.id)
        value = await call.run(step.bind(supplied), step.timeout)
        if call.scope is not None:
            await call.scope.flush()
        result = step.encode(value)
        tries = record.tries + 1
        return record._replace(state=StepState.DONE, is_unclear=False, tries=tries, result=result)

    async def _record_error(self, step: Step, before: StepRecord, error: Exception) -> StepRecord:
        raise_if_cancelling()
        failure = report(error, self._store.errors, f"step {step.id} of {self._doing}")
        record = after_error(step.kind, before, error, failure, self._store.clock.now())
        await self._save(record)
        return record

    async def _try_again_later(self, step: Step, record: StepRecord) -> NoReturn:
        if not (record.is_unclear or step.id.endswith(":undo")):
            self._stop_if_ending()
        await self._pause_until_due(step, record)
        raise Paused(0)

    async def _pause_until_due(self, step: Step, record: StepRecord) -> None:
        now = self._store.clock.now()
        if (reason := why_not_again(step.kind, record, now)) or record.until > now:
            await self._save()
            raise NeedsOperator(step.id, reason) if reason else Paused(record.until - now)

    # Committing

    async def _save(self, *records: StepRecord) -> None:
        """Commit the records, with the step that is still open."""
        journal = self._journal
        if await self.commit_open_step(
            lambda scope, done: journal.save(done, *records, scope=scope)
        ):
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
        if uncommitted is None or uncommitted.call.scope is None:
            return False
        try:
            try:
                await commit(uncommitted.call.scope, uncommitted.done)
            finally:
                await uncommitted.call.close()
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
            await self._wait_for_other_code()
        errors, records = self._store.errors, self._journal.records
        if UNDOING not in records:
            if cause is None or isinstance(cause, Cancelled):
                failure = errors.resolve(ApiError("OPERATION_CANCELLED"))
            else:
                failure = report(cause, errors, self._doing)
            now = self._store.clock.now()
            await self._save(StepRecord(UNDOING, StepState.FAILED, now, failure=asdict(failure)))
        self._control.reason = None
        for step, result in reversed(self._undoable):
            self._control.check()
            undo = step.undoing(result)
            try:
                await asyncio.shield(self._start(partial(self._run, undo, in_thread)))
            except ApiError as error:
                raise NeedsOperator(undo.id, f"failed with {error.code}") from None
        return Failure(**records[UNDOING].failure or {})

    async def _wait_for_other_code(self, step: str | None = None) -> None:
        """This worker's code cannot read a step's result, or never came to a step that binds."""
        await self._save()
        records = list(self._journal.records.values())
        latest = max(max(record.since, record.until) for record in records)
        if self._store.clock.now() - latest < _LONGEST_DEPLOY:
            logger.warning("%s waits for a worker that has its other steps.", self._doing)
            raise Paused(2)
        if step is not None:
            raise NeedsOperator(step, "has a stored result that is not of its type")
        failed = (record.id for record in reversed(records) if record.state == StepState.FAILED)
        missed = sorted(self._unreached)
        raise NeedsOperator(
            next((id for id in failed if id != UNDOING), missed[0]),
            f"ended the function before it came to {', '.join(missed)}",
        )


def _binds(record: StepRecord) -> bool:
    """Whether the operation cannot fail without coming back to this step."""
    is_undoable = record.has_undo and record.state == StepState.DONE
    return (is_undoable or record.is_unclear) and not record.id.endswith(":undo")


def _as_error(record: StepRecord) -> ApiError:
    """The same in the run that met the failure as in those that read it back."""
    return Failure(**record.failure or {}).as_error()
