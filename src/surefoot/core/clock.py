"""The service's time, which tests can move."""

import time


class Clock:
    def __init__(self) -> None:
        # Added to the database's clock too, so that both move together.
        self.skew_ms = 0

    def now(self) -> float:
        return time.time() + self.skew_ms / 1000
