"""The step engine: it runs one run's steps one at a time, and undoes them after a failure.

A step's result is read back from the journal if it is there. Otherwise the step is tried, and its
result commits, with its rows, before the function gets it.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from contextvars import Context, copy_context
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from surefoot.core.errors import ApiError
from surefoot.core.logs import log_unhandled
from surefoot.operations import table, values
from surefoot.operations.calls import CLEAN_UP_TIME, Call, raise_if_cancelling
from surefoot.operations.failures import rebuild, unwrap
from surefoot.operations.journal import UNDO, UNDOING, StepRecord, StepState, derived_key
from surefoot.operations.replay import Replay
from surefoot.operations.retries import Kind, after_error, why_not_again
from surefoot.operations.stops import Cancelled, Failed, NeedsOperator, Paused, Stopped, is_in_step
from surefoot.operations.threads import Submit, in_thread
from surefoot.operations.tries import Step, StepOptions

Work = Callable[[], Awaitable[Any]]
# Where the function waits for a call's answer: in a task, or in a thread.
Answer = asyncio.Future[Any] | Future[Any]
# It takes whether the function is async, whether it takes a session, and where a `def` one runs.
OpenCall = Callable[[bool, bool, Submit], AbstractAsyncContextManager[Call]]

_OVERLAP = (
    "An operation cannot pause while another step or pause is pending, as under asyncio.gather. "
    "Await them one after another, or run operations side by side with context.map."
)


@dataclass
class ForFunction(Exception):
    """Carries a call's own error to the function. Any other error is a fault of the engine."""

    error: Exception


class _Undoable(NamedTuple):
    """What the undo of a finished step needs. The step's arguments need not stay in memory."""

    id: str
    undo: Callable[..., Any] | None
    returns: TypeAdapter[Any]
    timeout: float | None
    context: Context


class Steps:
    def __init__(self, replay: Replay, doing: str, open_call: OpenCall) -> None:
        journal = replay.journal
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self.replay = replay
        # The id of the step that is being tried, and when that try began.
        self.trying: tuple[str, float] | None = None
        self._journal = journal
        self._store = journal.store
        self._control = journal.control
        self._doing = doing
        self._open_call = open_call
        self._undoable: list[_Undoable] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()
        self._pause: str | None = None
        self._overlapped: str | None = None
        self._has_returned = False
        self._has_given_up = False

    # Calls from the function

    async def wait(self, id: str, work: Work, is_pause: bool) -> Any:
        """Queue a call of an async function, and wait for its answer."""
        known, answer = self._journal.records.get(id), self.loop.create_future()
        self.start(id, work, is_pause, answer)
        try:
            return await answer
        except asyncio.CancelledError:
            # The function has given up on the call, as under `asyncio.timeout`, but it goes on.
            self._has_given_up |= not (known and known.is_final)
            raise

    def start(self, id: str, work: Work, is_pause: bool, answer: Answer) -> None:
        """Queue a call in a task of its own, because a step that has begun must be recorded."""
        known = self._journal.records.get(id)
        is_new = not (known and known.is_final)
        if self._has_returned:
            # The call comes from a task that the function has left behind.
            answer.set_exception(Stopped())
        elif self._has_given_up:
            # Run the function again from the top, where it gets the answer that it gave up on.
            answer.set_exception(self._control.stop(Paused(0)))
        elif is_new and (self._pause or (is_pause and self.replay.pending)):
            self._overlapped = self._pause
            answer.set_exception(TypeError(_OVERLAP))
        else:
            self._pause = id if is_pause and is_new else self._pause
            self.replay.pending.add(id)
            self._tasks.add(task := self.loop.create_task(self._answer(id, work, answer)))
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, id: str, work: Work, answer: Answer) -> None:
        result, error = None, None
        try:
            async with self._lock:
                self._control.check()
                if id == self._overlapped:
                    raise ForFunction(TypeError(_OVERLAP))
                is_in_step.set(True)
                result = await work()
        except BaseException as raised:
            error = self._for_function(id, raised)
        self.replay.pending.discard(id)
        self._pause = None if self._pause == id else self._pause
        if not answer.cancelled():
            answer.set_result(result) if error is None else answer.set_exception(error)

    def _for_function(self, id: str, error: BaseException) -> BaseException:
        if isinstance(error, ForFunction):
            return error.error
        if isinstance(error, Cancelled):
            # A cancellation does not stop the run, so steps in a `finally` can follow it.
            return error
        if isinstance(error, Exception):
            log_unhandled(error, f"step {id} of {self._doing}")
        # The function must not go on, or fail, as if the call had done nothing.
        return self._control.stop(error if isinstance(error, Stopped) else Stopped())

    # One step

    async def take(self, id: str, step: Step, submit: Submit = in_thread) -> Any:
        """Return the step's stored result, or run the step. The caller holds the step lock."""
        record = self.replay.reach(id, None if id.endswith(UNDO) else step.digest)
        # A step that had an undo when it acted must be undone, whatever this worker's code says.
        had_undo = bool(record and record.has_undo and record.must_be_reached)
        has_undo = step.undo is not None or had_undo or id + UNDO in self._journal.records
        if record and record.state == StepState.DONE:
            result = await self.read_back(id, step.returns)
        else:
            record = record or StepRecord(id, StepState.WAITING, self._store.clock.now())
            digest = None if id.endswith(UNDO) else step.digest
            record, result = record._replace(has_undo=has_undo, digest=digest), None
            if not record.is_final:
                record, result = await self._try(step, record, submit)
            if record.state == StepState.FAILED:
                # Made from the record, so that every run meets the same exception.
                raise ForFunction(rebuild(record.as_failure(), record.raised))
        if has_undo:
            context = copy_context()
            self._undoable.append(_Undoable(id, step.undo, step.returns, step.timeout, context))
        return result

    async def read_back(self, id: str, returns: TypeAdapter[Any]) -> Any:
        try:
            return values.decode(returns, await self._journal.result_of(id))
        except ValidationError:
            if self._journal.records[id].is_accepted:
                reason = "was given a result that is not of its type"
                raise NeedsOperator(id, reason, returns) from None
        self.replay.wait_for_other_code()
        raise NeedsOperator(id, "has a stored result that is not of its type", returns)

    async def _try(self, step: Step, record: StepRecord, submit: Submit) -> tuple[StepRecord, Any]:
        """Return the step's final record and its result, or stop the run until the next try."""
        if failed := await self._wait_for_next_try(step, record):
            return failed, None
        # Only a thread of the step's own can be left behind when its time is up.
        submit = in_thread if step.timeout else submit
        async with self._open_call(step.is_async, step.takes_session, submit) as call:
            self._control.pause_if_draining()
            record, result = await self._try_once(step, record, call)
        if record.is_final:
            return record, result
        if failed := await self._wait_for_next_try(step, record):
            return failed, None
        # Even with no pause, other operations get their turn before the next try.
        raise Paused(0)

    async def _wait_for_next_try(self, step: Step, record: StepRecord) -> StepRecord | None:
        """Stop the run unless a try is due. Return the step's failure if its tries have run out."""
        await self._stop_if_cancelled(record)
        failed = await self._give_up_if_out_of_tries(step, record)
        if not failed and (pause := record.until - self._store.clock.now()) > 0:
            raise Paused(pause)
        return failed

    async def _try_once(self, step: Step, before: StepRecord, call: Call) -> tuple[StepRecord, Any]:
        journal, id, now = self._journal, before.id, self._store.clock.now()
        if not (before.tries or before.is_unclear):
            before = before._replace(since=now)
        if step.kind is not Kind.TRANSACTION:
            # After a crash, this record tells the next run that the step may have acted.
            await journal.save(before.tried(StepState.BEGUN, is_unclear=True))
            # Each write to the journal also reads whether the operation has been cancelled.
            await self._stop_if_cancelled(before)
        # The wait for a connection, or for the database, may have outlasted the step's `within`.
        if failed := await self._give_up_if_out_of_tries(step, before):
            return failed, None
        with self._store.telemetry.span(step.name, step=id, attempt=before.tries + 1):
            self.trying = id, now
            try:
                stored, result = await self._call(step, id, call)
                done = before.tried(StepState.DONE, is_unclear=False, result=stored)
                done = done._replace(failure=None, raised=None)
                if call.scope is not None:
                    await journal.save(done, scope=call.scope)
            except Exception as error:
                return await self._record_error(step, before, call, error), None
            finally:
                self.trying = None
        if call.scope is None:
            await journal.save(done)
        return done, result

    async def _call(self, step: Step, id: str, call: Call) -> tuple[str, Any]:
        """Call the step's function. Return its result as JSON, and as it is read back."""
        supplied: dict[str, Any] = {}
        if call.scope is not None:
            supplied["session"] = call.scope.session
        if step.takes_key:
            supplied["derived_key"] = derived_key(self._store.keyring, self._journal.claimed.id, id)
        value = await call.run(step.bind(supplied), step.timeout)
        if id.endswith(UNDO):
            # Nothing reads an undo's result.
            return "null", None
        if call.scope is not None:
            # The result may be an ORM object that gets its id from the flush.
            await call.scope.flush()
        return values.encode(step.returns, value, f"The result of step {id}")

    async def _record_error(
        self, step: Step, before: StepRecord, call: Call, error: Exception
    ) -> StepRecord:
        raise_if_cancelling()
        store, cause = self._store, unwrap(error)
        # Roll back first. On SQLite, the step's transaction may hold the one writer.
        await call.close()
        if call.scope is not None and call.is_left_behind:
            # The locks of a thread that has timed out would hold up the next try, or the undos.
            await store.insist(table.evict, self._journal.claimed.worker)
        explained = await store.report(cause, f"step {before.id} of {self._doing}")
        store.telemetry.fail_span(explained.failure.code)
        record = after_error(step.kind, step.retry, before, cause, explained, store.clock.now())
        await self._journal.save(record)
        if record.is_unclear and isinstance(cause, values.UnstorableValue):
            # The step has acted, and another try would only return the same value.
            raise NeedsOperator(
                record.id, "has acted, but its result cannot be stored", step.returns
            )
        return record

    async def _give_up_if_out_of_tries(self, step: Step, record: StepRecord) -> StepRecord | None:
        """Return the step's failure if it must not be tried again, unless it needs an operator."""
        if not (reason := why_not_again(step.kind, step.retry, record, self._store.clock.now())):
            return None
        if record.is_unclear and step.waits_for_operator:
            raise NeedsOperator(record.id, reason, step.returns)
        # A try that a crash has cut off leaves no error.
        failure = record.failure or vars(self._store.errors.resolve(ApiError("INTERNAL_ERROR")))
        failed = record._replace(state=StepState.FAILED, is_unclear=False, failure=failure)
        await self._journal.save(failed)
        return failed

    async def _stop_if_cancelled(self, record: StepRecord) -> None:
        """A step that may have acted is settled first, and an undo is never cancelled."""
        if not (record.is_unclear or record.id.endswith(UNDO)):
            await self.replay.stop_if_cancelled(record)

    # The end of the function

    async def supervise(self, function: Call, work: Awaitable[Any]) -> Any:
        """Return the function's result. If it fails or is cancelled, undo its steps first."""
        replay, result, error = self.replay, None, None
        try:
            result = await work
        except (Exception, Stopped, BaseExceptionGroup) as raised:
            raise_if_cancelling()
            error = raised
            await self._let_branches_catch_up()
        self._has_returned = True
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._control.check()
        if error and not self._journal.records:
            raise error
        if error or replay.is_cancelled or UNDOING in self._journal.records:
            raise await self._undo_all(None if replay.is_cancelled else error, function.context)
        if self._has_given_up:
            raise Paused(0)
        if unsettled := [record for record in replay.missed() if record.is_unsettled]:
            replay.refuse_to_end_early(unsettled)
        return result

    def interrupt(self) -> None:
        """Cut the pending calls short."""
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    async def close(self) -> None:
        self.interrupt()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2 * CLEAN_UP_TIME)

    async def _let_branches_catch_up(self) -> None:
        """Wait for gathered branches, one of which may fail again before the others are back."""
        left = 0
        while not self._control.reason and (now := len(self.replay.missed())) not in (0, left):
            left = now
            await asyncio.sleep(0.1)

    async def _undo_all(self, cause: BaseException | None, context: Context) -> Failed:
        """Undo the finished steps, last first. Without a `cause`, the operation was cancelled."""
        store, records = self._store, self._journal.records
        if missed := self.replay.missed():
            self.replay.refuse_to_end_early(missed)
        if (undoing := records.get(UNDOING)) is None:
            failure, raised = store.errors.resolve(ApiError("OPERATION_CANCELLED")), None
            if cause is not None:
                failure, _, raised = await store.report(cause, self._doing)
            undoing = StepRecord(UNDOING, StepState.FAILED, store.clock.now())
            undoing = undoing._replace(failure=vars(failure), raised=raised)
            if self._undoable:
                await self._journal.save(undoing)
        for step in reversed(self._undoable):
            # An undo sees the function's context variables, as they were for its step.
            variables = context.copy()
            for variable, value in step.context.items():
                variables.run(variable.set, value)
            await self.loop.create_task(self._undo(step), context=variables)
        return Failed(undoing.as_failure(), undoing.raised)

    async def _undo(self, step: _Undoable) -> None:
        self._control.check()
        id = step.id + UNDO
        record = self._journal.records.get(id)
        if record and record.state == StepState.DONE:
            return
        if step.undo is None:
            self.replay.wait_for_other_code()
            # An operator can accept the undo as done only if it has a record.
            now = self._store.clock.now()
            await self._journal.save(record or StepRecord(id, StepState.WAITING, now))
            raise NeedsOperator(id, "is no longer in the code")
        options: StepOptions = {"name": id}
        if step.timeout:
            options["timeout"] = timedelta(seconds=step.timeout)
        undo = Step(step.undo, (await self.read_back(step.id, step.returns),), options)
        try:
            await self.take(id, undo)
        except ForFunction:
            code = self._journal.records[id].as_failure().code
            raise NeedsOperator(id, f"failed with {code}") from None
