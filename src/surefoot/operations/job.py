"""One attempt at one operation: claim it, do the work, and commit that behind the fence.

Every runner comes through here, so a repeated or late attempt is harmless whoever makes it.
"""

import asyncio
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from surefoot.core.errors import ApiError, Outage, WriterBusy, from_status
from surefoot.core.logs import log_refusal, log_unhandled, logger, request_id
from surefoot.db.connection import ManagedConnection
from surefoot.db.faults import error_state, explain
from surefoot.db.joined import JoinedScope
from surefoot.operations import signals
from surefoot.operations import table as operations
from surefoot.operations.calls import Call, raise_if_cancelling
from surefoot.operations.context import OperationContext, Stopped
from surefoot.operations.definitions import Operation
from surefoot.operations.files import Spool
from surefoot.operations.sealing import Seal, Starter
from surefoot.operations.states import OperationStatus

if TYPE_CHECKING:
    from surefoot.runtime import Runtime

MOST_ATTEMPTS = 4
_WATCH_INTERVAL = 0.2
# Nobody is on the line, so an operation can wait longer for SQLite's writer.
_PATIENCE = 30.0

# Writes a result in the work's transaction. Raises `Stopped` if the fence has gone to another.
Recorder = Callable[[ManagedConnection], None]


class _ItemsFailed(ApiError):
    """Only a batch's own ending has this code. From a function, it is a fault."""


class Job:
    _operation: Operation
    _context: OperationContext
    starter: Starter

    def __init__(self, runtime: "Runtime", known: Mapping[str, Operation], id: str) -> None:
        self.runtime, self.id = runtime, id
        # The operations that this one starts.
        self.started: tuple[str, ...] = ()
        self._known = known
        self._seal = Seal(runtime.keyring, id)
        self._spool = Spool(self._seal)
        self._queue = runtime.pools.own.transact
        self._side = runtime.pools.side.transact
        self._worker = ""
        self._attempts = 0
        self._call: Call | None = None

    async def run(self) -> None:
        """Does nothing unless the operation is PENDING and its name is known here."""
        leases = self.runtime.leases
        request_id.set(self.id)
        self._worker = worker = leases.take()
        try:
            names, lease = list(self._known), leases.duration_ms
            if claimed := await self._queue(operations.claim, self.id, names, worker, lease):
                self._operation, self._attempts = self._known[claimed.name], claimed.attempts
                await self._work_and_settle(claimed.input)
        except asyncio.CancelledError:
            with suppress(Exception):
                await self._hand_back(counted=False)
            raise
        finally:
            # If nothing could be recorded, this lets the lease lapse and another take over.
            leases.drop(worker)
            self._spool.close()

    async def _work_and_settle(self, sealed_input: bytes) -> None:
        try:
            await self._work(sealed_input)
        except Stopped:
            # If the fence has gone to another, neither of these changes anything.
            if not await self._end_in(ApiError("OPERATION_CANCELLED"), OperationStatus.CANCELLED):
                await self._hand_back(counted=True)
        except Exception as error:
            raise_if_cancelling()
            if self._is_worth_retrying(error):
                logger.warning("%s will be tried again: %s", self._doing(), explain(error))
                delay = int(random.uniform(250, 500) * 4 ** (self._attempts - 1))
                await self._hand_back(counted=not _writer_was_busy(error), delay_ms=delay)
            elif not await self._end_in(self._explain(error), OperationStatus.FAILED):
                await self._hand_back(counted=True)

    async def _work(self, sealed_input: bytes) -> None:
        operation = self._operation
        self.starter, input = self._seal.open_input(sealed_input)
        spool = None if operation.is_batch else self._spool
        self._context = OperationContext(self.id, self.starter, self.runtime.keyring, spool)
        watcher = asyncio.create_task(self._watch())
        try:
            await self._stop_if_cancelled()
            if operation.is_batch:
                await self._work_through(operation.decode_input(input))
            else:
                await self._perform(operation.decode_input(input), self._record_success)
                self._count(OperationStatus.SUCCEEDED)
        finally:
            watcher.cancel()

    async def _work_through(self, items: list[Any]) -> None:
        """Each item commits with its result, so a successor starts at the first that has none."""
        stored = await self._queue(operations.parts, self.id, 0, len(items))
        succeeded = [self._seal.open_json(*part)["success"] for part in enumerate(stored)]
        for index in range(len(stored), len(items)):
            self._context.index = index
            self._context.progress(index, len(items))
            try:
                await self._perform(items[index], lambda data: self._record_item(True, data=data))
                succeeded.append(True)
            except Exception as error:
                raise_if_cancelling()
                if self._is_worth_retrying(error):
                    raise
                failure = self.runtime.errors.resolve(self._explain(error)).members()
                await self._record_alone(self._record_item(False, error=failure))
                succeeded.append(False)
            self._attempts = 1
        if not all(succeeded):
            raise _ItemsFailed("BATCH_PARTIAL_FAILURE")
        await self._record_alone(self._record_success(None))
        self._count(OperationStatus.SUCCEEDED)

    async def _perform(self, input: Any, make_record: Callable[[Any], Recorder]) -> None:
        """Call the function, and commit its writes together with the record of its result."""
        operation = self._operation
        scope = self._open_scope()
        self._call = call = Call(operation, self._context, scope)
        try:
            record = make_record(operation.encode_result(await call.run(input)))
            await self._stop_if_cancelled()
            await scope.commit_with(record)
        finally:
            await call.close()

    def _open_scope(self) -> JoinedScope:
        # Every transaction takes the lock that lets a successor find and end it.
        lock = operations.lock_of(self._worker)
        scope = self.runtime.pools.open_joined_scope(self._operation.is_async, lock)
        scope.origin = self
        scope.state.writer_timeout = _PATIENCE
        return scope

    def _record_success(self, result: Any) -> Recorder:
        files = {name: file.finish() for name, file in self._context._files.items()}
        outcome = self._seal.close_json("outcome", {"result": result, "files": files})

        def record(connection: ManagedConnection) -> None:
            if not operations.finish(connection, self.id, self._worker, "SUCCEEDED", outcome):
                raise Stopped
            for number, chunk in enumerate(self._spool):
                operations.add_part(connection, self.id, number, chunk)

        return record

    def _record_item(self, success: bool, **content: Any) -> Recorder:
        index = self._context.index
        sealed = self._seal.close_json(index, {"index": index, "success": success, **content})

        def record(connection: ManagedConnection) -> None:
            if not operations.advance(connection, self.id, self._worker):
                raise Stopped
            operations.add_part(connection, self.id, index, sealed)

        return record

    async def _record_alone(self, record: Recorder) -> None:
        scope = self._open_scope()
        try:
            await scope.commit_with(record)
        finally:
            await scope.close()

    async def _end_in(self, error: ApiError, status: OperationStatus) -> bool:
        outcome = self._seal.close_error(self.runtime.errors.resolve(error))

        def finish(connection: ManagedConnection) -> bool:
            connection.state.writer_timeout = _PATIENCE
            return operations.finish(connection, self.id, self._worker, status.value, outcome)

        if ended := await self._queue(finish):
            self._count(status)
        return ended

    async def _hand_back(self, counted: bool, delay_ms: int = 0) -> None:
        # A function that was left behind, or a broken connection, may still hold its locks.
        await self._queue(operations.evict, self._worker)
        await self._queue(operations.release, self.id, self._worker, counted, delay_ms)

    async def _watch(self) -> None:
        """Pass progress out, and a request to cancel in."""
        context, reported = self._context, None
        while not context._must_stop:
            raise_if_cancelling()
            await asyncio.sleep(_WATCH_INTERVAL)
            # An outage here costs only freshness: the fence has the last word.
            with suppress(Exception):
                if (await self._side(signals.read, self.id)).cancel and self._call is not None:
                    self._call.stop()
                if (progress := context._progress) and progress != reported:
                    await self._side(signals.report, self.id, *progress)
                    reported = progress

    async def _stop_if_cancelled(self) -> None:
        if (await self._side(signals.read, self.id)).cancel:
            raise Stopped

    def _is_worth_retrying(self, error: Exception) -> bool:
        """Whether the database failed, rather than the work."""
        has_attempts = self._attempts < MOST_ATTEMPTS or _writer_was_busy(error)
        return has_attempts and isinstance(explain(error), Outage)

    def _explain(self, error: Exception) -> ApiError:
        known = explain(error) or _from_http_exception(error)
        if known is None or (
            known.code == "BATCH_PARTIAL_FAILURE" and not isinstance(known, _ItemsFailed)
        ):
            log_unhandled(error, self._doing())
            return ApiError("INTERNAL_ERROR")
        log_refusal(known, self.runtime.errors.entry(known), self._doing())
        return known

    def _count(self, status: OperationStatus) -> None:
        name = self._operation.name
        self.runtime.telemetry.count("operations.finished", operation=name, status=status.value)

    def _doing(self) -> str:
        return f"operation {self._operation.name}"


def _writer_was_busy(error: Exception) -> bool:
    """Somebody else's long write on SQLite says nothing against this operation."""
    return isinstance(error, WriterBusy) or error_state(error) == "SQLITE_BUSY"


def _from_http_exception(error: Any) -> ApiError | None:
    """Helpers that handlers share raise these. Known by name, as a worker loads no framework."""
    if not any(kind.__module__ == "starlette.exceptions" for kind in type(error).__mro__):
        return None
    if getattr(error, "status_code", 0) < 400:
        return None
    return from_status(error.status_code, error.detail)
