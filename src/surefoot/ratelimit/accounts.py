"""Accounts: whose requests are counted, against which limits, and in which counters.

Workers of two releases share counters during a deploy, so the recipes of these names never change.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from surefoot.core.caller import Caller
from surefoot.core.keyring import Keyring
from surefoot.core.limits import Algorithm, Limit
from surefoot.ratelimit.meter import Change

# Added to a span, so that these kinds of limit have counters apart from the ordinary kind.
FAILURES, OBSERVED = " (failures)", " (observed)"

# What one request costs: first the route's general cost, then that of each of the route's rules.
# An empty tuple stands for a cost of 1 of everything.
Costs = tuple[int, ...]


class Quota(NamedTuple):
    """A limit, the name that clients see for it, and what it spans ("" is the whole service)."""

    name: str
    limit: Limit
    span: str
    # Whether routes share it by name.
    is_shared: bool = False
    # The position in a request's `Costs` of the amount that is spent of this limit.
    cost_index: int = 0


class Subject(NamedTuple):
    """Who is counted. An address has a name for each route, and one for limits that they share."""

    name: str
    shared_name: str

    def prefix(self, is_shared: bool) -> str:
        return f"{{{self.shared_name if is_shared else self.name}}}:"


class Allowance(NamedTuple):
    """Where an account stands against the limit that is nearest to running out."""

    allowed: bool
    quota: Quota
    remaining: int
    reset: float
    # When an allowed request was counted, which tells its window.
    at: float = 0


class Counters(NamedTuple):
    """An account's counters at one time: the slots of each quota, and the changes to send."""

    slots: list[Sequence[int]]
    hit: list[Change]
    read: list[Change]
    # The seconds in each quota's window, as months differ.
    windows: tuple[int, ...]


class Account:
    """A subject's requests that have the same costs, and what the store last said of them.

    An account that `observes` is judged like any other, but its refusals are only reported.
    """

    __slots__ = (
        *("algorithms", "costs", "counters", "observes", "quotas", "refusal", "refused_at"),
        *("subject", "untouched_at", "warned"),
    )

    def __init__(
        self,
        algorithm_of: Callable[[Limit], Algorithm],
        subject: Subject,
        quotas: tuple[Quota, ...],
        costs: Costs,
        observes: bool,
    ) -> None:
        self.subject = subject
        self.quotas = quotas
        self.algorithms = [(algorithm_of(quota.limit), quota.limit) for quota in quotas]
        # What a request spends of each quota.
        self.costs = [costs[quota.cost_index] if costs else 1 for quota in quotas]
        self.observes = observes
        self.counters = Counters([], [], [], ())
        self.refusal: Allowance | None = None
        self.refused_at = self.untouched_at = -math.inf
        # The counter of warnings that this process last added to.
        self.warned = ""

    def counter(self, quota: Quota, slot: int | str) -> str:
        stem = counter_stem(quota.span, quota.limit)
        return f"{self.subject.prefix(quota.is_shared)}{stem}:{slot}"

    def is_refused(self, now: float) -> bool:
        # Bounded on both sides, because the clock may be set back.
        return self.refusal is not None and self.refused_at <= now < self.refusal.reset


def counter_stem(span: str, limit: Limit) -> str:
    """The part of a counter's name between its subject and its slot."""
    day = f"@{limit.billing_day}" if limit.billing_day != 1 else ""
    return f"{span}:{limit.window}{day}"


def lifetime(window: int) -> int:
    """How long the store keeps a counter of this window, in milliseconds."""
    return window * 2000 + 1000


@lru_cache(maxsize=4096)
def make_quotas(
    name: str, limits: tuple[tuple[Limit, int], ...], span: str = "", is_shared: bool = False
) -> tuple[Quota, ...]:
    """Make the quotas of one span. Each limit comes with its `cost_index`."""
    # Limits with the same period and cost share a counter, so only the strictest is kept. In the
    # keys' order, a limit that has a cost of its own comes first, and gets the plain span.
    strictest = {
        (limit.window, limit.billing_day, -index): (limit, index)
        for limit, index in sorted(limits, reverse=True)
    }
    quotas: list[Quota] = []
    periods: Counter[str] = Counter()
    for _, (limit, index) in sorted(strictest.items()):
        periods[limit.period] += 1
        own_span = span if periods[limit.period] == 1 else f"{span} #{periods[limit.period]}"
        own_name = f"{name}-{len(quotas) + 1}" if quotas else name
        quotas.append(Quota(own_name, limit, own_span, is_shared, index))
    return tuple(quotas)


def plain_quotas(name: str, limits: tuple[Limit, ...], span: str = "") -> tuple[Quota, ...]:
    """Make quotas that are all spent at the request's general cost."""
    return make_quotas(name, tuple((limit, 0) for limit in limits), span)


def caller_subject(keyring: Keyring, caller: Caller, realm: str = "") -> Subject:
    if caller.kind == "api_key" and caller.org:
        return _subject(keyring.tenant(caller), keyring.pseudonym("organisation", caller.org))
    return _subject(keyring.tenant(caller), keyring.principal(caller, realm))


@lru_cache(maxsize=4096)
def address_subject(keyring: Keyring, purpose: str, address: str, template: str) -> Subject:
    """`purpose` is "address" for its requests, and "failures" for its failed authentications."""
    name = keyring.pseudonym(purpose, address, template)
    return Subject(name, keyring.pseudonym(purpose, address))


def direct_span(keyring: Keyring, name: str) -> str:
    # The name may come from a user, so it reaches the store only as a digest.
    return keyring.pseudonym("span", name)


@lru_cache(maxsize=4096)
def _subject(tenant: str, pseudonym: str) -> Subject:
    return Subject(f"{tenant}:{pseudonym}", f"{tenant}:{pseudonym}")
