"""Ending connections whose server has gone silent, which TCP alone never notices."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection

from surefoot.core.logs import logger


class Watchdog:
    """Knows which of one engine's connections wait for an answer, and since when.

    It always watches the library's statements, and the app's if it `covers_app`.
    """

    def __init__(self, timeout: float, *, covers_app: bool) -> None:
        self.covers_app = covers_app
        self._timeout = timeout
        self._waiting: dict[Connection, float] = {}

    def start(self, connection: Connection) -> bool:
        """False means that it is watched already, and that this caller is not to `stop`."""
        if connection in self._waiting:
            return False
        self._waiting[connection] = time.monotonic()
        return True

    def stop(self, connection: Connection) -> None:
        del self._waiting[connection]

    def end_overdue(self, hang_up: Callable[[Any], None]) -> None:
        for connection, since in self._waiting.copy().items():
            if time.monotonic() - since > self._timeout and not connection.invalidated:
                # It may have been answered, or closed, this instant.
                with suppress(Exception):
                    hang_up(connection.connection.driver_connection)
                    logger.warning("The database gave no answer within APP_DATABASE_TIMEOUT.")
