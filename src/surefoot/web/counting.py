"""Rate limits for HTTP: which account a request is counted in, and the headers that say so."""

import math
import time
from functools import lru_cache
from typing import TYPE_CHECKING

from surefoot.caller import Caller
from surefoot.ratelimit.addresses import Origin, find_origin
from surefoot.ratelimit.limiter import Account, Allowance, Quota, caller_subject, make_quotas

if TYPE_CHECKING:
    from surefoot.web.exchange import Exchange

UNKNOWN_PATHS = "(unknown path)"


class Counting:
    """Every request is counted once: as its caller's if it gets that far, else by address."""

    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        self._runtime = exchange.runtime
        self._limiter = exchange.runtime.limiter
        self.is_due = exchange.runtime.settings.rate_limit_enabled
        self.template = UNKNOWN_PATHS
        self._failures: Account | None = None

    async def refuse_if_guessing(self) -> None:
        """Before authentication: an address that has failed too often gets no further try."""
        origin = self._origin()
        if origin.shared:
            self._exchange.site.warn_once(
                "X-Forwarded-For arrives from a private address that is not trusted, so all "
                "anonymous callers share one limit. Add the proxy to APP_TRUSTED_PROXIES."
            )
        elif failures := self._account(self._by_address("failures", origin), None):
            self._failures = failures
            allowance = await self._limiter.peek(failures, self.template)
            if allowance is not None and not allowance.allowed:
                self._conclude(failures, allowance)

    async def count(self, caller: Caller | None, realm: str = "") -> None:
        self.is_due = False
        if caller is None:
            subject = self._by_address("address", self._origin())
        else:
            subject = caller_subject(self._runtime.keyring, caller, realm)
        if account := self._account(subject, caller):
            # Failures are read again: a right guess must not win a race with the wrong ones.
            allowance = await self._limiter.admit(
                account, self.template, unless_spent=self._failures
            )
            self._conclude(account, allowance)

    async def count_refused(self, status: int) -> None:
        """For a request that never reached its gate."""
        failures, self._failures = self._failures, None
        # Apart from the address's count, so that filling that one does not buy free guesses.
        if failures and status in (401, 403):
            await self._limiter.admit(failures, self.template)
        await self.count(None)

    def _account(self, subject: str, caller: Caller | None) -> Account | None:
        quotas = make_quotas("default", self._runtime.settings.rate_limit.of(caller))
        plan = self._exchange.plan
        if plan is not None and (limits := plan.policy.limits.of(caller)):
            quotas += make_quotas("route", limits, plan.span)
        return Account(subject, quotas) if quotas else None

    def _by_address(self, purpose: str, origin: Origin) -> str:
        return self._runtime.keyring.pseudonym(purpose, origin.address, self.template)

    def _origin(self) -> Origin:
        visit = self._exchange.visit
        return find_origin(
            visit.peer(self._exchange.scope),
            visit.header(b"x-forwarded-for"),
            self._runtime.settings.trusted_proxies,
        )

    def _conclude(self, account: Account, allowance: Allowance | None) -> None:
        self.is_due = False
        if allowance is None:
            return
        self._exchange.visit.reply_headers += (
            (b"x-ratelimit-limit", b"%d" % allowance.quota.limit.requests),
            (b"x-ratelimit-remaining", b"%d" % allowance.remaining),
            (b"x-ratelimit-reset", _timestamp(math.ceil(allowance.reset))),
            (b"ratelimit-policy", _describe(account.quotas)),
        )
        if not allowance.allowed:
            raise self._limiter.refusal(allowance, self.template)


@lru_cache(maxsize=256)
def _timestamp(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds)).encode()


@lru_cache(maxsize=1024)
def _describe(quotas: tuple[Quota, ...]) -> bytes:
    policies = (f'"{name}";q={limit.requests};w={limit.window}' for name, limit, _ in quotas)
    return ", ".join(policies).encode()
