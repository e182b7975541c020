"""Admitting one request: the limits that it must pass, the slots it holds, and what it spent."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Container, Iterable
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
    Costs,
    Quota,
    Subject,
    lifetime,
    make_quotas,
    plain_quotas,
)
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.meter import Change, Counts
from surefoot.ratelimit.slots import Slot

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
        limits: dict[tuple[str, bool], list[tuple[Limit, int]]] = defaultdict(list)
        caps: dict[str, Cap] = {}
        mark = OBSERVED * observes
        for number, (rule, own) in enumerate(chosen, 1):
            if rule.observes != observes:
                continue
            cost_index = 0 if rule.cost is None else number
            limits[rule.shared, rule.failures_only] += [(limit, cost_index) for limit in own]
            if rule.concurrency:
                cap = Cap(rule.concurrency, (rule.shared or route) + mark, bool(rule.shared))
                caps[cap.span] = min(cap, caps.get(cap.span, cap))
        quotas = {False: () if observes else plain_quotas("default", default), True: ()}
        for (shared, failures_only), listed in limits.items():
            if shared:
                # Other routes add to the same counters, so each period takes its innermost cost.
                innermost = {limit.period: index for limit, index in listed if index}
                listed = [(limit, innermost.get(limit.period, 0)) for limit, _ in listed]
            name = (shared or "route") + "-failures" * failures_only
            span = (shared or route) + FAILURES * failures_only + mark
            quotas[failures_only] += make_quotas(name, tuple(listed), span, bool(shared))
        checks.append(
            Checks(observes or all_observe, quotas[False], quotas[True], (*caps.values(),))
        )
    return tuple(checks)


def is_failure(status: int) -> bool:
    """The service's own faults are not held against a caller."""
    return 400 <= status < 500


class Charge:
    """What one request has spent of one quota, and in which counters."""

    def __init__(
        self, limiter: Limiter, account: Account, quota: Quota, cost: int, admitted_at: float
    ) -> None:
        self._limiter = limiter
        self._account = account
        self.quota = quota
        self._spent = {self._counter_at(admitted_at): cost}

    def change_to(self, cost: int) -> list[Change]:
        """Make `cost` the total, and return the changes that the store needs for that.

        An increase goes to the present window, as it would limit nothing in one that has ended.
        A refund goes to the windows that were charged, so no window gains what it never had.
        """
        difference, changes = cost - sum(self._spent.values()), {}
        if difference > 0:
            changes[self._counter_at(self._limiter.clock.now())] = difference
        for counter, spent in reversed(self._spent.items()):
            if (refund := min(spent, -difference)) > 0:
                changes[counter] = -refund
                difference += refund
        for counter, amount in changes.items():
            self._spent[counter] = self._spent.get(counter, 0) + amount
        life = lifetime(self.quota.limit.window)
        return [(counter, amount, life) for counter, amount in changes.items()]

    def _counter_at(self, moment: float) -> str:
        limit = self.quota.limit
        slot = self._limiter.algorithm_of(limit).slots(limit, moment)[0]
        return self._account.counter(self.quota, slot)


class Admission:
    """One request against every kind of limit."""

    def __init__(self, limiter: Limiter, subject: Subject, route: str, costs: Costs) -> None:
        self._limiter = limiter
        self._subject = subject
        self._route = route
        self._costs = costs
        # What the limits that may refuse have said.
        self.verdicts: list[tuple[Account, Allowance]] = []
        self._admitted: list[tuple[Account, Allowance]] = []
        self._charges: list[Charge] | None = None
        # The slots of concurrency limits, and those that bound parallel attempts that may fail.
        self._running: list[Slot] = []
        self._attempting: list[Slot] = []
        self._owed_on_failure: list[Account] = []

    async def enter(self, all_checks: Iterable[Checks], guesses: Account | None = None) -> None:
        """Admit the request, or raise its refusal and spend nothing. `guesses` needs room too."""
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

    def settle(self, cost: int, cost_indexes: Container[int]) -> list[Counts]:
        """Change what the request has spent of the quotas with these `cost_indexes` to `cost`.

        The changes are on their way at once, so the caller need not wait for the results.
        """
        if self._charges is None:
            self._charges = [
                Charge(self._limiter, account, quota, spent, allowance.at)
                for account, allowance in self._admitted
                for quota, spent in zip(account.quotas, account.costs, strict=True)
            ]
        charges = (each for each in self._charges if each.quota.cost_index in cost_indexes)
        all_changes = [charge.change_to(cost) for charge in charges]
        return [self._limiter.adjust(changes) for changes in all_changes if changes]

    async def read_verdicts_again(self) -> None:
        """Bring `verdicts` up to date, after the cost has been settled."""
        for position, verdict in enumerate(self.verdicts):
            if verdict in self._admitted and (standing := await self._limiter.standing(verdict[0])):
                self.verdicts[position] = verdict[0], standing

    async def end(self, has_failed: bool) -> None:
        """The outcome is known: count a failure against the limits that count only failures."""
        owed, self._owed_on_failure = self._owed_on_failure, []
        # Count the failure before the slot is free, or the next attempt would miss it.
        for account in owed if has_failed else ():
            await self._limiter.spend(account)
        for released in [slot.release() for slot in self._attempting]:
            await released

    async def mark_answered(self) -> None:
        """Note on the concurrency slots that the whole response is about to have been sent."""
        for slot in self._running:
            await slot.mark_answered()

    def abandon(self) -> None:
        """Give every slot back without waiting, however the request ended."""
        self._owed_on_failure = []
        for slot in self._running + self._attempting:
            slot.release()

    async def _pass(self, checks: Checks, guesses: Account | None) -> None:
        limiter, observes = self._limiter, checks.observes
        failures, requests = (
            limiter.account(self._subject, quotas, self._costs, observes) if quotas else None
            for quotas in (checks.failure_quotas, checks.quotas)
        )
        for account in filter(None, (failures, requests)):
            limiter.check_cost(account)
        for cap in checks.caps:
            await self._take_slot(cap, observes)
        if failures:
            self._heed(failures, await self._begin_attempt(failures))
        # Last, as only this one spends anything.
        if requests:
            guesses = None if observes else guesses
            allowance = await limiter.admit(requests, self._route, unless_spent=guesses)
            self._heed(requests, allowance)
            if allowance and allowance.allowed:
                self._admitted.append((requests, allowance))

    def _heed(self, account: Account, allowance: Allowance | None) -> None:
        if allowance is not None and not account.observes:
            self.verdicts.append((account, allowance))
        self._limiter.enforce(account, allowance, self._route)

    async def _take_slot(self, cap: Cap, observes: bool) -> None:
        limiter, name = self._limiter, f"{self._subject.prefix(cap.is_shared)}{cap.span}:running"
        # Listed before it is taken, so that a cancellation in between gives it back.
        self._running.append(slot := Slot(limiter.slots, name, 1))
        running = await slot.take(cap.most)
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
        cost = max(account.costs)
        slots = [Slot(limiter.slots, f"{span}:running", cost) for span in sorted(spans)]
        self._attempting += slots
        allowance = await limiter.look(account, self._route)
        while allowance and allowance.allowed and not account.observes:
            room = allowance.remaining + cost
            running = max([await slot.take(room) or 0 for slot in slots])
            # Read after the slots were taken, so that no failure is missed by both counts.
            allowance = await limiter.look(account, self._route)
            if not (allowance and allowance.allowed):
                break
            if running <= min(room, allowance.remaining + cost):
                break
            for slot in slots:
                slot.release()
            if time.monotonic() > deadline:
                return allowance._replace(allowed=False, reset=limiter.clock.now())
            await asyncio.sleep(random.uniform(0.02, 0.1))
        if allowance and allowance.allowed:
            self._owed_on_failure.append(account)
        return allowance
