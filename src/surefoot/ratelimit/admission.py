"""One request's way through its limits: what it must pass, what it holds, and what it owes."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError
from surefoot.core.limits import Limit, Rule
from surefoot.ratelimit.accounts import (
    FAILURES,
    OBSERVED,
    Account,
    Allowance,
    Quota,
    Subject,
    make_quotas,
)
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.places import Place

# How long an attempt waits to learn whether those before it fail.
_LONGEST_WAIT = 5.0
_WARNING_INTERVAL = 60


class Cap(NamedTuple):
    """At most so many requests of one span may run at once."""

    most: int
    span: str
    is_shared: bool


class Checks(NamedTuple):
    """The limits of one request, by kind. They all refuse, or they all observe."""

    observes: bool
    quotas: tuple[Quota, ...] = ()
    failure_quotas: tuple[Quota, ...] = ()
    caps: tuple[Cap, ...] = ()


def make_checks(
    default: tuple[Limit, ...],
    rules: Iterable[Rule],
    route: str,
    caller: Caller | None,
    all_observe: bool,
) -> tuple[Checks, ...]:
    """First the checks of the ordinary limits, then those of rules that observe, if any."""
    chosen = tuple((rule, rule.limits.of(caller)) for rule in rules)
    return _sort_by_kind(default, chosen, route, all_observe)


@lru_cache(maxsize=4096)
def _sort_by_kind(
    default: tuple[Limit, ...],
    chosen: tuple[tuple[Rule, tuple[Limit, ...]], ...],
    route: str,
    all_observe: bool,
) -> tuple[Checks, ...]:
    checks = []
    for observes in sorted({False, *(rule.observes for rule, _ in chosen)}):
        limits: dict[tuple[str, bool], tuple[Limit, ...]] = defaultdict(tuple)
        caps: dict[str, Cap] = {}
        mark = OBSERVED * observes
        for rule, own in (each for each in chosen if each[0].observes == observes):
            limits[rule.shared, rule.failures_only] += own
            if rule.concurrency:
                cap = Cap(rule.concurrency, (rule.shared or route) + mark, bool(rule.shared))
                caps[cap.span] = min(cap, caps.get(cap.span, cap))
        quotas = {False: () if observes else make_quotas("default", default), True: ()}
        for (shared, failures_only), own in limits.items():
            name = (shared or "route") + "-failures" * failures_only
            span = (shared or route) + FAILURES * failures_only + mark
            quotas[failures_only] += make_quotas(name, own, span, bool(shared))
        checks.append(
            Checks(observes or all_observe, quotas[False], quotas[True], (*caps.values(),))
        )
    return tuple(checks)


def is_failure(status: int) -> bool:
    """The service's own faults are not held against a caller."""
    return 400 <= status < 500


class Admission:
    """One request against every kind of limit."""

    def __init__(self, limiter: Limiter, subject: Subject, route: str, cost: int) -> None:
        self._limiter = limiter
        self._subject = subject
        self._route = route
        self._cost = cost
        # What the limits that may refuse have said.
        self.verdicts: list[tuple[Account, Allowance]] = []
        self._places: list[Place] = []
        self._owed_on_failure: list[Account] = []

    async def enter(self, all_checks: Iterable[Checks], guesses: Account | None = None) -> None:
        """Raises the refusal, having spent nothing. `guesses` must have room too."""
        try:
            for checks in all_checks:
                await self._pass(checks, guesses)
        except BaseException as error:
            self.abandon()
            if guesses and isinstance(error, ApiError) and not self.verdicts:
                # Else this refusal would tell a right guess from the wrong ones in its burst.
                found = await self._limiter.look(guesses, self._route)
                if found and not found.allowed:
                    self._heed(guesses, found)
            raise

    async def end(self, has_failed: bool) -> None:
        """Count a failure against the limits that count only those."""
        owed, self._owed_on_failure = self._owed_on_failure, []
        # Before its place is free, or the next attempt would miss this failure.
        for account in owed if has_failed else ():
            await self._limiter.spend(account)

    async def release(self) -> None:
        """Wait until its places are free, so that the caller's next request finds them so."""
        for released in [place.release() for place in self._places]:
            await released

    def abandon(self) -> None:
        """Give its places back without waiting, however the request ended."""
        self._owed_on_failure = []
        for place in self._places:
            place.release()

    async def _pass(self, checks: Checks, guesses: Account | None) -> None:
        limiter, observes = self._limiter, checks.observes
        failures, requests = (
            limiter.account(self._subject, quotas, self._cost, observes) if quotas else None
            for quotas in (checks.failure_quotas, checks.quotas)
        )
        for account in filter(None, (failures, requests)):
            limiter.check_cost(account)
        for cap in checks.caps:
            await self._take_place(cap, observes)
        if failures:
            self._heed(failures, await self._begin_attempt(failures))
        # Last, as only this one spends anything.
        if requests:
            guesses = None if observes else guesses
            self._heed(requests, await limiter.admit(requests, self._route, unless_spent=guesses))

    def _heed(self, account: Account, allowance: Allowance | None) -> None:
        if allowance is not None and not account.observes:
            self.verdicts.append((account, allowance))
        self._limiter.enforce(account, allowance, self._route)

    async def _take_place(self, cap: Cap, observes: bool) -> None:
        limiter, name = self._limiter, f"{self._subject.prefix(cap.is_shared)}{cap.span}:running"
        running = await self._new_place(name, 1).take(cap.most)
        if running is None:
            limiter.in_outage(observes)
        elif running > cap.most:
            code, window = "RATE_LIMIT_EXCEEDED", _WARNING_INTERVAL
            told = f"{cap.most} at once" + ", which only observes," * observes
            counter = f"{name}:warned:{int(limiter.clock.now() // window)}"
            await limiter.warn_once(counter, window, self._subject, told, self._route, code)
            limiter.report(self._route, observes)
            if not observes:
                raise ApiError(code, f"At most {cap.most} such requests may run at once.")

    async def _begin_attempt(self, account: Account) -> Allowance | None:
        """Let no more attempts run at once than may yet fail. The others wait for their outcome.

        So a burst of guesses gets no more than the limit, and a burst of successes is not refused.
        """
        limiter, deadline = self._limiter, time.monotonic() + _LONGEST_WAIT
        spans = {account.subject.prefix(quota.is_shared) + quota.span for quota in account.quotas}
        places = [self._new_place(f"{span}:running", self._cost) for span in sorted(spans)]
        allowance = await limiter.look(account, self._route)
        while allowance and allowance.allowed and not account.observes:
            room = allowance.remaining + self._cost
            running = max([await place.take(room) or 0 for place in places])
            # Read after the places were taken, so that no failure is missed by both counts.
            allowance = await limiter.look(account, self._route)
            if not (allowance and allowance.allowed):
                break
            if running <= min(room, allowance.remaining + self._cost):
                break
            for place in places:
                place.release()
            if time.monotonic() > deadline:
                return allowance._replace(allowed=False, reset=limiter.clock.now())
            await asyncio.sleep(random.uniform(0.02, 0.1))
        if allowance and allowance.allowed:
            self._owed_on_failure.append(account)
        return allowance

    def _new_place(self, name: str, size: int) -> Place:
        # Listed before it is taken, so that a cancellation in between gives it back.
        self._places.append(Place(self._limiter.places, name, size))
        return self._places[-1]
