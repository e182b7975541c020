"""Algorithms: pure functions over numbered counters, so each works on every store."""

import calendar
import time
from collections.abc import Sequence

from surefoot.core.limits import Algorithm, Limit


class FixedWindow:
    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        return (int(now // limit.window),)

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        return limit.requests - counts[0], (now // limit.window + 1) * limit.window


class SlidingWindow:
    """No stretch of one window admits more than the limit, wherever it starts.

    A request counts until a whole window has passed since the end of its slice.
    """

    SLICES = 10

    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        current = self._slice(limit, now)
        # The next slice holds requests that overtook this one on the way to the store.
        return (current, *range(current - self.SLICES, current), current + 1)

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        remaining = limit.requests - sum(counts)
        by_age = sorted(zip(self.slots(limit, now), counts, strict=True))
        to_free = max(1, -remaining)
        for slot, count in by_age:  # noqa: B007 - the slot that ends the loop is the result
            to_free -= count
            if to_free <= 0:
                break
        # One millisecond more, so that rounding cannot put the reset inside the slice before.
        return remaining, (slot + self.SLICES + 1) * limit.window / self.SLICES + 0.001

    def _slice(self, limit: Limit, now: float) -> int:
        return int(now * self.SLICES // limit.window)


class CalendarMonth:
    """Judges every monthly quota, whichever algorithm the other limits have.

    A period has the number of the month in which it begins.
    """

    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        today = time.gmtime(now)
        month = today.tm_year * 12 + today.tm_mon - 1
        return (month if now >= self.start_of(limit, month) else month - 1,)

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        return limit.requests - counts[0], self.start_of(limit, self.slots(limit, now)[0] + 1)

    def start_of(self, limit: Limit, period: int) -> int:
        """Midnight in UTC on the billing day, or on the last day of a month that is shorter."""
        year, month = period // 12, period % 12 + 1
        day = min(limit.billing_day, calendar.monthrange(year, month)[1])
        return calendar.timegm((year, month, day, 0, 0, 0))


CALENDAR_MONTH = CalendarMonth()


def make_algorithm(setting: str | Algorithm) -> Algorithm:
    if isinstance(setting, str):
        return SlidingWindow() if setting == "sliding-window" else FixedWindow()
    return setting
