"""Admitting or refusing one request against all of its limits."""

import sys
from functools import lru_cache
from typing import NamedTuple, TypeVar

from surefoot.caller import Caller
from surefoot.clock import Clock
from surefoot.errors import BUILT_IN, ApiError, Outage
from surefoot.keyring import Keyring
from surefoot.logs import logger
from surefoot.ratelimit.algorithms import Algorithm
from surefoot.ratelimit.limits import Limit
from surefoot.ratelimit.meter import Change, Meter
from surefoot.telemetry import Telemetry

T = TypeVar("T")

# How long, and for how many accounts, a process trusts what the store last told it.
_MEMORY_SECONDS, _MEMORY_SIZE = 1.0, 10_000
_MOST_TRIES = 3


class Quota(NamedTuple):
    """A limit, the name that clients see for it, and what it spans ("" is the whole service)."""

    name: str
    limit: Limit
    span: str


class Account(NamedTuple):
    """Whose requests are counted, and against what."""

    subject: str
    quotas: tuple[Quota, ...]


class Allowance(NamedTuple):
    """Where an account stands against the limit that is nearest to running out."""

    allowed: bool
    quota: Quota
    remaining: int
    reset: float


@lru_cache(maxsize=4096)
def make_quotas(name: str, limits: tuple[Limit, ...], span: str = "") -> tuple[Quota, ...]:
    # Limits with one window share a counter, so only the strictest of them is kept.
    strictest = {limit.window: limit for limit in sorted(limits, reverse=True)}
    return tuple(
        Quota(f"{name}-{number}" if number > 1 else name, limit, span)
        for number, (_, limit) in enumerate(sorted(strictest.items()), 1)
    )


def caller_subject(keyring: Keyring, caller: Caller, realm: str = "") -> str:
    tenant = keyring.tenant(caller)
    if caller.kind == "api_key" and caller.org:
        return f"{tenant}:{keyring.pseudonym('organisation', caller.org)}"
    return f"{tenant}:{keyring.principal(caller, realm)}"


def _counter(account: Account, span: str, limit: Limit, slot: int | str) -> str:
    return f"{{{account.subject}}}:{span}:{limit.window}:{slot}"


def _remember(memory: dict[Account, T], account: Account, fact: T) -> None:
    if len(memory) >= _MEMORY_SIZE:
        memory.clear()
    memory[account] = fact


class Limiter:
    """Its methods give None where the store is down and requests are to go through."""

    def __init__(
        self,
        meter: Meter,
        algorithm: Algorithm,
        clock: Clock,
        telemetry: Telemetry,
        refuse_in_outage: bool,
    ) -> None:
        self.meter = meter
        self._algorithm = algorithm
        self._clock = clock
        self._telemetry = telemetry
        self._refuse_in_outage = refuse_in_outage
        self._refused: dict[Account, tuple[float, Allowance]] = {}
        self._untouched: dict[Account, float] = {}

    async def admit(
        self, account: Account, route: str, *, unless_spent: Account | None = None
    ) -> Allowance | None:
        """Count a request. One that a limit refuses uses up none of the others.

        `unless_spent` must have room too. It is read in the same round trip, and not counted.
        """
        now = self._clock.now()
        if self._refused and (refusal := self._recall(account, now)):
            return refusal
        self._untouched.pop(account, None)
        changes = self._changes(account, now, 1)
        reads = self._changes(unless_spent, now, 0) if unless_spent else []
        for _ in range(_MOST_TRIES):
            counts = await self.meter.add(changes + reads)
            if counts is None:
                self._in_outage()
                return None
            allowance = self._judge(account, now, counts, uncounted=0)
            other = self._note(unless_spent, now, counts[len(changes) :]) if unless_spent else None
            if allowance.allowed and other is None:
                return allowance
            counts = await self.meter.add([(name, -added, life) for name, added, life in changes])
            if unless_spent and other:
                return await self._refuse(unless_spent, other, route, now)
            # The first count may have held requests that another limit then refused.
            settled = self._judge(account, now, counts, uncounted=1) if counts else allowance
            if not settled.allowed:
                return await self._refuse(account, settled, route, now)
        # Only such requests are in the way, and they are leaving.
        return allowance._replace(reset=now)

    async def peek(self, account: Account, route: str) -> Allowance | None:
        """Give the refusal that one more request would meet, if any, without counting it."""
        now = self._clock.now()
        if self._refused and (refusal := self._recall(account, now)):
            return refusal
        if 0 <= now - self._untouched.get(account, 0) < _MEMORY_SECONDS:
            return None
        counts = await self.meter.add(self._changes(account, now, 0))
        if counts is None:
            self._in_outage()
            return None
        refusal = self._note(account, now, counts)
        return refusal and await self._refuse(account, refusal, route, now)

    def refusal(self, allowance: Allowance, route: str) -> ApiError:
        self._telemetry.count("ratelimit.refusals", route=route)
        return ApiError("RATE_LIMIT_EXCEEDED", retry_after=allowance.reset - self._clock.now())

    def _changes(self, account: Account, now: float, amount: int) -> list[Change]:
        changes = []
        for _, limit, span in account.quotas:
            added = amount
            for slot in self._algorithm.slots(limit, now):
                changes.append(
                    (_counter(account, span, limit, slot), added, limit.window * 2000 + 1000)
                )
                added = 0
        return changes

    def _judge(self, account: Account, now: float, counts: list[int], uncounted: int) -> Allowance:
        algorithm, start = self._algorithm, 0
        least, latest, nearest = sys.maxsize, 0.0, account.quotas[0]
        for quota in account.quotas:
            end = start + len(algorithm.slots(quota.limit, now))
            own, start = counts[start:end], end
            own[0] += uncounted
            remaining, reset = algorithm.judge(quota.limit, now, own)
            remaining = -1 if remaining < 0 else remaining
            # Of several refusals the last to end is reported, so that a retry then succeeds.
            if remaining < least or (remaining == least and reset > latest):
                least, latest, nearest = remaining, reset, quota
        return Allowance(least >= 0, nearest, least if least > 0 else 0, latest)

    def _note(self, account: Account, now: float, counts: list[int]) -> Allowance | None:
        """The refusal in counters that were only read. Untouched ones need no read for a while."""
        if not any(counts):
            _remember(self._untouched, account, now)
            return None
        self._untouched.pop(account, None)
        allowance = self._judge(account, now, counts, uncounted=1)
        return None if allowance.allowed else allowance

    async def _refuse(
        self, account: Account, allowance: Allowance, route: str, now: float
    ) -> Allowance:
        _remember(self._refused, account, (now, allowance))
        _, limit, span = allowance.quota
        # Counted in the store, so that one worker warns rather than each.
        warnings = _counter(account, span, limit, f"warned:{int(now // limit.window)}")
        counts = await self.meter.add([(warnings, 1, limit.window * 1000 + 1000)])
        if counts and counts[0] == 1:
            logger.warning(
                "Caller %s is over the limit of %s on %s. See %s",
                account.subject.strip(":"),
                limit,
                route,
                BUILT_IN["RATE_LIMIT_EXCEEDED"].runbook,
            )
        return allowance

    def _recall(self, account: Account, now: float) -> Allowance | None:
        if (known := self._refused.get(account)) is None:
            return None
        refused_at, refusal = known
        # Bounded on both sides, because the clock may be set back.
        if refused_at <= now < min(refusal.reset, refused_at + _MEMORY_SECONDS):
            return refusal
        del self._refused[account]
        return None

    def _in_outage(self) -> None:
        if self._refuse_in_outage:
            raise Outage("the rate-limit store is down")
