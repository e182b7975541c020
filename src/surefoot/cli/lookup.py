"""Finding a key's records from what an operator knows: the caller and the key."""

from typing import NamedTuple

from surefoot.core.caller import Caller
from surefoot.idempotency import aliases, records
from surefoot.idempotency.keys import ScopedKey
from surefoot.idempotency.records import Record, State
from surefoot.runtime import Runtime


class Entry(NamedTuple):
    key: ScopedKey
    record: Record
    state: str


async def look_up(
    runtime: Runtime, caller: Caller, realm: str, key: str, use_case: str | None
) -> list[Entry]:
    """A key's digest covers its use case, so each one that the caller has used is tried."""
    keyring, transact = runtime.keyring, runtime.pools.own.transact
    realm = (await transact(aliases.known_realms)).get(realm, realm)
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
