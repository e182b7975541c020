"""Operations as the app and its operators see them, and the statements that read those views."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from surefoot.core.caller import Caller
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations import events, signals
from surefoot.operations.definitions import input_as_json
from surefoot.operations.hours import Hour
from surefoot.operations.journal import (
    LARGE_RESULT,
    UNDO,
    UNDOING,
    StepRecord,
    derived_key,
    read_records,
)
from surefoot.operations.queue import Backlog
from surefoot.operations.reader import batch_outcome
from surefoot.operations.replay import is_check
from surefoot.operations.schedules import Schedule
from surefoot.operations.states import OperationError, OperationStatus
from surefoot.operations.store import OperationStore
from surefoot.operations.table import IS_UNKNOWN, NAME, NEVER, RETENTION_MS

_MOST_CHILDREN_SHOWN = 100
_MOST_ERRORS_SHOWN = 20


@dataclass(frozen=True)
class OperationStep:
    """One step, undo or pause of an `Operation`.

    A step that only writes to the database appears once its first try has ended.

    Attributes:
        id: The name and the count, as in `pay#1` or `pay#1:undo`.
        name: The name of the step, the event or the child operation.
        kind: Which kind of call it is. `children` stands for `call` and `map`.
        state: `begun`, `waiting`, `done`, `failed` or `cancelled`.
        is_unclear: Whether a try may have acted outside, with no clear answer since.
        tries: How often the step has been tried.
        began_at: When its first try, or the pause, began.
        updated_at: When its state was last stored.
        until: When a waiting step is tried again, or a pause ends.
        derived_key: The key that the step is given, by which to find its call at a provider.
        result: The result as JSON values, unless it is larger than 4 KiB.
        has_large_result: Whether the result is left out for its size.
        last_error: The class and message of the last error.
        errors: The time and the text of each of the last 20 errors.
        resumed_at: When an operator last resumed the step.
    """

    id: str
    name: str
    kind: Literal["step", "undo", "sleep", "event", "children"]
    state: str
    is_unclear: bool
    tries: int
    began_at: datetime
    updated_at: datetime | None
    until: datetime | None
    derived_key: str | None
    result: Any
    has_large_result: bool
    last_error: str | None
    errors: list[tuple[datetime | None, str]]
    resumed_at: datetime | None = None


@dataclass(frozen=True)
class OperationEvent:
    """An event that was sent to an `Operation`.

    Attributes:
        name: The event's name.
        payload: The payload as JSON values.
        sent_at: When the event was sent.
        is_taken: Whether a `wait_for` has received the event.
    """

    name: str
    payload: Any
    sent_at: datetime
    is_taken: bool


@dataclass(frozen=True)
class Operation:
    """A snapshot of one operation, as `surefoot.operations` returns it.

    `steps`, `undoing`, `events`, `children` and `progress` are the details, which
    `list(details=False)` leaves empty.

    Attributes:
        id: The operation's id.
        name: The name under which its function is registered.
        status: PENDING, RUNNING, SUCCEEDED, FAILED or CANCELLED.
        result: The result as JSON values, once the operation has succeeded.
        error: The error, once the operation has failed or was cancelled.
        caller: Who owns the operation. Not kept for one that ended under a release before 0.3.0.
        input: The input as JSON values. Not kept for one that ended under a release before 0.3.0.
        created_at: When the operation was started.
        ended_at: When the operation ended.
        wakes_at: When its current pause, or the delay of its start, is over.
        is_cancellable: Whether the operation accepts a cancellation.
        parent: The id of the operation whose child it is.
        unknown_reason: Why the operation waits for an operator.
        unknown_step: The id of the step that `resume` would run again, or accept a result for.
        unknown_schema: The JSON Schema of that result, where the schema is known.
        steps: Its steps, undos and pauses, in the order in which they began.
        undoing: The code of the error for which its steps are, or were, being undone.
        events: The last 100 events that were sent to it.
        children: Its newest 100 children, without their details.
        progress: The `done` and `total` that a running operation last reported.
    """

    id: str
    name: str
    status: OperationStatus
    result: Any
    error: OperationError | None
    caller: Caller | None
    input: Any
    created_at: datetime
    ended_at: datetime | None
    wakes_at: datetime | None
    is_cancellable: bool
    parent: str | None
    unknown_reason: str | None
    unknown_step: str | None
    unknown_schema: dict[str, Any] | None
    steps: list[OperationStep] = field(default_factory=list)
    undoing: str | None = None
    events: list[OperationEvent] = field(default_factory=list)
    children: list["Operation"] = field(default_factory=list)
    progress: dict[str, int | None] | None = None

    @property
    def is_unknown(self) -> bool:
        """Whether the operation waits for an operator."""
        return self.unknown_reason is not None


class Overview(NamedTuple):
    """The state of all of a service's operations, as the console's first page shows it.

    Attributes:
        backlog: What waits for a worker or for an operator, by the operations' name.
        has_more_due: Whether the count of due operations stopped at its limit of 2,000.
        hours: How many operations ended in each of the last 24 hours, the current hour last.
        schedules: Each schedule, with its next time.
    """

    backlog: dict[str, Backlog]
    has_more_due: bool
    hours: list[Hour]
    schedules: list[Schedule]


class Row(NamedTuple):
    """An operation as it is stored."""

    id: str
    name: str
    status: str
    is_unknown: int
    input: bytes | None
    outcome: bytes | None
    created_at: int
    expires_at: int | None
    wake_at: int | None
    cancellable: int
    parent: str | None
    items: int | None
    worker: str | None
    tenant: str
    principal: str
    unique_key: str | None


_SELECT = f"""
    SELECT id, {NAME}, status, {IS_UNKNOWN}, coalesce(input, kept_input), outcome, created_at,
        expires_at, wake_at, cancellable, parent, items, worker, tenant, principal, unique_key
    FROM {{own}}operations WHERE coalesce(expires_at, {NEVER}) > (SELECT {{now}})
"""
# The indexes for names and statuses are on these expressions, which no search for work uses. A
# planner therefore cannot choose them for the queue, where they would walk finished operations.
_FILTERS = {
    "id": "id = :id",
    "name": f"{NAME} || ' ' = :name || ' '",
    "status": "lower(status) = lower(:status)",
    "principal": "principal = :principal",
    "tenant": "tenant = :tenant",
    "parent": "parent = :parent",
    "before": "id < :before",
    "unknown": IS_UNKNOWN,
    "known": f"NOT ({IS_UNKNOWN})",
}
# A search uses the index of the first of these filters that it has, as that finds the fewest rows.
_NARROW = ("id", "parent", "unknown", "principal")
# The other filters are then written so that no index fits, and no planner can prefer one of them.
_UNINDEXED = {
    "name": f"{NAME} = :name",
    "status": "status || '' = :status",
    "principal": "principal || '' = :principal",
}


def select(connection: DriverConnection, filters: dict[str, Any], limit: int) -> list[Row]:
    """Return the newest operations that pass the filters. A filter of None is left out."""
    filters = {name: value for name, value in filters.items() if value is not None}
    return [
        Row(*row) for row in connection.run(_select_statement(*filters), **filters, limit=limit)
    ]


def summarize(store: OperationStore, row: Row) -> Operation:
    """Return the operation without its details, which needs no further statement."""
    seal = store.seal(row.id)
    starter, input = seal.decrypt_input(row.input) if row.input else (None, b"null")
    outcome = seal.decrypt_json("outcome", row.outcome) if row.outcome else {}
    step, reason = outcome["need"] if row.is_unknown else (None, None)
    has_ended = row.expires_at is not None and row.expires_at < NEVER
    return Operation(
        id=row.id,
        name=row.name,
        status=OperationStatus(row.status),
        result=outcome.get("result"),
        error=OperationError(**outcome["error"]) if outcome.get("error") else None,
        caller=starter.caller if starter else None,
        input=input_as_json(input, is_batch=row.items is not None),
        created_at=_time(row.created_at / 1000),
        ended_at=_time(((row.expires_at or 0) - RETENTION_MS) / 1000) if has_ended else None,
        wakes_at=_time(row.wake_at / 1000) if row.wake_at and row.wake_at < NEVER else None,
        is_cancellable=bool(row.cancellable),
        parent=row.parent,
        unknown_reason=reason,
        unknown_step=step,
        unknown_schema=outcome.get("schema") if row.is_unknown else None,
    )


async def describe(store: OperationStore, row: Row) -> Operation:
    """Return the operation with its details."""
    operation, details = summarize(store, row), await _read_journal(store, row)
    taken = details.pop("taken")
    details["events"] = [
        OperationEvent(name, from_json(payload), _time(sent_ms / 1000), number in taken)
        for number, sent_ms, name, payload in await store.run(events.newest, store.keyring, row.id)
    ]
    if any(step.kind == "children" for step in details["steps"]):
        rows = await store.run(select, {"parent": row.id}, _MOST_CHILDREN_SHOWN)
        details["children"] = [summarize(store, child) for child in rows]
    if operation.status is OperationStatus.RUNNING:
        details["progress"] = await store.run_on_signals(signals.progress, row.id)
    elif operation.status.is_final and row.items is not None:
        error = operation.error and operation.error.model_dump()
        batch = await batch_outcome(store, row.id, operation.status, row.items, error)
        details["result"] = batch["result"]
        if "error" in batch and not row.is_unknown:
            details["error"] = OperationError(**batch["error"])
    return replace(operation, **details)


async def _read_journal(store: OperationStore, row: Row) -> dict[str, Any]:
    steps: dict[str, OperationStep] = {}
    details: dict[str, Any] = {"taken": set()}

    def note(record: StepRecord) -> None:
        if record.id == UNDOING:
            details["undoing"] = record.as_failure().code
        elif not is_check(record.id):
            steps[record.id] = _step(store, row.id, record, steps.get(record.id))
            details["taken"].add(record.event)

    async for _, record in read_records(store.run, store.keyring, row.id):
        note(record)
    # Storage version 2 kept the last step's record in the outcome.
    if row.outcome and (
        last := store.seal(row.id).decrypt_json("outcome", row.outcome).get("last_step")
    ):
        note(StepRecord(*last))
    return details | {"steps": list(steps.values())}


def _step(
    store: OperationStore, id: str, record: StepRecord, earlier: OperationStep | None
) -> OperationStep:
    saved_at = _time(record.saved_at) if record.saved_at else None
    errors = earlier.errors if earlier else []
    # A try that raised leaves its failure in a record that waits, or that has failed.
    is_new_error = record.state in ("waiting", "failed") and record.last_error
    if is_new_error and (
        earlier is None or earlier.state == "begun" or record.tries > earlier.tries
    ):
        errors = [*errors, (saved_at, record.last_error or "")][-_MOST_ERRORS_SHOWN:]
    resumed_at = earlier.resumed_at if earlier else None
    # Once a step has been tried, only an operator's resume changes its `since`.
    if earlier and earlier.tries and earlier.began_at < _time(record.since):
        resumed_at = _time(record.since)
    kind: Any = "undo" if record.id.endswith(UNDO) else record.kind
    name = record.id.rpartition("#")[0]
    is_large = len(record.result or "") > LARGE_RESULT
    is_shown = record.result and not is_large and kind != "children"
    return OperationStep(
        id=record.id,
        name=name.partition(":")[2] if kind in ("event", "children") else name,
        kind=kind,
        state=record.state,
        is_unclear=record.is_unclear,
        tries=record.tries,
        began_at=_time(record.since),
        updated_at=saved_at,
        until=_time(record.until) if record.until and not record.is_final else None,
        derived_key=derived_key(store.keyring, id, record.id) if kind in ("step", "undo") else None,
        result=from_json(record.result or "") if is_shown else None,
        has_large_result=is_large,
        last_error=record.last_error,
        errors=errors,
        resumed_at=resumed_at,
    )


def _time(seconds: float) -> datetime:
    # A pause may be longer than a `datetime` can hold.
    return datetime.fromtimestamp(min(seconds, 253_370_000_000), UTC)


@cache
def _select_statement(*filters: str) -> Sql:
    narrow = next((name for name in _NARROW if name in filters), None)
    written = _FILTERS | _UNINDEXED | {narrow: _FILTERS[narrow]} if narrow else _FILTERS
    search = _SELECT + "".join(f" AND {written[name]}" for name in filters)
    newest = "ORDER BY id DESC LIMIT :limit"
    if narrow or "name" not in filters or "status" in filters:
        return Sql(f"{search} {newest}")
    # The index of names is ordered by status first, so the newest of each status are merged.
    parts = (
        f"SELECT * FROM ({search} AND lower(status) = '{status.lower()}' {newest}) AS newest"
        for status in OperationStatus
    )
    return Sql(f"{' UNION ALL '.join(parts)} {newest}")
