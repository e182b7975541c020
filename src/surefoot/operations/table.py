"""The operations table and its parts: the statements that read or change one operation.

Workers of 0.1.0 share the table during a deploy, and know nothing of steps. They claim only names
that they know, so a name is stored after a `+`. They cancel only what has no expiry, so one that
has not ended expires at `KEPT`. And they give up on high `attempts`, so `runs` counts instead.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.postgresql.connection import end_labelled
from surefoot.db.sql import Sql, numbered

RETENTION_MS = 7 * 24 * 3600 * 1000
KEPT = 2**62

NAME = "ltrim(name, '+')"
# Only an operation that waits for an operator keeps its input after it has failed.
IS_UNKNOWN = "status = 'FAILED' AND input IS NOT NULL"
# These hide the index on `due_at`. A planner that takes it for empty would walk the whole backlog.
DUE_TIME = f"coalesce(due_at, {KEPT})"
_IS_QUEUED = f"{DUE_TIME} < {KEPT}"


class Claimed(NamedTuple):
    id: str
    name: str
    worker: str
    input: bytes
    runs: int = 1
    begun: int = 1
    cancel: int = 0
    is_awaited: int = 1
    age_ms: int = 0
    # It was claimed as it was started, so nobody has had the time to cancel it.
    is_new: bool = False


class Entry(NamedTuple):
    """An entry for an operation's journal, from the worker that runs it."""

    id: str
    worker: str
    number: int
    content: bytes


class Stored(NamedTuple):
    status: str
    items: int | None
    outcome: bytes | None
    cancellable: int
    tenant: str
    principal: str


_FENCE = "id = :id AND worker = :worker AND status = 'RUNNING'"
_IS_OPEN = "status IN ('PENDING', 'RUNNING')"
_STOPPED = "outcome = :outcome, due_at = NULL, wake_at = NULL"
ENDED = f"{_STOPPED}, input = NULL, expires_at = {{now}} + {RETENTION_MS}"
_DUE_AT = "CASE WHEN CAST(:after_ms AS bigint) = 0 THEN {now} END"
_WAKE_AT = "CASE WHEN CAST(:after_ms AS bigint) > 0 THEN {now} + :after_ms END"

_INSERT = f"""
    INSERT INTO {{own}}operations (
        id, name, tenant, principal, input, items, cancellable, awaited_until,
        created_at, expires_at, status, %s
    ) VALUES (
        :id, '+' || :name, :tenant, :principal, :input, :items, :cancellable, {{now}} + :wait_ms,
        {{now}}, {KEPT}, %s
    )
"""
_INSERT_PENDING = Sql(_INSERT % ("due_at, wake_at", f"'PENDING', {_DUE_AT}, {_WAKE_AT}"))
_INSERT_CLAIMED = Sql(
    _INSERT % ("worker, lease_until, runs, begun", "'RUNNING', :worker, {now} + :lease, 1, 1")
)
_FIND = Sql("""
    SELECT status, items, outcome, cancellable, tenant, principal FROM {own}operations
    WHERE id = :id AND (expires_at IS NULL OR expires_at > {now})
""")
_NAME_OF = Sql(f"SELECT {NAME} FROM {{own}}operations WHERE id = :id AND status = 'PENDING'")
_CLAIM = Sql(f"""
    UPDATE {{own}}operations SET status = 'RUNNING', name = '+' || {NAME}, expires_at = {KEPT},
        runs = runs + attempts + 1, begun = begun + attempts + 1, attempts = 0, due_at = NULL,
        worker = :worker, lease_until = {{now}} + :lease, slot = :slot
    WHERE id = (
        SELECT id FROM {{own}}operations WHERE id = :id AND {_IS_QUEUED} {{skip_locked}}
    ) RETURNING id, {NAME}, worker, input, runs, begun, cancel,
        coalesce(awaited_until, 0) > {{now}}, {{now}} - created_at
""")
_FINISH = Sql(f"""
    UPDATE {{own}}operations SET status = :status, worker = NULL, lease_until = NULL, {ENDED}
    WHERE {_FENCE} RETURNING 1
""")
_SET_ASIDE = Sql(f"""
    UPDATE {{own}}operations SET status = 'FAILED', worker = NULL, lease_until = NULL, {_STOPPED}
    WHERE {_FENCE} RETURNING 1
""")
# A worker of 0.1.0 stays on record, so that its locks are still broken if it has frozen.
_CANCEL = Sql(f"""
    UPDATE {{own}}operations SET status = 'CANCELLED', {ENDED}
    WHERE id = (
        SELECT id FROM {{own}}operations WHERE id = :id AND {_IS_OPEN} AND begun = 0 {{skip_locked}}
    ) RETURNING {NAME}
""")
_ASK_TO_CANCEL = Sql(f"""
    UPDATE {{own}}operations SET cancel = 1, wake_at = NULL,
        due_at = CASE WHEN wake_at IS NULL THEN due_at ELSE {{now}} END
    WHERE id = (SELECT id FROM {{own}}operations WHERE id = :id AND {_IS_OPEN} {{skip_locked}})
""")
_RELEASE = Sql(f"""
    UPDATE {{own}}operations SET worker = NULL, lease_until = NULL,
        runs = coalesce(:runs, runs), begun = coalesce(:begun, begun),
        status = CASE WHEN status = 'RUNNING' THEN 'PENDING' ELSE status END,
        due_at = CASE WHEN status = 'RUNNING' THEN {_DUE_AT} END,
        wake_at = CASE WHEN status = 'RUNNING' THEN {_WAKE_AT} END
    WHERE id = :id AND worker = :worker
""")
_ADVANCE = Sql(f"UPDATE {{own}}operations SET runs = 1 WHERE {_FENCE} RETURNING 1")

_ENTRIES = Sql("SELECT content FROM {own}operation_steps WHERE operation = :id ORDER BY number")

_ADD_PART = Sql("INSERT INTO {own}operation_parts VALUES (:id, :number, :content)")
_PARTS = Sql("""
    SELECT content FROM {own}operation_parts
    WHERE operation = :id AND number >= :first AND number < :stop ORDER BY number
""")
_EXPIRED = Sql("""
    SELECT id FROM {own}operations WHERE expires_at <= (SELECT {now}) ORDER BY expires_at LIMIT 50
""")
_DROPS = (
    Sql("DELETE FROM {own}operation_parts WHERE operation = :id"),
    Sql("DELETE FROM {own}operation_steps WHERE operation = :id"),
    Sql("DELETE FROM {own}operations WHERE id = :id"),
)


def insert(connection: DriverConnection, **values: object) -> None:
    """Add an operation. With a `worker`, it is claimed from the start."""
    connection.run_with(_INSERT_CLAIMED if values["worker"] else _INSERT_PENDING, values)


def find(connection: DriverConnection, id: str) -> Stored | None:
    rows = connection.run(_FIND, id=id)
    return Stored(*rows[0]) if rows else None


def name_if_pending(connection: DriverConnection, id: str) -> str | None:
    rows = connection.run(_NAME_OF, id=id)
    return rows[0][0] if rows else None


def claim(
    connection: DriverConnection, id: str, worker: str, lease_ms: int, slot: int | None
) -> Claimed | None:
    rows = connection.run(_CLAIM, id=id, worker=worker, lease=lease_ms, slot=slot)
    return Claimed(*rows[0]) if rows else None


def finish(connection: DriverConnection, id: str, worker: str, status: str, outcome: bytes) -> bool:
    """False means that it was taken over, so the work must not commit."""
    return bool(connection.run(_FINISH, id=id, worker=worker, status=status, outcome=outcome))


def set_aside(connection: DriverConnection, id: str, worker: str, outcome: bytes) -> bool:
    """Fail it, but keep all that an operator needs to resume it."""
    return bool(connection.run(_SET_ASIDE, id=id, worker=worker, outcome=outcome))


def advance(connection: DriverConnection, id: str, worker: str) -> bool:
    """Having got further, it has its runs afresh. False means that it was taken over."""
    return bool(connection.run(_ADVANCE, id=id, worker=worker))


def cancel(connection: DriverConnection, id: str, outcome: bytes) -> str | None:
    """End it if it has not begun, and give its name. Otherwise leave word for its worker."""
    if rows := connection.run(_CANCEL, id=id, outcome=outcome):
        return str(rows[0][0])
    ask_to_cancel(connection, id)
    return None


def ask_to_cancel(connection: DriverConnection, id: str) -> None:
    connection.run(_ASK_TO_CANCEL, id=id)


def release(
    connection: DriverConnection,
    id: str,
    worker: str,
    after_ms: int = 0,
    runs: int | None = None,
    begun: int | None = None,
) -> None:
    """Take it from its worker. Unless it has ended, it is PENDING again."""
    connection.run(_RELEASE, id=id, worker=worker, after_ms=after_ms, runs=runs, begun=begun)


def lock_of(worker: str) -> int:
    """The advisory lock by which a worker's transaction can be found."""
    return int(worker[:15], 16)


def evict(connection: DriverConnection, worker: str) -> None:
    """End the worker's transaction, and its row locks with it."""
    end_labelled(connection, lock_of(worker))


def add_entries(
    connection: DriverConnection, entries: Sequence[Entry], *, skips_locked: bool = False
) -> list[bool | None]:
    """Give whether each has been asked to cancel. None means skipped, or lost to its worker."""
    values = numbered(Entry._fields, entries)
    added = connection.run_with(_adding(len(entries), skips_locked), values)
    is_asked = {row[0]: bool(row[1]) for row in added}
    return [is_asked.get(entry.worker) for entry in entries]


def entries(connection: DriverConnection, id: str) -> list[bytes]:
    return [bytes(row[0]) for row in connection.run(_ENTRIES, id=id)]


def add_part(connection: DriverConnection, id: str, number: int, content: bytes) -> None:
    connection.run(_ADD_PART, id=id, number=number, content=content)


def parts(connection: DriverConnection, id: str, first: int, stop: int) -> list[bytes]:
    return [bytes(row[0]) for row in connection.run(_PARTS, id=id, first=first, stop=stop)]


def reap(connection: DriverConnection) -> int:
    expired = connection.run(_EXPIRED)
    for (id,) in expired:
        for drop in _DROPS:
            connection.run(drop, id=id)
    return len(expired)


@cache
def _adding(count: int, skips_locked: bool) -> Sql:
    """One statement, so that it is atomic on a connection in autocommit too."""

    def each(text: str, separator: str = " ") -> str:
        return separator.join(text.replace("#", str(n)) for n in range(count))

    statement = f"""
        INSERT INTO {{own}}operation_steps SELECT id,
            CASE worker {each("WHEN :n#_worker THEN CAST(:n#_number AS bigint)")} END,
            CASE worker {each("WHEN :n#_worker THEN CAST(:n#_content AS %(bytes)s)")} END
        FROM {{own}}operations WHERE id IN ({each(":n#_id", ", ")})
            AND worker IN ({each(":n#_worker", ", ")}) AND status = 'RUNNING' %(locked)s
        ON CONFLICT DO NOTHING RETURNING
            (SELECT worker FROM {{own}}operations WHERE id = operation),
            (SELECT cancel FROM {{own}}operations WHERE id = operation)
    """
    locked = "{skip_locked}" if skips_locked else "FOR UPDATE"
    return Sql(
        statement % {"bytes": "blob", "locked": ""},
        postgresql=statement % {"bytes": "bytea", "locked": locked},
    )
