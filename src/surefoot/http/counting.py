"""Rate limits for HTTP: which account a request is counted in, and the headers that say so."""

import math
import time
from functools import lru_cache
from typing import TYPE_CHECKING

from fastapi.security.api_key import APIKeyBase
from starlette.requests import HTTPConnection

from surefoot.core.caller import Caller
from surefoot.fastapi.compat import security_schemes, walk
from surefoot.ratelimit.addresses import Origin, find_origin
from surefoot.ratelimit.limiter import Account, Allowance, Quota, caller_subject, make_quotas

if TYPE_CHECKING:
    from surefoot.http.exchange import Exchange

UNKNOWN_PATHS = "(unknown path)"

_CREDENTIAL_HEADERS = frozenset({b"authorization", b"x-api-key"})


class Counting:
    """Every request is counted once: as its caller's if it gets that far, else by address."""

    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        self.is_due = False
        self.template = UNKNOWN_PATHS
        self._failures: Account | None = None

    async def refuse_if_guessing(self) -> None:
        """Before authentication: an address that has failed too often gets no further try."""
        origin = self._origin()
        if origin.shared:
            return
        if failures := self._account(self._by_address("failures", origin), None):
            self._failures = failures
            if refusal := await self._exchange.runtime.limiter.peek(failures, self.template):
                self._conclude(failures, refusal)

    async def count(self, caller: Caller | None, realm: str = "") -> None:
        if not self.is_due:
            return
        self.is_due, runtime = False, self._exchange.runtime
        if caller is None:
            # Authentication that answers a wrong credential with None has failed all the same.
            if self._failures and self._offers_credentials():
                await self._count_failure()
            self._failures = None
            subject = self._by_address("address", self._origin())
        else:
            subject = caller_subject(runtime.keyring, caller, realm)
        if account := self._account(subject, caller):
            # Failures are read again: a right guess must not win a race with the wrong ones.
            allowance = await runtime.limiter.admit(
                account, self.template, unless_spent=self._failures
            )
            self._conclude(account, allowance)

    async def count_refused(self, status: int, code: str | None) -> None:
        """For a request that never reached its gate."""
        # Some authentication answers 400 or 404. A body that does not parse never got that far.
        if status in (401, 403, 404) or (status == 400 and code != "MALFORMED_REQUEST"):
            await self._count_failure()
        self._failures = None
        await self.count(None)

    async def _count_failure(self) -> None:
        # Apart from the address's count, so that filling that one does not buy free guesses.
        if self._failures:
            await self._exchange.runtime.limiter.admit(self._failures, self.template)

    def _offers_credentials(self) -> bool:
        exchange = self._exchange
        if not _CREDENTIAL_HEADERS.isdisjoint(exchange.visit.headers):
            return True
        assert exchange.plan and exchange.plan.wiring
        request = HTTPConnection(exchange.scope)
        places = {"header": "headers", "query": "query_params", "cookie": "cookies"}
        schemes = security_schemes(walk(exchange.plan.wiring.authenticators))
        keys = [scheme.model for scheme in schemes if isinstance(scheme, APIKeyBase)]
        return any(key.name in getattr(request, places[key.in_.value]) for key in keys)

    def _account(self, subject: str, caller: Caller | None) -> Account | None:
        plan, runtime = self._exchange.plan, self._exchange.runtime
        if plan is None or (quotas := plan.fixed_quotas) is None:
            default = runtime.settings.rate_limit
            quotas = make_quotas("default", default.of(caller))
            if plan is not None:
                quotas += make_quotas("route", plan.policy.limits.of(caller), plan.span)
                if not (default.chosen or plan.policy.limits.chosen):
                    plan.fixed_quotas = quotas
        return runtime.limiter.account(subject, quotas) if quotas else None

    def _by_address(self, purpose: str, origin: Origin) -> str:
        return self._exchange.runtime.keyring.pseudonym(purpose, origin.address, self.template)

    def _origin(self) -> Origin:
        visit = self._exchange.visit
        peer, headers = visit.peer(self._exchange.scope), visit.headers
        if not (
            b"x-forwarded-for" in headers or b"forwarded" in headers or b"x-real-ip" in headers
        ):
            return _direct_origin(peer)
        trusted = self._exchange.runtime.settings.trusted_proxies
        origin = find_origin(peer, visit.header(b"x-forwarded-for"), trusted, is_forwarded=True)
        if origin.shared:
            self._exchange.site.warn_once(
                "Requests are forwarded by a private address, so all anonymous callers share one "
                "limit. Add the proxy to APP_TRUSTED_PROXIES, and have it send X-Forwarded-For."
            )
        return origin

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
            raise self._exchange.runtime.limiter.refusal(allowance, self.template)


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
