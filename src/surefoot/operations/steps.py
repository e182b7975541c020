"""The step engine: it runs an operation's steps one at a time, and undoes them after a failure.

If the journal has a step's result, the step is not called. Otherwise the step is tried, and its
result commits together with its rows before the operation's function gets that result.

A step is never retried within a run. After an error the engine raises `Paused`, which ends the
run, and the next run comes back to the step when its next try is due.

Here "the function" is the operation's function, and a "call" is one of its steps or pauses.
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
from surefoot.operations.calls import CLEAN_UP_TIME, Call, Submit, in_thread, raise_if_cancelling
from surefoot.operations.failures import rebuild, unwrap
from surefoot.operations.journal import UNDO, UNDOING, StepRecord, StepState, derived_key
from surefoot.operations.replay import Replay
from surefoot.operations.retries import StepKind, after_error, why_tries_are_over
from surefoot.operations.step_calls import Step, StepOptions
from surefoot.operations.stops import Cancelled, Failed, NeedsOperator, Paused, Stopped, is_in_step

# What the engine does for one call: `Steps.run_step`, or a function from `pauses`.
Work = Callable[[], Awaitable[Any]]
# The future on which the function waits for a call's result, in its task or in its thread.
Answer = asyncio.Future[Any] | Future[Any]
# `Job.open_call`, whose arguments are `is_async`, `takes_session` and `submit`.
OpenCall = Callable[[bool, bool, Submit], AbstractAsyncContextManager[Call]]

_OVERLAP = (
    "An operation cannot pause while another step or pause is pending, as under asyncio.gather. "
    "Await them one after another, or run operations side by side with context.map."
)


@dataclass
class CallFailed(Exception):
    """Wraps an error that the function may catch. Any other error is a fault of the engine."""

    error: Exception


class _Undoable(NamedTuple):
    """What the undo of a finished step needs. The step's arguments need not stay in memory."""

    id: str
    undo: Callable[..., Any] | None
    returns: TypeAdapter[Any]
    timeout: float | None
    context: Context


class Steps:
    """The step engine of one run."""

    def __init__(self, replay: Replay, subject: str, open_call: OpenCall) -> None:
        """`subject` names the operation in log messages."""
        journal = replay.journal
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self.replay = replay
        # The id of the step that is being tried, and when that try began.
        self.current_try: tuple[str, float] | None = None
        self._journal = journal
        self._store = journal.store
        self._control = journal.control
        self._subject = subject
        self._open_call = open_call
        self._undoable: list[_Undoable] = []
        self._tasks: set[asyncio.Task[None]] = set()
        # Calls run one at a time and in order, even if the function gathers them.
        self._lock = asyncio.Lock()
        # The id of a new pause that has no answer yet. If the function makes another call
        # meanwhile, both are refused, and the pause's id is also noted as `_refused_pause`.
        self._pending_pause: str | None = None
        self._refused_pause: str | None = None
        self._has_returned = False
        # Whether the function has stopped waiting for a call that had no stored result.
        self._has_abandoned_call = False

    # Calls from the function

    async def wait(self, id: str, work: Work, is_pause: bool) -> Any:
        """Queue a call of an async function, and wait for its answer."""
        known, answer = self._journal.records.get(id), self.loop.create_future()
        self.start(id, work, is_pause, answer)
        try:
            return await answer
        except asyncio.CancelledError:
            # The function has stopped waiting, as under `asyncio.timeout`, but the call goes on.
            self._has_abandoned_call |= not (known and known.is_final)
            raise

    def start(self, id: str, work: Work, is_pause: bool, answer: Answer) -> None:
        """Queue a call, whose result or error goes to `answer`.

        The call has a task of its own, so that a step which has begun is recorded even if the
        function's task is cancelled.
        """
        known = self._journal.records.get(id)
        is_new = not (known and known.is_final)
        if self._has_returned:
            # The call comes from a task that the function has left behind.
            answer.set_exception(Stopped())
        elif self._has_abandoned_call:
            # Run the function again from the top. It then gets the abandoned call's stored result,
            # as every later run will, so that all runs take the same branch from here on.
            answer.set_exception(self._control.stop(Paused(0)))
        elif is_new and (self._pending_pause or (is_pause and self.replay.pending)):
            self._refused_pause = self._pending_pause
            answer.set_exception(TypeError(_OVERLAP))
        else:
            self._pending_pause = id if is_pause and is_new else self._pending_pause
            self.replay.pending.add(id)
            self._tasks.add(task := self.loop.create_task(self._run_call(id, work, answer)))
            task.add_done_callback(self._tasks.discard)

    async def _run_call(self, id: str, work: Work, answer: Answer) -> None:
        result, error = None, None
        try:
            async with self._lock:
                self._control.check()
                if id == self._refused_pause:
                    raise CallFailed(TypeError(_OVERLAP))
                is_in_step.set(True)
                result = await work()
        except BaseException as raised:
            error = self._error_for_function(id, raised)
        self.replay.pending.discard(id)
        self._pending_pause = None if self._pending_pause == id else self._pending_pause
        if not answer.cancelled():
            answer.set_result(result) if error is None else answer.set_exception(error)

    def _error_for_function(self, id: str, error: BaseException) -> BaseException:
        """Return the exception to raise in the function, for an error during one of its calls."""
        if isinstance(error, CallFailed):
            return error.error
        if isinstance(error, Cancelled):
            # A cancellation does not stop the run, so steps in a `finally` can follow it.
            return error
        if isinstance(error, Exception):
            log_unhandled(error, f"step {id} of {self._subject}")
        # Stop the run. If the function could catch this error, it would go on, or fail, as if the
        # call had done nothing.
        return self._control.stop(error if isinstance(error, Stopped) else Stopped())

    # One step

    async def run_step(self, id: str, step: Step, submit: Submit = in_thread) -> Any:
        """Return the step's stored result, or run the step. The caller holds the step lock."""
        digest = None if id.endswith(UNDO) else step.digest
        record = self.replay.reach(id, digest)
        # A step that had an undo when it acted must be undone, even if a deploy has removed it.
        had_undo = bool(record and record.has_undo and record.must_be_reached)
        has_undo = step.undo is not None or had_undo or id + UNDO in self._journal.records
        if record and record.state == StepState.DONE:
            result = await self.read_back(id, step.returns)
        else:
            record = record or StepRecord(id, StepState.WAITING, self._store.clock.now())
            record, result = record._replace(has_undo=has_undo, digest=digest), None
            if not record.is_final:
                record, result = await self._try_if_due(step, record, submit)
            if record.state == StepState.FAILED:
                # Build the exception from the stored record, so that every run raises the same one.
                record = self._journal.records[id]
                raise CallFailed(rebuild(record.as_failure(), record.raised))
        if has_undo:
            context = copy_context()
            self._undoable.append(_Undoable(id, step.undo, step.returns, step.timeout, context))
        return result

    async def read_back(self, id: str, returns: TypeAdapter[Any]) -> Any:
        """Return a finished step's stored result, as the type that the step declares."""
        try:
            return values.decode(returns, await self._journal.result_of(id))
        except ValidationError:
            if self._journal.records[id].is_accepted:
                reason = "was given a result that is not of its type"
                raise NeedsOperator(id, reason, returns) from None
        self.replay.pause_if_deploying()
        raise NeedsOperator(id, "has a stored result that is not of its type", returns)

    async def _try_if_due(
        self, step: Step, record: StepRecord, submit: Submit
    ) -> tuple[StepRecord, Any]:
        """Return the step's final record and its result, or stop the run until the next try."""
        if failed := await self._wait_for_next_try(step, record):
            return failed, None
        # A `def` step with a timeout needs its own thread, which can be left behind if it hangs.
        submit = in_thread if step.timeout else submit
        async with self._open_call(step.is_async, step.takes_session, submit) as call:
            self._control.pause_if_draining()
            record, result = await self._try_once(step, record, call)
        if record.is_final:
            return record, result
        if failed := await self._wait_for_next_try(step, record):
            return failed, None
        # The next try is due already. End the run all the same, so that other operations can run.
        raise Paused(0)

    async def _wait_for_next_try(self, step: Step, record: StepRecord) -> StepRecord | None:
        """Stop the run unless a try is due. Return the step's failure if its tries have run out."""
        await self._stop_if_cancelled(record)
        failed = await self._give_up_if_out_of_tries(step, record)
        if not failed and (pause := record.until - self._store.clock.now()) > 0:
            raise Paused(pause)
        return failed

    async def _try_once(self, step: Step, before: StepRecord, call: Call) -> tuple[StepRecord, Any]:
        """Call the step, and commit its result or its error. `before` is its record so far."""
        journal, id, now = self._journal, before.id, self._store.clock.now()
        if not (before.tries or before.is_unclear):
            before = before._replace(since=now)
        if step.kind is not StepKind.TRANSACTION:
            # After a crash, this record tells the next run that the step may have acted.
            await journal.save(before.tried(StepState.BEGUN, is_unclear=True))
            # Each write to the journal also reads whether the operation has been cancelled.
            await self._stop_if_cancelled(before)
        # The wait for a connection, or for the database, may have outlasted the step's `within`.
        if failed := await self._give_up_if_out_of_tries(step, before):
            return failed, None
        with self._store.telemetry.span(step.name, step=id, attempt=before.tries + 1):
            self.current_try = id, now
            try:
                stored, result = await self._call(step, id, call)
                done = before.tried(StepState.DONE, is_unclear=False, result=stored)
                done = done._replace(failure=None, raised=None)
                if call.scope is not None:
                    await journal.save(done, scope=call.scope)
            except Exception as error:
                return await self._record_error(step, before, call, error), None
            finally:
                self.current_try = None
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
        """Roll back a try that has raised, and store its error and when the next try is due."""
        raise_if_cancelling()
        store, cause = self._store, unwrap(error)
        # Roll back before writing the journal. On SQLite, the step may hold the write lock.
        await call.close()
        if call.scope is not None and call.is_left_behind:
            # The locks of a thread that has timed out would hold up the next try, or the undos.
            await store.run_with_retries(table.end_transaction, self._journal.claimed.worker)
        explained = await store.report(cause, f"step {before.id} of {self._subject}")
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
        """If the step must not be tried again, record it as failed and return that record.

        If it may have acted, and that matters, the operation waits for an operator instead.
        """
        if not (
            reason := why_tries_are_over(step.kind, step.retry, record, self._store.clock.now())
        ):
            return None
        if record.is_unclear and step.waits_for_operator:
            raise NeedsOperator(record.id, reason, step.returns)
        # The record has no error if a crash cut the last try off.
        failure = record.failure or vars(self._store.errors.resolve(ApiError("INTERNAL_ERROR")))
        failed = record._replace(state=StepState.FAILED, is_unclear=False, failure=failure)
        await self._journal.save(failed)
        return failed

    async def _stop_if_cancelled(self, record: StepRecord) -> None:
        """Raise a cancellation, but not from an undo, nor from a step that may have acted.

        Such a step must first get a clear answer, so that the engine knows whether to undo it.
        """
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
            # The function has taken no step, so `Job` treats the error as a plain operation's.
            raise error
        if error or replay.is_cancelled or UNDOING in self._journal.records:
            raise await self._undo_all(None if replay.is_cancelled else error, function.context)
        if self._has_abandoned_call:
            # The function has ended without that call's result, which a new run will give it.
            raise Paused(0)
        if unsettled := [record for record in replay.unreached_steps() if record.is_unsettled]:
            replay.refuse_to_end_early(unsettled)
        return result

    def interrupt(self) -> None:
        """Cancel the tasks of the pending calls."""
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    async def close(self) -> None:
        self.interrupt()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2 * CLEAN_UP_TIME)

    async def _let_branches_catch_up(self) -> None:
        """Wait for as long as the function's other tasks keep reaching their stored steps.

        Under `asyncio.gather`, one branch may raise its stored failure before the other branches
        have come back to their finished steps, whose undos the engine needs.
        """
        left = 0
        while not self._control.reason:
            before, left = left, len(self.replay.unreached_steps())
            if left in (0, before):
                return
            await asyncio.sleep(0.1)

    async def _undo_all(self, cause: BaseException | None, context: Context) -> Failed:
        """Undo the finished steps, last first. Without a `cause`, the operation was cancelled."""
        store, records = self._store, self._journal.records
        if missed := self.replay.unreached_steps():
            self.replay.refuse_to_end_early(missed)
        if (undoing := records.get(UNDOING)) is None:
            failure, raised = store.errors.resolve(ApiError("OPERATION_CANCELLED")), None
            if cause is not None:
                failure, _, raised = await store.report(cause, self._subject)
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
        """Run a step's undo, as a step of its own. If the undo fails, an operator is needed."""
        self._control.check()
        id = step.id + UNDO
        record = self._journal.records.get(id)
        if record and record.state == StepState.DONE:
            return
        if step.undo is None:
            self.replay.pause_if_deploying()
            # An operator can accept the undo as done only if it has a record.
            now = self._store.clock.now()
            await self._journal.save(record or StepRecord(id, StepState.WAITING, now))
            raise NeedsOperator(id, "is no longer in the code")
        options: StepOptions = {"name": id}
        if step.timeout:
            options["timeout"] = timedelta(seconds=step.timeout)
        undo = Step(step.undo, (await self.read_back(step.id, step.returns),), options)
        try:
            await self.run_step(id, undo)
        except CallFailed:
            code = self._journal.records[id].as_failure().code
            raise NeedsOperator(id, f"failed with {code}") from None
