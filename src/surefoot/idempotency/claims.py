"""The table of claims. A claim is made before the handler runs, and keeps duplicates out.

Claims and records are separate tables because of REPEATABLE READ. A transaction that authentication
began before the claim was made cannot see or update the claim, but it can insert a record. Once a
key has a record, its claim no longer counts.

On SQLite these statements run on the side file, with the app's file attached.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import BatchSql, Sql
from surefoot.idempotency import records
from surefoot.idempotency.records import REAP_BATCH, SCOPE_COLUMNS, Record, Scope, same_key


class Claim(NamedTuple):
    """A claim on a key. Times are milliseconds from now, on the database's clock."""

    request_hash: bytes
    # The token of the attempt that holds the claim.
    owner: str
    expires_in: int
    # Whether the key is free again if that attempt dies.
    may_rerun: bool
    committed: bool = False
    # Whether the attempt's worker held its advisory lock when the claim was made.
    has_lock: bool = False
    # How long ago the claim was made. None if the attempt is known to have ended.
    age: int | None = 0

    @classmethod
    def of_row(cls, row: Sequence[Any]) -> "Claim":
        request_hash, owner, expires_in, may_rerun, committed, has_lock, age = row
        flags = bool(may_rerun), bool(committed), bool(has_lock)
        return cls(bytes(request_hash), owner, expires_in, *flags, age)


class KeyClaim(NamedTuple):
    """A claim, together with the key that it is on."""

    scope: Scope
    claim: Claim

    def values(self) -> tuple[Any, ...]:
        return *self.scope, *self.claim[:3], int(self.claim.may_rerun)


COLUMNS = """c.request_hash, c.owner, c.expires_at - {now}, c.may_rerun, c.committed, c.has_lock,
    {now} - c.created_at"""

_FIELDS = f"{SCOPE_COLUMNS}, request_hash bytea, owner text, expires_in bigint, may_rerun integer"


def _insert(*, committed: int, has_lock: int | str) -> str:
    return f"""
        INSERT INTO {{own}}claims AS c SELECT key_digest, tenant, principal, use_case, request_hash,
            owner, may_rerun, {committed}, {has_lock}, {{now}}, {{now}} + expires_in
    """


_HAS_NO_RECORD = f"""NOT EXISTS (
    SELECT 1 FROM {{own}}idempotency_keys AS k WHERE {same_key("given.")}
)"""
_HAS_LOCK = "(SELECT CAST(NOT pg_try_advisory_xact_lock_shared(CAST(:lock AS bigint)) AS integer))"
# On PostgreSQL one statement makes the claims and reads the records. It inserts in one order, so
# that two workers' batches cannot deadlock. On SQLite `_READ_BACK` follows.
_TAKE = BatchSql(
    _FIELDS,
    f"""{_insert(committed=0, has_lock=1)} FROM {{given}} WHERE {_HAS_NO_RECORD}
    ON CONFLICT DO NOTHING""",
    postgresql=f"""
        WITH asked AS (
            SELECT * FROM {{given}} LEFT JOIN LATERAL (
                SELECT {records.COLUMNS} FROM {{own}}idempotency_keys AS k
                WHERE {same_key("given.")} LIMIT 1
            ) AS found (hash, state, ttl, writer, age, status, response, object) ON true
        ), taken AS (
            {_insert(committed=0, has_lock=_HAS_LOCK)} FROM asked WHERE state IS NULL
            ORDER BY key_digest ON CONFLICT DO NOTHING RETURNING owner
        )
        SELECT owner, owner IN (SELECT owner FROM taken),
            hash, state, ttl, writer, age, status, response, object,
            CASE WHEN :is_durable = 0 THEN set_config('synchronous_commit', 'off', true) END
        FROM asked
    """,
)
_READ_BACK = BatchSql(
    _FIELDS,
    f"""SELECT given.owner, c.owner = given.owner, {records.COLUMNS} FROM {{given}}
    LEFT JOIN {{own}}claims AS c ON c.key_digest = given.key_digest
    LEFT JOIN {{own}}idempotency_keys AS k ON {same_key("given.")}""",
)
_FIND = BatchSql(
    "key_digest bytea",
    f"""SELECT c.key_digest, {COLUMNS} FROM {{given}}
    JOIN {{own}}claims AS c ON c.key_digest = given.key_digest""",
)
# This inserts the claim if it is missing, because a database crash may have lost it.
_MARK = BatchSql(
    _FIELDS,
    f"""{_insert(committed=1, has_lock=0)} FROM {{given}} WHERE NOT EXISTS (
        SELECT 1 FROM {{own}}idempotency_keys AS k
        WHERE {same_key("given.")} AND k.owner <> given.owner
    ) ON CONFLICT (key_digest) DO UPDATE SET may_rerun = 0, committed = 1
    WHERE c.owner = excluded.owner RETURNING 1""",
)
_TO_DELETE = """SELECT c.key_digest FROM {given} JOIN {own}claims AS c
    ON c.key_digest = given.key_digest
    WHERE c.owner = given.owner AND c.committed <= given.committed"""
# PostgreSQL locks the rows in one order, so that two workers' batches cannot deadlock.
_DELETE = BatchSql(
    "key_digest bytea, owner text, committed integer",
    f"DELETE FROM {{own}}claims WHERE key_digest IN ({_TO_DELETE}) RETURNING owner",
    postgresql=f"""DELETE FROM {{own}}claims WHERE key_digest = ANY (ARRAY(
        {_TO_DELETE} ORDER BY c.key_digest FOR UPDATE OF c
    )) RETURNING owner""",
)
_USE_CASES = Sql("""
    SELECT DISTINCT use_case FROM {own}claims WHERE tenant = :tenant AND principal = :principal
""")
# A claim is kept for a minute after its record is written, because a duplicate may have read the
# records just before that commit. A claim without a record is kept for a day after it expires,
# because its handler may still be running.
_REAP = Sql(f"""
    DELETE FROM {{own}}claims WHERE key_digest IN (
        SELECT key_digest FROM {{own}}claims AS c
        WHERE (c.created_at <= (SELECT {{now}}) - 60000 OR c.expires_at <= (SELECT {{now}}))
            AND (c.expires_at <= (SELECT {{now}}) - 86400000 OR (
                SELECT k.created_at <= {{now}} - 60000 OR k.expires_at <= {{now}}
                FROM {{own}}idempotency_keys AS k WHERE {same_key("c.")}
            ))
        LIMIT {REAP_BATCH} {{skip_locked}}
    ) RETURNING 1
""")


def take(
    connection: DriverConnection, wanted: Sequence[KeyClaim], lock: int
) -> list[tuple[bool, Record | None]]:
    """Claim each key that has no claim and no record.

    Returns, for each key, whether it was claimed, and its record if it has one. `lock` is the
    number of this worker's advisory lock.
    """
    rows = [each.values() for each in wanted]
    # Losing a claim in a crash matters only if its work must not run again, so only such claims
    # wait for the disk.
    is_durable = not all(each.claim.may_rerun for each in wanted)
    _set_durable(connection, is_durable)
    found = connection.run_batch(_TAKE, rows, lock=lock, is_durable=int(is_durable))
    by_owner = {row[0]: row for row in found or connection.run_batch(_READ_BACK, rows)}
    answers = (by_owner[each.claim.owner] for each in wanted)
    return [(bool(row[1]), Record.of_row(row[2:10])) for row in answers]


def find(connection: DriverConnection, scopes: Sequence[Scope]) -> list[Claim | None]:
    """Return each key's claim, or None where it has none."""
    rows = connection.run_batch(_FIND, [(scope.key_digest,) for scope in scopes])
    found = {bytes(row[0]): Claim.of_row(row[1:]) for row in rows}
    return [found.get(scope.key_digest) for scope in scopes]


def mark_committed(connection: DriverConnection, wanted: KeyClaim) -> bool:
    """Mark a claim as never to run again. Returns False if the key is another attempt's by now."""
    _set_durable(connection, True)
    never_again = KeyClaim(wanted.scope, wanted.claim._replace(may_rerun=False))
    return bool(connection.run_batch(_MARK, [never_again.values()]))


def delete(connection: DriverConnection, unwanted: Sequence[KeyClaim]) -> list[bool]:
    """Delete these attempts' claims, and return for each whether it was still there.

    A claim that the table marks as committed is deleted only if the given one is marked too.
    """
    # Deleting a claim that may run again need not wait for the disk. If a power cut brings that
    # claim back, its key is still free.
    _set_durable(connection, any(c.committed or not c.may_rerun for _, c in unwanted))
    rows = [(scope.key_digest, claim.owner, int(claim.committed)) for scope, claim in unwanted]
    deleted = {row[0] for row in connection.run_batch(_DELETE, rows)}
    return [claim.owner in deleted for _, claim in unwanted]


def use_cases(connection: DriverConnection, tenant: str, principal: str) -> list[str]:
    return [row[0] for row in connection.run(_USE_CASES, tenant=tenant, principal=principal)]


def reap(connection: DriverConnection) -> int:
    return len(connection.run(_REAP))


def _set_durable(connection: DriverConnection, is_durable: bool) -> None:
    """Choose whether SQLite's side file waits for the disk at each commit."""
    if connection.dialect.name == "sqlite" and connection.info.get("durable") != is_durable:
        connection.run_text(f"PRAGMA main.synchronous = {'FULL' if is_durable else 'NORMAL'}")
        connection.info["durable"] = is_durable
