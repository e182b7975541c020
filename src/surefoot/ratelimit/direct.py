"""Rate limits outside HTTP: what is behind `Surefoot.hit` and `Surefoot.limit_failures`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from surefoot.core.caller import Caller, realm_of
from surefoot.core.errors import Registry
from surefoot.core.keyring import Keyring
from surefoot.core.limits import Written, parse_cost, parse_limits
from surefoot.core.settings import Settings
from surefoot.db.faults import explain
from surefoot.ratelimit.accounts import FAILURES, Quota, caller_subject, direct_span, plain_quotas
from surefoot.ratelimit.admission import Admission, Checks, is_failure
from surefoot.ratelimit.limiter import Limiter


@dataclass(frozen=True)
class RateLimitStatus:
    """The result of `Surefoot.hit`. It is true in an `if` when the hit was allowed.

    Attributes:
        allowed: Whether the hit was within its limits.
        remaining: How much of the limit is left. `None` if nothing was counted, because rate
            limits are off or their store is down.
        retry_after: For a refused hit, the seconds until there is room again.
    """

    allowed: bool
    remaining: int | None = None
    retry_after: float = 0

    def __bool__(self) -> bool:
        return self.allowed


class DirectLimit:
    """One caller's limits under a name that the app has chosen, such as "exports"."""

    def __init__(
        self,
        limiter: Limiter,
        keyring: Keyring,
        settings: Settings,
        principal: Caller | str,
        name: str,
        limits: Written,
    ) -> None:
        caller = principal if isinstance(principal, Caller) else Caller(principal)
        parsed = parse_limits(limits)
        self._limiter = limiter
        self._subject = caller_subject(keyring, caller, realm_of(caller))
        self._name = repr(name)
        self._span = direct_span(keyring, name)
        self._limits = parsed if settings.rate_limit_enabled else ()
        self._observes = settings.rate_limit_observe

    async def hit(self, cost: int) -> RateLimitStatus:
        limiter, cost = self._limiter, parse_cost(cost)
        if not self._limits:
            return RateLimitStatus(True)
        account = limiter.account(self._subject, self._quotas(""), (cost,), self._observes)
        limiter.check_cost(account)
        if (allowance := await limiter.admit(account, self._name)) is None:
            return RateLimitStatus(True)
        if allowance.allowed or self._observes:
            return RateLimitStatus(True, allowance.remaining)
        wait = max(allowance.reset - limiter.clock.now(), 0)
        return RateLimitStatus(False, allowance.remaining, wait)

    @asynccontextmanager
    async def attempt(self, errors: Registry) -> AsyncIterator[None]:
        """Run a block under the limits, and count it only if it fails as a 4xx would."""
        admission = Admission(self._limiter, self._subject, self._name, costs=())
        await admission.enter([Checks(self._observes, failure_quotas=self._quotas(FAILURES))])
        try:
            yield
        except Exception as error:
            await admission.end(is_failure(_status_of(error, errors)))
            raise
        finally:
            admission.abandon()

    def _quotas(self, suffix: str) -> tuple[Quota, ...]:
        return plain_quotas("direct", self._limits, self._span + suffix)


def _status_of(error: Exception, errors: Registry) -> int:
    """The HTTP status that an exception stands for.

    One without a status counts as 400, because it may be how the app rejects a wrong password.
    """
    entry = errors.entry(known) if (known := explain(error)) else None
    status = entry.status if entry else getattr(error, "status_code", None)
    return status if isinstance(status, int) else 400
