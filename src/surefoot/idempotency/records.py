"""The table of keys: its rows, and every statement that touches it."""

from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Rows, Sql, numbered

REAP_BATCH = 500


class State(StrEnum):
    # Claimed under a lease, with nothing known to be committed.
    RUNNING = "running"
    # Never to run again. Until it has a status, its rows are committed but its answer is not.
    DONE = "done"
    UNKNOWN = "unknown"


class Scope(NamedTuple):
    tenant: str
    principal: str
    use_case: str
    key_digest: bytes

    @property
    def lock(self) -> int:
        return int.from_bytes(self.key_digest[:8], signed=True)


class Record(NamedTuple):
    """The two times are milliseconds left: from now, on the database's clock."""

    request_hash: bytes
    state: str
    expires_in: int
    owner: str | None = None
    # None once its owner has ended.
    lease_left: int | None = None
    status: int | None = None
    response: bytes | None = None
    response_object: str | None = None

    def committed(self) -> "Record":
        return Record(self.request_hash, State.DONE, *self[2:])

    def answered(
        self, *, status: int, response: bytes | None, response_object: str | None
    ) -> "Record":
        head = self.request_hash, State.DONE, self.expires_in, self.owner
        return Record(*head, None, status, response, response_object)

    @property
    def has_answer(self) -> bool:
        return self.state == State.DONE and self.status is not None


class Change(NamedTuple):
    """A record to save. `replaces` names a dead owner, whose unfinished record gives way."""

    scope: Scope
    record: Record
    replaces: str | None = None


_FIELDS = Scope._fields + Record._fields
_COLUMNS = """request_hash, state, expires_at - {now}, owner, lease_until - {now},
    status, response, response_object"""
_IN_SCOPE = """tenant = :tenant AND principal = :principal AND use_case = :use_case
    AND key_digest = :key_digest"""
_ROW = """(:tenant, :principal, :use_case, :key_digest, :request_hash, :state, {now} + :expires_in,
    :owner, {now} + :lease_left, :status, :response, :response_object, {now})"""

# The function, which is in the first migration, takes the lock and then looks the key up.
_CLAIM_NEW_KEY = Sql(
    f"SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM {{own}}idempotency_keys WHERE {_IN_SCOPE})",
    postgresql="""SELECT 1 WHERE
    surefoot.claim_new_key(:lock, :idle_limit, :tenant, :principal, :use_case, :key_digest)""",
)
_USE_CASES = Sql("""
    SELECT DISTINCT use_case FROM {own}idempotency_keys
    WHERE tenant = :tenant AND principal = :principal ORDER BY use_case
""")
_FREE = Sql(f"""
    DELETE FROM {{own}}idempotency_keys WHERE {_IN_SCOPE} AND owner = :owner
        AND (state <> 'done' OR (status IS NULL AND :force = 1))
    RETURNING 1
""")
_DOUBT = Sql(f"""
    UPDATE {{own}}idempotency_keys SET
        lease_until = NULL, status = NULL, response = NULL, response_object = NULL,
        state = CASE WHEN :committed = 1 OR (state = 'done' AND status IS NULL)
            THEN 'done' ELSE 'unknown' END
    WHERE {_IN_SCOPE} AND owner = :owner AND (status IS NULL OR :withdraws = 1)
""")
# A row with a lease gets a day's grace, as its handler may outlast a short TTL.
_EXPIRED = """FROM {own}idempotency_keys WHERE expires_at <= (SELECT {now})
    AND (lease_until IS NULL OR expires_at <= {now} - 86400000)"""
_REAP = Sql(
    f"""DELETE FROM {{own}}idempotency_keys
    WHERE rowid IN (SELECT rowid {_EXPIRED} LIMIT {REAP_BATCH}) RETURNING response_object""",
    postgresql=f"""DELETE FROM {{own}}idempotency_keys WHERE ctid = ANY (ARRAY(
        SELECT ctid {_EXPIRED} ORDER BY expires_at LIMIT {REAP_BATCH} FOR UPDATE SKIP LOCKED
    )) RETURNING response_object""",
)


def claim(connection: DriverConnection, scope: Scope) -> tuple[bool, Record | None]:
    """Try to lock the scope until the transaction ends, and give the record that it has."""
    if connection.run_locking(_CLAIM_NEW_KEY, scope._asdict()):
        return True, None
    # The look-up must follow the lock: an earlier snapshot could miss the previous owner's commit.
    return connection.try_lock(), find(connection, [scope])[0]


def find(connection: DriverConnection, scopes: Sequence[Scope]) -> list[Record | None]:
    rows = connection.run_with(_finding(len(scopes)), numbered(Scope._fields, scopes))
    found = {bytes(row[0]): _record(row[1:]) for row in rows}
    return [found.get(scope.key_digest) for scope in scopes]


def save(connection: DriverConnection, rows: Rows, replaces: str | None) -> Rows:
    """Each row is a scope and its record. Gives the digests of those where no other's stands."""
    values = numbered(_FIELDS, rows)
    values["replaces"] = replaces
    return connection.run_with(_saving(len(rows)), values)


def save_batch(connection: DriverConnection, changes: Sequence[Change]) -> list[bool]:
    """False where somebody else's record stands."""
    saved: list[bool] = []
    for replaces, alike in groupby(changes, attrgetter("replaces")):
        rows: dict[bytes, tuple[Any, ...]] = {}
        for scope, record, _ in alike:
            # A statement answers by key, so a key that comes again must wait for the next.
            if scope.key_digest in rows:
                saved += _save_each(connection, rows, replaces)
                rows = {}
            rows[scope.key_digest] = (*scope, *record)
        saved += _save_each(connection, rows, replaces)
    return saved


def free(connection: DriverConnection, scope: Scope, owner: str, force: bool = False) -> bool:
    """Delete an owner's unanswered record. Only `force` deletes one whose rows are committed."""
    return bool(connection.run(_FREE, owner=owner, force=int(force), **scope._asdict()))


def doubt(
    connection: DriverConnection, scope: Scope, owner: str, committed: bool, withdraws: bool
) -> None:
    """Make an owner's outcome unknown. Only if it `withdraws` does that undo a stored answer."""
    flags = {"committed": int(committed), "withdraws": int(withdraws)}
    connection.run(_DOUBT, owner=owner, **flags, **scope._asdict())


def use_cases(connection: DriverConnection, tenant: str, principal: str) -> list[str]:
    return [row[0] for row in connection.run(_USE_CASES, tenant=tenant, principal=principal)]


def reap(connection: DriverConnection) -> list[str | None]:
    """Delete a batch of expired rows, and give the object that each one named."""
    return [row[0] for row in connection.run(_REAP)]


def _save_each(
    connection: DriverConnection, rows: dict[bytes, tuple[Any, ...]], replaces: str | None
) -> list[bool]:
    # In one order, so that two workers' batches cannot deadlock.
    saved = {bytes(row[0]) for row in save(connection, sorted(rows.values()), replaces)}
    return [key_digest in saved for key_digest in rows]


@cache
def _finding(count: int) -> Sql:
    one = f"SELECT key_digest, {_COLUMNS} FROM {{own}}idempotency_keys WHERE {_IN_SCOPE}"
    return Sql(" UNION ALL ".join(one.replace(":", f":n{n}_") for n in range(count)))


@cache
def _saving(count: int) -> Sql:
    """The UNIQUE constraint has the last word. A row gives way only if it is the writer's own and
    has no answer yet, if it has expired, or if its owner was found dead with nothing committed.
    """
    return Sql(f"""
        INSERT INTO {{own}}idempotency_keys AS k (
            tenant, principal, use_case, key_digest, request_hash, state, expires_at,
            owner, lease_until, status, response, response_object, created_at
        ) VALUES {", ".join(_ROW.replace(":", f":n{n}_") for n in range(count))}
        ON CONFLICT (tenant, principal, use_case, key_digest) DO UPDATE SET
            request_hash = excluded.request_hash, state = excluded.state, owner = excluded.owner,
            lease_until = excluded.lease_until, status = excluded.status,
            response = excluded.response, response_object = excluded.response_object,
            created_at = excluded.created_at, expires_at = excluded.expires_at
        WHERE (k.owner = excluded.owner AND k.status IS NULL)
            OR (k.state <> 'running' AND k.expires_at <= excluded.created_at)
            OR (k.state <> 'done' AND k.owner = :replaces)
        RETURNING key_digest
    """)


def _record(row: Sequence[Any]) -> Record:
    # psycopg2 hands bytea over as a memoryview.
    return Record(*[bytes(value) if type(value) is memoryview else value for value in row])  # type: ignore[arg-type]
