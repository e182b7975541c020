"""Ends PostgreSQL connections whose other end has gone silent, which TCP alone never notices."""

import asyncio
import os
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from surefoot.core.logs import logger
from surefoot.db.sql import Sql

if TYPE_CHECKING:
    from surefoot.db.connection import ManagedConnection
    from surefoot.db.runner import EngineRunner

# asyncpg waits for the server between preparing a statement and running it. A client lost just
# then counts as active, so idle_in_transaction_session_timeout would never free its locks.
# Its lock on the table of keys tells it from the other clients of the database.
_END_ABANDONED = Sql("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
        AND state = 'active' AND wait_event = 'ClientRead' AND query !~* '^[[:space:]]*copy'
        AND state_change < clock_timestamp() - CAST(:limit AS bigint) * interval '1 ms'
        AND pid IN (
            SELECT pid FROM pg_locks WHERE relation = CAST('surefoot.idempotency_keys' AS regclass)
        )
""")


class Watchdog:
    """Hangs up on a server that does not answer. Only that frees a thread inside libpq."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # Since when each connection has been waiting for the server.
        self.waiting: dict[ManagedConnection, float] = {}

    async def keep_watching(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout / 4, 1))
            for connection, since in self.waiting.copy().items():
                if time.monotonic() - since > self._timeout:
                    # It may have been answered, or closed, this instant.
                    with suppress(Exception):
                        pooled: Any = connection._dbapi_connection
                        hang_up(pooled.driver_connection)
                        logger.warning("PostgreSQL gave no answer within APP_DATABASE_TIMEOUT.")


async def keep_ending_abandoned(lane: "EngineRunner") -> None:
    limit = lane.idle_limit_ms
    while True:
        await asyncio.sleep(min(limit / 4000, 5))
        # Requests report an outage; another warning from here would add nothing.
        with suppress(Exception):
            if await lane.transact(lambda connection: connection.run(_END_ABANDONED, limit=limit)):
                logger.warning("Ended a transaction whose client went silent in mid-statement.")


def hang_up(driver: Any) -> None:
    end = driver if hasattr(driver, "fileno") else driver._transport.get_extra_info("socket")
    with socket.socket(fileno=os.dup(end.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
