"""Rate limits for HTTP: which account a request is counted in, and the headers that say so."""

import asyncio
import inspect
import math
from functools import lru_cache
from typing import Any

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError
from surefoot.core.keyring import Keyring
from surefoot.core.limits import MOST_COST, Cost, Limits, Rule, format_reset, parse_limits
from surefoot.core.logs import logger
from surefoot.core.settings import Settings
from surefoot.ratelimit.accounts import (
    Account,
    Allowance,
    Costs,
    Quota,
    Subject,
    address_subject,
    caller_subject,
    plain_quotas,
)
from surefoot.ratelimit.addresses import Origin, PeerSource, find_origin
from surefoot.ratelimit.admission import Admission, Checks, is_failure, make_checks
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.meter import Counts
from surefoot.rest.answers import Answer
from surefoot.web.policy import Policy
from surefoot.web.request import RequestInfo, host_of
from surefoot.web.routes import RouteInfo

UNKNOWN_PATHS = "(unknown path)"
_FORWARDING = frozenset({b"x-forwarded-for", b"forwarded", b"x-real-ip"})
# The limit on failed authentications where every limit of anonymous callers is 0. Counting them
# against 0 would refuse each request before authentication, and so shut out every caller.
_GUESSES_WITHOUT_LIMIT = plain_quotas("default", parse_limits("600/minute"))


class RequestLimiter:
    """Applies the rate limits to one request.

    A request is counted once: against its caller if it is authenticated, and otherwise against its
    IP address.
    """

    def __init__(
        self, limiter: Limiter, keyring: Keyring, settings: Settings, request: RequestInfo
    ) -> None:
        self._limiter = limiter
        self._keyring = keyring
        self._settings = settings
        self._request = request
        # Whether the request has yet to be counted.
        self.is_due = settings.rate_limit_enabled
        self.template = UNKNOWN_PATHS
        self._location = ""
        # FastAPI's `Request`, which is passed to cost functions.
        self.incoming: Any = None
        # The account that counts the failed authentications of the request's address.
        self._failures: Account | None = None
        self._admission: Admission | None = None
        # Whether the request is replayed or refused because of its idempotency key. Such a request
        # costs 1.
        self.skips_handler = False
        # The cost that the handler has reported, if any.
        self._true_cost: int | None = None
        self._loop = asyncio.get_running_loop()
        self._is_closed = False

    def enter(self, route: RouteInfo, location: str) -> None:
        """Note the request's route. `location` tells apart apps that have the same paths."""
        self._location = location
        self.template = route.template
        self.is_due = self.is_due and route.policy.rate_limited is not False

    async def refuse_if_guessing(self) -> None:
        """Refuse the request if its address has had too many failed authentications."""
        if not self.is_due or (origin := self._origin()).shared:
            return
        checks = self._checks(None)[0]
        if quotas := checks.quotas + checks.failure_quotas:
            quotas = _without_zeros(quotas)
            subject = address_subject(self._keyring, "failures", origin.address, self.template)
            self._failures = failures = self._limiter.account(subject, quotas, (), checks.observes)
            if refusal := await self._limiter.peek(failures, self.template):
                self.is_due = failures.observes
                self._enforce(failures, refusal)

    async def count(self, *, at_gate: bool = True) -> None:
        """Count the request, unless that is done already, and raise if a limit refuses it.

        `at_gate` is false for a request that was answered before it reached the identity gate.
        """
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
            # Most routes have only the service's default limits. They need no `Admission`, because
            # there is no slot to release and no cost to settle.
            account = limiter.account(subject, quotas, (), all_checks[0].observes)
            # Check the address's failures again. Otherwise a correct guess, sent in a burst of
            # wrong ones, could pass before they are counted.
            guesses = None if account.observes else self._failures
            if allowance := await limiter.admit(account, self.template, unless_spent=guesses):
                self._enforce(account, allowance)

    async def count_refused(self, answer: Answer) -> None:
        """Count a request that was answered before it reached the identity gate."""
        status, code = answer.status, answer.failure and answer.failure.code
        if (
            self._request.route is None
            and b"access-control-request-method" in self._request.headers
        ):
            # Do not count a CORS preflight that the middleware around a mounted app has answered.
            self.is_due = self._request.method != "OPTIONS" or answer.header(b"allow") is not None
        # Some apps answer a bad credential with 400 or 404, so those count as failed
        # authentications too. A malformed body does not: it is refused before authentication.
        if status in (401, 403, 404) or (status == 400 and code != "MALFORMED_REQUEST"):
            await self._count_failure()
        self._failures = None
        await self.count(at_gate=False)

    async def answered(self, answer: Answer) -> None:
        """Settle the request's cost and note whether it failed, just before the answer is sent."""
        if (admission := self._admission) is None:
            return
        route, code = self._request.route, answer.failure and answer.failure.code
        assert route is not None
        changed = admission.settle(1, range(len(route.policy.costs))) if self.skips_handler else []
        if changed := changed + self._send_true_cost():
            await asyncio.gather(*changed)
            await admission.read_verdicts_again()
            self._add_headers_of(admission)
        # A client whose key is refused sends the request again without it. That is no failed login.
        await admission.end(is_failure(answer.status) and code != "IDEMPOTENCY_SCOPE_MISSING")
        if answer.body is not None:
            await admission.mark_answered()

    async def stream_ends(self) -> None:
        """Settle the cost of a streamed response, just before its last message is sent."""
        if self._admission is not None:
            await asyncio.gather(*self._send_true_cost())
            await self._admission.mark_answered()

    def report_cost(self, cost: int) -> None:
        """Note the request's true cost. Any thread may call this."""
        self._true_cost = cost
        # A stream whose client has hung up may run its `finally` after the request is over.
        if self._is_closed and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._send_true_cost)

    def close(self) -> None:
        """Send any unsettled cost and release what the request holds, however it has ended."""
        # `incoming` refers back to this object. Break the cycle, so that the request's memory is
        # freed without waiting for the garbage collector.
        self.incoming, self._is_closed = None, True
        if self._admission is not None:
            self._send_true_cost()
            self._admission.abandon()

    def _send_true_cost(self) -> list[Counts]:
        route, cost = self._request.route, self._true_cost
        if cost is None or route is None or self._admission is None or self.skips_handler:
            return []
        return self._admission.settle(cost, _settled_costs(route.policy))

    async def _admit(
        self, subject: Subject, all_checks: tuple[Checks, ...], route: RouteInfo, at_gate: bool
    ) -> None:
        """Count a request to a route that has its own limits or cost.

        A request that never reached the identity gate does no work, so it takes no concurrency slot
        and costs 1.
        """
        if self._request.caller is None and not self._request.address:
            # Many clients share the address, and one guesser must not lock them all out.
            all_checks = tuple(checks._replace(failure_quotas=()) for checks in all_checks)
        if not at_gate:
            all_checks = tuple(checks._replace(caps=()) for checks in all_checks)
        costs: Costs = ()
        fault = None
        try:
            costs = await self._costs(route) if at_gate else ()
        except Exception as error:
            # Count the request before raising. Otherwise a request that makes the cost function
            # fail would be free.
            fault = error
        self._admission = admission = Admission(self._limiter, subject, self.template, costs)
        try:
            await admission.enter(all_checks, self._failures)
        finally:
            self._add_headers_of(admission)
        if fault is not None:
            raise fault

    async def _costs(self, route: RouteInfo) -> Costs:
        return tuple([await self._cost(cost, route) for cost in route.policy.costs])

    async def _cost(self, cost: Cost | None, route: RouteInfo) -> int:
        """Return the request's cost, calling the route's cost function if it has one.

        The function sees the request before validation, so bad input may make it raise.
        """
        if not callable(cost):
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
        # Failures have their own account. If they shared the address's, a client could use that one
        # up and then guess without being counted.
        if self._failures:
            await self._limiter.admit(self._failures, self.template)

    def _checks(self, caller: Caller | None) -> tuple[Checks, ...]:
        route, location = self._request.route, self._location
        default, observes = self._settings.rate_limit, self._settings.rate_limit_observe
        rules, span = route.policy.limits if route else (), ""
        if rules:
            span = f"{route} at {location}" if location else str(route)
        fixed = _fixed_checks(default, rules, span, observes)
        return fixed or make_checks(default.of(caller), rules, span, caller, observes)

    def _origin(self) -> Origin:
        """Return the client's address, looking behind any trusted proxies."""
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

    def _enforce(self, account: Account, allowance: Allowance) -> None:
        """Add the rate-limit headers, and raise if the allowance is a refusal."""
        if not account.observes:
            self._add_headers(allowance, _policy_header(account.quotas, account.counters.windows))
        if not allowance.allowed:
            self._limiter.enforce(account, allowance, self.template)

    def _add_headers_of(self, admission: Admission) -> None:
        """Set the headers from what the limits have said, in place of any set earlier."""
        if verdicts := admission.verdicts:
            headers = self._request.reply_headers
            headers[:] = [header for header in headers if b"ratelimit-" not in header[0]]
            nearest = min((each for _, each in verdicts), key=lambda a: (a.allowed, a.remaining))
            policies = [_policy_header(a.quotas, a.counters.windows) for a, _ in reversed(verdicts)]
            self._add_headers(nearest, b", ".join(policies))

    def _add_headers(self, allowance: Allowance, policy: bytes) -> None:
        self._request.reply_headers += (
            (b"x-ratelimit-limit", b"%d" % allowance.quota.limit.requests),
            (b"x-ratelimit-remaining", b"%d" % allowance.remaining),
            (b"x-ratelimit-reset", _timestamp(math.ceil(allowance.reset))),
            (b"ratelimit-policy", policy),
        )


def _settled_costs(policy: Policy) -> list[int]:
    """The positions in `policy.costs` of the costs that `RequestCost.settle` replaces."""
    own = [index for index, rule in enumerate(policy.limits, 1) if rule.cost is not None]
    # A limit that only observes must not change what the enforced ones count.
    is_enforced = any(not policy.limits[index - 1].observes for index in own)
    return own if is_enforced else [0, *own]


@lru_cache(maxsize=4096)
def _without_zeros(quotas: tuple[Quota, ...]) -> tuple[Quota, ...]:
    return tuple(quota for quota in quotas if quota.limit.requests) or _GUESSES_WITHOUT_LIMIT


@lru_cache(maxsize=4096)
def _fixed_checks(
    default: Limits, rules: tuple[Rule, ...], span: str, observes: bool
) -> tuple[Checks, ...]:
    """Return the checks that every caller shares, or () if the limits depend on the caller."""
    if default.chosen or any(rule.limits.chosen for rule in rules):
        return ()
    return make_checks(default.of(None), rules, span, None, observes)


@lru_cache(maxsize=4096)
def _direct_origin(peer: str) -> Origin:
    return find_origin(peer, None, (), is_forwarded=False)


@lru_cache(maxsize=256)
def _timestamp(seconds: int) -> bytes:
    return format_reset(seconds).encode()


@lru_cache(maxsize=1024)
def _policy_header(quotas: tuple[Quota, ...], windows: tuple[int, ...]) -> bytes:
    """Return the value of the RateLimit-Policy header."""
    policies = (
        f'"{q.name}";q={q.limit.requests};w={w}' for q, w in zip(quotas, windows, strict=True)
    )
    return ", ".join(policies).encode()
