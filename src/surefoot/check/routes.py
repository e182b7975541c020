"""Finding an app's routes, and printing the table of their guarantees and limits."""

from collections.abc import Iterator
from dataclasses import dataclass

from surefoot.core.limits import Cost, Limits, Rule
from surefoot.core.quantities import format_duration
from surefoot.openapi import facts
from surefoot.openapi.references import Json
from surefoot.web.installed_app import InstalledApp
from surefoot.web.operations import cancel_operation
from surefoot.web.routes import KEYED_METHODS, SAFE_METHODS, RouteInfo

# The check does not run handlers, so it cannot see whether one calls `commit()`.
_IF_NO_COMMIT = 'If a handler calls commit() itself, it gets only "once, answer follows".'


@dataclass(frozen=True)
class Route:
    """One method of one path. A mounted app that is not FastAPI has the method `*`."""

    installed: InstalledApp
    info: RouteInfo
    method: str
    document: Json

    def __str__(self) -> str:
        return f"{self.method} {self.info.template}"

    @property
    def operation(self) -> Json:
        """The route's entry in the OpenAPI document. It is empty for a hidden route."""
        item = self.document.get("paths", {}).get(getattr(self.info.source, "path_format", ""), {})
        return item.get(self.method.lower(), {})  # type: ignore[no-any-return]

    @property
    def is_keyed(self) -> bool:
        return self.info.is_keyed(self.method)

    @property
    def ttl(self) -> float:
        return self.info.policy.ttl or self.installed.options.service.settings.idempotency_ttl


def find_routes(installed: InstalledApp) -> Iterator[Route]:
    document = installed.app.openapi()
    for info in installed.table.routes:
        for method in () if info.is_docs_page else sorted(info.methods or ["*"]):
            yield Route(installed, info, method, document)
    for mounted in installed.mounted:
        yield from find_routes(mounted)


def tabulate(routes: list[Route]) -> str:
    rows = [("ROUTE", "CALLER", "ON RETRY", "KEY", "LIMITS")]
    for route in sorted(routes, key=lambda route: route.info.template):
        rows.append((str(route), _caller(route), _guarantee(route), _key(route), _limits(route)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in dict.fromkeys(rows)]
    if any("exactly once" in row for row in rows):
        lines.append(_IF_NO_COMMIT)
    return "\n".join(lines)


def _caller(route: Route) -> str:
    if not route.info.is_authenticated:
        return "guest" if route.is_keyed and route.info.policy.guests else "anonymous"
    return "optional" if facts.may_be_anonymous(route.info) else "authenticated"


def _guarantee(route: Route) -> str:
    """Return the ON RETRY column: what happens to the route's work if a request is sent again."""
    info = route.info
    is_cancel = getattr(info.source, "endpoint", None) is cancel_operation
    if not route.is_keyed and (is_cancel or route.method in SAFE_METHODS | {"PUT", "DELETE"}):
        return "idempotent"
    if not (route.is_keyed and info.can_scope_keys):
        return "unprotected"
    if info.policy.outside_effects is False or (info.sessions and not info.policy.outside_effects):
        commits_with_record = info.commits_on_success and info.sessions
        return "exactly once" if commits_with_record else "once, answer follows"
    return "may rerun" if info.policy.rerun_safe else "never twice"


def _key(route: Route) -> str:
    if not route.is_keyed:
        return "ignored" if route.method in KEYED_METHODS else "-"
    if not route.info.can_scope_keys:
        return "refused"
    return f"{route.info.policy.key or 'optional'}, {format_duration(route.ttl)}"


def _limits(route: Route) -> str:
    settings, policy = route.installed.options.service.settings, route.info.policy
    if policy.rate_limited is False or not settings.rate_limit_enabled:
        return "none"
    parts = _format_limits(settings.rate_limit) + [_format_rule(rule) for rule in policy.limits]
    parts += _format_cost(policy.cost)
    return ", ".join(filter(None, parts)) + " (all observed)" * settings.rate_limit_observe


def _format_rule(rule: Rule) -> str:
    parts = _format_limits(rule.limits) + [f"{rule.concurrency} at once"] * bool(rule.concurrency)
    remarks = [
        *([f"shared as {rule.shared}"] if rule.shared else ()),
        *(["failures only"] if rule.failures_only else ()),
        *(["observed"] if rule.observes else ()),
        *_format_cost(rule.cost),
    ]
    return f"{' + '.join(parts)} ({', '.join(remarks)})" if remarks else ", ".join(parts)


def _format_cost(cost: Cost | None) -> list[str]:
    if cost in (None, 1):
        return []
    return ["cost by request" if callable(cost) else f"cost {cost}"]


def _format_limits(limits: Limits) -> list[str]:
    parts = [
        str(limit) if limit.is_monthly else f"{limit.requests}/{format_duration(limit.window)}"
        for limit in limits.fixed
    ]
    return parts + ["by caller"] * bool(limits.chosen)
