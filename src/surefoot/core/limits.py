"""Limits, and how they are written."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from surefoot.core.caller import Caller

_UNITS = {
    name: seconds
    for names, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
    }.items()
    for name in names.split()
}
_LIMIT = re.compile(r"([0-9]{1,15}) ?(?:/|per) ?([0-9]{0,9}) ?([a-z]+)")
_LONGEST_WINDOW = 366 * 86400


class Limit(NamedTuple):
    """At most so many `requests` in `window` seconds."""

    requests: int
    window: int

    def __str__(self) -> str:
        return f"{self.requests}/{self.window}s"


Written = str | Limit | Iterable[str | Limit]
LimitSource = Written | Callable[[Caller | None], Written | None]


@lru_cache(maxsize=256)
def _parse(text: str) -> tuple[Limit, ...]:
    limits = []
    for part in re.split("[,;]", " ".join(text.lower().split())):
        match = _LIMIT.fullmatch(part.strip())
        if not match or match[3] not in _UNITS or not int(match[1]) * int(match[2] or 1):
            raise ValueError("write a limit such as 600/minute, 10/second or 100/15m")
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


@dataclass(frozen=True)
class Limits:
    """Limits that always hold, and functions that choose more from the caller."""

    fixed: tuple[Limit, ...] = ()
    chosen: tuple[Callable[[Caller | None], Written | None], ...] = ()

    @classmethod
    def parse(cls, source: LimitSource | None) -> "Limits":
        if inspect.iscoroutinefunction(source):
            raise ValueError("choose limits in a plain function; look a plan up in `identify`")
        return cls(chosen=(source,)) if callable(source) else cls(parse_limits(source))

    def __add__(self, other: "Limits") -> "Limits":
        return Limits(self.fixed + other.fixed, self.chosen + other.chosen)

    def of(self, caller: Caller | None) -> tuple[Limit, ...]:
        limits = self.fixed
        for choose in self.chosen:
            limits += parse_limits(choose(caller))
        return limits
