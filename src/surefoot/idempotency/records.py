"""The table of records. A key gets a record when its work commits, or its answer is stored.

The record is inserted in the work's own transaction, and a key can have only one, so the work's
rows can never be committed twice. The table's `lease_until` is not null while a record is still
waiting for its answer.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import BatchSql, Sql

REAP_BATCH = 500


class State(StrEnum):
    """A record's state. Rows from earlier releases may also say "running" or "unknown"."""

    # The work has committed, or succeeded. If the record has no status, its answer is not stored
    # yet.
    DONE = "done"
    # The work has failed without a commit, and that failure is the answer.
    FAILED = "failed"


class Scope(NamedTuple):
    """What identifies a key in the tables. All but the use case are keyed digests."""

    tenant: str
    principal: str
    use_case: str
    key_digest: bytes


class Record(NamedTuple):
    """A key's record. Its times are in milliseconds from now, on the database's clock."""

    request_hash: bytes
    state: str
    expires_in: int
    # The token of the attempt that wrote the record.
    owner: str | None = None
    # How long ago the record was written. None once that attempt has ended.
    age: int | None = None
    status: int | None = None
    # The encrypted result, or else the name under which the object store has it.
    response: bytes | None = None
    response_object: str | None = None

    @property
    def has_answer(self) -> bool:
        return self.status is not None

    @classmethod
    def of_row(cls, row: Sequence[Any]) -> "Record | None":
        """Read the `COLUMNS` of a row, which are all NULL where a join has found no record."""
        if row[0] is None:
            return None
        # psycopg2 hands bytea over as a memoryview.
        return cls(*[bytes(value) if type(value) is memoryview else value for value in row])  # type: ignore[arg-type]


class Entry(NamedTuple):
    """A record to be stored, with its key."""

    scope: Scope
    record: Record

    def values(self) -> tuple[Any, ...]:
        record = self.record
        return *self.scope, *record[:4], record.status, record.response, record.response_object


COLUMNS = """k.request_hash, k.state, k.expires_at - {now}, k.owner,
    CASE WHEN k.lease_until IS NOT NULL AND k.state <> 'unknown' THEN {now} - k.created_at END,
    k.status, k.response, k.response_object"""
SCOPE_COLUMNS = "tenant text, principal text, use_case text, key_digest bytea"


def same_key(other: str) -> str:
    """Return SQL that matches the records, aliased `k`, to a scope.

    `other` is the prefix of the scope's columns: a table's alias such as "c.", or ":" for
    parameters.
    """
    return " AND ".join(f"k.{name} = {other}{name}" for name in Scope._fields)


_FIELDS = (
    f"{SCOPE_COLUMNS}, request_hash bytea, state text, expires_in bigint, owner text, "
    "status integer, response bytea, response_object text"
)
_NAMES = [field.split()[0] for field in _FIELDS.split(",")]
# If another attempt's record exists, the UNIQUE constraint makes this statement change nothing and
# return no row. If the attempt's own record exists, it is given the answer unless it has one.
_UPSERT = """
    INSERT INTO {own}idempotency_keys AS k (
        tenant, principal, use_case, key_digest, request_hash, state, expires_at, owner,
        status, response, response_object, lease_until, created_at
    ) %s
    ON CONFLICT (tenant, principal, use_case, key_digest) DO UPDATE SET
        lease_until = CASE WHEN k.status IS NULL THEN excluded.lease_until END,
        status = coalesce(k.status, excluded.status),
        response = coalesce(k.response, excluded.response),
        response_object = coalesce(k.response_object, excluded.response_object)
    WHERE k.owner = excluded.owner
"""
# Rows are inserted in a fixed order, so that two workers' batches cannot deadlock.
_SAVE = BatchSql(
    _FIELDS,
    _UPSERT
    % """SELECT tenant, principal, use_case, key_digest, request_hash, state, {now} + expires_in,
        owner, status, response, response_object, NULL, {now}
    FROM {given} WHERE true ORDER BY key_digest"""
    + "RETURNING owner",
)
_INSERT_BEFORE_COMMIT = Sql(
    _UPSERT
    % """VALUES (:tenant, :principal, :use_case, :key_digest, :request_hash, :state,
        {now} + :expires_in, :owner, :status, :response, :response_object, {now} + :lease, {now})"""
    + "RETURNING 1",
    postgresql="""SELECT surefoot.record_key(:tenant, :principal, :use_case, :key_digest,
        :request_hash, :owner, :status, :response, :response_object,
        {now}, :expires_in, :lease, :idle_limit)""",
)
_OWN = f"{same_key(':')} AND k.owner = :owner"
_FIND = Sql(f"SELECT {COLUMNS} FROM {{own}}idempotency_keys AS k WHERE {same_key(':')}")
_REPLACE = Sql(f"""
    UPDATE {{own}}idempotency_keys AS k
    SET state = :state, status = :status, response = :response, response_object = :response_object
    WHERE {_OWN}
""")
_DELETE = Sql(f"""
    DELETE FROM {{own}}idempotency_keys AS k
    WHERE {same_key(":")} AND coalesce(k.owner, '') = :owner
        AND k.state = :state AND coalesce(k.status, 0) = :status
    RETURNING 1
""")
_USE_CASES = Sql("""
    SELECT DISTINCT use_case FROM {own}idempotency_keys
    WHERE tenant = :tenant AND principal = :principal
""")
# A record that is still waiting for its answer is kept for an extra day, because its handler may
# run for longer than a short TTL.
_EXPIRED = """FROM {own}idempotency_keys WHERE expires_at <= (SELECT {now})
    AND (lease_until IS NULL OR expires_at <= {now} - 86400000)"""
_REAP = Sql(
    f"""DELETE FROM {{own}}idempotency_keys
    WHERE rowid IN (SELECT rowid {_EXPIRED} LIMIT {REAP_BATCH}) RETURNING response_object""",
    postgresql=f"""DELETE FROM {{own}}idempotency_keys WHERE ctid = ANY (ARRAY(
        SELECT ctid {_EXPIRED} ORDER BY expires_at LIMIT {REAP_BATCH} FOR UPDATE SKIP LOCKED
    )) RETURNING response_object""",
)


def carry(
    connection: DriverConnection, entry: Entry, lease_ms: int, idle_limit_ms: int
) -> bool | None:
    """Insert a record into the app's transaction, just before its COMMIT.

    Returns True if the record is in place, None if the transaction has written nothing and needs
    no record, and False if another attempt's record exists.
    """
    if not connection.may_have_written():
        return None
    parameters = dict(zip(_NAMES, entry.values(), strict=True))
    parameters["lease"] = None if entry.record.has_answer else lease_ms
    parameters["idle_limit"] = str(idle_limit_ms)
    rows = connection.run_with(_INSERT_BEFORE_COMMIT, parameters)
    return rows[0][0] if rows else False


def save(connection: DriverConnection, entries: Sequence[Entry]) -> list[bool]:
    """Store answers. Returns False for each key that has another attempt's record."""
    saved = {row[0] for row in connection.run_batch(_SAVE, [each.values() for each in entries])}
    return [entry.record.owner in saved for entry in entries]


def replace(connection: DriverConnection, entry: Entry) -> None:
    """Replace the answer that the same attempt has stored before."""
    connection.run_with(_REPLACE, dict(zip(_NAMES, entry.values(), strict=True)))


def find(connection: DriverConnection, scope: Scope) -> Record | None:
    rows = connection.run_with(_FIND, scope._asdict())
    return Record.of_row(rows[0]) if rows else None


def delete(connection: DriverConnection, scope: Scope, seen: Record) -> bool:
    """Delete a record, unless it has changed since it was seen."""
    as_seen = {"owner": seen.owner or "", "state": seen.state, "status": seen.status or 0}
    return bool(connection.run_with(_DELETE, scope._asdict() | as_seen))


def use_cases(connection: DriverConnection, tenant: str, principal: str) -> list[str]:
    return [row[0] for row in connection.run(_USE_CASES, tenant=tenant, principal=principal)]


def reap(connection: DriverConnection) -> list[str | None]:
    """Delete a batch of expired records. Return each one's object name, or None if it had none."""
    return [row[0] for row in connection.run(_REAP)]
