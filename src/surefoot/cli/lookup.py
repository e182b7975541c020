"""Opening the service for an operator, and finding a key from its caller and its text."""

from datetime import UTC, datetime
from typing import NamedTuple

import click

from surefoot.core.caller import Caller
from surefoot.db import migrations
from surefoot.idempotency import aliases, records
from surefoot.idempotency.keys import ScopedKey
from surefoot.idempotency.records import Record, State
from surefoot.runtime import Runtime
from surefoot.service import Service


class Entry(NamedTuple):
    key: ScopedKey
    record: Record
    state: str


def open_runtime(service: Service) -> Runtime:
    """Unlike a server's start, it makes no database and no table: a typo must not look empty."""
    database = service.database
    if not database.backend.exists():
        raise click.ClickException(f"There is no database at {database.backend.url.database}.")
    if database.sync_runner.transact_here(migrations.stored_version) != migrations.LATEST:
        raise click.ClickException(
            "Surefoot's tables are missing or out of date; check the URL, or run "
            "`surefoot migrate`."
        )
    return service.portal.call(service.runtime())


def show_time(milliseconds: float) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


async def look_up(
    runtime: Runtime, caller: Caller, realm: str, key: str, use_case: str | None
) -> list[Entry]:
    """A key's digest covers its use case, so each one that the caller has used is tried."""
    keyring, transact = runtime.keyring, runtime.pools.own.transact
    realm = await transact(aliases.stored_realm, realm)
    owner = (keyring.tenant(caller), keyring.principal(caller, realm))
    entries = []
    for name in [use_case] if use_case else await transact(records.use_cases, *owner):
        scoped = ScopedKey(keyring, caller, name, key, realm)
        if record := await runtime.keys.find(scoped.scope):
            entries.append(Entry(scoped, record, await _state(runtime, record)))
    return entries


async def _state(runtime: Runtime, record: Record) -> str:
    if await runtime.keys.is_running(record):
        return State.RUNNING
    if record.expires_in <= 0:
        return "expired"
    if record.has_answer:
        return State.DONE
    return "committed" if record.state == State.DONE else State.UNKNOWN
