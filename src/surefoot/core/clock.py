"""The service's time, which tests can move."""

import time


class Clock:
    """The system's time plus an offset, which only tests change."""

    def __init__(self) -> None:
        # SQL statements add this offset to the database's clock too, so both clocks move together.
        self.skew_ms = 0

    def now(self) -> float:
        return time.time() + self.skew_ms / 1000
