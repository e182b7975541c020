"""The options of a route. A router or an app can set them for all of its routes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from surefoot.core.errors import ErrorCode
from surefoot.core.limits import Rule
from surefoot.http.deprecation import Deprecation

_KEY_OPTIONS = ("use_case", "ttl", "outside_effects", "rerun_safe")


@dataclass(frozen=True, eq=False)
class Policy:
    """None leaves an option as an outer router or the app has it."""

    key: str | None = None
    use_case: str | None = None
    ttl: float | None = None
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
    cost: int | Callable[[Any], int | Awaitable[int]] | None = None
    limits: tuple[Rule, ...] = ()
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
        if self.envelope:
            return "envelope"
        return None if self.cache is None else "cache"

    def needing_key(self) -> str | None:
        """The name of an option that only a keyed route can honour."""
        if self.key in ("optional", "required"):
            return "key"
        return next((name for name in _KEY_OPTIONS if getattr(self, name)), None)
