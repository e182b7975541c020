"""Admitting or refusing one request against all of its limits."""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from surefoot.core.caller import Caller
from surefoot.core.clock import Clock
from surefoot.core.errors import BUILT_IN, ApiError, Outage
from surefoot.core.keyring import Keyring
from surefoot.core.limits import Limit
from surefoot.core.logs import logger
from surefoot.core.telemetry import Telemetry
from surefoot.ratelimit.algorithms import Algorithm
from surefoot.ratelimit.meter import Change, Meter

# How long, and for how many accounts, a process trusts what the store last told it.
_MEMORY_SECONDS, _MEMORY_SIZE = 1.0, 4096
_MOST_TRIES = 3


class Quota(NamedTuple):
    """A limit, the name that clients see for it, and what it spans ("" is the whole service)."""

    name: str
    limit: Limit
    span: str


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


class _Counters(NamedTuple):
    """An account's counters at one time: each quota's slots, and how to add a hit or only read."""

    slots: list[Sequence[int]]
    hit: list[Change]
    read: list[Change]


class Account:
    """Whose requests are counted, against what, and what the store last said of them."""

    __slots__ = ("counters", "quotas", "refusal", "refused_at", "subject", "untouched_at", "warned")

    def __init__(self, subject: str, quotas: tuple[Quota, ...]) -> None:
        self.subject, self.quotas = subject, quotas
        self.counters = _Counters([], [], [])
        self.refusal: Allowance | None = None
        self.refused_at = self.untouched_at = -math.inf
        # The counter of warnings that this process last added to.
        self.warned = ""

    def counter(self, quota: Quota, slot: int | str) -> str:
        return f"{{{self.subject}}}:{quota.span}:{quota.limit.window}:{slot}"

    def is_refused(self, now: float) -> bool:
        # Bounded on both sides, because the clock may be set back.
        return self.refusal is not None and self.refused_at <= now < self.refusal.reset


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
        self.has_warned_of_proxy = False
        self.account = lru_cache(maxsize=_MEMORY_SIZE)(Account)

    async def start(self) -> None:
        await self.meter.start()

    async def reap(self) -> int:
        return await self.meter.store.reap()

    async def close(self) -> None:
        await self.meter.close()

    async def admit(
        self, account: Account, route: str, *, unless_spent: Account | None = None
    ) -> Allowance | None:
        """Count a request. One that a limit refuses uses up none of the others.

        `unless_spent` must have room too. It is read in the same round trip, and not counted.
        """
        now = self._clock.now()
        if account.is_refused(now):
            # It is likely to be refused again, and a read leaves no hit to take back.
            if refusal := await self.peek(account, route):
                return refusal
            now = self._clock.now()
        account.untouched_at = -math.inf
        slots, hit, own_read = self._counters(account, now)
        read = self._counters(unless_spent, now).read if unless_spent else []
        for _try in range(_MOST_TRIES):
            counts = await self.meter.add(hit + read)
            if counts is None:
                self._in_outage()
                return None
            allowance = self._judge(account, slots, now, counts, uncounted=0)
            other = self._note(unless_spent, now, counts[len(hit) :]) if unless_spent else None
            if allowance.allowed and other is None:
                return allowance
            counts = await self.meter.add([(name, -added, life) for name, added, life in hit])
            if unless_spent and other:
                return await self._refuse(unless_spent, other, route, now)
            # The first count may have held requests that another limit then refused.
            counts = counts and await self._settle(own_read, counts)
            settled = self._judge(account, slots, now, counts, uncounted=1) if counts else allowance
            if not settled.allowed:
                return await self._refuse(account, settled, route, now)
        # Only such requests are in the way, and they are leaving.
        return allowance._replace(reset=now)

    async def peek(self, account: Account, route: str) -> Allowance | None:
        """Give the refusal that one more request would meet, if any, without counting it."""
        now = self._clock.now()
        if account.is_refused(now) and now < account.refused_at + _MEMORY_SECONDS:
            return account.refusal
        if 0 <= now - account.untouched_at < _MEMORY_SECONDS:
            return None
        read = self._counters(account, now).read
        counts = await self.meter.add(read)
        if counts is None:
            self._in_outage()
            return None
        refusal = self._note(account, now, counts)
        if refusal and refusal != account.refusal:
            refusal = self._note(account, now, await self._settle(read, counts))
        if refusal:
            return await self._refuse(account, refusal, route, now)
        account.refusal = None
        return None

    def refusal(self, allowance: Allowance, route: str) -> ApiError:
        self._telemetry.count("ratelimit.refusals", route=route)
        return ApiError("RATE_LIMIT_EXCEEDED", retry_after=allowance.reset - self._clock.now())

    def _counters(self, account: Account, now: float) -> _Counters:
        slots = []
        for quota in account.quotas:
            slots.append(self._algorithm.slots(quota.limit, now))
        if slots != account.counters.slots:
            hit = [
                (account.counter(quota, slot), int(position == 0), quota.limit.window * 2000 + 1000)
                for quota, own in zip(account.quotas, slots, strict=True)
                for position, slot in enumerate(own)
            ]
            account.counters = _Counters(slots, hit, [(name, 0, life) for name, _, life in hit])
        return account.counters

    def _judge(
        self,
        account: Account,
        slots: list[Sequence[int]],
        now: float,
        counts: list[int],
        uncounted: int,
    ) -> Allowance:
        least, latest, nearest, start = sys.maxsize, 0.0, account.quotas[0], 0
        for position, quota in enumerate(account.quotas):
            end = start + len(slots[position])
            own, start = counts[start:end], end
            own[0] += uncounted
            remaining, reset = self._algorithm.judge(quota.limit, now, own)
            remaining = -1 if remaining < 0 else remaining
            # Of several refusals the last to end is reported, so that a retry then succeeds.
            if remaining < least or (remaining == least and reset > latest):
                least, latest, nearest = remaining, reset, quota
        return Allowance(least >= 0, nearest, least if least > 0 else 0, latest)

    async def _settle(self, read: list[Change], counts: list[int]) -> list[int]:
        """Read until the counts stand still: others may be taking their hits back too."""
        for _try in range(_MOST_TRIES):
            latest = await self.meter.add(read)
            if latest is None or latest == counts:
                break
            counts = latest
        return counts

    def _note(self, account: Account, now: float, counts: list[int]) -> Allowance | None:
        """The refusal in counters that were only read. Untouched ones need no read for a while."""
        if not any(counts):
            account.untouched_at = now
            return None
        account.untouched_at = -math.inf
        allowance = self._judge(account, self._counters(account, now).slots, now, counts, 1)
        return None if allowance.allowed else allowance

    async def _refuse(
        self, account: Account, allowance: Allowance, route: str, now: float
    ) -> Allowance:
        account.refusal, account.refused_at = allowance, now
        limit = allowance.quota.limit
        # Counted in the store, so that one worker warns rather than each.
        warnings = account.counter(allowance.quota, f"warned:{int(now // limit.window)}")
        if warnings == account.warned:
            return allowance
        if counts := await self.meter.add([(warnings, 1, limit.window * 1000 + 1000)]):
            account.warned = warnings
        if counts == [1]:
            logger.warning(
                "Caller %s is over the limit of %s on %s. See %s",
                account.subject.strip(":"),
                limit,
                route,
                BUILT_IN["RATE_LIMIT_EXCEEDED"].runbook,
            )
        return allowance

    def _in_outage(self) -> None:
        if self._refuse_in_outage:
            raise Outage("the rate-limit store is down")
