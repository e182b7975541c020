"""Limits, and how they are written."""

import inspect
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol, runtime_checkable

from surefoot.core.caller import Caller
from surefoot.core.quantities import bare

# The window that stands for a calendar month in UTC. It is a month's average length.
MONTH = 2_629_746

_UNITS = {
    name: seconds
    for names, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "mo month months": MONTH,
    }.items()
    for name in names.split()
}
_LIMIT = re.compile(r"([0-9]{1,15}) ?(?:/|per) ?([0-9]{0,9}) ?([a-z]+)")
_LONGEST_WINDOW = 366 * 86400
_SHARED_NAME = re.compile(r"[a-z][a-z0-9_.-]{0,63}")
# Above any limit, and far below what a counter can hold.
MOST_COST = 10**15


class Limit(NamedTuple):
    """At most so many `requests` in `window` seconds."""

    requests: int
    window: int

    @property
    def is_monthly(self) -> bool:
        return self.window == MONTH

    @property
    def period(self) -> str:
        return "month" if self.is_monthly else f"{self.window}s"

    def __str__(self) -> str:
        return f"{self.requests}/{self.period}"


@runtime_checkable
class Algorithm(Protocol):
    """A way to judge a limit from numbered counters, which works on every store."""

    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        """Number the counters to read. The request is added to the first.

        A counter lives for at least two windows.
        """

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        """Decide from those counters' values, which include the request's own cost.

        Give the requests remaining, negative to refuse, and the Unix time at which there are more.
        """


Written = str | Limit | Iterable[str | Limit]
LimitSource = Written | Callable[[Caller | None], Written | None]


@lru_cache(maxsize=256)
def _parse(text: str) -> tuple[Limit, ...]:
    limits = []
    for part in re.split("[,;]", " ".join(text.lower().split())):
        match = _LIMIT.fullmatch(part.strip())
        if not match or match[3] not in _UNITS or not int(match[1]) * int(match[2] or 1):
            raise ValueError("write a limit such as 600/minute, 10/second or 100/15m")
        if _UNITS[match[3]] == MONTH and int(match[2] or 1) != 1:
            raise ValueError("a quota is for one month; write a longer window in days, up to 366d")
        limits.append(Limit(int(match[1]), int(match[2] or 1) * _UNITS[match[3]]))
        if limits[-1].window > _LONGEST_WINDOW:
            raise ValueError("the longest window allowed is 366d")
    return tuple(limits)


def parse_limits(written: Written | None) -> tuple[Limit, ...]:
    if isinstance(written, str | Limit):
        return _parse(str(written))
    if not isinstance(written, Iterable | None):
        raise ValueError("write a limit as text, such as 600/minute")
    return tuple(limit for text in written or () for limit in _parse(str(text)))


@dataclass(frozen=True, eq=False)
class Limits:
    """Limits that always hold, and functions that choose more from the caller."""

    fixed: tuple[Limit, ...] = ()
    chosen: tuple[Callable[[Caller | None], Written | None], ...] = ()

    @classmethod
    def parse(cls, source: LimitSource | None) -> "Limits":
        if inspect.iscoroutinefunction(source):
            raise ValueError("choose limits in a plain function; look a plan up in `identify`")
        return cls(chosen=(source,)) if callable(source) else cls(parse_limits(source))

    @property
    def may_be_monthly(self) -> bool:
        return bool(self.chosen) or any(limit.is_monthly for limit in self.fixed)

    def of(self, caller: Caller | None) -> tuple[Limit, ...]:
        limits = self.fixed
        for choose in self.chosen:
            limits += parse_limits(choose(caller))
        return limits


@dataclass(frozen=True, eq=False)
class Rule:
    """The limits that one `policy()` sets, and how they count."""

    limits: Limits
    concurrency: int | None = None
    # The name under which routes share the counts; "" gives each route its own.
    shared: str = ""
    failures_only: bool = False
    observes: bool = False


def parse_algorithm(value: str | Algorithm) -> str | Algorithm:
    if isinstance(value, type):
        raise ValueError("pass an instance of the algorithm, not its class")
    if isinstance(value, Algorithm):
        return value
    if (name := bare(value).lower().replace("_", "-")) not in ("fixed-window", "sliding-window"):
        raise ValueError("choose fixed-window or sliding-window")
    return name


def parse_cost(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError("it must be a whole number, 1 or more")
    return min(value, MOST_COST)


def parse_shared_name(value: object) -> str:
    """Clients see it in `RateLimit-Policy`, beside the library's own names."""
    name = str(value).strip().lower()
    if not _SHARED_NAME.fullmatch(name) or name.partition("-")[0] in ("default", "route"):
        raise ValueError("name it with letters, digits and _.-, other than default or route")
    return name


def format_reset(moment: float) -> str:
    """RFC 3339, rounded up: at that second there is room."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(moment)))
