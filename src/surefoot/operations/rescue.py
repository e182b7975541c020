"""Taking operations over from workers that have died, and from no others."""

import asyncio
import time
from typing import NamedTuple

from sqlalchemy.exc import DBAPIError

from surefoot.core.logs import logger
from surefoot.db.connection import DriverConnection
from surefoot.db.faults import is_forbidden
from surefoot.db.sql import Sql
from surefoot.db.workers import Standing
from surefoot.operations import table
from surefoot.operations.store import OperationStore
from surefoot.operations.table import NAME, NEVER

# A worker that seems dead gets these seconds, which are four renewals, to show that it is not.
# After a restart of the database, every lock is missing and every worker has been silent.
_TIME_TO_ANSWER = 2.0

# With two bounds, PostgreSQL expects few rows and uses the index.
_RUNNING = Sql(f"""
    SELECT id, {NAME}, worker, {{now}} - claimed_at, 0 FROM {{own}}operations
    WHERE claimed_at > (SELECT 0) AND claimed_at < (SELECT {NEVER})
    UNION ALL SELECT id, {NAME}, worker, 0, 1 FROM {{own}}operations
    WHERE lease_until <= (SELECT {{now}}) AND status = 'RUNNING'
""")
_HAS_HEARTBEAT = Sql("SELECT 1 FROM {own}heartbeats WHERE owner = :owner AND alive_until > {now}")

_FORBIDDEN = (
    "Operation %s [%s] is held by a frozen worker whose connection this role may not end. Run "
    "`GRANT pg_signal_backend` to this role, or connect all workers as one that is no superuser."
)


class _Run(NamedTuple):
    id: str
    name: str
    token: str
    age_ms: int
    # Up to storage version 2, each run had a lease of its own, which heartbeats renewed.
    has_lapsed_lease: int


class Rescuer:
    def __init__(self, store: OperationStore) -> None:
        self._store = store
        # When each token first seemed dead, in an unbroken series of looks.
        self._suspects: dict[str, float] = {}
        self._logged_as_forbidden: set[str] = set()
        self._checking = asyncio.Lock()

    async def rescue(self) -> None:
        """Queue again each operation whose worker is dead."""
        # Each look continues the series of the look before it, so two looks must not overlap.
        async with self._checking:
            await self._check()

    async def _check(self) -> None:
        store, worker = self._store, self._store.worker
        # If a statement fails, the database may be restarting, and the series begins anew.
        earlier, self._suspects = self._suspects, {}
        rows = await store.run(lambda connection: connection.run(_RUNNING))
        held = [run for row in rows if (run := _Run(*row)).token not in worker.live]
        standings = await worker.look_up((run.token, run.age_ms) for run in held)
        suspects, now = {}, time.monotonic()
        for run, standing in zip(held, standings, strict=True):
            if standing.silence_ms is None:
                # The worker itself has said that it no longer runs the operation.
                await self._take_over(run)
            elif await self._seems_dead(run, standing):
                since = suspects[run.token] = earlier.get(run.token, now)
                if now - since >= _TIME_TO_ANSWER:
                    await self._take_over(run)
        self._suspects = suspects

    async def _seems_dead(self, run: _Run, standing: Standing) -> bool:
        if run.has_lapsed_lease:
            return not await self._store.run_on_signals(_has_heartbeat, run.token)
        return standing.has_lost_lock or (standing.silence_ms or 0) >= self._store.worker.lease_ms

    async def _take_over(self, run: _Run) -> None:
        store = self._store
        try:
            # End its transaction first, because a frozen worker may hold the operation's own row.
            await store.run(table.end_transaction, run.token)
        except DBAPIError as error:
            if not is_forbidden(error):
                raise
            if run.token not in self._logged_as_forbidden:
                self._logged_as_forbidden.add(run.token)
                logger.error(_FORBIDDEN, run.name, run.id)
            return
        if await store.run(table.release, run.id, run.token):
            logger.warning(
                "Operation %s [%s] is taken from a worker that is gone.", run.name, run.id
            )
            store.hooks.nudge_runners()


def _has_heartbeat(connection: DriverConnection, token: str) -> bool:
    return bool(connection.run(_HAS_HEARTBEAT, owner=token))
