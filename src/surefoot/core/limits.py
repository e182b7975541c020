"""Rate limits as the app declares them, and the parser for text such as `600/minute`."""

import inspect
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, runtime_checkable

from surefoot.core.caller import Caller
from surefoot.core.quantities import bare

# This window length stands for a calendar month in UTC. It is an average month, in seconds.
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
_LIMIT = re.compile(
    r"(?P<requests>[0-9]{1,15}) ?(?:/|per) ?(?P<units>[0-9]{0,9}) ?(?P<unit>[a-z]+)"
    r"(?: from (?:the )?(?P<day>[0-9]{1,9})(?:st|nd|rd|th)?)?"
)
_LONGEST_WINDOW = 366 * 86400
_SHARED_NAME = re.compile(r"[a-z][a-z0-9_.-]{0,63}")
# Costs are capped at this, which is above any limit but cannot overflow a counter.
MOST_COST = 10**15


class Limit(NamedTuple):
    """One rate limit: at most `requests` in each `window`.

    Limits are usually written as text, such as `"600/minute"`. An `Algorithm` gets them like this.

    Attributes:
        requests: How many requests a window admits.
        window: The window's length in seconds.
        billing_day: The day of the month on which a monthly quota starts again.
    """

    requests: int
    window: int
    billing_day: int = 1

    @property
    def is_monthly(self) -> bool:
        """Whether this is a quota for a calendar month."""
        return self.window == MONTH

    @property
    def period(self) -> str:
        """The window as text, such as `"60s"`, `"month"` or `"month from 17"`."""
        if self.billing_day != 1:
            return f"{self._replace(billing_day=1).period} from {self.billing_day}"
        return "month" if self.is_monthly else f"{self.window}s"

    def __str__(self) -> str:
        return f"{self.requests}/{self.period}"


@runtime_checkable
class Algorithm(Protocol):
    """The protocol for your own rate-limit algorithm: `Surefoot(rate_limit_algorithm=...)`.

    An algorithm only chooses numbered counters and judges their values, so it works on any store.
    """

    def slots(self, limit: Limit, now: float) -> Sequence[int]:
        """Choose the counters to read for a request. A counter lives for at least two windows.

        Args:
            limit: The limit that is being checked.
            now: The current Unix time.

        Returns:
            The counters' numbers. The request's cost is added to the first.
        """

    def judge(self, limit: Limit, now: float, counts: Sequence[int]) -> tuple[int, float]:
        """Decide whether a request is within the limit.

        Args:
            limit: The limit that is being checked.
            now: The current Unix time.
            counts: The values of the counters that `slots` chose, including this request's cost.

        Returns:
            How many requests remain (negative refuses this one), and the Unix time when more will.
        """


# One or more limits, as the app writes them.
Written = str | Limit | Iterable[str | Limit]
LimitSource = Written | Callable[[Caller | None], Written | None]
# A number, or a function that works the number out from the request.
Cost = int | Callable[[Any], int | Awaitable[int]]


@lru_cache(maxsize=256)
def _parse(text: str) -> tuple[Limit, ...]:
    return tuple(_parse_one(part) for part in re.split("[,;]", " ".join(text.lower().split())))


def _parse_one(text: str) -> Limit:
    match = _LIMIT.fullmatch(text.strip())
    if not match or match["unit"] not in _UNITS or not int(match["units"] or 1):
        raise ValueError("write a limit such as 600/minute, 10/second or 100/15m")
    unit, units = _UNITS[match["unit"]], int(match["units"] or 1)
    if unit == MONTH and units != 1:
        raise ValueError("a quota is for one month; write a longer window in days, up to 366d")
    if unit * units > _LONGEST_WINDOW:
        raise ValueError("the longest window allowed is 366d")
    if match["day"] and (unit != MONTH or not 1 <= int(match["day"]) <= 31):
        raise ValueError("a billing day is 1 to 31 and follows a month, as in 1000/month from 17")
    return Limit(int(match["requests"]), unit * units, int(match["day"] or 1))


def parse_limits(written: Written | None) -> tuple[Limit, ...]:
    if isinstance(written, str | Limit):
        return _parse(str(written))
    if not isinstance(written, Iterable | None):
        raise ValueError("write a limit as text, such as 600/minute")
    return tuple(limit for text in written or () for limit in _parse(str(text)))


@dataclass(frozen=True, eq=False)
class Limits:
    """Limits for every caller (`fixed`), and functions that choose more for a caller (`chosen`)."""

    fixed: tuple[Limit, ...] = ()
    chosen: tuple[Callable[[Caller | None], Written | None], ...] = ()

    @classmethod
    def parse(cls, source: LimitSource | None) -> "Limits":
        if inspect.iscoroutinefunction(source):
            raise ValueError(
                "a function that chooses limits must not be async; look the plan up in `identify`"
            )
        return cls(chosen=(source,)) if callable(source) else cls(parse_limits(source))

    @property
    def may_be_monthly(self) -> bool:
        return bool(self.chosen) or any(limit.is_monthly for limit in self.fixed)

    def of(self, caller: Caller | None) -> tuple[Limit, ...]:
        """All the limits that apply to this caller. None is an anonymous caller."""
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
    # What a request spends of these limits. None leaves that to the route's general cost.
    cost: Cost | None = None

    @property
    def counts_requests(self) -> bool:
        return bool(self.limits.fixed or self.limits.chosen) and not self.failures_only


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
    """Validate the name of a limit that routes share.

    Clients see it in `RateLimit-Policy`, so it must not look like the library's own names there.
    """
    name = str(value).strip().lower()
    if not _SHARED_NAME.fullmatch(name) or name.partition("-")[0] in ("default", "route"):
        raise ValueError("name it with letters, digits and _.-, other than default or route")
    return name


def format_reset(moment: float) -> str:
    """Format a reset time as RFC 3339, rounded up so that a retry at that second succeeds."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(moment)))
