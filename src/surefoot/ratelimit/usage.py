"""Seeing and resetting counts. They are found in the store, so no route need be known."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypedDict

from surefoot.core.caller import Caller
from surefoot.core.keyring import Keyring
from surefoot.core.limits import Limit
from surefoot.ratelimit.accounts import (
    FAILURES,
    OBSERVED,
    address_subject,
    caller_subject,
    direct_span,
    lifetime,
)
from surefoot.ratelimit.addresses import counted_as
from surefoot.ratelimit.limiter import Limiter

_COUNTER = re.compile(r"(?P<span>.*):(?P<window>[0-9]+):-?[0-9]+")


@dataclass(frozen=True)
class Usage:
    """How much of one limit is `used`, and when that next falls."""

    name: str
    # As a limit writes it, such as "60s" or "month".
    window: str
    used: int
    reset: datetime


class Selection(TypedDict, total=False):
    # Only this limit: "default", a route such as "GET /v1/orders", or a name that the app gave.
    name: str | None
    # The entry of `authenticate` that the caller used.
    realm: str
    # In place of a caller: an address, and the template of the route that it calls.
    address: str | None
    route: str | None


async def read_usage(
    limiter: Limiter,
    keyring: Keyring,
    principal: Caller | str | None,
    *,
    reset: bool,
    name: str | None = None,
    realm: str = "",
    address: str | None = None,
    route: str | None = None,
) -> list[Usage]:
    """With `reset`, the counts are also set to zero."""
    usages, now = [], limiter.clock.now()
    names = {"": "default"} | ({direct_span(keyring, name): name} if name else {})
    for prefix, remark in _prefixes(keyring, principal, realm, address, route).items():
        found = map(_COUNTER.fullmatch, await limiter.meter.names(prefix))
        for span, window in sorted({(m["span"], int(m["window"])) for m in found if m}):
            base = span.removeprefix(prefix).removesuffix(OBSERVED).removesuffix(FAILURES)
            own_name = names.get(base, base)
            if name in (None, own_name):
                label = own_name + span.removeprefix(prefix + base) + remark
                usages.append(await _read(limiter, label, span, window, now, reset))
    if reset:
        limiter.account.cache_clear()
    return [usage for usage in usages if usage.used > 0]


async def _read(
    limiter: Limiter, label: str, span: str, window: int, now: float, reset: bool
) -> Usage:
    limit = Limit(1, window)
    algorithm, life = limiter.algorithm_of(limit), lifetime(window)
    names = [f"{span}:{window}:{slot}" for slot in algorithm.slots(limit, now)]
    counts = await limiter.meter.add_patiently([(name, 0, life) for name in names])
    if reset:
        # Taken away rather than deleted, so that requests which come meanwhile stay counted.
        undo = [(name, -count, life) for name, count in zip(names, counts, strict=True)]
        await limiter.meter.add_patiently(undo)
    _, falls_at = algorithm.judge(Limit(max(sum(counts), 1), window), now, counts)
    return Usage(label, limit.period, sum(counts), datetime.fromtimestamp(falls_at, UTC))


def _prefixes(
    keyring: Keyring,
    principal: Caller | str | None,
    realm: str,
    address: str | None,
    route: str | None,
) -> dict[str, str]:
    """How the names of the selected counters start, and what to remark of each kind."""
    if principal is not None and address is None and route is None:
        caller = principal if isinstance(principal, Caller) else Caller(principal)
        return {caller_subject(keyring, caller, realm).prefix(False): ""}
    if principal is not None or address is None or route is None:
        raise ValueError("Name either a caller, or both an address and a route.")
    return {
        address_subject(keyring, purpose, counted_as(address), route).prefix(is_shared): remark
        for purpose, remark in (("address", ""), ("failures", " (failed authentication)"))
        for is_shared in (False, True)
    }
