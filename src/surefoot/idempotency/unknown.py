"""Finding the keys whose outcome is unknown, without waiting for a client's retry."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from surefoot.core.logs import logger
from surefoot.core.telemetry import Telemetry
from surefoot.db.leases import Leases
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql
from surefoot.idempotency.records import Scope, State

_MOST = 10_000
_UNANSWERED = Sql(f"""
    SELECT tenant, principal, use_case, key_digest, owner, state, lease_until, created_at
    FROM {{own}}idempotency_keys
    WHERE status IS NULL AND expires_at > {{now}} AND coalesce(lease_until, 0) <= {{now}}
    ORDER BY created_at LIMIT {_MOST}
""")


class UnknownKey(NamedTuple):
    scope: Scope
    owner: str
    # "committed" if its rows are known to be, so that only its answer is lost; else "unknown".
    state: str
    created_at: int

    @property
    def id(self) -> str:
        """The key itself is not stored."""
        return self.scope.key_digest[:8].hex()


async def find_unknown(runner: EngineRunner, leases: Leases) -> list[UnknownKey]:
    found = []
    rows = await runner.transact(lambda connection: connection.run(_UNANSWERED))
    for tenant, principal, use_case, digest, owner, state, lease_until, created_at in rows:
        if lease_until is None or not await leases.is_alive(owner, 0):
            scope = Scope(tenant, principal, use_case, bytes(digest))
            state = "committed" if state == State.DONE else "unknown"
            found.append(UnknownKey(scope, owner, state, created_at))
    return found


async def keep_reporting(runner: EngineRunner, leases: Leases, telemetry: Telemetry) -> None:
    known: set[str] = set()
    while True:
        await asyncio.sleep(min(leases.duration_ms / 2000, 15))
        # Requests report an outage; another warning from here would add nothing.
        with suppress(Exception):
            keys = await find_unknown(runner, leases)
            telemetry.measure("idempotency.unknown", len(keys))
            if use_cases := {key.scope.use_case for key in keys if key.owner not in known}:
                logger.error(
                    "A keyed request to %s has ended with no known outcome. "
                    "Run `surefoot keys list --unknown`.",
                    ", ".join(sorted(use_cases)),
                )
            known = {key.owner for key in keys}
