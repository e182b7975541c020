"""`surefoot.operations`: what an app, its command line and its console can do to operations."""

import builtins
import re
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.caller import Caller, realm_of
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
    """Make the `_sync` form of an async method, for code that has no event loop."""

    def call(self: "Operations", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._catalog.portal.call(method(self, *args, **kwargs))

    call.__doc__ = f"`{method.__name__}` for blocking code."
    return call


class Operations:
    """Read and control all of a service's operations. It is `surefoot.operations`.

    It checks no caller's access. An action on an unknown id raises an `ApiError` with the code
    RESOURCE_NOT_FOUND, and an action that the operation's status does not allow raises one with
    CONFLICT. Every method has a twin whose name ends in `_sync`, for blocking code.
    """

    def __init__(self, catalog: Catalog, stored_realm: Callable[[str], Awaitable[str]]) -> None:
        self._catalog = catalog
        self._stored_realm = stored_realm
        self._hours = HourlyCounts()

    async def get(self, id: str) -> Operation | None:
        """Return an operation with its details, or None if there is none or it has expired.

        Args:
            id: The operation's id.
        """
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
        """Return the operations that pass all the given filters, newest first.

        Args:
            name: The name under which the operations are registered.
            status: Their status, such as `"FAILED"`.
            caller: The caller who owns them.
            realm: The name of the caller's entry in `authenticate`, if that has several.
            unknown: Whether they wait for an operator.
            parent: The id of the operation whose children they are.
            before: For the next page, the id of the last operation on this one.
            limit: The most operations to return.
            details: Whether to read each operation's steps, events and children, which takes
                further statements for each.
        """
        if not (type(limit) is int and limit > 0):
            raise ValueError(f"limit must be 1 or more, not {limit!r}.")
        store = await self._store()
        filters = {
            "name": name,
            "status": None if status is None else OperationStatus(status.upper()).value,
            "parent": parent and _normalize_id(parent),
            "before": before and _normalize_id(before),
        }
        if unknown is not None:
            filters["unknown" if unknown else "known"] = ""
        if caller is not None:
            realm = await self._stored_realm(realm) if realm else realm_of(caller)
            filters["tenant"], filters["principal"] = Starter(caller, realm).owner(store.keyring)
        rows = await store.run(views.select, filters, limit) if "\0" not in (name or "") else []
        return [
            await views.describe(store, row) if details else views.summarize(store, row)
            for row in rows
        ]

    async def overview(self) -> Overview:
        """Return the backlog, the schedules, and how many operations ended in each recent hour."""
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
        """Wait for an operation to end, and return its result as JSON values.

        Args:
            id: The operation's id.
            timeout: The longest time to wait, such as `"30s"`. By default there is no limit.

        Raises:
            ApiError: The operation has failed, was cancelled, or waits for an operator.
            TimeoutError: The operation has not ended in time. It goes on running.
        """
        runner, seconds = await self._catalog.runners.of_loop(), None
        if timeout is not None:
            seconds = parse_delay(timeout)
        store, row = runner.store, await _require(runner.store, id)
        if row.outcome is not None:
            outcome = store.seal(row.id).decrypt_json("outcome", row.outcome)
        elif (outcome := await runner.waiters.wait(row.id, seconds)) is None:
            raise TimeoutError(f"The operation {row.id} has not ended yet.")
        if "error" in outcome:
            raise rebuild(failure_in(outcome), outcome.get("raised"))
        if row.items is not None:
            status = OperationStatus.SUCCEEDED
            outcome = await reader.batch_outcome(store, row.id, status, row.items, None)
        return outcome["result"]

    async def send(self, session: AsyncSession, id: str, name: str, payload: Any = None) -> bool:
        """Send an event to an operation, which receives it through `context.wait_for`.

        The event commits with the session's transaction, by the same rules as a `start`.

        Args:
            session: One of Surefoot's async sessions.
            id: The operation's id.
            name: The event's name.
            payload: A model, or any value that can be written as JSON, of at most 256 KiB.

        Returns:
            False if the operation has ended or does not exist, and otherwise True.
        """
        write = partial(_send, id, name, events.encode(name, payload))
        return await write_in(session, self._catalog.runners, write)

    def send_sync(self, session: Session, id: str, name: str, payload: Any = None) -> bool:
        """`send` for a blocking session."""
        write = partial(_send, id, name, events.encode(name, payload))
        return write_in_sync(session, self._catalog.runners, write)

    async def cancel(self, id: str) -> Operation:
        """Ask an operation to stop and to undo its steps, and return the operation.

        An operation that has already ended stays as it is.

        Args:
            id: The operation's id.
        """
        store = await self._store()
        row = await _require(store, id)
        await reader.cancel(store, row.id, row.status, is_cancellable=bool(row.cancellable))
        return await self._read_again(row)

    async def resume(self, id: str, *, result: Any = _NO_RESULT) -> Operation:
        """Let an operation that waits for an operator go on, and return the operation.

        Args:
            id: The operation's id.
            result: If the step whose outcome is unknown did take effect, the result that it
                should have returned. The step then counts as done. Without it, the step runs again.
        """
        store = await self._store()
        row = await _require(store, id)
        accepted = None if result is _NO_RESULT else values.encode_untyped(result, "The result")
        await operators.resume(store, row, accepted)
        return await self._read_again(row)

    async def close(self, id: str) -> Operation:
        """End an operation that hangs or waits for an operator, and return the operation.

        The operation ends as FAILED, and none of its steps is undone.

        Args:
            id: The operation's id.
        """
        store = await self._store()
        row = await _require(store, id)
        await operators.close(store, row)
        return await self._read_again(row)

    async def retry(self, id: str) -> Accepted:
        """Start a new operation with the caller and the input of a failed or cancelled one.

        The new operation has its own id and its own derived keys. A batch is refused, and so is an
        operation that has used `call` or `map`, because their finished work would run again.

        Args:
            id: The id of the failed or cancelled operation.
        """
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
    if not (id := _normalize_id(id)):
        return False
    is_sent = events.add(writer.begin().connection, writer.store.keyring, id, name, event)
    if is_sent:
        writer.note_write(writer.store.hooks.nudge_runners)
    return is_sent


def _normalize_id(id: str) -> str:
    """Return the id in upper case. For a malformed id, return "", which matches no operation."""
    return id if _ULID.fullmatch(id := str(id).upper()) else ""


async def _find(store: OperationStore, id: str) -> Row | None:
    rows = await store.run(views.select, {"id": _normalize_id(id)}, 1)
    return rows[0] if rows else None


async def _require(store: OperationStore, id: str) -> Row:
    if (row := await _find(store, id)) is None:
        days = table.RETENTION_MS // 86_400_000
        message = f"There is no such operation. A finished one is kept for {days} days."
        raise ApiError("RESOURCE_NOT_FOUND", message)
    return row
