"""Taking one request through all its limits: on requests, on failures, and on concurrency.

A limit on failures, as for a login, counts a request only once it has failed. Such a request is
called an attempt here.
"""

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

# How long an attempt waits to learn whether the attempts ahead of it fail.
_LONGEST_WAIT = 5.0
# A concurrency limit has no window, so its warning is logged once in this many seconds.
_WARNING_INTERVAL = 60


class Cap(NamedTuple):
    """A concurrency limit: a subject may have `most` requests running at once in a span."""

    most: int
    span: str
    is_shared: bool


class Checks(NamedTuple):
    """The limits of one request, by kind. If `observes` is set, none of them refuses it."""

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
    """Work out a caller's checks on a route, from the service's limits and the route's rules.

    The first item has the ordinary limits. A second has the rules that only observe, if any.
    """
    chosen = tuple((rule, rule.limits.of(caller)) for rule in rules)
    return _group_by_kind(default, chosen, route, all_observe)


@lru_cache(maxsize=4096)
def _group_by_kind(
    default: tuple[Limit, ...],
    chosen: tuple[tuple[Rule, tuple[Limit, ...]], ...],
    route: str,
    all_observe: bool,
) -> tuple[Checks, ...]:
    checks = []
    for observes in sorted({False, *(rule.observes for rule, _ in chosen)}):
        # The keys are a shared name ("" for this route alone) and whether only failures count.
        limits: dict[tuple[str, bool], list[tuple[Limit, int]]] = defaultdict(list)
        caps: dict[str, Cap] = {}
        suffix = OBSERVED * observes
        for number, (rule, own) in enumerate(chosen, 1):
            if rule.observes != observes:
                continue
            cost_index = 0 if rule.cost is None else number
            limits[rule.shared, rule.failures_only] += [(limit, cost_index) for limit in own]
            if rule.concurrency:
                cap = Cap(rule.concurrency, (rule.shared or route) + suffix, bool(rule.shared))
                caps[cap.span] = min(cap, caps.get(cap.span, cap))
        # The key is whether only failures count.
        quotas = {False: () if observes else plain_quotas("default", default), True: ()}
        for (shared, failures_only), listed in limits.items():
            if shared:
                # Other routes add to the same counters, so a period cannot have one counter for
                # each cost. All its limits take the cost of the innermost `policy()` that sets one.
                innermost = {limit.period: index for limit, index in listed if index}
                listed = [(limit, innermost.get(limit.period, 0)) for limit, _ in listed]
            name = (shared or "route") + "-failures" * failures_only
            span = (shared or route) + FAILURES * failures_only + suffix
            quotas[failures_only] += make_quotas(name, tuple(listed), span, bool(shared))
        checks.append(
            Checks(observes or all_observe, quotas[False], quotas[True], (*caps.values(),))
        )
    return tuple(checks)


def is_failure(status: int) -> bool:
    """Whether a response counts as the caller's failure. A 5xx is the service's, and does not."""
    return 400 <= status < 500


class Charge:
    """What one request has spent of one quota, kept so that its true cost can be settled later."""

    def __init__(
        self, limiter: Limiter, account: Account, quota: Quota, cost: int, admitted_at: float
    ) -> None:
        self._limiter = limiter
        self._account = account
        self.quota = quota
        self._spent = {self._counter_at(admitted_at): cost}

    def change_to(self, cost: int) -> list[Change]:
        """Make `cost` the total, and return the changes that the store needs for that.

        An increase goes to the current window, because it would limit nothing in a window that has
        ended. A refund goes to the windows that were charged.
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
    """One request's passage through its limits, and the slots that it holds meanwhile.

    Call `enter` before the handler, `end` once the outcome is known, and `abandon` at the very end.
    """

    def __init__(self, limiter: Limiter, subject: Subject, route: str, costs: Costs) -> None:
        self._limiter = limiter
        self._subject = subject
        self._route = route
        self._costs = costs
        # The verdict of each account that is enforced, for the response's headers.
        self.verdicts: list[tuple[Account, Allowance]] = []
        # The accounts in which the request has been counted.
        self._admitted: list[tuple[Account, Allowance]] = []
        self._charges: list[Charge] | None = None
        # The slots that the request holds of concurrency limits, and of limits on failures.
        self._concurrency_slots: list[Slot] = []
        self._attempt_slots: list[Slot] = []
        self._count_on_failure: list[Account] = []

    async def enter(
        self, all_checks: Iterable[Checks], failed_logins: Account | None = None
    ) -> None:
        """Admit the request, or raise its refusal and spend nothing.

        `failed_logins` is the account of failed authentications from the request's address. The
        request is not counted in it, but is refused if that account is over its limit.
        """
        try:
            for checks in all_checks:
                await self._apply(checks, failed_logins)
        except BaseException as error:
            self.abandon()
            if failed_logins and isinstance(error, ApiError) and not self.verdicts:
                # If the address is over its limit of failed logins, refuse for that reason instead.
                # Otherwise, in a burst of guessed passwords, this different refusal would reveal
                # the right guess.
                found = await self._limiter.look(failed_logins, self._route)
                if found and not found.allowed:
                    self._enforce(failed_logins, found)
            raise

    def settle(self, cost: int, cost_indexes: Container[int]) -> list[Counts]:
        """Change what the request has spent of the quotas with these `cost_indexes` to `cost`.

        The changes are sent whether or not the caller awaits the returned futures.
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
        accounts, self._count_on_failure = self._count_on_failure, []
        # Count the failure before releasing the slots, or the next attempt would see neither.
        for account in accounts if has_failed else ():
            await self._limiter.spend(account)
        for released in [slot.release() for slot in self._attempt_slots]:
            await released

    async def mark_answered(self) -> None:
        """Tell the concurrency slots that the last of the response is about to be sent."""
        for slot in self._concurrency_slots:
            await slot.mark_answered()

    def abandon(self) -> None:
        """Give every slot back without waiting, however the request ended."""
        self._count_on_failure = []
        for slot in self._concurrency_slots + self._attempt_slots:
            slot.release()

    async def _apply(self, checks: Checks, failed_logins: Account | None) -> None:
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
            self._enforce(failures, await self._begin_attempt(failures))
        # The limits on requests come last, so that a request that another limit refuses spends
        # nothing.
        if requests:
            failed_logins = None if observes else failed_logins
            allowance = await limiter.admit(requests, self._route, unless_spent=failed_logins)
            self._enforce(requests, allowance)
            if allowance and allowance.allowed:
                self._admitted.append((requests, allowance))

    def _enforce(self, account: Account, allowance: Allowance | None) -> None:
        """Keep a verdict for the response's headers, and raise it if it is a refusal."""
        if allowance is not None and not account.observes:
            self.verdicts.append((account, allowance))
        self._limiter.enforce(account, allowance, self._route)

    async def _take_slot(self, cap: Cap, observes: bool) -> None:
        limiter, name = self._limiter, f"{self._subject.prefix(cap.is_shared)}{cap.span}:running"
        # List the slot before taking it, so that `abandon` releases it if the task is cancelled
        # meanwhile.
        self._concurrency_slots.append(slot := Slot(limiter.slots, name, 1))
        running = await slot.take(cap.most)
        if running is None:
            limiter.in_outage(observes)
        elif running > cap.most:
            code, window = "RATE_LIMIT_EXCEEDED", _WARNING_INTERVAL
            described = f"{cap.most} at once" + ", which only observes," * observes
            counter = f"{name}:warned:{int(limiter.clock.now() // window)}"
            await limiter.warn_once(counter, window, self._subject, described, self._route, code)
            limiter.report(self._route, observes)
            if not observes:
                raise ApiError(code, f"At most {cap.most} such requests may run at once.")

    async def _begin_attempt(self, account: Account) -> Allowance | None:
        """Check the limits on failures, and wait while too many attempts are running.

        An attempt is counted only when it fails. So no more may run at once than the limit has
        failures left, and the others wait for their outcome. A burst of wrong passwords then gets
        no more tries than the limit, and a burst of right ones is not refused.
        """
        limiter, deadline = self._limiter, time.monotonic() + _LONGEST_WAIT
        spans = {account.subject.prefix(quota.is_shared) + quota.span for quota in account.quotas}
        cost = max(account.costs)
        slots = [Slot(limiter.slots, f"{span}:running", cost) for span in sorted(spans)]
        self._attempt_slots += slots
        allowance = await limiter.look(account, self._route)
        while allowance and allowance.allowed and not account.observes:
            room = allowance.remaining + cost
            running = max([await slot.take(room) or 0 for slot in slots])
            # Read the failures again after taking the slots. An attempt that has just failed is
            # then seen either as running or as a failure.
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
            self._count_on_failure.append(account)
        return allowance
