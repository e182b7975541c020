"""What an operation's owner can do: look at it, cancel it, and download its files."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from surefoot.core.errors import ApiError
from surefoot.operations import events, signals, table
from surefoot.operations.failures import is_outage
from surefoot.operations.files import open_chunk
from surefoot.operations.sealing import Starter, outcome_of
from surefoot.operations.states import OperationReport, OperationStatus
from surefoot.operations.store import OperationStore


class Download(NamedTuple):
    media_type: str
    size: int
    content: AsyncIterator[bytes]


class OperationReader:
    """One operation, for the caller of a request. To anyone but its owner it does not exist."""

    def __init__(self, store: OperationStore, requester: Starter, id: str) -> None:
        self._store = store
        self._id = id
        self._owner = requester.owner(store.keyring)
        self._url = requester.status_url(id)
        self._seal = store.seal(id)

    async def report(self) -> OperationReport:
        store, stored = self._store, await self._find()
        status = OperationStatus(stored.status)
        fields = self._outcome(stored)
        if status is OperationStatus.RUNNING:
            progress = await store.run_on_signals(signals.progress, self._id)
            fields = {"progress": progress} if progress else {}
        elif status.is_final and stored.items is not None:
            fields |= await batch_outcome(
                store, self._id, status, stored.items, fields.get("error")
            )
        fields |= {"operation_id": self._id, "status_url": self._url, "status": status}
        return OperationReport.model_validate(fields)

    async def cancel(self) -> None:
        stored = await self._find()
        # A caller cannot cancel a child by itself, but only by cancelling its parent.
        is_cancellable = bool(stored.cancellable) and stored.parent is None
        await cancel(self._store, self._id, stored.status, is_cancellable=is_cancellable)

    async def download(self, name: str) -> Download:
        if (file := self._outcome(await self._find()).get("files", {}).get(name)) is None:
            raise ApiError("RESOURCE_NOT_FOUND", "The operation has no such file.")

        async def content() -> AsyncIterator[bytes]:
            # Each chunk is a query of its own, so that a slow client holds no connection.
            for number in file["chunks"]:
                (sealed,) = await self._store.run(table.parts, self._id, number, number + 1)
                yield open_chunk(self._seal, number, sealed)

        return Download(file["media_type"], file["size"], content())

    def _outcome(self, stored: table.Stored) -> dict[str, Any]:
        return self._seal.decrypt_json("outcome", stored.outcome) if stored.outcome else {}

    async def _find(self) -> table.Stored:
        stored = await self._store.run(table.find, self._id)
        if stored is None or (stored.tenant, stored.principal) != self._owner:
            raise ApiError("RESOURCE_NOT_FOUND", "There is no such operation.")
        return stored


async def cancel(store: OperationStore, id: str, status: str, *, is_cancellable: bool) -> None:
    """End an operation that has not begun, or ask its worker to stop it."""
    if OperationStatus(status).is_final:
        return
    if not is_cancellable:
        raise ApiError("CONFLICT", "This operation cannot be cancelled.")
    # Send the signal first, because on SQLite the operation itself may hold the write lock.
    await store.run_on_signals(signals.send, id, signals.Signal.CANCEL)
    cancelled = store.errors.resolve(ApiError("OPERATION_CANCELLED"))
    outcome = store.seal(id).encrypt_json("outcome", outcome_of(cancelled))
    try:
        name = await store.pools.own.transact(table.cancel, id, outcome, patience=1)
    except Exception as error:
        # A running operation's worker acts on the signal. A paused operation must be woken,
        # though, so its caller is told to ask again.
        if status != OperationStatus.RUNNING or not is_outage(error):
            raise
        return
    store.hooks.nudge_runners()
    if name:
        store.telemetry.count("operations.finished", operation=name, status="CANCELLED")
        await events.warn_of_untaken(store, id, name)


async def batch_outcome(
    store: OperationStore, id: str, status: OperationStatus, items: int, error: Any
) -> dict[str, Any]:
    """Return a batch's result and error. Items that were never reached get the batch's error."""
    seal, stored = store.seal(id), await store.run(table.parts, id, 0, items)
    results = [seal.decrypt_json(*part) for part in enumerate(stored)]
    results += [
        {"index": index, "success": False, "error": error} for index in range(len(stored), items)
    ]
    fields: dict[str, Any] = {"result": {"results": results}}
    failed = sum(not result["success"] for result in results)
    if failed and status is OperationStatus.FAILED:
        details = {"succeeded": items - failed, "failed": failed}
        partial = ApiError("BATCH_PARTIAL_FAILURE", details=details)
        fields["error"] = store.errors.resolve(partial).members()
    return fields
