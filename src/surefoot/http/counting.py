"""Rate limits for HTTP: which account a request is counted in, and the headers that say so."""

import math
import time
from functools import lru_cache

from surefoot.core.caller import Caller
from surefoot.core.keyring import Keyring
from surefoot.core.limits import Limits
from surefoot.core.logs import logger
from surefoot.core.settings import Settings
from surefoot.http.answers import Answer
from surefoot.http.request import RequestInfo
from surefoot.http.route import RouteInfo
from surefoot.ratelimit.addresses import Origin, find_origin
from surefoot.ratelimit.limiter import (
    Account,
    Allowance,
    Limiter,
    Quota,
    caller_subject,
    make_quotas,
)

UNKNOWN_PATHS = "(unknown path)"


class RequestLimiter:
    """Every request is counted once: as its caller's if it gets that far, else by address."""

    def __init__(
        self, limiter: Limiter, keyring: Keyring, settings: Settings, request: RequestInfo
    ) -> None:
        self._limiter = limiter
        self._keyring = keyring
        self._settings = settings
        self._request = request
        self.is_due = settings.rate_limit_enabled
        self.template = UNKNOWN_PATHS
        self._failures: Account | None = None

    def enter(self, route: RouteInfo) -> None:
        self.template = route.template
        self.is_due = self.is_due and route.policy.rate_limited is not False

    async def refuse_if_guessing(self) -> None:
        """Before authentication: an address that has failed too often gets no further try."""
        if not self.is_due or (origin := self._origin()).shared:
            return
        if failures := self._account(self._by_address("failures", origin), None):
            self._failures = failures
            if refusal := await self._limiter.peek(failures, self.template):
                self._conclude(failures, refusal)

    async def count(self) -> None:
        if not self.is_due:
            return
        self.is_due, caller = False, self._request.caller
        if caller is None:
            # Authentication that answers a wrong credential with None has failed all the same.
            if self._failures and self._request.offers_credentials(or_any_usual=True):
                await self._count_failure()
            self._failures = None
            subject = self._by_address("address", self._origin())
        else:
            subject = caller_subject(self._keyring, caller, self._request.realm)
        if account := self._account(subject, caller):
            # Failures are read again: a right guess must not win a race with the wrong ones.
            allowance = await self._limiter.admit(
                account, self.template, unless_spent=self._failures
            )
            self._conclude(account, allowance)

    async def count_refused(self, answer: Answer) -> None:
        """For a request that never reached its gate."""
        status, code = answer.status, answer.failure and answer.failure.code
        if (
            self._request.route is None
            and b"access-control-request-method" in self._request.headers
        ):
            # A preflight, answered by middleware around a mounted app.
            self.is_due = self._request.method != "OPTIONS" or answer.header(b"allow") is not None
        # Some authentication answers 400 or 404. A body that does not parse never got that far.
        if status in (401, 403, 404) or (status == 400 and code != "MALFORMED_REQUEST"):
            await self._count_failure()
        self._failures = None
        await self.count()

    async def answered(self, answer: Answer) -> None:
        """Called with the final answer, just before it is sent."""

    def close(self) -> None:
        """Called when the request is over, however it ended."""

    async def _count_failure(self) -> None:
        # Apart from the address's count, so that filling that one does not buy free guesses.
        if self._failures:
            await self._limiter.admit(self._failures, self.template)

    def _account(self, subject: str, caller: Caller | None) -> Account | None:
        route, default = self._request.route, self._settings.rate_limit
        is_fixed = not (default.chosen or (route and route.policy.limits.chosen))
        quotas = _fixed_quotas(default, route) if is_fixed else _quotas(default, route, caller)
        return self._limiter.account(subject, quotas) if quotas else None

    def _by_address(self, purpose: str, origin: Origin) -> str:
        return self._keyring.pseudonym(purpose, origin.address, self.template)

    def _origin(self) -> Origin:
        request = self._request
        peer, headers = request.peer(), request.headers
        if not (
            b"x-forwarded-for" in headers or b"forwarded" in headers or b"x-real-ip" in headers
        ):
            return _direct_origin(peer)
        trusted = self._settings.trusted_proxies
        origin = find_origin(peer, request.header(b"x-forwarded-for"), trusted, is_forwarded=True)
        if origin.shared and not self._limiter.has_warned_of_proxy:
            self._limiter.has_warned_of_proxy = True
            logger.warning(
                "Requests are forwarded by a private address, so all anonymous callers share one "
                "limit. Add the proxy to APP_TRUSTED_PROXIES, and have it send X-Forwarded-For."
            )
        return origin

    def _conclude(self, account: Account, allowance: Allowance | None) -> None:
        self.is_due = False
        if allowance is None:
            return
        self._request.reply_headers += (
            (b"x-ratelimit-limit", b"%d" % allowance.quota.limit.requests),
            (b"x-ratelimit-remaining", b"%d" % allowance.remaining),
            (b"x-ratelimit-reset", _timestamp(math.ceil(allowance.reset))),
            (b"ratelimit-policy", _describe(account.quotas)),
        )
        if not allowance.allowed:
            raise self._limiter.refusal(allowance, self.template)


def _quotas(
    default: Limits, route: RouteInfo | None, caller: Caller | None = None
) -> tuple[Quota, ...]:
    quotas = make_quotas("default", default.of(caller))
    if route is not None:
        quotas += make_quotas("route", route.policy.limits.of(caller), str(route))
    return quotas


_fixed_quotas = lru_cache(maxsize=4096)(_quotas)


@lru_cache(maxsize=4096)
def _direct_origin(peer: str) -> Origin:
    return find_origin(peer, None, (), is_forwarded=False)


@lru_cache(maxsize=256)
def _timestamp(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds)).encode()


@lru_cache(maxsize=1024)
def _describe(quotas: tuple[Quota, ...]) -> bytes:
    policies = (f'"{name}";q={limit.requests};w={limit.window}' for name, limit, _ in quotas)
    return ", ".join(policies).encode()
