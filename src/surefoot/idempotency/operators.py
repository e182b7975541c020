"""The queries behind `surefoot.keys`: find a key, list those that need a person, release one."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from surefoot.core.caller import Caller, realm_of
from surefoot.core.keyring import Keyring
from surefoot.core.logs import logger
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.idempotency import aliases, claims, records
from surefoot.idempotency.claims import Claim
from surefoot.idempotency.decision import as_claim
from surefoot.idempotency.keys import ScopedKey
from surefoot.idempotency.records import Record, Scope, State, same_key
from surefoot.idempotency.store import KeyStore

# A search for unknown keys reads this many more than it needs, as some are still running.
_SPARE = 10_000
_ALL = 2**31 - 1
_SCOPE = "{0}.tenant, {0}.principal, {0}.use_case, {0}.key_digest, {0}.created_at"
_UNANSWERED_RECORDS = Sql(f"""
    SELECT {_SCOPE.format("k")}, {records.COLUMNS} FROM {{own}}idempotency_keys AS k
    WHERE status IS NULL AND expires_at > {{now}} ORDER BY created_at LIMIT :most
""")
_CLAIMS_WITHOUT_RECORD = Sql(f"""
    SELECT {_SCOPE.format("c")}, {claims.COLUMNS} FROM {{own}}claims AS c
    WHERE may_rerun = 0 AND c.expires_at > {{now}}
        AND (SELECT 1 FROM {{own}}idempotency_keys AS k WHERE {same_key("c.")}) IS NULL
    ORDER BY c.created_at LIMIT :most
""")
# `+ 0` stops the query planner from choosing the index on expires_at, which holds every key.
_FAILURES = f"""
    SELECT {_SCOPE.format("k")}, {records.COLUMNS} FROM {{own}}idempotency_keys AS k
    WHERE status >= 500 AND expires_at + 0 > {{now}}
"""
_NEWEST_FAILURES = Sql(f"{_FAILURES} ORDER BY created_at DESC LIMIT :limit OFFSET :offset")
_FAILURES_BY_ID = Sql(f"{_FAILURES} AND substr(key_digest, 1, 8) = :id")


class KeyState(StrEnum):
    """The state of a key, as an operator sees it."""

    RUNNING = "running"
    # Its work has succeeded, and a retry gets that answer.
    DONE = "done"
    # Its work has failed, and a retry gets that failure.
    FAILED = "failed"
    # Its worker has died, and nobody knows what the work did.
    UNKNOWN = "unknown"
    # Its worker has died after committing rows, but before storing an answer.
    COMMITTED = "committed"
    # Its worker has died before any commit, and a retry runs the work.
    FREE = "free"
    EXPIRED = "expired"


class FoundKey(NamedTuple):
    """What is stored for one key: its claim, and its record if it has one."""

    scope: Scope
    claim: Claim
    record: Record | None
    is_running: bool = False
    # Milliseconds since the epoch. It is known for listed keys only.
    created_at: int = 0

    @property
    def id(self) -> str:
        """A short name for the key, taken from its digest, as its own text is not stored."""
        return self.scope.key_digest[:8].hex()

    @property
    def state(self) -> KeyState:
        claim, record = self.claim, self.record
        if self.is_running:
            return KeyState.RUNNING
        if claim.expires_in <= 0:
            return KeyState.EXPIRED
        if record is not None and record.status is not None:
            has_failed = record.status >= 400 or record.state == State.FAILED
            return KeyState.FAILED if has_failed else KeyState.DONE
        if claim.may_rerun:
            return KeyState.FREE
        return KeyState.COMMITTED if claim.committed else KeyState.UNKNOWN


async def find_key(
    store: KeyStore, keyring: Keyring, caller: Caller, realm: str, key: str, use_case: str | None
) -> list[tuple[ScopedKey, FoundKey]]:
    """Find a caller's key under one use case, or under each that the caller has used.

    The stored digest covers the use case, so every use case has to be tried in turn.
    """
    realm = await store.own.transact(aliases.stored_realm, realm) if realm else realm_of(caller)
    owner = keyring.tenant(caller), keyring.principal(caller, realm)
    names = {use_case} if use_case else {*await store.own.transact(records.use_cases, *owner)}
    if not use_case:
        names.update(await store.claims_runner.transact(claims.use_cases, *owner))
    found = []
    for name in sorted(names):
        scope = (scoped := ScopedKey(keyring, caller, name, key, realm)).scope
        record = await store.find_record(scope)
        if claim := as_claim(record) if record else await store.find_claim(scope):
            [is_running] = await store.are_running([claim])
            found.append((scoped, FoundKey(scope, claim, record, is_running)))
    return found


async def find_unknown(store: KeyStore, needed: int) -> list[FoundKey]:
    """The keys whose attempt has died without an answer, oldest first.

    Returns at least `needed` of them, if there are so many.
    """
    most = min(needed + _SPARE, _ALL)
    keys = await store.claims_runner.transact(_read_unanswered, most)
    running = await store.are_running([key.claim for key in keys])
    dead = {
        key.claim.owner for key, is_running in zip(keys, running, strict=True) if not is_running
    }
    # Read the keys again, as an attempt may have stored its answer and ended in the meantime.
    keys = await store.claims_runner.transact(_read_unanswered, most) if dead else []
    return sorted((key for key in keys if key.claim.owner in dead), key=lambda key: key.created_at)


async def find_failures(store: KeyStore, offset: int, limit: int) -> list[FoundKey]:
    """The keys that hold a stored 5xx, newest first."""
    values = {"offset": offset, "limit": limit}
    return await store.own.transact(_read_records, _NEWEST_FAILURES, values)


async def find_by_id(store: KeyStore, id: str) -> FoundKey | None:
    """Find a key among the unknown ones and the stored 5xx. No index holds every key's id."""
    if not re.fullmatch("[0-9a-f]{16}", id):
        return None
    found = [key for key in await find_unknown(store, _ALL) if key.id == id]
    values = {"id": bytes.fromhex(id)}
    found = found or await store.own.transact(_read_records, _FAILURES_BY_ID, values)
    return found[0] if found else None


async def release(store: KeyStore, key: FoundKey) -> bool:
    """Let the next request with this key run. Returns False if it has changed since it was seen."""
    return await store.free(key.scope, key.claim, key.record)


async def keep_reporting(store: KeyStore) -> None:
    """Log and count unknown outcomes for ever, so that they show even if no client retries."""
    known: set[str] = set()
    while True:
        await asyncio.sleep(min(store.worker.lease_ms / 2000, 15))
        # Requests report an outage, so another warning from here would add nothing.
        with suppress(Exception):
            # This runs often, so it stops reading, and counting, past `_SPARE` keys.
            keys = await find_unknown(store, 1)
            store.telemetry.measure("idempotency.unknown", len(keys))
            if use_cases := {key.scope.use_case for key in keys if key.claim.owner not in known}:
                logger.error(
                    "A keyed request to %s has ended with no known outcome. "
                    "Run `surefoot keys list --unknown`.",
                    ", ".join(sorted(use_cases)),
                )
            known = {key.claim.owner for key in keys}


def _read_unanswered(connection: DriverConnection, most: int) -> list[FoundKey]:
    claimed = [_found(row, None) for row in connection.run(_CLAIMS_WITHOUT_RECORD, most=most)]
    return claimed + _read_records(connection, _UNANSWERED_RECORDS, {"most": most})


def _read_records(connection: DriverConnection, sql: Sql, values: dict[str, Any]) -> list[FoundKey]:
    return [_found(row, Record.of_row(row[5:])) for row in connection.run(sql, **values)]


def _found(row: Sequence[Any], record: Record | None) -> FoundKey:
    claim = as_claim(record) if record else Claim.of_row(row[5:])
    return FoundKey(Scope(row[0], row[1], row[2], bytes(row[3])), claim, record, created_at=row[4])
