"""The options of a route. A router or an app can set them for all of its routes."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar

from fastapi import Depends
from starlette.requests import HTTPConnection, Request

from surefoot.core.errors import ApiError, ConfigurationError, ErrorCode
from surefoot.core.limits import Cost, Limits, LimitSource, Rule, parse_cost, parse_shared_name
from surefoot.core.quantities import Duration, parse_duration, parse_size
from surefoot.core.settings import parse_ttl
from surefoot.idempotency.keys import check_use_case
from surefoot.rest.deprecation import Deprecation

_KEY_OPTIONS = ("use_case", "ttl", "guests", "outside_effects", "rerun_safe")


@dataclass(frozen=True, eq=False)
class Policy:
    """A route's parsed options. None means that an option is inherited from the router or app."""

    key: str | None = None
    use_case: str | None = None
    ttl: float | None = None
    guests: bool | None = None
    outside_effects: bool | None = None
    rerun_safe: bool | None = None
    commit_on_success: bool | None = None
    isolation: str | None = None
    envelope: bool | None = None
    deprecated: Deprecation | None = None
    max_body_size: int | None = None
    rate_limited: bool | None = None
    cache: float | None = None
    if_match: str | None = None
    # What a request spends of each limit that has no cost of its own.
    cost: Cost | None = None
    limits: tuple[Rule, ...] = ()
    errors: tuple[str | ErrorCode, ...] = ()
    waive: frozenset[str] = frozenset()

    def refined_by(self, inner: "Policy") -> "Policy":
        """Merge in the policy of an inner router or route, whose options win."""
        stated = {f.name: v for f in fields(inner) if (v := getattr(inner, f.name)) is not None}
        stated |= {"limits": self.limits + inner.limits, "waive": self.waive | inner.waive}
        stated["errors"] = self.errors + inner.errors
        return replace(self, **stated)

    @property
    def costs(self) -> tuple[Cost | None, ...]:
        """The general cost, and then the cost of each rule in `limits`."""
        return self.cost, *(rule.cost for rule in self.limits)

    def with_a_cost(self, own: "Policy") -> "Policy":
        """Return the policy for a handler that takes `RequestCost`.

        The handler's cost is settled against the limits that have a cost. So if no `cost=` was
        given, the limits get a cost of 1. Where the route's `own` policy has limits, only those do,
        and the limits of its routers go on counting requests.
        """
        enforced = [rule for rule in self.limits if not rule.observes]
        if self.cost is not None or any(rule.cost is not None for rule in enforced):
            return self
        counting = [rule for rule in self.limits if rule.counts_requests and rule.cost is None]
        has_own = any(rule in own.limits and not rule.observes for rule in counting)
        costed = [rule for rule in counting if rule in own.limits or not has_own]
        rules = [replace(rule, cost=1) if rule in costed else rule for rule in self.limits]
        return replace(self, cost=1, limits=tuple(rules))

    def needing_envelope(self) -> str | None:
        """Return the name of an option that is set and does nothing with `envelope=False`."""
        if self.if_match == "required":
            return "if_match"
        if self.envelope:
            return "envelope"
        return None if self.cache is None else "cache"

    def needing_key(self) -> str | None:
        """Return the name of an option that is set and applies only to a route that takes keys."""
        if self.key in ("optional", "required"):
            return "key"
        return next((name for name in _KEY_OPTIONS if getattr(self, name)), None)


T = TypeVar("T")

_LEVELS = ("READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE")


@dataclass(frozen=True, eq=False)
class PolicyMarker:
    """The dependency that `policy()` returns. It only carries the `Policy` to the route."""

    policy: Policy

    async def __call__(self, connection: HTTPConnection) -> None:
        # Surefoot removes each marker from a route as it reads it. So a marker that runs was never
        # read, and its options would be ignored.
        if connection.scope["type"] == "http":
            raise ConfigurationError(
                "policy() has no effect here. List it in the `dependencies` of a route, router "
                "or app, and call surefoot.install(app)."
            )


def policy(
    *,
    key: Literal["optional", "required", "ignored"] | None = None,
    use_case: str | None = None,
    ttl: Duration | None = None,
    guests: bool | None = None,
    outside_effects: bool | None = None,
    rerun_safe: bool | None = None,
    commit_on_success: bool | None = None,
    isolation: str | None = None,
    envelope: bool | None = None,
    deprecated: Deprecation | None = None,
    max_body_size: str | int | None = None,
    limits: LimitSource | None = None,
    concurrency: int | None = None,
    shared: str | None = None,
    failures_only: bool = False,
    observe: bool = False,
    cost: int | Callable[[Request], int | Awaitable[int]] | None = None,
    rate_limited: bool | None = None,
    cache: Duration | None = None,
    if_match: Literal["optional", "required"] | None = None,
    errors: str | ErrorCode | Iterable[str | ErrorCode] = (),
    waive: str | Iterable[str] = (),
) -> Any:
    """Set options for a route, or for all the routes of a router or an app.

    List the result in `dependencies=[...]`. Where several policies apply to a route, the innermost
    value of each option wins, except that limits, `errors` and `waive` add up. An option that is
    left out keeps the value of the router or the app.

    Args:
        key: Whether `Idempotency-Key` is `"optional"`, `"required"` or `"ignored"`. By default
            it is optional on POST and PATCH, and ignored on other methods.
        use_case: The name that scopes the route's keys, in place of its method and path.
        ttl: How long the route's keys are remembered, in place of `APP_IDEMPOTENCY_TTL`.
        guests: Whether anonymous callers may send keys too, as for a sign-up. Their keys need 22
            characters or more.
        outside_effects: Whether the handler does anything that a rollback cannot undo, such as
            charging a card. If it does, a retry after a crash does not run it again.
        rerun_safe: Whether a retry may run the handler again after a failure or a crash, provided
            that it had not committed.
        commit_on_success: Whether Surefoot commits the session, together with the stored
            response, when the handler succeeds.
        isolation: The isolation level of Surefoot's sessions: `"READ COMMITTED"`,
            `"REPEATABLE READ"` or `"SERIALIZABLE"`.
        envelope: `False` leaves the route's responses unwrapped, for a route whose format another
            standard fixes.
        deprecated: When the route was deprecated and when it ends. Every response then says so.
        max_body_size: The largest request body, such as `"100MiB"`, in place of
            `APP_MAX_BODY_SIZE`.
        limits: Rate limits for each route, on top of the service's, such as `"10/second"`. Or a
            function that chooses them from the `Caller`, which is `None` if anonymous.
        concurrency: How many requests each caller may have running at once.
        shared: A name under which several routes share the counts of this call's `limits` and
            `concurrency`.
        failures_only: Whether this call's `limits` count only the requests that get a 4xx.
        observe: Whether this call's `limits` and `concurrency` are only counted and logged, and
            refuse no request.
        cost: What a request spends of this call's `limits`, or of every limit if this call sets
            none. It is a number, or a function of the `Request`.
        rate_limited: `False` exempts the route from every limit.
        cache: How long a client may reuse a successful response, such as `"60s"`.
        if_match: `"required"` answers 428 to a write that has no `If-Match` header.
        errors: The error codes that the handler raises, for the OpenAPI document.
        waive: The rules of `surefoot check` that the route may break.

    Returns:
        A FastAPI dependency.

    Raises:
        ConfigurationError: If a value is not valid, or needs another option that is missing.
    """
    if key not in (None, "optional", "required", "ignored"):
        raise ConfigurationError(f"policy(key={key!r}): choose optional, required or ignored.")
    if not isinstance(guests, bool | None):
        raise ConfigurationError(f"policy(guests={guests!r}): choose True or False.")
    if if_match not in (None, "optional", "required"):
        raise ConfigurationError(f"policy(if_match={if_match!r}): choose optional or required.")
    if not isinstance(deprecated, Deprecation | None):
        raise ConfigurationError('Write policy(deprecated=Deprecation("2027-01-31", sunset=...)).')
    cost = cost if callable(cost) else _parsed("cost", cost, parse_cost)
    rule = Rule(
        _parsed("limits", limits, Limits.parse) or Limits(),
        concurrency=_parsed("concurrency", concurrency, parse_cost),
        shared=_parsed("shared", shared, parse_shared_name) or "",
        failures_only=failures_only,
        observes=observe,
        cost=None if limits is None else cost,
    )
    if failures_only and limits is None:
        raise ConfigurationError("policy(failures_only=True) needs limits= in the same call.")
    has_rule = limits is not None or concurrency is not None
    if (shared or observe) and not has_rule:
        option = "shared" if shared else "observe"
        raise ConfigurationError(
            f"policy({option}=) needs limits= or concurrency= in the same call."
        )
    return Depends(
        PolicyMarker(
            Policy(
                key=key,
                use_case=_parsed("use_case", use_case, check_use_case),
                ttl=_parsed("ttl", ttl, parse_ttl),
                guests=guests,
                outside_effects=outside_effects,
                rerun_safe=rerun_safe,
                commit_on_success=commit_on_success,
                isolation=_parsed("isolation", isolation, _parse_isolation),
                envelope=envelope,
                deprecated=deprecated,
                max_body_size=_parsed("max_body_size", max_body_size, parse_size),
                rate_limited=rate_limited,
                cache=_parsed("cache", cache, parse_duration),
                if_match=if_match,
                cost=cost if limits is None else None,
                limits=(rule,) if has_rule else (),
                errors=(errors,) if isinstance(errors, str | ErrorCode) else tuple(errors),
                waive=frozenset([waive] if isinstance(waive, str) else waive),
            )
        )
    )


def _parse_isolation(level: str) -> str:
    if (name := " ".join(str(level).replace("_", " ").upper().split())) not in _LEVELS:
        raise ValueError(f"choose one of {', '.join(_LEVELS)}")
    return name


def _parsed(name: str, value: Any, parse: Callable[[Any], T]) -> T | None:
    try:
        return None if value is None else parse(value)
    except (ValueError, ApiError) as error:
        reason = error.message if isinstance(error, ApiError) else f"{error}."
        raise ConfigurationError(f"policy({name}={value!r}): {reason}") from None
