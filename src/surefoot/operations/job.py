"""One run of one claimed operation: call its function, and record how the run ended.

Every write checks that the operation's row still has this run's token. So a run that has been
taken over, or that a broker has delivered twice, commits nothing.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

from cryptography.exceptions import InvalidTag

from surefoot.core.caller import Caller, current_work
from surefoot.core.errors import ApiError, Failure
from surefoot.core.logs import logger, request_id
from surefoot.core.signatures import shape_of
from surefoot.db.connection import DriverConnection
from surefoot.db.faults import explain
from surefoot.db.joined import JoinedScope
from surefoot.operations import events, table, values
from surefoot.operations.calls import Call, Submit, in_thread, raise_if_cancelling
from surefoot.operations.context import OperationContext, Output
from surefoot.operations.definitions import Definition, UnreadableInput
from surefoot.operations.failures import is_outage, is_overload
from surefoot.operations.files import Spool
from surefoot.operations.journal import Journal
from surefoot.operations.replay import Replay
from surefoot.operations.retries import KEY_LIFETIME
from surefoot.operations.sealing import Seal, Starter, closed_outcome, outcome_of, unknown_outcome
from surefoot.operations.signals import Signal
from surefoot.operations.states import OperationStatus
from surefoot.operations.steps import Steps
from surefoot.operations.stops import (
    Cancelled,
    Closed,
    Control,
    Failed,
    NeedsOperator,
    OutOfTime,
    Paused,
    Stopped,
    TakenOver,
)
from surefoot.operations.store import OperationStore

# An operation is given up after this many runs in a row that crash without finishing a step.
MOST_RUNS = 4
# An operation whose input this code cannot read waits this long for a deploy, and then for an
# operator. The wait needs an end, because a validator that reads the clock may never pass again.
_LONGEST_UNREADABLE_MS = 24 * 3600 * 1000
# The seconds that a run whose task is cancelled gets to store the operation's state.
_LAST_WRITE_TIMEOUT = 2.0
# A session of an operation waits this long for a connection or for SQLite's writer.
_SESSION_PATIENCE = 30 * 86400.0

_NEEDS_OPERATOR = (
    "Operation %s [%s] needs an operator. %s Run `surefoot operations show %s`, and see "
    "docs/howto/runbooks.md#idempotent_outcome_unknown"
)

# Stores the function's result, in one transaction with the writes of the function's session.
Commit = Callable[[dict[str, Any], JoinedScope | None], Awaitable[None]]


class Job:
    """One run of an operation, from its claim until it ends, pauses or is stopped."""

    def __init__(
        self,
        store: OperationStore,
        definition: Definition,
        claimed: table.Claimed,
        shared_connections: Callable[[bool], asyncio.Semaphore] | None,
        submit: Submit = in_thread,
    ) -> None:
        """With `shared_connections`, the run takes its sessions from the pool of requests."""
        self.store = store
        self.claimed = claimed
        self.definition = definition
        # Set once this run has ended the operation, or has left it to an operator.
        self.outcome: dict[str, Any] | None = None
        self.output = Output(None)
        # Nothing records whether an earlier run read `context.derived_key`, so assume that it did.
        self.control = Control(
            is_cancellable=definition.is_cancellable,
            may_have_acted=claimed.begun > 1 and definition.takes_context,
        )
        self.control.has_stale_key = claimed.begun > 1 and claimed.acting_ms > KEY_LIFETIME * 1000
        self.steps: Steps | None = None
        self._shared_connections = shared_connections
        self._submit = submit
        self._subject = f"operation {definition.name}"
        self._fence = claimed.id, claimed.worker
        self._seal = Seal(store.keyring, claimed.id)
        self._starter, self._input = Starter(None), b""
        # If the row is damaged, the input stays empty, and counts as unreadable later on.
        with suppress(InvalidTag):
            self._starter, self._input = self._seal.decrypt_input(claimed.input)
        self._journal = Journal(store, claimed, self._seal, self.control)
        self._call: Call | None = None
        self._began_cancelled = False

    async def run(self) -> None:
        request_id.set(self.claimed.id)
        current_work.set(self._starter)
        spool = self.output.spool = None if self.definition.is_batch else Spool(self._seal)
        parent = self._starter.traceparent
        try:
            with self.store.telemetry.span(self.definition.name, parent, id=self.claimed.id):
                await self._run_and_record()
        except asyncio.CancelledError:
            if not isinstance(self.control.reason, TakenOver):
                with suppress(Exception, TakenOver):
                    await asyncio.wait_for(self._record_interruption(), _LAST_WRITE_TIMEOUT)
            raise
        finally:
            if spool is not None:
                spool.close()

    def starter_for(self, caller: Caller | None) -> Starter:
        """Return the owner of an operation that this one starts."""
        return self._starter.on_behalf_of(caller)

    def interrupt(self, reason: Stopped) -> None:
        """Stop the function where it is: at its next `await`, or its next use of the session."""
        self.control.stop(reason)
        if self._call is not None:
            self._call.stop()

    # Running the function

    async def _run_and_record(self) -> None:
        """Run the operation, and store what each way of stopping means for it."""
        try:
            try:
                await self._run_to_end()
            except Failed as ending:
                await self._end(outcome_of(ending.failure) | {"raised": ending.raised})
            finally:
                if self.steps is not None:
                    self.control.stop(Paused(0))
                    await self.steps.close()
                    # The steps point back here, and a cycle would wait for the garbage collector.
                    self.steps = None
        except Paused as pause:
            with suppress(TakenOver):
                await self._journal.flush()
            await self._requeue(pause.seconds, runs=0)
        except NeedsOperator as need:
            await self._hold_for_operator(need)
        except Stopped:
            await self._record_interruption(is_crash=True)
        except Exception as error:
            raise_if_cancelling()
            if not self._is_worth_retrying(error):
                raise
            logger.warning("%s will be tried again: %s", self._subject, explain(error))
            runs = self._journal.runs
            delay = random.uniform(0.25, 0.5) * 4 ** (min(runs, MOST_RUNS) - 1)
            await self.store.run_with_retries(table.end_transaction, self.claimed.worker)
            await self._requeue(delay, runs=runs - is_overload(error))

    async def _run_to_end(self) -> None:
        """End the operation with success, or raise the reason why not."""
        claimed, journal = self.claimed, self._journal
        if claimed.may_be_rolled_back and not await self.store.run_with_retries(
            table.find, claimed.id
        ):
            return
        self.control.pause_if_draining()
        # `begun` counts every run. `runs` counts the runs in a row that finished no step.
        if claimed.begun > 1:
            await journal.load()
        if claimed.runs > MOST_RUNS:
            if records := journal.records.values():
                unclear = next((record.id for record in records if record.is_unclear), None)
                raise NeedsOperator(unclear, f"lost its worker {MOST_RUNS} times in a row")
            logger.error("%s lost its worker %d times.", self._subject, MOST_RUNS)
            raise self._failed("INTERNAL_ERROR")
        try:
            # After a crash, a cancellation may be stored only as a signal, and not in the row.
            if claimed.cancel or claimed.runs > 1:
                await self._stop_if_cancelled()
                self._began_cancelled = self.control.is_cancel_asked
            input = self._decode_input()
            if self.definition.may_have_steps:
                replay = Replay(journal, self.definition.function, self._subject)
                self.steps = Steps(replay, self._subject, self.open_call)
            context = OperationContext(journal, self._starter, self.output, self.steps)
            if self.definition.is_batch:
                await self._run_batch(input, context)
            else:
                await self._call_and_commit(input, context, self._succeed)
        except Cancelled:
            raise self._failed("OPERATION_CANCELLED") from None
        except OutOfTime:
            if journal.records:
                raise
            logger.error("%s was stopped by its worker's time limit.", self._subject)
            raise self._failed("INTERNAL_ERROR") from None
        except Exception as error:
            raise_if_cancelling()
            # Once there are steps, the function's own errors arrive as `Failed`. So this error is
            # the library's, and must not fail the operation without its undos.
            if journal.records or self._is_worth_retrying(error):
                raise
            failure, _, raised = await self.store.report(error, self._subject)
            raise Failed(failure, raised) from None

    def _decode_input(self) -> Any:
        try:
            if self._journal.records and not self.definition.may_have_steps:
                raise UnreadableInput("it has steps, and the function takes none")
            return self.definition.decode_input(self._input)
        except UnreadableInput as error:
            id, age_ms = self.claimed.id, self.claimed.age_ms
            if age_ms > _LONGEST_UNREADABLE_MS:
                raise NeedsOperator(None, f"cannot be read by this code: {error}") from None
            logger.warning("%s [%s] waits for a worker that can read all of it.", self._subject, id)
            raise Paused(min(1 + age_ms / 10_000, 60)) from None

    async def _call_and_commit(self, input: Any, context: OperationContext, commit: Commit) -> None:
        """Call the function, and have `commit` store its result together with its writes."""
        definition = self.definition
        opening = self.open_call(definition.is_async, definition.takes_session, self._submit)
        async with opening as call:
            self._call, scope = call, call.scope
            work = self._call_function(
                call, definition.bind(input, scope and scope.session, context)
            )
            await commit(await (self.steps.supervise(call, work) if self.steps else work), scope)

    async def _call_function(self, call: Call, function: Callable[[], Any]) -> dict[str, Any]:
        """Return the function's encoded result, unless the run had to stop meanwhile."""
        control, definition = self.control, self.definition
        control.check()
        try:
            value = await call.run(function)
        except (Exception, Stopped):
            control.check()
            raise
        if not control.may_have_acted:
            await self._stop_if_cancelled()
        control.check()
        result = {"result": definition.encode_result(value)}
        if self.claimed.parent:
            # The parent gets the value itself, and not the JSON that a client would see.
            result["value"] = self._encode_for_parent(value)
        return result

    def _encode_for_parent(self, value: Any) -> str:
        returns, name = shape_of(self.definition.function).returns, self.definition.name
        try:
            return values.encode(returns, value, f"The result of {name}")[0]
        except values.UnstorableValue as error:
            # The work is done, so neither this operation nor its parent may undo it.
            reason = f"has finished, but its parent cannot be given its result. {error}"
            raise self.control.stop(NeedsOperator(None, reason.rstrip("."))) from None

    async def _run_batch(self, items: list[Any], context: OperationContext) -> None:
        """Call the function for each item that has no result yet. Each item commits by itself."""
        stored = await self.store.run_with_retries(table.parts, self.claimed.id, 0, len(items))
        succeeded = [self._seal.decrypt_json(*part)["success"] for part in enumerate(stored)]

        async def record(item: dict[str, Any], scope: JoinedScope | None) -> None:
            index, success = context.index, "result" in item
            content = {"data": item["result"]} if success else item
            sealed = self._seal.encrypt_json(index, {"index": index, "success": success, **content})
            await self._commit(
                scope, lambda c: table.reset_crash_count(c, *self._fence) or None, [(index, sealed)]
            )
            succeeded.append(success)

        for index in range(len(stored), len(items)):
            context.index = index
            if self.control.is_cancel_asked:
                self.control.ask_to_cancel()
            context.progress(index, len(items))
            self.control.pause_if_draining()
            try:
                if isinstance(items[index], Failure):
                    raise items[index].as_error()
                await self._call_and_commit(items[index], context, record)
            except Exception as error:
                raise_if_cancelling()
                if self._is_worth_retrying(error):
                    raise
                explained = await self.store.report(error, self._subject)
                await record({"error": explained.failure.members()}, None)
            self._journal.runs = 1
            self.control.may_have_acted = self.control.has_stale_key = False
        if not all(succeeded):
            raise self._failed("BATCH_PARTIAL_FAILURE")
        await self._succeed({"result": None}, None)

    async def _stop_if_cancelled(self) -> None:
        """Raise `Cancelled` if the function has not acted yet. Otherwise its next step will."""
        is_known = self.claimed.cancel or self.control.is_cancel_asked
        if (is_known or await self._read_signal()) and self.control.ask_to_cancel():
            raise Cancelled

    async def _read_signal(self) -> bool:
        """Return whether a cancellation was signalled. False if the signal could not be read."""
        return await self.store.try_batched(self.store.signals, self.claimed.id) is Signal.CANCEL

    # Sessions

    @asynccontextmanager
    async def open_call(
        self, is_async: bool, takes_session: bool, submit: Submit
    ) -> AsyncIterator[Call]:
        """Prepare a call. If it takes a session, wait for its connection, with no time limit.

        Overload then delays a function or a step before it begins, and never fails it half-way.
        """
        shared = self._shared_connections if takes_session else None
        async with shared(is_async) if shared else nullcontext():
            call = Call(self._open_scope(is_async) if takes_session else None, self.control, submit)
            try:
                if call.scope is not None:
                    await call.scope.reserve_connection()
                yield call
            finally:
                await call.close()

    def _open_scope(self, is_async: bool) -> JoinedScope:
        for_request, share = self._shared_connections is not None, None
        if for_request and (caller := self._starter.caller):
            share = caller.tenant, self._starter.realm, caller.kind, caller.id
        return self.store.pools.open_joined_scope(
            is_async,
            # By this label, a worker that takes the operation over can end the transaction.
            table.transaction_label(self.claimed.worker),
            origin=self,
            for_request=for_request,
            caller=share,
            patience=_SESSION_PATIENCE,
        )

    # Recording how the run ended

    async def _succeed(self, result: dict[str, Any], scope: JoinedScope | None) -> None:
        files = {name: file.finish() for name, file in self.output.files.items()}
        await self._end({"status": OperationStatus.SUCCEEDED, "files": files, **result}, scope)

    async def _end(self, outcome: dict[str, Any], scope: JoinedScope | None = None) -> None:
        """End the operation. Its outcome commits with its files, and with the writes of `scope`."""
        await self._journal.flush()
        store, sealed = self.store, self._seal.encrypt_json("outcome", outcome)
        finish = table.Finish(*self._fence, str(outcome["status"]), sealed)
        parts = enumerate(self.output.spool or ()) if outcome.get("files") else None
        wakeups = None if scope or parts else await store.try_batched(store.finishes, finish)
        if wakeups is None:
            wakeups = await self._commit(scope, lambda c: table.finish(c, [finish])[0], parts)
        self._note_outcome(outcome)
        if wakeups:
            await events.warn_of_untaken(store, self.claimed.id, self.definition.name)

    async def _commit(
        self,
        scope: JoinedScope | None,
        fenced: Callable[[DriverConnection], int | None],
        parts: Iterable[tuple[int, bytes]] | None,
    ) -> int:
        """Run `fenced`, add the parts, and commit them with the writes of `scope`.

        `fenced` returns None if this run no longer holds the operation. Otherwise its result is
        returned. The parts are the chunks of files, or the result of a batch's item.
        """
        answers: list[int] = []

        def record(connection: DriverConnection) -> None:
            if (answer := fenced(connection)) is None:
                raise TakenOver
            answers.append(answer)
            for part in parts or ():
                table.add_part(connection, self.claimed.id, *part)

        if scope is not None:
            await scope.commit_with(record)
        elif parts is None:
            await self.store.run_with_retries(record)
        else:
            # Several statements need a transaction, which the library's own pool does not give.
            scope = self._open_scope(self.definition.is_async)
            try:
                await scope.commit_with(record)
            finally:
                await scope.close()
        return answers[-1]

    async def _hold_for_operator(self, need: NeedsOperator) -> None:
        store, id, name = self.store, self.claimed.id, self.definition.name
        reason = f"{f'Step {need.step}' if need.step else 'It'} {need.reason}."
        outcome = unknown_outcome(store.errors, id) | {"need": [need.step, reason]}
        outcome["schema"] = need.result_schema()
        await store.run_with_retries(table.end_transaction, self.claimed.worker)
        with suppress(TakenOver):
            await self._journal.flush()
        if await store.run_with_retries(
            table.hold_for_operator, *self._fence, self._seal.encrypt_json("outcome", outcome)
        ):
            logger.error(_NEEDS_OPERATOR, name, id, reason, id)
            store.telemetry.count("operations.unknown_outcomes", operation=name)
            self._note_outcome(outcome)

    async def _record_interruption(self, *, is_crash: bool = False) -> None:
        """Store the operation's state after a run that was stopped from outside."""
        # A function that was left behind, or a broken connection, may still hold its locks.
        await self.store.run_with_retries(table.end_transaction, self.claimed.worker)
        if isinstance(self.control.reason, Closed):
            await self._end(closed_outcome(self.store.errors, self.claimed.id))
        elif isinstance(self.control.reason, Cancelled):
            await self._end(outcome_of(self._failed("OPERATION_CANCELLED").failure))
        else:
            await self._requeue(runs=self._journal.runs - (not is_crash))

    async def _requeue(self, seconds: float = 0, *, runs: int) -> None:
        """Queue the operation again, due after `seconds`, with `runs` as its crash count."""
        store, claimed = self.store, self.claimed
        # An operation with no effects yet counts as not begun, so a cancellation ends it at once.
        begun = None if self.control.may_have_acted or self._journal.records else 0
        await store.run_with_retries(
            table.release, *self._fence, seconds, claimed.wakeups, runs, begun
        )
        # A cancellation that came during this run found no pause to end, so repeat it now.
        may_be_new = self.definition.is_cancellable and not self._began_cancelled
        if may_be_new and (self.control.is_cancel_asked or await self._read_signal()):
            await store.run_with_retries(table.ask_to_cancel, claimed.id)

    def _note_outcome(self, outcome: dict[str, Any]) -> None:
        self.outcome, name, status = outcome, self.definition.name, str(outcome["status"])
        self.store.telemetry.count("operations.finished", operation=name, status=status)
        if error := outcome.get("error"):
            self.store.telemetry.fail_span(error["code"])

    def _failed(self, code: str) -> Failed:
        return Failed(self.store.errors.resolve(ApiError(code)))

    def _is_worth_retrying(self, error: Exception) -> bool:
        """Whether the database failed, rather than the work. Overload uses up none of the runs."""
        return is_outage(error) and (self._journal.runs < MOST_RUNS or is_overload(error))
