"""What an operation's owner can do: look at it, cancel it, and download its files."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from surefoot.core.errors import ApiError, Outage
from surefoot.db.faults import explain
from surefoot.operations import signals, table
from surefoot.operations.files import open_chunk
from surefoot.operations.sealing import Seal, Starter, outcome_of
from surefoot.operations.states import OperationReport, OperationStatus
from surefoot.operations.store import OperationStore


class Download(NamedTuple):
    media_type: str
    size: int
    content: AsyncIterator[bytes]


class OperationReader:
    """To anyone but its owner, an operation does not exist."""

    def __init__(self, store: OperationStore, asker: Starter, id: str) -> None:
        self._store = store
        self._id = id
        self._owner = asker.owner(store.keyring)
        self._url = asker.status_url(id)
        self._seal = Seal(store.keyring, id)

    async def report(self) -> OperationReport:
        stored = await self._find()
        status = OperationStatus(stored.status)
        facts = self._outcome(stored)
        if status is OperationStatus.RUNNING:
            progress = await self._store.run_aside(signals.progress, self._id)
            facts = {"progress": progress} if progress else {}
        elif status.is_final and stored.items is not None:
            facts |= await self._batch_outcome(status, stored.items, facts.get("error"))
        facts |= {"operation_id": self._id, "status_url": self._url, "status": status}
        return OperationReport.model_validate(facts)

    async def cancel(self) -> None:
        store, stored = self._store, await self._find()
        if OperationStatus(stored.status).is_final:
            return
        if not stored.cancellable:
            raise ApiError("CONFLICT", "This operation cannot be cancelled.")
        # Asked on the side first, as on SQLite the operation itself may be holding the writer.
        await store.run_aside(signals.ask_to_cancel, self._id)
        cancelled = store.errors.resolve(ApiError("OPERATION_CANCELLED"))
        outcome = self._seal.close_json("outcome", outcome_of(cancelled))

        try:
            if name := await store.pools.own.transact(table.cancel, self._id, outcome, patience=1):
                store.telemetry.count("operations.finished", operation=name, status="CANCELLED")
        except Exception as error:
            # The request stands, and whoever runs the operation acts on it. One that sleeps must
            # be woken, though, so its caller is told to ask again.
            if stored.status != OperationStatus.RUNNING or not isinstance(explain(error), Outage):
                raise

    async def download(self, name: str) -> Download:
        if (file := self._outcome(await self._find()).get("files", {}).get(name)) is None:
            raise ApiError("RESOURCE_NOT_FOUND", "The operation has no such file.")

        async def content() -> AsyncIterator[bytes]:
            # A query for each chunk, so that a slow client holds no connection.
            for number in file["chunks"]:
                (sealed,) = await self._store.run(table.parts, self._id, number, number + 1)
                yield open_chunk(self._seal, number, sealed)

        return Download(file["media_type"], file["size"], content())

    async def _batch_outcome(self, status: OperationStatus, items: int, error: Any) -> Any:
        """Items that were never reached share the error that ended the operation."""
        stored = await self._store.run(table.parts, self._id, 0, items)
        results = [self._seal.open_json(*part) for part in enumerate(stored)]
        results += [
            {"index": index, "success": False, "error": error}
            for index in range(len(stored), items)
        ]
        facts: dict[str, Any] = {"result": {"results": results}}
        failed = sum(not result["success"] for result in results)
        if failed and status is OperationStatus.FAILED:
            details = {"succeeded": items - failed, "failed": failed}
            partial = ApiError("BATCH_PARTIAL_FAILURE", details=details)
            facts["error"] = self._store.errors.resolve(partial).members()
        return facts

    def _outcome(self, stored: table.Stored) -> dict[str, Any]:
        return self._seal.open_json("outcome", stored.outcome) if stored.outcome else {}

    async def _find(self) -> table.Stored:
        stored = await self._store.run(table.find, self._id)
        if stored is None or (stored.tenant, stored.principal) != self._owner:
            raise ApiError("RESOURCE_NOT_FOUND", "There is no such operation.")
        return stored
