"""The terms of rate limiting, and the names of the counters.

In this package:

- A subject is who is counted: a caller, an organisation or an IP address.
- A span is what a limit covers: the whole service (""), one route, or a name that routes share.
- A quota is a limit on a span.
- An account is a subject with the quotas that one of its requests must pass.
- A slot, in an algorithm, is the number of a window or of a part of one. Each has a counter.

A counter is named `{subject}:span:window:slot`. The braces keep a subject's counters on one shard
of a Redis cluster. Workers of two releases share counters during a deploy, so these names must
never change.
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

# Suffixes of a span, which give failure-only and observing limits their own counters.
FAILURES, OBSERVED = " (failures)", " (observed)"

# What one request costs: first the route's general cost, then the cost of each of the route's
# rules. An empty tuple means that the request costs 1 in every limit.
Costs = tuple[int, ...]


class Quota(NamedTuple):
    """A limit on a span. `name` is what clients see in the `RateLimit-Policy` header."""

    name: str
    limit: Limit
    span: str
    # Whether several routes count in this quota, under a name that they share.
    is_shared: bool = False
    # The index, in a request's `Costs`, of the amount that the request spends of this quota.
    cost_index: int = 0


class Subject(NamedTuple):
    """Who is counted, as a pseudonym.

    An IP address is counted separately on each route, so its `name` depends on the route. Its
    `shared_name` does not, and is used for limits that routes share. A caller's two names are
    equal.
    """

    name: str
    shared_name: str

    def prefix(self, is_shared: bool) -> str:
        """The start of the names of this subject's counters."""
        return f"{{{self.shared_name if is_shared else self.name}}}:"


class Allowance(NamedTuple):
    """The verdict on a request, with the state of the quota that is nearest to running out."""

    allowed: bool
    quota: Quota
    remaining: int
    # The Unix time at which the quota has more room.
    reset: float
    # The Unix time at which an allowed request was counted. A refund goes to that time's window.
    at: float = 0


class Counters(NamedTuple):
    """The counters that an account uses at present. They are cached until a slot changes."""

    # The slots of each quota.
    slots: list[Sequence[int]]
    # The changes that count one request, and the changes that only read the same counters.
    hit: list[Change]
    read: list[Change]
    # The length of each quota's current window in seconds, which varies for a month.
    windows: tuple[int, ...]


class Account:
    """A subject, its quotas and a request's costs, with what this process remembers of them.

    The limiter caches accounts, so that it can reuse counter names and recent answers of the store.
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
        # The latest refusal. While it is recent, the limiter can repeat it without asking the
        # store.
        self.refusal: Allowance | None = None
        # When that refusal was made, and when all the account's counters were last seen at 0.
        self.refused_at = self.untouched_at = -math.inf
        # The name of the warning counter that this process last added to, so it adds only once.
        self.warned = ""

    def counter(self, quota: Quota, slot: int | str) -> str:
        stem = counter_stem(quota.span, quota.limit)
        return f"{self.subject.prefix(quota.is_shared)}{stem}:{slot}"

    def is_refused(self, now: float) -> bool:
        # `refused_at` is checked too, because the clock may have been set back.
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
    # Limits with the same period and cost would share a counter, so only the strictest is kept.
    # Limits with the same period and different costs need a counter each, so all but the first get
    # a numbered span, such as "span #2". The key sorts a limit with a cost of its own first.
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
    """The subject for an authenticated caller. An organisation's API keys share one."""
    if caller.kind == "api_key" and caller.org:
        return _subject(keyring.tenant(caller), keyring.pseudonym("organisation", caller.org))
    return _subject(keyring.tenant(caller), keyring.principal(caller, realm))


@lru_cache(maxsize=4096)
def address_subject(keyring: Keyring, purpose: str, address: str, template: str) -> Subject:
    """The subject for an IP address on the route with this template.

    `purpose` is "address" to count its requests, and "failures" to count its failed
    authentications.
    """
    name = keyring.pseudonym(purpose, address, template)
    return Subject(name, keyring.pseudonym(purpose, address))


def direct_span(keyring: Keyring, name: str) -> str:
    """The span for a name that the app passes to `hit()` or `limit_failures()`."""
    # The name may come from a user, so it reaches the store only as a digest.
    return keyring.pseudonym("span", name)


@lru_cache(maxsize=4096)
def _subject(tenant: str, pseudonym: str) -> Subject:
    return Subject(f"{tenant}:{pseudonym}", f"{tenant}:{pseudonym}")
