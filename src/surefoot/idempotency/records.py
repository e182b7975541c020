"""The idempotency table: every statement that touches it."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from surefoot.db.connection import TRY_LOCK, ManagedConnection
from surefoot.db.sql import Sql

REAP_BATCH = 500


class State(StrEnum):
    RUNNING = "running"
    DONE = "done"
    UNKNOWN = "unknown"


class Scope(NamedTuple):
    tenant: str
    principal: str
    use_case: str
    key_digest: bytes


class Record(NamedTuple):
    """The two times are milliseconds left: from now, on the database's clock."""

    request_hash: bytes
    state: str
    expires_in: int
    owner: str | None = None
    lease_left: int | None = None
    status: int | None = None
    response: bytes | None = None
    response_object: str | None = None

    @property
    def is_replayable(self) -> bool:
        return self.state == State.DONE and self.expires_in > 0


_COLUMNS = """request_hash, state, expires_at - {now}, owner, lease_until - {now},
    status, response, response_object"""
_IN_SCOPE = """tenant = :tenant AND principal = :principal AND use_case = :use_case
    AND key_digest = :key_digest"""

_FIND = Sql(f"SELECT {_COLUMNS} FROM {{own}}idempotency_keys WHERE {_IN_SCOPE}")
_FIND_ALL = Sql(f"""
    SELECT found.* FROM unnest(
        CAST(:tenant AS text[]), CAST(:principal AS text[]),
        CAST(:use_case AS text[]), CAST(:key_digest AS bytea[])
    ) AS wanted (a_tenant, a_principal, a_use_case, a_key_digest), LATERAL (
        SELECT key_digest, {_COLUMNS} FROM {{own}}idempotency_keys
        WHERE {_IN_SCOPE.replace(":", "a_")} LIMIT 1
    ) AS found
""")
_CLAIM_NEW_KEY = Sql(
    f"SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM {{own}}idempotency_keys WHERE {_IN_SCOPE})",
    postgresql="""SELECT 1 WHERE
    surefoot.claim_new_key(:lock, :idle_limit, :tenant, :principal, :use_case, :key_digest)""",
)
_INSERTING = """
    INSERT INTO {own}idempotency_keys AS k (
        tenant, principal, use_case, key_digest, request_hash, state, owner, lease_until,
        status, response, response_object, created_at, expires_at
    ) VALUES (
        :tenant, :principal, :use_case, :key_digest, :request_hash, :state, :owner,
        {now} + :lease_left, :status, :response, :response_object, {now}, {now} + :expires_in
    )
"""
_INSERT = Sql(_INSERTING)
# The UNIQUE constraint has the last word. A row gives way only if it has expired, or if it is
# unfinished and still belongs to `fence`: the writer itself, or a predecessor found dead.
_SAVE = Sql(
    _INSERTING
    + """
    ON CONFLICT (tenant, principal, use_case, key_digest) DO UPDATE SET
        request_hash = excluded.request_hash, state = excluded.state, owner = excluded.owner,
        lease_until = excluded.lease_until, status = excluded.status,
        response = excluded.response, response_object = excluded.response_object,
        created_at = excluded.created_at, expires_at = excluded.expires_at
    WHERE (k.state <> 'running' AND k.expires_at <= excluded.created_at)
        OR (k.state <> 'done' AND k.owner = :fence)
    RETURNING 1
"""
)
_USE_CASES = Sql("""
    SELECT DISTINCT use_case FROM {own}idempotency_keys
    WHERE tenant = :tenant AND principal = :principal ORDER BY use_case
""")
_FREE = Sql(f"""
    DELETE FROM {{own}}idempotency_keys WHERE {_IN_SCOPE} AND owner = :owner AND state <> 'done'
    RETURNING 1
""")
_DOUBT = Sql(f"""
    UPDATE {{own}}idempotency_keys SET state = 'unknown' WHERE {_IN_SCOPE} AND owner = :owner
""")
# A running row gets a day's grace, as its handler may outlast a short TTL.
_EXPIRED = """FROM {own}idempotency_keys WHERE expires_at <= (SELECT {now})
    AND (state <> 'running' OR expires_at <= {now} - 86400000)"""
_REAP = Sql(
    f"""DELETE FROM {{own}}idempotency_keys
    WHERE rowid IN (SELECT rowid {_EXPIRED} LIMIT {REAP_BATCH}) RETURNING response_object""",
    postgresql=f"""DELETE FROM {{own}}idempotency_keys WHERE ctid = ANY (ARRAY(
        SELECT ctid {_EXPIRED} ORDER BY expires_at LIMIT {REAP_BATCH} FOR UPDATE SKIP LOCKED
    )) RETURNING response_object""",
)


def find(connection: ManagedConnection, scope: Scope) -> Record | None:
    rows = connection.run(_FIND, **scope._asdict())
    return _record(rows[0]) if rows else None


def use_cases(connection: ManagedConnection, tenant: str, principal: str) -> list[str]:
    return [row[0] for row in connection.run(_USE_CASES, tenant=tenant, principal=principal)]


def find_all(connection: ManagedConnection, scopes: Sequence[Scope]) -> list[Record | None]:
    if connection.on_sqlite:
        return [find(connection, scope) for scope in scopes]
    columns = dict(zip(Scope._fields, map(list, zip(*scopes, strict=True)), strict=True))
    found = {bytes(row[0]): _record(row[1:]) for row in connection.run(_FIND_ALL, **columns)}
    return [found.get(scope.key_digest) for scope in scopes]


def claim(connection: ManagedConnection, scope: Scope) -> tuple[bool, Record | None]:
    """Try to lock the scope until the transaction ends, and give the record that it has."""
    state = connection.state
    state.lock = lock = int.from_bytes(scope.key_digest[:8], signed=True)
    limit = str(state.idle_limit)
    if connection.begin_and_test(_CLAIM_NEW_KEY, lock=lock, idle_limit=limit, **scope._asdict()):
        return True, None
    locked = connection.on_sqlite or connection.run(TRY_LOCK, lock=lock)[0][0]
    return locked, find(connection, scope)


def insert_at_commit(connection: ManagedConnection, scope: Scope, record: Record) -> None:
    """For a scope that had no row when it was claimed. A twin's row is a unique violation."""
    connection.run_at_commit(_INSERT, **scope._asdict(), **record._asdict())


def save(connection: ManagedConnection, scope: Scope, record: Record, fence: str | None) -> bool:
    """False means that somebody else's record stands."""
    return bool(connection.run(_SAVE, fence=fence, **scope._asdict(), **record._asdict()))


def settle(connection: ManagedConnection, scope: Scope, record: Record) -> bool:
    """`save` for the owner of a committed claim, as a transaction of its own."""
    return connection.run_alone(_SAVE, fence=record.owner, **scope._asdict(), **record._asdict())


def free(connection: ManagedConnection, scope: Scope, owner: str) -> bool:
    return connection.run_alone(_FREE, owner=owner, **scope._asdict())


def doubt(connection: ManagedConnection, scope: Scope, owner: str) -> None:
    connection.run_alone(_DOUBT, owner=owner, **scope._asdict())


def reap(connection: ManagedConnection) -> list[str | None]:
    """Delete a batch of expired rows, and give the object that each one named."""
    return [row[0] for row in connection.run(_REAP)]


def _record(row: Sequence[Any]) -> Record:
    # psycopg2 hands bytea over as a memoryview.
    return Record(*[bytes(value) if type(value) is memoryview else value for value in row])  # type: ignore[arg-type]
