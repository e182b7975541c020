"""Per-route options. They are written as a dependency, so a router or an app can set them too."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from fastapi import Depends
from starlette.requests import HTTPConnection

from surefoot.core.errors import ApiError, ConfigurationError, ErrorCode
from surefoot.core.limits import Limits, LimitSource
from surefoot.core.quantities import Duration, parse_duration
from surefoot.core.settings import parse_ttl
from surefoot.idempotency.keys import check_use_case

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Policy:
    """None leaves an option as an outer router or the app has it."""

    key: str | None = None
    use_case: str | None = None
    ttl: float | None = None
    outside_effects: bool | None = None
    rerun_safe: bool | None = None
    rate_limited: bool | None = None
    cache: float | None = None
    if_match: str | None = None
    limits: Limits = field(default_factory=Limits)
    errors: tuple[str | ErrorCode, ...] = ()
    waive: frozenset[str] = frozenset()

    def refined_by(self, inner: "Policy") -> "Policy":
        stated = {f.name: v for f in fields(inner) if (v := getattr(inner, f.name)) is not None}
        stated |= {"limits": self.limits + inner.limits, "waive": self.waive | inner.waive}
        stated["errors"] = self.errors + inner.errors
        return replace(self, **stated)

    def needing_envelope(self) -> str | None:
        """The name of an option that protection-only mode cannot honour."""
        if self.if_match == "required":
            return "if_match"
        return None if self.cache is None else "cache"

    async def __call__(self, connection: HTTPConnection) -> None:
        # Surefoot takes a policy out of the route as it reads it, so this one went unread.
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
    outside_effects: bool | None = None,
    rerun_safe: bool | None = None,
    limits: LimitSource | None = None,
    rate_limited: bool | None = None,
    cache: Duration | None = None,
    if_match: Literal["optional", "required"] | None = None,
    errors: str | ErrorCode | Iterable[str | ErrorCode] = (),
    waive: str | Iterable[str] = (),
) -> Any:
    """Options for `dependencies=[...]`. The innermost wins; `limits`, `errors`, `waive` add up.

    key: whether a POST or PATCH honours, requires or ignores `Idempotency-Key`.
    use_case: the name that keys are scoped by, in place of the method and route.
    ttl: how long this use case's keys are remembered.
    outside_effects: the handler acts outside the session, so its claim is committed first.
    rerun_safe: running it again after an unknown outcome does no harm.
    limits: stricter limits for each route, or a function that picks them from the caller.
    rate_limited: False exempts the route from every limit.
    cache: how long the caller may reuse a successful response.
    if_match: whether a write must be conditional.
    errors: codes that the handler raises, for the OpenAPI document.
    waive: rules of `surefoot check` that the route may break.
    """
    if key not in (None, "optional", "required", "ignored"):
        raise ConfigurationError(f"policy(key={key!r}): choose optional, required or ignored.")
    if if_match not in (None, "optional", "required"):
        raise ConfigurationError(f"policy(if_match={if_match!r}): choose optional or required.")
    return Depends(
        Policy(
            key=key,
            use_case=_parsed("use_case", use_case, check_use_case),
            ttl=_parsed("ttl", ttl, parse_ttl),
            outside_effects=outside_effects,
            rerun_safe=rerun_safe,
            rate_limited=rate_limited,
            cache=_parsed("cache", cache, parse_duration),
            if_match=if_match,
            limits=_parsed("limits", limits, Limits.parse) or Limits(),
            errors=(errors,) if isinstance(errors, str | ErrorCode) else tuple(errors),
            waive=frozenset([waive] if isinstance(waive, str) else waive),
        )
    )


def _parsed(name: str, value: Any, parse: Callable[[Any], T]) -> T | None:
    try:
        return None if value is None else parse(value)
    except (ValueError, ApiError) as error:
        reason = error.message if isinstance(error, ApiError) else f"{error}."
        raise ConfigurationError(f"policy({name}={value!r}): {reason}") from None
