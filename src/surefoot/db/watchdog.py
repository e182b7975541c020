"""Breaking connections whose server has stopped answering, which TCP may not notice for hours."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from surefoot.core.logs import logger


class Watchdog:
    """Tracks which of an engine's connections are waiting for the server, and since when.

    The library's statements are always watched. The app's are watched only if `covers_app` is set.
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
        """Call `hang_up` on each driver connection that has waited longer than the time-out."""
        for connection, since in self._waiting.copy().items():
            if time.monotonic() - since <= self._timeout:
                continue
            self.stop(connection)
            # SQLAlchemy has no event for the end of a COMMIT or ROLLBACK, so the connection may
            # still be listed although the server has answered. Ask the driver before hanging up.
            if not (connection.is_ending and connection.in_transaction() is False):
                # Another thread may have just closed the connection.
                with suppress(Exception):
                    hang_up(connection.driver)
                    logger.warning("The database did not answer within APP_DATABASE_TIMEOUT.")
