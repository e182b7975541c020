"""Leases: proof that whoever claimed a key or an operation is still alive.

The claiming row carries the first lease. Renewals go to a table on the side, because the row
itself may be locked by the very work that the lease covers.
"""

import asyncio
import os

from surefoot.core.logs import logger
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql

_RENEW = Sql("""
    INSERT INTO {own}heartbeats (owner, alive_until) VALUES (:owner, {now} + :duration)
    ON CONFLICT (owner) DO UPDATE SET alive_until = excluded.alive_until
""")
_IS_ALIVE = Sql("SELECT 1 FROM {own}heartbeats WHERE owner = :owner AND alive_until > {now}")
_REAP = Sql("DELETE FROM {own}heartbeats WHERE alive_until <= {now} RETURNING 1")


def new_owner() -> str:
    return os.urandom(16).hex()


class Leases:
    def __init__(self, side: EngineRunner, duration: float) -> None:
        self._side = side
        self.duration_ms = int(duration * 1000)
        self.held: set[str] = set()

    def take(self) -> str:
        """Give a new owner token, which is renewed until it is dropped."""
        owner = new_owner()
        self.held.add(owner)
        return owner

    def drop(self, owner: str) -> None:
        self.held.discard(owner)

    async def is_alive(self, owner: str, first_lease_left: int) -> bool:
        return first_lease_left > 0 or bool(
            await self._side.transact(lambda connection: connection.run(_IS_ALIVE, owner=owner))
        )

    async def keep_renewing(self) -> None:
        """Work that ends within a quarter of its lease never costs a renewal."""
        while True:
            earlier = set(self.held)
            await asyncio.sleep(self.duration_ms / 4000)
            try:
                if lasting := earlier & self.held:
                    async with asyncio.timeout(self.duration_ms / 1000):
                        await self._side.transact(self._renew, lasting)
            except Exception as error:
                logger.warning("Leases could not be renewed (%s).", type(error).__name__)

    async def reap(self) -> int:
        return len(await self._side.transact(lambda connection: connection.run(_REAP)))

    def _renew(self, connection: DriverConnection, owners: set[str]) -> None:
        for owner in owners:
            connection.run(_RENEW, owner=owner, duration=self.duration_ms)
