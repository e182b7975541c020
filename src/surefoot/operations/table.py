"""The operations table and its parts: every statement that touches them."""

from collections.abc import Iterable
from typing import NamedTuple

from surefoot.db.connection import ManagedConnection
from surefoot.db.sql import Sql

RETENTION_MS = 7 * 24 * 3600 * 1000


class Owner(NamedTuple):
    tenant: str
    principal: str


class Claimed(NamedTuple):
    name: str
    input: bytes
    attempts: int


class Stored(NamedTuple):
    status: str
    items: int | None
    outcome: bytes | None


class Lapsed(NamedTuple):
    """An operation whose first lease has run out. Its worker may have renewed it on the side."""

    id: str
    name: str
    worker: str
    attempts: int


def _for_both(statement: str) -> Sql:
    return Sql(statement, postgresql=statement.replace("instr", "strpos"))


_KNOWN = "instr(:names, ' ' || name || ' ') > 0"
# As a subquery the clock is read once, so PostgreSQL can use it to search an index.
_DUE = f"FROM {{own}}operations WHERE due_at <= (SELECT {{now}}) AND {_KNOWN}"
_FENCE = "id = :id AND worker = :worker AND status = 'RUNNING'"
_ENDED = f"input = NULL, outcome = :outcome, due_at = NULL, expires_at = {{now}} + {RETENTION_MS}"

_INSERT = Sql("""
    INSERT INTO {own}operations (
        id, name, tenant, principal, status, input, items, due_at, created_at
    ) VALUES (:id, :name, :tenant, :principal, 'PENDING', :input, :items, {now}, {now})
""")
_FIND = Sql("""
    SELECT status, items, outcome FROM {own}operations
    WHERE id = :id AND tenant = :tenant AND principal = :principal
        AND (expires_at IS NULL OR expires_at > {now})
""")
_NEXT = _for_both(
    f"SELECT id, attempts {_DUE} AND attempts <= :attempts ORDER BY due_at LIMIT :most"
)
# The wait doubles with each offer, so that a long queue is not flooded with repeats.
_OFFER = _for_both(f"""
    UPDATE {{own}}operations SET due_at = {{now}} + :wait
        + CASE WHEN {{now}} - created_at < 600000 THEN {{now}} - created_at ELSE 600000 END
    WHERE id IN (SELECT id {_DUE} ORDER BY due_at LIMIT 100 {{skip_locked}}) RETURNING id
""")
_CLAIM = _for_both(f"""
    UPDATE {{own}}operations SET status = 'RUNNING', attempts = attempts + 1, due_at = NULL,
        worker = :worker, lease_until = {{now}} + :lease
    WHERE id = (
        SELECT id FROM {{own}}operations WHERE id = :id AND status = 'PENDING' AND {_KNOWN}
        {{skip_locked}}
    ) RETURNING name, input, attempts
""")
_FINISH = Sql(f"""
    UPDATE {{own}}operations SET status = :status, worker = NULL, lease_until = NULL, {_ENDED}
    WHERE {_FENCE} RETURNING 1
""")
# The worker stays on record, so that its locks are still broken if it has frozen.
_CANCEL = _for_both(f"""
    UPDATE {{own}}operations SET status = 'CANCELLED', {_ENDED}
    WHERE id = (
        SELECT id FROM {{own}}operations WHERE id = :id AND expires_at IS NULL {{skip_locked}}
    ) RETURNING name
""")
_RELEASE = Sql("""
    UPDATE {own}operations SET worker = NULL, lease_until = NULL, attempts = attempts - :refund,
        status = CASE WHEN status = 'RUNNING' THEN 'PENDING' ELSE status END,
        due_at = CASE WHEN status = 'RUNNING' THEN {now} + :delay END
    WHERE id = :id AND worker = :worker
""")
_ADVANCE = Sql(f"UPDATE {{own}}operations SET attempts = 1 WHERE {_FENCE} RETURNING 1")
_LAPSED = Sql(
    "SELECT id, name, worker, attempts FROM {own}operations WHERE lease_until <= (SELECT {now})"
)
# SQLite offers no way to.
_EVICT = Sql(
    "SELECT 1",
    postgresql="""
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted
        AND CAST(classid AS bigint) << 32 | CAST(objid AS bigint) = :lock
""",
)

_ADD_PART = Sql("INSERT INTO {own}operation_parts VALUES (:id, :number, :content)")
_PARTS = Sql("""
    SELECT content FROM {own}operation_parts
    WHERE operation = :id AND number >= :first AND number < :stop ORDER BY number
""")
_EXPIRED = Sql("""
    SELECT id FROM {own}operations WHERE expires_at <= (SELECT {now}) ORDER BY expires_at LIMIT 50
""")
_DROP_PARTS = Sql("DELETE FROM {own}operation_parts WHERE operation = :id")
_DROP = Sql("DELETE FROM {own}operations WHERE id = :id")


def insert(
    connection: ManagedConnection, id: str, name: str, owner: Owner, input: bytes, items: int | None
) -> None:
    connection.run(_INSERT, id=id, name=name, input=input, items=items, **owner._asdict())


def find(connection: ManagedConnection, id: str, owner: Owner) -> Stored | None:
    rows = connection.run(_FIND, id=id, **owner._asdict())
    return Stored(*rows[0]) if rows else None


def next_due(
    connection: ManagedConnection, names: Iterable[str], most: int, attempts: int
) -> dict[str, int]:
    """The longest waiting of those tried at most `attempts` times, each with its count."""
    rows = connection.run(_NEXT, names=_listed(names), most=most, attempts=attempts)
    return {row[0]: row[1] for row in rows}


def offer(connection: ManagedConnection, names: Iterable[str], wait_ms: int) -> list[str]:
    """Take some that are due, for a broker. They fall due again unless a worker claims them."""
    return [row[0] for row in connection.run(_OFFER, names=_listed(names), wait=wait_ms)]


def claim(
    connection: ManagedConnection, id: str, names: Iterable[str], worker: str, lease_ms: int
) -> Claimed | None:
    rows = connection.run(_CLAIM, id=id, names=_listed(names), worker=worker, lease=lease_ms)
    return Claimed(*rows[0]) if rows else None


def finish(
    connection: ManagedConnection, id: str, worker: str, status: str, outcome: bytes
) -> bool:
    """False means that it was cancelled or taken over, so the work must not commit."""
    return bool(connection.run(_FINISH, id=id, worker=worker, status=status, outcome=outcome))


def advance(connection: ManagedConnection, id: str, worker: str) -> bool:
    """The fence for one item of a batch. Having got further, it has its attempts afresh."""
    return bool(connection.run(_ADVANCE, id=id, worker=worker))


def cancel(connection: ManagedConnection, id: str, outcome: bytes) -> str | None:
    """Give its name if this call ended it."""
    rows = connection.run(_CANCEL, id=id, outcome=outcome)
    return rows[0][0] if rows else None


def release(
    connection: ManagedConnection, id: str, worker: str, counted: bool, delay_ms: int = 0
) -> None:
    """Take it from its worker. Unless it has ended, it is PENDING again."""
    connection.run(_RELEASE, id=id, worker=worker, refund=int(not counted), delay=delay_ms)


def lapsed(connection: ManagedConnection) -> list[Lapsed]:
    return [Lapsed(*row) for row in connection.run(_LAPSED)]


def lock_of(worker: str) -> int:
    """The advisory lock by which a worker's transaction can be found."""
    return int(worker[:15], 16)


def evict(connection: ManagedConnection, worker: str) -> None:
    """End the worker's transaction, and its row locks with it."""
    connection.run(_EVICT, lock=lock_of(worker))


def add_part(connection: ManagedConnection, id: str, number: int, content: bytes) -> None:
    connection.run(_ADD_PART, id=id, number=number, content=content)


def parts(connection: ManagedConnection, id: str, first: int, stop: int) -> list[bytes]:
    return [bytes(row[0]) for row in connection.run(_PARTS, id=id, first=first, stop=stop)]


def reap(connection: ManagedConnection) -> int:
    expired = connection.run(_EXPIRED)
    for (id,) in expired:
        connection.run(_DROP_PARTS, id=id)
        connection.run(_DROP, id=id)
    return len(expired)


def _listed(names: Iterable[str]) -> str:
    return f" {' '.join(names)} "
