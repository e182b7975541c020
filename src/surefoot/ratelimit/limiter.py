"""Admitting or refusing one request against the limits of an account."""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache, partial

from surefoot.core.clock import Clock
from surefoot.core.errors import BUILT_IN, ApiError, Outage
from surefoot.core.limits import Algorithm, Limit, format_reset
from surefoot.core.logs import logger
from surefoot.core.telemetry import Telemetry
from surefoot.ratelimit.accounts import Account, Allowance, Counters, Quota, Subject, lifetime
from surefoot.ratelimit.algorithms import CALENDAR_MONTH
from surefoot.ratelimit.meter import Change, Counts, Meter
from surefoot.ratelimit.slots import Slots

# How long, and for how many accounts, a process trusts what the store last told it.
_MEMORY_SECONDS, _MEMORY_SIZE = 1.0, 4096
_MOST_TRIES = 3


class Limiter:
    """Counts requests against accounts, and decides whether their limits admit them.

    A method that judges a request returns None if the store is down and the request may pass.
    """

    def __init__(
        self,
        meter: Meter,
        slots: Slots,
        algorithm: Algorithm,
        clock: Clock,
        telemetry: Telemetry,
        refuse_in_outage: bool,
    ) -> None:
        self.meter = meter
        self.slots = slots
        self.clock = clock
        self._algorithm = algorithm
        self._telemetry = telemetry
        self._refuse_in_outage = refuse_in_outage
        self._refunded_at = -math.inf
        self.has_warned_of_proxy = False
        self.account = lru_cache(maxsize=_MEMORY_SIZE)(partial(Account, self.algorithm_of))

    async def start(self) -> None:
        await self.meter.start()

    async def reap(self) -> int:
        return await self.meter.store.reap()

    async def close(self) -> None:
        self.slots.close()
        await self.meter.close()

    def algorithm_of(self, limit: Limit) -> Algorithm:
        return CALENDAR_MONTH if limit.is_monthly else self._algorithm

    def check_cost(self, account: Account) -> None:
        """Refuse a cost that no window could admit, as waiting would not help."""
        # A limit of 0 answers 429 to every request, whatever the request costs.
        if account.observes or any(quota.limit.requests == 0 for quota in account.quotas):
            return
        now = self.clock.now()
        for (algorithm, limit), cost in zip(account.algorithms, account.costs, strict=True):
            if cost > 1:
                alone = [cost] + [0] * (len(algorithm.slots(limit, now)) - 1)
                if algorithm.judge(limit, now, alone)[0] < 0:
                    raise ApiError(
                        "VALIDATION_FAILED",
                        f"The request costs more than the limit of {limit} can ever admit.",
                    )

    async def admit(
        self, account: Account, route: str, *, unless_spent: Account | None = None
    ) -> Allowance | None:
        """Count a request. If one limit refuses it, it uses up none of the other limits.

        The request is also refused if the account `unless_spent` has no room. That account is read
        in the same round trip, but the request is not counted in it.
        """
        now = self.clock.now()
        if account.is_refused(now):
            # The account was refused recently and probably will be again. Only read its counters,
            # so that there is no increment to undo.
            if refusal := await self.peek(account, route):
                return refusal
            now = self.clock.now()
        account.untouched_at = -math.inf
        slots, hit, own_read, _ = self._counters(account, now)
        read = self._counters(unless_spent, now).read if unless_spent else []
        for _try in range(_MOST_TRIES):
            # These are two calls because, in a cluster, only one account's shard may be down.
            counting, reading = self.meter.add(hit), self.meter.add(read) if read else None
            if (counts := await counting) is None:
                self.in_outage(account.observes)
                return None
            allowance = self._judge(account, slots, now, counts, is_counted=True)
            other = None
            if unless_spent and reading and (other_counts := await reading):
                other = self._find_refusal(unless_spent, now, other_counts)
            if allowance.allowed and other is None:
                return allowance
            counts = await self.meter.add([(name, -added, life) for name, added, life in hit])
            if unless_spent and other:
                return await self._refuse(unless_spent, other, route, now)
            # Judge again, now that this request's increment is undone. The first count may have
            # included other requests that were then refused and undone too.
            counts = counts and await self._read_until_stable(own_read, counts)
            verdict = self._judge(account, slots, now, counts) if counts else allowance
            if not verdict.allowed:
                return await self._refuse(account, verdict, route, now)
        # Every try was blocked only by other refused requests, whose increments are being undone.
        # Refuse, but let the client retry at once.
        return allowance._replace(reset=now)

    async def peek(self, account: Account, route: str) -> Allowance | None:
        """Give the refusal that one more request would meet, if any, without counting it."""
        now = self.clock.now()
        if self._can_trust_refusal(account, now):
            return account.refusal
        if 0 <= now - account.untouched_at < _MEMORY_SECONDS:
            return None
        read = self._counters(account, now).read
        counts = await self.meter.add(read)
        if counts is None:
            self.in_outage(account.observes)
            return None
        refusal = self._find_refusal(account, now, counts)
        if refusal and refusal != account.refusal:
            refusal = self._find_refusal(account, now, await self._read_until_stable(read, counts))
        if refusal:
            return await self._refuse(account, refusal, route, now)
        account.refusal = None
        return None

    async def look(self, account: Account, route: str) -> Allowance | None:
        """Judge one more request without counting it. Unlike `peek`, always ask the store."""
        now = self.clock.now()
        slots, _, read, _ = self._counters(account, now)
        if (counts := await self.meter.add(read)) is None:
            self.in_outage(account.observes)
            return None
        allowance = self._judge(account, slots, now, counts)
        return (
            allowance if allowance.allowed else await self._refuse(account, allowance, route, now)
        )

    async def spend(self, account: Account) -> None:
        """Count a request that it is too late to refuse."""
        await self.meter.add(self._counters(account, self.clock.now()).hit)

    def adjust(self, changes: list[Change]) -> Counts:
        """Add to, or give back to, counters that a request has already been counted in."""
        if any(amount < 0 for _, amount, _ in changes):
            self._refunded_at = self.clock.now()
        return self.meter.add(changes)

    async def standing(self, account: Account) -> Allowance | None:
        """Return what the account has left, for a request that has already been counted."""
        now = self.clock.now()
        slots, _, read, _ = self._counters(account, now)
        if (counts := await self.meter.add(read)) is None:
            return None
        nearest = self._judge(account, slots, now, counts, is_counted=True)
        return nearest if nearest.allowed else nearest._replace(allowed=True, remaining=0)

    def enforce(self, account: Account, allowance: Allowance | None, route: str) -> None:
        """Raise a refusal, unless the account only observes."""
        if allowance is None or allowance.allowed:
            return
        self.report(route, account.observes)
        if not account.observes:
            wait = allowance.reset - self.clock.now()
            if allowance.quota.limit.is_monthly and wait > 0:
                details = {"resetAt": format_reset(allowance.reset)}
                raise ApiError("QUOTA_EXCEEDED", details=details, retry_after=wait)
            raise ApiError("RATE_LIMIT_EXCEEDED", retry_after=wait)

    def report(self, route: str, observes: bool) -> None:
        event = "ratelimit.observed" if observes else "ratelimit.refusals"
        self._telemetry.count(event, route=route)

    async def warn_once(
        self, counter: str, window: int, subject: Subject, limit: str, route: str, code: str
    ) -> bool:
        """Log that a caller is over a limit, once per window. Returns False if the store is down.

        The warning is counted in the store, so that only one worker logs it.
        """
        counts = await self.meter.add([(counter, 1, lifetime(window))])
        if counts == [1]:
            logger.warning(
                "Caller %s is over the limit of %s on %s. See %s",
                subject.name.strip(":"),
                limit,
                route,
                BUILT_IN[code].runbook,
            )
        return counts is not None

    def in_outage(self, observes: bool) -> None:
        """Raise `Outage` if requests are to be refused while the store is down."""
        if self._refuse_in_outage and not observes:
            raise Outage("the rate-limit store is down")

    def _can_trust_refusal(self, account: Account, now: float) -> bool:
        """Whether a recent refusal still holds. A cost that is settled lower can end one early."""
        return (
            account.is_refused(now)
            and now < account.refused_at + _MEMORY_SECONDS
            and self._refunded_at < account.refused_at
            # A costly request always asks the store, as another worker may have made a refund.
            and max(account.costs) == 1
        )

    def _counters(self, account: Account, now: float) -> Counters:
        slots = []
        for algorithm, limit in account.algorithms:
            slots.append(algorithm.slots(limit, now))
        if slots != account.counters.slots:
            hit = [
                (account.counter(q, slot), 0 if position else cost, lifetime(q.limit.window))
                for q, cost, own in zip(account.quotas, account.costs, slots, strict=True)
                for position, slot in enumerate(own)
            ]
            read = [(name, 0, life) for name, _, life in hit]
            windows = tuple(_window(quota, now)[1] for quota in account.quotas)
            account.counters = Counters(slots, hit, read, windows)
        return account.counters

    def _judge(
        self,
        account: Account,
        slots: list[Sequence[int]],
        now: float,
        counts: list[int],
        is_counted: bool = False,
    ) -> Allowance:
        """Judge one request. `is_counted` says whether `counts` include its cost."""
        least, latest, nearest, left, start = sys.maxsize, 0.0, 0, 0, 0
        for position, (algorithm, limit) in enumerate(account.algorithms):
            end = start + len(slots[position])
            own, start = counts[start:end], end
            own[0] += 0 if is_counted else account.costs[position]
            remaining, reset = algorithm.judge(limit, now, own)
            rank = -1 if remaining < 0 else remaining
            # If several limits refuse, report the one that resets last, so that a retry at that
            # time succeeds.
            if rank < least or (rank == least and reset > latest):
                least, latest, nearest, left = rank, reset, position, remaining
        if left >= 0:
            return Allowance(True, account.quotas[nearest], left, latest, now)
        # Report what really remains: it is too little for this request, but may do for a cheaper
        # one.
        left = max(left + account.costs[nearest], 0)
        return Allowance(False, account.quotas[nearest], left, latest)

    async def _read_until_stable(self, read: list[Change], counts: list[int]) -> list[int]:
        """Read until the counts settle, as other refused requests may be undoing their counts."""
        for _try in range(_MOST_TRIES):
            latest = await self.meter.add(read)
            if latest is None or latest == counts:
                break
            counts = latest
        return counts

    def _find_refusal(self, account: Account, now: float, counts: list[int]) -> Allowance | None:
        """Find a refusal in counters that were only read. If all are 0, remember that."""
        if not any(counts) and all(quota.limit.requests for quota in account.quotas):
            account.untouched_at = now
            return None
        account.untouched_at = -math.inf
        slots = self._counters(account, now).slots
        allowance = self._judge(account, slots, now, counts)
        return None if allowance.allowed else allowance

    async def _refuse(
        self, account: Account, allowance: Allowance, route: str, now: float
    ) -> Allowance:
        """Remember the refusal on the account, and log it once per window."""
        account.refusal, account.refused_at = allowance, now
        quota, limit = allowance.quota, allowance.quota.limit
        counter = account.counter(quota, f"warned:{_window(quota, now)[0]}")
        if counter != account.warned:
            told = f"{limit}, which only observes," if account.observes else str(limit)
            code = "QUOTA_EXCEEDED" if limit.is_monthly else "RATE_LIMIT_EXCEEDED"
            if await self.warn_once(counter, limit.window, account.subject, told, route, code):
                account.warned = counter
        return allowance


def _window(quota: Quota, now: float) -> tuple[int, int]:
    """The number of the present window, and its length."""
    if not quota.limit.is_monthly:
        return int(now // quota.limit.window), quota.limit.window
    [month] = CALENDAR_MONTH.slots(quota.limit, now)
    start, end = (CALENDAR_MONTH.start_of(quota.limit, each) for each in (month, month + 1))
    return month, end - start
