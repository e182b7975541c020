"""Charges: what a request has spent of a limit, kept so that its true cost can be settled."""

from surefoot.ratelimit.accounts import Account, Quota, lifetime
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.meter import Change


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
