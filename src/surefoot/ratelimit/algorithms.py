"""Algorithms: pure functions over numbered counters, so each works on every store."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from surefoot.core.limits import Limit


@runtime_checkable
class Algorithm(Protocol):
    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        """Number the counters to read. The request is added to the first.

        A counter lives for at least two windows.
        """

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        """Decide from those counters' values, which include the request itself.

        Give the requests remaining, negative to refuse, and the Unix time at which there are more.
        """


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


def parse_algorithm(value: str | Algorithm) -> Algorithm:
    if isinstance(value, type):
        raise ValueError("pass an instance of the algorithm, not its class")
    if isinstance(value, Algorithm):
        return value
    match str(value).strip().lower().replace("_", "-"):
        case "fixed-window":
            return FixedWindow()
        case "sliding-window":
            return SlidingWindow()
    raise ValueError("choose fixed-window or sliding-window")
