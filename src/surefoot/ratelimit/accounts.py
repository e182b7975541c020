"""Accounts: whose requests are counted, against which limits, and in which counters.

Workers of two releases share counters during a deploy, so the recipes of these names never change.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from surefoot.core.caller import Caller
from surefoot.core.keyring import Keyring
from surefoot.core.limits import Algorithm, Limit
from surefoot.ratelimit.meter import Change

# Added to a span, as such limits count other things than their plain neighbours do.
FAILURES, OBSERVED = " (failures)", " (observed)"


class Quota(NamedTuple):
    """A limit, the name that clients see for it, and what it spans ("" is the whole service)."""

    name: str
    limit: Limit
    span: str
    # Whether routes share it by name.
    is_shared: bool = False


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


class Counters(NamedTuple):
    """An account's counters at one time: each quota's slots, and how to add a hit or only read."""

    slots: list[Sequence[int]]
    hit: list[Change]
    read: list[Change]
    # The seconds in each quota's window, as months differ.
    windows: tuple[int, ...]


class Account:
    """A subject's requests of one cost, and what the store last said of them.

    One that `observes` is judged like any other, but its refusals are only reported.
    """

    __slots__ = (
        *("algorithms", "cost", "counters", "observes", "quotas", "refusal", "refused_at"),
        *("subject", "untouched_at", "warned"),
    )

    def __init__(
        self,
        algorithm_of: Callable[[Limit], Algorithm],
        subject: Subject,
        quotas: tuple[Quota, ...],
        cost: int,
        observes: bool,
    ) -> None:
        self.subject = subject
        self.quotas = quotas
        self.algorithms = [(algorithm_of(quota.limit), quota.limit) for quota in quotas]
        self.cost = cost
        self.observes = observes
        self.counters = Counters([], [], [], ())
        self.refusal: Allowance | None = None
        self.refused_at = self.untouched_at = -math.inf
        # The counter of warnings that this process last added to.
        self.warned = ""

    def counter(self, quota: Quota, slot: int | str) -> str:
        return f"{self.subject.prefix(quota.is_shared)}{quota.span}:{quota.limit.window}:{slot}"

    def is_refused(self, now: float) -> bool:
        # Bounded on both sides, because the clock may be set back.
        return self.refusal is not None and self.refused_at <= now < self.refusal.reset


def lifetime(window: int) -> int:
    """Of a counter, in milliseconds."""
    return window * 2000 + 1000


@lru_cache(maxsize=4096)
def make_quotas(
    name: str, limits: tuple[Limit, ...], span: str = "", is_shared: bool = False
) -> tuple[Quota, ...]:
    # Limits with one window share a counter, so only the strictest of them is kept.
    strictest = {limit.window: limit for limit in sorted(limits, reverse=True)}
    return tuple(
        Quota(f"{name}-{number}" if number > 1 else name, limit, span, is_shared)
        for number, (_, limit) in enumerate(sorted(strictest.items()), 1)
    )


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
