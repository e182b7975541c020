"""Leases: proof that whoever claimed a key or an operation is still alive.

The claiming row carries the first lease. Renewals go to a table on the side, because the row
itself may be locked by the very work that the lease covers.
"""

import asyncio
import secrets

from surefoot.core.logs import logger
from surefoot.db.connection import ManagedConnection
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql
from surefoot.idempotency.records import Record, State

_RENEW = Sql("""
    INSERT INTO {own}heartbeats (owner, alive_until) VALUES (:owner, {now} + :duration)
    ON CONFLICT (owner) DO UPDATE SET alive_until = excluded.alive_until
""")
_IS_ALIVE = Sql("SELECT 1 FROM {own}heartbeats WHERE owner = :owner AND alive_until > {now}")
_REAP = Sql("DELETE FROM {own}heartbeats WHERE alive_until <= {now} RETURNING 1")


class Leases:
    def __init__(self, side_lane: EngineRunner, duration: float) -> None:
        self._lane = side_lane
        self.duration_ms = int(duration * 1000)
        self._held: set[str] = set()

    def take(self) -> str:
        """Give a new owner token, which is renewed until it is dropped."""
        owner = secrets.token_hex(16)
        self._held.add(owner)
        return owner

    def drop(self, owner: str) -> None:
        self._held.discard(owner)

    def holds(self, owner: str) -> bool:
        return owner in self._held

    async def is_alive(self, owner: str, first_lease_left: int) -> bool:
        return first_lease_left > 0 or bool(
            await self._lane.transact(lambda connection: connection.run(_IS_ALIVE, owner=owner))
        )

    async def is_running(self, record: Record) -> bool:
        """Whether a key's work is under way, rather than over or cut short."""
        return record.state == State.RUNNING and await self.is_alive(
            record.owner or "", record.lease_left or 0
        )

    async def keep_renewing(self) -> None:
        """Work that ends within a quarter of its lease never costs a renewal."""
        while True:
            earlier = set(self._held)
            await asyncio.sleep(self.duration_ms / 4000)
            try:
                if lasting := earlier & self._held:
                    async with asyncio.timeout(self.duration_ms / 1000):
                        await self._lane.transact(self._renew, lasting)
            except Exception as error:
                logger.warning("Leases could not be renewed (%s).", type(error).__name__)

    async def reap(self) -> int:
        return len(await self._lane.transact(lambda connection: connection.run(_REAP)))

    def _renew(self, connection: ManagedConnection, owners: set[str]) -> None:
        for owner in owners:
            connection.run(_RENEW, owner=owner, duration=self.duration_ms)
