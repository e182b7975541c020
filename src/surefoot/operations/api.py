"""`surefoot.operations`: what an app, its command line and its console can do to operations."""

import builtins
import re
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError
from surefoot.core.quantities import Duration, parse_delay
from surefoot.operations import events, operators, queue, reader, schedules, table, values, views
from surefoot.operations.catalog import Catalog
from surefoot.operations.failures import rebuild
from surefoot.operations.hours import HourlyCounts
from surefoot.operations.sealing import Starter, failure_in
from surefoot.operations.starting import Writer, write_in, write_in_sync
from surefoot.operations.states import Accepted, OperationStatus
from surefoot.operations.store import OperationStore
from surefoot.operations.views import Operation, Overview, Row

P = ParamSpec("P")
T = TypeVar("T")

_ULID = re.compile(r"[0-9A-Z]{26}")
_NO_RESULT: Any = object()
# The overview must stay quick when the backlog is at its worst.
_MOST_DUE_COUNTED = 2000


def _blocking(
    method: Callable[Concatenate["Operations", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Operations", P], T]:
    """Make the twin of a method for code that has no event loop."""

    def call(self: "Operations", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._catalog.portal.call(method(self, *args, **kwargs))

    call.__doc__ = f"`{method.__name__}` for blocking code."
    return call


class Operations:
    """All of a service's operations, whoever started them. It checks no caller's access.

    An action on an unknown id raises RESOURCE_NOT_FOUND, and one that the operation's state does
    not allow raises CONFLICT, each as an `ApiError`. Every method has a twin ending in `_sync`.
    """

    def __init__(self, catalog: Catalog, stored_realm: Callable[[str], Awaitable[str]]) -> None:
        self._catalog = catalog
        self._stored_realm = stored_realm
        self._hours = HourlyCounts()

    async def get(self, id: str) -> Operation | None:
        """Return an operation with its details, or None if there is none or it has expired."""
        store = await self._store()
        row = await _find(store, id)
        return row and await views.describe(store, row)

    async def list(
        self,
        *,
        name: str | None = None,
        status: OperationStatus | str | None = None,
        caller: Caller | None = None,
        realm: str = "",
        unknown: bool | None = None,
        parent: str | None = None,
        before: str | None = None,
        limit: int = 50,
        details: bool = True,
    ) -> builtins.list[Operation]:
        """Return the newest operations. For the next page, pass the last one's id as `before`.

        `unknown=True` selects those that wait for an operator. `realm` names the caller's entry
        of `authenticate`. `details=False` leaves out steps, events and children, which take
        further statements for each operation.
        """
        if not (type(limit) is int and limit > 0):
            raise ValueError(f"limit must be 1 or more, not {limit!r}.")
        store = await self._store()
        filters = {
            "name": name,
            "status": None if status is None else OperationStatus(status.upper()).value,
            "parent": parent and _normal(parent),
            "before": before and _normal(before),
        }
        if unknown is not None:
            filters["unknown" if unknown else "known"] = ""
        if caller is not None:
            starter = Starter(caller, realm and await self._stored_realm(realm))
            filters["tenant"], filters["principal"] = starter.owner(store.keyring)
        rows = await store.run(views.select, filters, limit) if "\0" not in (name or "") else []
        return [
            await views.describe(store, row) if details else views.summarize(store, row)
            for row in rows
        ]

    async def overview(self) -> Overview:
        """Return the backlog, the last day's endings by hour, and the schedules."""
        store, known = await self._store(), self._catalog.known
        stored = await store.run(schedules.read_all)
        backlog = await store.run(queue.backlog, builtins.list(known), _MOST_DUE_COUNTED)
        return Overview(
            backlog,
            sum(each.due for each in backlog.values()) == _MOST_DUE_COUNTED,
            await store.run(self._hours.read),
            # The table still has a row for a schedule that the code has dropped.
            [each for each in stored if not known or getattr(known.get(each.name), "cron", None)],
        )

    async def result(self, id: str, *, timeout: Duration | None = None) -> Any:
        """Wait for an operation to end, and return its result as JSON values, or raise its error.

        Raises `TimeoutError` if the operation has not ended in time. It goes on all the same.
        """
        runner, seconds = await self._catalog.runners.of_loop(), None
        if timeout is not None:
            seconds = parse_delay(timeout)
        store, row = runner.store, await _require(runner.store, id)
        if row.outcome is not None:
            outcome = store.seal(row.id).open_json("outcome", row.outcome)
        elif (outcome := await runner.waiters.wait(row.id, seconds)) is None:
            raise TimeoutError(f"The operation {row.id} has not ended yet.")
        if "error" in outcome:
            raise rebuild(failure_in(outcome), outcome.get("raised"))
        if row.items is not None:
            status = OperationStatus.SUCCEEDED
            outcome = await reader.batch_outcome(store, row.id, status, row.items, None)
        return outcome["result"]

    async def send(self, session: AsyncSession, id: str, name: str, payload: Any = None) -> bool:
        """Send an event to an operation, in the session's transaction, as `start` would start one.

        Returns False if the operation has ended or does not exist.
        """
        write = partial(_send, id, name, events.encode(name, payload))
        return await write_in(session, self._catalog.runners, write)

    def send_sync(self, session: Session, id: str, name: str, payload: Any = None) -> bool:
        """`send` for a blocking session."""
        write = partial(_send, id, name, events.encode(name, payload))
        return write_in_sync(session, self._catalog.runners, write)

    async def cancel(self, id: str) -> Operation:
        """Ask an operation to stop and to undo its steps. One that has ended stays as it is."""
        store = await self._store()
        row = await _require(store, id)
        await reader.cancel(store, row.id, row.status, is_cancellable=bool(row.cancellable))
        return await self._read_again(row)

    async def resume(self, id: str, *, result: Any = _NO_RESULT) -> Operation:
        """Go on with an operation that waits for an operator, by running its unknown step again.

        If that step did take effect, pass its `result`, and the step counts as done.
        """
        store = await self._store()
        row = await _require(store, id)
        accepted = None if result is _NO_RESULT else values.encode_untyped(result, "The result")
        await operators.resume(store, row, accepted)
        return await self._read_again(row)

    async def close(self, id: str) -> Operation:
        """End an operation that hangs, or waits for an operator, as FAILED. It undoes nothing."""
        store = await self._store()
        row = await _require(store, id)
        await operators.close(store, row)
        return await self._read_again(row)

    async def retry(self, id: str) -> Accepted:
        """Start a failed or cancelled operation anew, with its caller and input, and new keys."""
        store = await self._store()
        return await operators.retry(store, await _require(store, id))

    get_sync = _blocking(get)
    list_sync = _blocking(list)
    overview_sync = _blocking(overview)
    result_sync = _blocking(result)
    cancel_sync = _blocking(cancel)
    resume_sync = _blocking(resume)
    close_sync = _blocking(close)
    retry_sync = _blocking(retry)

    async def _store(self) -> OperationStore:
        return (await self._catalog.runners.of_loop()).store

    async def _read_again(self, row: Row) -> Operation:
        store = await self._store()
        return await views.describe(store, await _find(store, row.id) or row)


def _send(id: str, name: str, event: bytes, writer: Writer) -> bool:
    if not (id := _normal(id)):
        return False
    is_sent = events.add(writer.begin().connection, writer.store.keyring, id, name, event)
    if is_sent:
        writer.note_write(writer.store.hooks.nudge_runners)
    return is_sent


def _normal(id: str) -> str:
    """Return the id as it is stored, or an empty string, which no operation has, if it is none."""
    return id if _ULID.fullmatch(id := str(id).upper()) else ""


async def _find(store: OperationStore, id: str) -> Row | None:
    rows = await store.run(views.select, {"id": _normal(id)}, 1)
    return rows[0] if rows else None


async def _require(store: OperationStore, id: str) -> Row:
    if (row := await _find(store, id)) is None:
        days = table.RETENTION_MS // 86_400_000
        message = f"There is no such operation. A finished one is kept for {days} days."
        raise ApiError("RESOURCE_NOT_FOUND", message)
    return row
