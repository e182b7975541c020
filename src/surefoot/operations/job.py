"""One run of one claimed operation: do the work, and commit that behind the fence.

Every runner comes through here, so a repeated or late run is harmless whoever makes it.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError, Failure, Outage, WriterBusy
from surefoot.core.logs import logger, request_id
from surefoot.db.connection import DriverConnection
from surefoot.db.faults import error_state, explain
from surefoot.db.joined import JoinedScope
from surefoot.operations import signals, table
from surefoot.operations.calls import Call, raise_if_cancelling, report
from surefoot.operations.context import OperationContext, Output
from surefoot.operations.definitions import Definition, UnreadableInput
from surefoot.operations.files import Spool
from surefoot.operations.journal import Journal, StepRecord
from surefoot.operations.sealing import Seal, Starter, outcome_of
from surefoot.operations.states import OperationStatus
from surefoot.operations.steps import Steps
from surefoot.operations.stops import (
    Cancelled,
    Control,
    Failed,
    NeedsOperator,
    OutOfTime,
    Paused,
    Stopped,
    TakenOver,
)
from surefoot.operations.store import WRITER_TIMEOUT, OperationStore
from surefoot.operations.threads import Submit, in_thread

MOST_RUNS = 4
_WATCH_INTERVAL = 0.2
# By then no deploy explains it. A validator that reads the clock may never pass again.
_LONGEST_UNREADABLE_MS = 24 * 3600 * 1000


class Job:
    def __init__(
        self,
        store: OperationStore,
        definition: Definition,
        claimed: table.Claimed,
        submit: Submit = in_thread,
    ) -> None:
        self.store = store
        self.claimed = claimed
        # Set once this run has ended the operation.
        self.outcome: dict[str, Any] | None = None
        self._definition = definition
        self._submit = submit
        self._doing = f"operation {definition.name}"
        self._fence = claimed.id, claimed.worker
        self._seal = Seal(store.keyring, claimed.id)
        self._output = Output(None if definition.is_batch else Spool(self._seal))
        # What an earlier run did with its context is not known, so the worst is assumed.
        self._control = Control(
            is_cancellable=definition.is_cancellable,
            may_have_acted=claimed.begun > 1 and definition.takes_context,
        )
        self._journal = Journal(store, claimed, self._seal, self._control)
        self._steps: Steps | None = None
        self._call: Call | None = None

    async def run(self) -> None:
        request_id.set(self.claimed.id)
        self.store.leases.held.add(self.claimed.worker)
        watcher = asyncio.get_running_loop().call_later(_WATCH_INTERVAL, self._start_watching)
        self._watcher: asyncio.Task[None] | asyncio.Handle = watcher
        try:
            await self._work_and_settle()
        except asyncio.CancelledError:
            self._watcher.cancel()
            with suppress(Exception):
                await self._hand_back(runs=self._journal.runs - 1)
            raise
        finally:
            self._watcher.cancel()
            # It points back here, and a cycle would leave all to the garbage collector.
            del self._watcher
            # If nothing could be recorded, this lets the lease lapse and another take over.
            self.store.leases.drop(self.claimed.worker)
            if self._output.spool is not None:
                self._output.spool.close()

    def starter_for(self, caller: Caller | None) -> Starter:
        """For an operation that this one starts."""
        return self._starter.on_behalf_of(caller)

    def time_out(self) -> None:
        self._control.stop(OutOfTime())
        if self._call is not None:
            self._call.stop()

    async def _work_and_settle(self) -> None:
        try:
            try:
                await self._work()
            except Failed as ending:
                await self._end(outcome_of(ending.failure))
            finally:
                if self._steps is not None:
                    self._control.stop(Paused(0))
                    await self._steps.close()
                    # They point back here, and a cycle would leave all to the garbage collector.
                    self._steps = None
        except Paused as pause:
            await self._hand_back(pause.seconds, runs=0)
        except NeedsOperator as need:
            await self._set_aside(need)
        except Stopped:
            # It was taken over, or it is in steps and can go on from where it is.
            await self._hand_back()
        except Exception as error:
            raise_if_cancelling()
            if not self._is_worth_retrying(error):
                raise
            logger.warning("%s will be tried again: %s", self._doing, explain(error))
            runs = self._journal.runs
            delay = random.uniform(0.25, 0.5) * 4 ** (min(runs, MOST_RUNS) - 1)
            await self._hand_back(delay, runs=runs - _writer_was_busy(error))

    async def _work(self) -> None:
        """End it with success, or raise the reason why not."""
        # A savepoint's rollback may have taken a new row, and left the rest to commit.
        if self.claimed.is_new and not await self.store.run(table.find, self.claimed.id):
            return
        if self.claimed.begun > 1:
            await self._journal.load()
        if self.claimed.runs > MOST_RUNS:
            if records := self._journal.records.values():
                unclear = next((record.id for record in records if record.is_unclear), None)
                raise NeedsOperator(unclear, f"lost its worker {MOST_RUNS} times in a row")
            logger.error("%s lost its worker %d times.", self._doing, MOST_RUNS)
            raise self._failed("INTERNAL_ERROR")
        try:
            if not self.claimed.is_new:
                await self._stop_if_cancelled()
            input = self._open_input()
            if self._definition.may_have_steps:
                self._steps = Steps(self._journal, self._doing, self._open_scope)
            context = OperationContext(self._journal, self._starter, self._output, self._steps)
            if self._definition.is_batch:
                await self._work_through(input, context)
            else:
                await self._perform(input, context, self._succeed)
        except Cancelled:
            raise self._failed("OPERATION_CANCELLED") from None
        except OutOfTime:
            if self._journal.records:
                raise
            logger.error("%s was stopped by its worker's time limit.", self._doing)
            raise self._failed("INTERNAL_ERROR") from None
        except Exception as error:
            raise_if_cancelling()
            # A failure of the function comes out of its steps as `Failed`; this one is our own.
            if self._journal.records or self._is_worth_retrying(error):
                raise
            raise Failed(report(error, self.store.errors, self._doing)) from None

    def _open_input(self) -> Any:
        definition, id = self._definition, self.claimed.id
        self._starter, encoded = self._seal.open_input(self.claimed.input)
        try:
            if self._journal.records and not definition.may_have_steps:
                raise UnreadableInput("it has steps, and the function takes none")
            return definition.decode_input(encoded)
        except UnreadableInput as error:
            if self.claimed.age_ms > _LONGEST_UNREADABLE_MS:
                raise NeedsOperator(None, f"cannot be read by this code: {error}") from None
            logger.warning("%s [%s] waits for a worker that can read all of it.", self._doing, id)
            raise Paused(min(1 + self.claimed.age_ms / 10_000, 60)) from None

    async def _perform(
        self, input: Any, context: OperationContext, commit: Callable[[Any, Any], Any]
    ) -> None:
        """Call the function, and have `commit(result, scope)` record its result with its writes."""
        definition, control = self._definition, self._control
        scope = self._open_scope(definition.is_async) if definition.takes_session else None
        self._call = call = Call(scope, control, self._submit)

        async def work() -> Any:
            control.check()
            try:
                value = await call.run(definition.bind(input, scope and scope.session, context))
            except (Exception, Stopped):
                control.check()
                raise
            if not control.may_have_acted:
                await self._stop_if_cancelled()
            control.check()
            return definition.encode_result(value)

        try:
            result = await (self._steps.supervise(call, work()) if self._steps else work())
            await commit(result, scope)
        finally:
            await call.close()

    async def _work_through(self, items: list[Any], context: OperationContext) -> None:
        """Each item commits with its result, so a successor starts at the first that has none."""
        stored = await self.store.run(table.parts, self.claimed.id, 0, len(items))
        succeeded = [self._seal.open_json(*part)["success"] for part in enumerate(stored)]

        async def record(scope: JoinedScope | None, success: bool, **content: Any) -> None:
            index = context.index
            sealed = self._seal.close_json(index, {"index": index, "success": success, **content})
            await self._commit(scope, table.advance, parts=[(index, sealed)])
            succeeded.append(success)

        for index in range(len(stored), len(items)):
            context.index = index
            if self._control.is_cancel_asked:
                self._control.ask_to_cancel()
            context.progress(index, len(items))
            try:
                if isinstance(items[index], Failure):
                    raise items[index].as_error()
                await self._perform(items[index], context, lambda r, s: record(s, True, data=r))
            except Exception as error:
                raise_if_cancelling()
                if self._is_worth_retrying(error):
                    raise
                failure = report(error, self.store.errors, self._doing)
                await record(None, False, error=failure.members())
            self._journal.runs = 1
            self._control.may_have_acted = False
        if not all(succeeded):
            raise self._failed("BATCH_PARTIAL_FAILURE")
        await self._succeed(None, None)

    def _open_scope(self, is_async: bool) -> JoinedScope:
        is_awaited, share = bool(self.claimed.is_awaited), None
        if is_awaited and (caller := self._starter.caller):
            share = caller.tenant, self._starter.realm, caller.kind, caller.id
        return self.store.pools.open_joined_scope(
            is_async,
            # Every transaction takes the lock that lets a successor find and end it.
            table.lock_of(self.claimed.worker),
            origin=self,
            for_request=is_awaited,
            caller=share,
            patience=WRITER_TIMEOUT,
        )

    # Recording

    async def _succeed(self, result: Any, scope: JoinedScope | None) -> None:
        files = {name: file.finish() for name, file in self._output.files.items()}
        outcome = {"status": OperationStatus.SUCCEEDED, "result": result, "files": files}
        await self._end(outcome, scope)

    async def _end(self, outcome: dict[str, Any], scope: JoinedScope | None = None) -> None:
        parts = enumerate(self._output.spool or ()) if outcome.get("files") else None

        async def commit(scope: JoinedScope | None, last_step: StepRecord | None = None) -> None:
            # The last step's record goes with the outcome, which saves it a statement.
            sealed = self._seal.close_json("outcome", {**outcome, "last_step": last_step})
            await self._commit(scope, table.finish, str(outcome["status"]), sealed, parts=parts)

        if not (self._steps and await self._steps.commit_open_step(commit)):
            await commit(scope)
        self._note_ending(outcome)

    async def _commit(
        self,
        scope: JoinedScope | None,
        fenced: Callable[..., bool],
        *args: Any,
        parts: Iterable[tuple[int, bytes]] | None,
    ) -> None:
        """Commit a statement that passes the fence, and the parts, with the writes of `scope`."""

        def record(connection: DriverConnection) -> None:
            if not fenced(connection, *self._fence, *args):
                raise TakenOver
            for part in parts or ():
                table.add_part(connection, self.claimed.id, *part)

        if scope is not None:
            await scope.commit_with(record)
        elif parts is None:
            await self.store.run_patiently(record)
        else:
            scope = self._open_scope(self._definition.is_async)
            try:
                await scope.commit_with(record)
            finally:
                await scope.close()

    async def _set_aside(self, need: NeedsOperator) -> None:
        id, name = self.claimed.id, self._definition.name
        message = "The operation may or may not have taken effect. It waits for an operator."
        error = ApiError("IDEMPOTENT_OUTCOME_UNKNOWN", message, details={"operationId": id})
        reason = f"{f'Step {need.step}' if need.step else 'It'} {need.reason}."
        outcome = outcome_of(self.store.errors.resolve(error)) | {"need": [need.step, reason]}
        sealed = self._seal.close_json("outcome", outcome)
        await self.store.run(table.evict, self.claimed.worker)
        if await self.store.run_patiently(table.set_aside, *self._fence, sealed):
            logger.error(_NEEDS_OPERATOR, name, id, reason, id)
            self.store.telemetry.count("operations.unknown_outcomes", operation=name)
            self._note_ending(outcome)

    async def _hand_back(self, seconds: float = 0, runs: int | None = None) -> None:
        store, id = self.store, self.claimed.id
        begun = None if self._control.may_have_acted or self._journal.records else 0
        # A function that was left behind, or a broken connection, may still hold its locks.
        await store.run(table.evict, self.claimed.worker)
        await store.run_patiently(table.release, *self._fence, round(seconds * 1000), runs, begun)
        # A cancellation that came just now could not wake it, as it was not asleep yet.
        is_deaf = self._control.is_cancel_asked or not self._definition.is_cancellable
        if seconds and not is_deaf and await store.is_asked_to_cancel(id):
            await store.run_patiently(table.ask_to_cancel, id)

    def _note_ending(self, outcome: dict[str, Any]) -> None:
        self.outcome, name, status = outcome, self._definition.name, str(outcome["status"])
        self.store.telemetry.count("operations.finished", operation=name, status=status)

    def _failed(self, code: str) -> Failed:
        return Failed(self.store.errors.resolve(ApiError(code)))

    def _is_worth_retrying(self, error: Exception) -> bool:
        """Whether the database failed, rather than the work."""
        has_runs = self._journal.runs < MOST_RUNS or _writer_was_busy(error)
        return has_runs and isinstance(explain(error), Outage)

    # Signals

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        """Pass progress out, and a request to cancel in."""
        reported = None
        while not isinstance(self._control.reason, Cancelled) or self._journal.records:
            # An outage here costs only freshness: the fence has the last word.
            with suppress(Exception):
                if await self._hears_cancel(self.store.cancellations.submit) and self._call:
                    self._call.stop()
                if (progress := self._output.progress) and progress != reported:
                    await self.store.run_aside(signals.report, self.claimed.id, *progress)
                    reported = progress
            raise_if_cancelling()
            await asyncio.sleep(_WATCH_INTERVAL)
        # A function that runs on regardless is cancelled all the same, and can commit nothing.
        await asyncio.sleep(1)
        if not self._control.may_have_acted:
            with suppress(Exception, TakenOver):
                await self._end(outcome_of(self._failed("OPERATION_CANCELLED").failure))
                await self.store.run(table.evict, self.claimed.worker)

    async def _hears_cancel(self, ask: Callable[[str], Awaitable[bool]]) -> bool:
        """Whether the function is to be interrupted."""
        id, is_known = self.claimed.id, self.claimed.cancel or self._control.is_cancel_asked
        is_asked = is_known or await ask(id)
        return bool(is_asked) and self._control.ask_to_cancel()

    async def _stop_if_cancelled(self) -> None:
        if await self._hears_cancel(self.store.is_asked_to_cancel):
            raise Cancelled


_NEEDS_OPERATOR = (
    "Operation %s [%s] needs an operator. %s Run `surefoot operations show %s`, and see "
    "docs/howto/runbooks.md#idempotent_outcome_unknown"
)


def _writer_was_busy(error: Exception) -> bool:
    """Somebody else's long write on SQLite says nothing against this operation."""
    return isinstance(error, WriterBusy) or error_state(error) == "SQLITE_BUSY"
