"""Ending connections whose server has gone silent, which TCP alone never notices."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from surefoot.core.logs import logger


class Watchdog:
    """The list of an engine's connections that wait for the server, and since when.

    It always watches the library's statements. It watches the app's too if it `covers_app`.
    """

    def __init__(self, timeout: float, *, covers_app: bool = False) -> None:
        self.covers_app = covers_app
        self._timeout = timeout
        self._waiting: dict[Any, float] = {}

    def start(self, connection: Any) -> bool:
        """Watch a `DriverConnection`. Returns False if it is being watched already."""
        if connection in self._waiting:
            return False
        self._waiting[connection] = time.monotonic()
        return True

    def stop(self, connection: Any) -> None:
        self._waiting.pop(connection, None)

    def end_overdue(self, hang_up: Callable[[Any], None]) -> None:
        for connection, since in self._waiting.copy().items():
            if time.monotonic() - since <= self._timeout:
                continue
            self.stop(connection)
            # SQLAlchemy has no event for the end of a COMMIT, so the driver is asked instead.
            if not (connection.is_ending and connection.in_transaction() is False):
                # The connection may have been closed this instant.
                with suppress(Exception):
                    hang_up(connection.driver)
                    logger.warning("The database gave no answer within APP_DATABASE_TIMEOUT.")
