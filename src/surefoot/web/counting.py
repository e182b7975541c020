"""Rate limits for HTTP: which account a request is counted in, and the headers that say so."""

import inspect
import math
from functools import lru_cache
from typing import Any

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError
from surefoot.core.keyring import Keyring
from surefoot.core.limits import MOST_COST, Limits, format_reset
from surefoot.core.logs import logger
from surefoot.core.settings import Settings
from surefoot.ratelimit.accounts import (
    Account,
    Allowance,
    Quota,
    Subject,
    address_subject,
    caller_subject,
)
from surefoot.ratelimit.addresses import Origin, PeerSource, find_origin
from surefoot.ratelimit.admission import Admission, Checks, is_failure, make_checks
from surefoot.ratelimit.limiter import Limiter
from surefoot.rest.answers import Answer
from surefoot.web.request import RequestInfo, host_of
from surefoot.web.route import RouteInfo

UNKNOWN_PATHS = "(unknown path)"
_FORWARDING = frozenset({b"x-forwarded-for", b"forwarded", b"x-real-ip"})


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
        # The framework's own request, which a cost function is given.
        self.incoming: Any = None
        self._failures: Account | None = None
        self._admission: Admission | None = None

    def enter(self, route: RouteInfo) -> None:
        self.template = route.template
        self.is_due = self.is_due and route.policy.rate_limited is not False

    async def refuse_if_guessing(self) -> None:
        """Before authentication: an address that has failed too often gets no further try."""
        if not self.is_due or (origin := self._origin()).shared:
            return
        checks = self._checks(None)[0]
        if quotas := checks.quotas + checks.failure_quotas:
            subject = address_subject(self._keyring, "failures", origin.address, self.template)
            self._failures = failures = self._limiter.account(subject, quotas, 1, checks.observes)
            if refusal := await self._limiter.peek(failures, self.template):
                self.is_due = failures.observes
                self._conclude(failures, refusal)

    async def count(self, *, at_gate: bool = True) -> None:
        if not self.is_due:
            return
        request, limiter = self._request, self._limiter
        self.is_due, caller, route = False, request.caller, request.route
        if caller is None:
            # Authentication that answers a wrong credential with None has failed all the same.
            if self._failures and request.offers_credentials(or_any_usual=True):
                await self._count_failure()
            self._failures, origin = None, self._origin()
            request.address = "" if origin.shared else origin.address
            subject = address_subject(self._keyring, "address", origin.address, self.template)
        else:
            subject = caller_subject(self._keyring, caller, request.realm)
        all_checks = self._checks(caller)
        if route is not None and (route.policy.limits or route.policy.cost):
            await self._admit(subject, all_checks, route, at_gate)
        elif quotas := all_checks[0].quotas:
            # Most routes have only the service's limits, and nothing to hold or owe.
            account = limiter.account(subject, quotas, 1, all_checks[0].observes)
            # Failures are read again: a right guess must not win a race with the wrong ones.
            guesses = None if account.observes else self._failures
            if allowance := await limiter.admit(account, self.template, unless_spent=guesses):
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
        await self.count(at_gate=False)

    async def answered(self, answer: Answer) -> None:
        """Called with the final answer, just before it is sent."""
        if (admission := self._admission) is not None:
            await admission.end(is_failure(answer.status))
            # A stream is still running.
            if answer.body is not None:
                await admission.release()

    def close(self) -> None:
        """Called when the request is over, however it ended."""
        # It leads back here, and a cycle would leave each request to the garbage collector.
        self.incoming = None
        if self._admission is not None:
            self._admission.abandon()

    async def _admit(
        self, subject: Subject, all_checks: tuple[Checks, ...], route: RouteInfo, at_gate: bool
    ) -> None:
        """A request that never reached its gate does no work: it takes no place, and costs 1."""
        if self._request.caller is None and not self._request.address:
            # Many clients share the address, and one guesser must not lock them all out.
            all_checks = tuple(checks._replace(failure_quotas=()) for checks in all_checks)
        if not at_gate:
            all_checks = tuple(checks._replace(caps=()) for checks in all_checks)
        cost, fault = 1, None
        try:
            cost = await self._cost(route) if at_gate else 1
        except Exception as error:
            # It is counted first, or a request that upsets the function would be free.
            fault = error
        self._admission = admission = Admission(self._limiter, subject, self.template, cost)
        try:
            await admission.enter(all_checks, self._failures)
        finally:
            if verdicts := admission.verdicts:
                nearest = min(
                    (each for _, each in verdicts), key=lambda a: (a.allowed, a.remaining)
                )
                policies = [_describe(a.quotas, a.counters.windows) for a, _ in reversed(verdicts)]
                self._add_headers(nearest, b", ".join(policies))
        if fault is not None:
            raise fault

    async def _cost(self, route: RouteInfo) -> int:
        """A function sees the request before it is validated, which may be too much for it."""
        if not callable(cost := route.policy.cost):
            return cost or 1
        try:
            given: Any = cost(self.incoming)
            whole: int = math.ceil(await given if inspect.isawaitable(given) else given)
            return min(max(whole, 1), MOST_COST)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            logger.info("The cost function of %s raised %s.", route, type(error).__name__)
            message = "The cost of this request cannot be told from it."
            raise ApiError("VALIDATION_FAILED", message) from None

    async def _count_failure(self) -> None:
        # Apart from the address's count, so that filling that one does not buy free guesses.
        if self._failures:
            await self._limiter.admit(self._failures, self.template)

    def _checks(self, caller: Caller | None) -> tuple[Checks, ...]:
        route, default = self._request.route, self._settings.rate_limit
        observes = self._settings.rate_limit_observe
        return _fixed_checks(default, route, observes) or _checks(default, route, observes, caller)

    def _origin(self) -> Origin:
        request = self._request
        if request.headers.keys().isdisjoint(_FORWARDING):
            return _direct_origin(host_of(request.client))
        peer, source = request.peer()
        trusted = self._settings.trusted_proxies
        origin = find_origin(peer, request.header(b"x-forwarded-for"), trusted, True, source)
        is_unlisted = origin.shared or (source is PeerSource.UNKNOWN and not trusted)
        if is_unlisted and not self._limiter.has_warned_of_proxy:
            self._limiter.has_warned_of_proxy = True
            logger.warning(
                "Requests are forwarded by a private address, so all anonymous callers share one "
                "limit. Add the proxy to APP_TRUSTED_PROXIES, and have it send X-Forwarded-For."
            )
        return origin

    def _conclude(self, account: Account, allowance: Allowance) -> None:
        if not account.observes:
            self._add_headers(allowance, _describe(account.quotas, account.counters.windows))
        if not allowance.allowed:
            self._limiter.enforce(account, allowance, self.template)

    def _add_headers(self, allowance: Allowance, policy: bytes) -> None:
        self._request.reply_headers += (
            (b"x-ratelimit-limit", b"%d" % allowance.quota.limit.requests),
            (b"x-ratelimit-remaining", b"%d" % allowance.remaining),
            (b"x-ratelimit-reset", _timestamp(math.ceil(allowance.reset))),
            (b"ratelimit-policy", policy),
        )


def _checks(
    default: Limits, route: RouteInfo | None, observes: bool, caller: Caller | None
) -> tuple[Checks, ...]:
    rules = route.policy.limits if route else ()
    return make_checks(default.of(caller), rules, str(route) if rules else "", caller, observes)


@lru_cache(maxsize=4096)
def _fixed_checks(default: Limits, route: RouteInfo | None, observes: bool) -> tuple[Checks, ...]:
    """Empty where the limits depend on the caller."""
    if default.chosen or (route and any(rule.limits.chosen for rule in route.policy.limits)):
        return ()
    return _checks(default, route, observes, None)


@lru_cache(maxsize=4096)
def _direct_origin(peer: str) -> Origin:
    return find_origin(peer, None, (), is_forwarded=False)


@lru_cache(maxsize=256)
def _timestamp(seconds: int) -> bytes:
    return format_reset(seconds).encode()


@lru_cache(maxsize=1024)
def _describe(quotas: tuple[Quota, ...], windows: tuple[int, ...]) -> bytes:
    policies = (
        f'"{q.name}";q={q.limit.requests};w={w}' for q, w in zip(quotas, windows, strict=True)
    )
    return ", ".join(policies).encode()
