"""Reading and resetting a caller's counts, for `Surefoot.usage` and for operators.

The limits are found by listing the counters' names in the store, so no route needs to be loaded.
"""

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
    counter_stem,
    direct_span,
    lifetime,
)
from surefoot.ratelimit.addresses import counted_as
from surefoot.ratelimit.limiter import Limiter

# A counter's name, as `Account.counter` makes it. Here `span` includes the subject's prefix.
_COUNTER = re.compile(r"(?P<span>.*):(?P<window>[0-9]+)(?:@(?P<day>[0-9]+))?:-?[0-9]+")


@dataclass(frozen=True)
class Usage:
    """How much of one rate limit has been used, as `Surefoot.usage` reports it.

    Attributes:
        name: The limit's name: `"default"`, a route, or a name that the app gave.
        window: The limit's window, such as `"60s"`, `"month"` or `"month from 17"`.
        used: How much has been spent in the current window.
        reset: When `used` next goes down.
    """

    name: str
    window: str
    used: int
    reset: datetime


class Selection(TypedDict, total=False):
    """The keyword arguments that choose which counts to read or reset."""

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
    """Return what a caller, or an address on a route, has used. `reset` also zeroes the counts."""
    usages, now = [], limiter.clock.now()
    names = {"": "default"} | ({direct_span(keyring, name): name} if name else {})
    for prefix, label_suffix in _prefixes(keyring, principal, realm, address, route).items():
        found = map(_COUNTER.fullmatch, await limiter.meter.names(prefix))
        limits = {(m["span"], Limit(1, int(m["window"]), int(m["day"] or 1))) for m in found if m}
        for span, limit in sorted(limits):
            base = re.sub(r" #[0-9]+$", "", span.removeprefix(prefix))
            base = base.removesuffix(OBSERVED).removesuffix(FAILURES)
            own_name = names.get(base, base)
            if name in (None, own_name):
                label = own_name + span.removeprefix(prefix + base) + label_suffix
                usages.append(await _read(limiter, label, span, limit, now, reset))
    if reset:
        limiter.account.cache_clear()
    return [usage for usage in usages if usage.used > 0]


async def _read(
    limiter: Limiter, label: str, span: str, limit: Limit, now: float, reset: bool
) -> Usage:
    algorithm, life = limiter.algorithm_of(limit), lifetime(limit.window)
    names = [f"{counter_stem(span, limit)}:{slot}" for slot in algorithm.slots(limit, now)]
    counts = await limiter.meter.add_patiently([(name, 0, life) for name in names])
    if reset:
        # Subtract the counts instead of deleting them, so that concurrent requests stay counted.
        undo = [(name, -count, life) for name, count in zip(names, counts, strict=True)]
        await limiter.meter.add_patiently(undo)
    _, falls_at = algorithm.judge(limit._replace(requests=max(sum(counts), 1)), now, counts)
    return Usage(label, limit.period, sum(counts), datetime.fromtimestamp(falls_at, UTC))


def _prefixes(
    keyring: Keyring,
    principal: Caller | str | None,
    realm: str,
    address: str | None,
    route: str | None,
) -> dict[str, str]:
    """Map each prefix of the selected counters' names to the suffix for their labels."""
    if principal is not None and address is None and route is None:
        caller = principal if isinstance(principal, Caller) else Caller(principal)
        return {caller_subject(keyring, caller, realm).prefix(False): ""}
    if principal is not None or address is None or route is None:
        raise ValueError("Name either a caller, or both an address and a route.")
    return {
        address_subject(keyring, purpose, counted_as(address), route).prefix(
            is_shared
        ): label_suffix
        for purpose, label_suffix in (("address", ""), ("failures", " (failed authentication)"))
        for is_shared in (False, True)
    }
