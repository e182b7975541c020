"""The algorithms that judge a limit. Each implements `Algorithm`, in `core/limits.py`.

An algorithm only chooses numbered counters and interprets their values, so it works on any store.
"""

import calendar
import time
from collections.abc import Sequence

from surefoot.core.limits import Algorithm, Limit


class FixedWindow:
    """One counter for each window. Windows are aligned to the Unix epoch."""

    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        return (int(now // limit.window),)

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        return limit.requests - counts[0], (now // limit.window + 1) * limit.window


class SlidingWindow:
    """Admits at most the limit in any interval of one window's length, wherever it starts.

    A window is cut into ten slices, each with a counter. A request counts until a whole window has
    passed since the end of its slice.
    """

    SLICES = 10

    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        current = self._slice(limit, now)
        # Read the next slice too: requests that began later may have reached the store first.
        return (current, *range(current - self.SLICES, current), current + 1)

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        remaining = limit.requests - sum(counts)
        # The reset time is when enough of the oldest slices have left the window to make room.
        by_age = sorted(zip(self.slots(limit, now), counts, strict=True))
        to_free = max(1, -remaining)
        for slot, count in by_age:  # noqa: B007 - the slot that ends the loop is the result
            to_free -= count
            if to_free <= 0:
                break
        # Add a millisecond, so that rounding cannot put the reset time in the previous slice.
        return remaining, (slot + self.SLICES + 1) * limit.window / self.SLICES + 0.001

    def _slice(self, limit: Limit, now: float) -> int:
        return int(now * self.SLICES // limit.window)


class CalendarMonth:
    """One counter for each billing month. Every monthly quota uses it, whatever the setting.

    The slot is `year * 12 + month - 1` of the calendar month in which the billing month begins.
    """

    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        today = time.gmtime(now)
        month = today.tm_year * 12 + today.tm_mon - 1
        return (month if now >= self.start_of(limit, month) else month - 1,)

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        return limit.requests - counts[0], self.start_of(limit, self.slots(limit, now)[0] + 1)

    def start_of(self, limit: Limit, period: int) -> int:
        """When a period begins: midnight UTC on the billing day, or a short month's last day."""
        year, month = period // 12, period % 12 + 1
        day = min(limit.billing_day, calendar.monthrange(year, month)[1])
        return calendar.timegm((year, month, day, 0, 0, 0))


CALENDAR_MONTH = CalendarMonth()


def make_algorithm(setting: str | Algorithm) -> Algorithm:
    if isinstance(setting, str):
        return SlidingWindow() if setting == "sliding-window" else FixedWindow()
    return setting
