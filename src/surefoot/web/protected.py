"""The ASGI apps that stand before routes, and let each request enter its exchange."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.service import Service
from surefoot.web.compat import Dependant
from surefoot.web.costs import read_cost
from surefoot.web.dependency_tree import Wiring
from surefoot.web.describe_route import describe_route
from surefoot.web.exchange import exchange_of
from surefoot.web.gates import with_gates
from surefoot.web.policy import Policy, PolicyMarker
from surefoot.web.routes import RouteInfo


class ProtectedRoute:
    """Stands before a route that has no dependencies: Starlette's own, or a mounted app."""

    def __init__(self, info: RouteInfo) -> None:
        # What the route declares. A test's `dependency_overrides` change none of it.
        self.declared = info
        info.source.surefoot = self
        self.stand_in_front()

    def stand_in_front(self) -> None:
        """Again, where another library has since given the route a new app."""
        route = self.declared.source
        if not isinstance(route.app, _Entrance):
            route.app = _Entrance(self, route.app)

    def current(self) -> RouteInfo:
        return self.declared

    def is_intact(self) -> bool:
        return True

    def unregistered_schemes(self) -> list[str]:
        """Security schemes that the route uses although it has no `authenticate` dependency."""
        return []

    def token_urls(self) -> list[str]:
        return []


class _Entrance:
    def __init__(self, route: ProtectedRoute, app: ASGIApp) -> None:
        self._route = route
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            exchange, info = exchange_of(scope), self._route.current()
            # Where another library has wrapped the first entrance, there are two.
            if exchange.request.route is not info:
                receive = await exchange.enter(info, scope, receive)
        await self.app(scope, receive, send)

    @property
    def routes(self) -> Any:
        """Starlette looks into an app that is served under a `Host` for its routes."""
        return getattr(self.app, "routes", [])


def protection_of(route: Any) -> ProtectedRoute | None:
    """None for a route that is new, or whose dependencies another library has made anew."""
    known: ProtectedRoute | None = getattr(route, "surefoot", None)
    if known is None or known.declared.source is not route or not known.is_intact():
        return None
    known.stand_in_front()
    return known


class GatedRoute(ProtectedRoute):
    """Stands before a FastAPI route, and keeps the gates among its dependencies."""

    def __init__(
        self,
        declared: APIRoute,
        route: Any,
        wire: Callable[[Dependant, Mapping[Any, Any]], Wiring],
        service: Service,
        *,
        template: str,
        own_dependencies: list[Any],
    ) -> None:
        listed = route.dependant.dependencies
        policy, own_policy = _merge([node.call for node in listed]), _merge(own_dependencies)
        others = [node for node in listed if not isinstance(node.call, PolicyMarker)]
        root = replace(route.dependant, dependencies=others)

        def describe(overrides: Mapping[Any, Any]) -> tuple[Wiring, RouteInfo]:
            wiring = wire(root, overrides)
            merged = policy.with_a_cost(own_policy) if wiring.uses(read_cost) else policy
            options = {"template": template, "policy": merged, "own_policy": own_policy}
            return wiring, describe_route(declared, route, wiring, service, **options)  # type: ignore[arg-type]

        self._describe = describe
        self.declared_wiring, info = describe({})
        super().__init__(info)
        self._placed = list(listed)
        self._place(self.declared_wiring, info)

    def current(self) -> RouteInfo:
        provider = self.declared.source.dependency_overrides_provider
        if (overrides := getattr(provider, "dependency_overrides", {})) != self._overrides:
            self._place(*self._describe(overrides) if overrides else self._as_declared())
        return self._info

    def is_intact(self) -> bool:
        return _role(self._placed[0]) in map(_role, self.declared.source.dependant.dependencies)

    def unregistered_schemes(self) -> list[str]:
        schemes = [] if self.declared.is_authenticated else self.declared_wiring.schemes
        return sorted({scheme.scheme_name for scheme in schemes})

    def token_urls(self) -> list[str]:
        flows = (getattr(scheme.model, "flows", None) for scheme in self.declared_wiring.schemes)
        stated = [flow for each in flows if each for flow in each.model_dump().values() if flow]
        return [url for f in stated for url in (f.get("tokenUrl"), f.get("refreshUrl")) if url]

    def _as_declared(self) -> tuple[Wiring, RouteInfo]:
        return self.declared_wiring, self.declared

    def _place(self, wiring: Wiring, info: RouteInfo) -> None:
        """What another library has put before or after the route's dependencies since, stays."""
        info.has_envelope = self.declared.has_envelope
        self._overrides, self._info = wiring.overrides, info
        dependant, placed = info.source.dependant, set(map(_role, self._placed))
        before = list(takewhile(lambda node: _role(node) not in placed, dependant.dependencies))
        after = [n for n in dependant.dependencies[len(before) :] if _role(n) not in placed]
        watches = any(map(info.is_keyed, info.methods))
        self._placed = with_gates(wiring, self._enter_late, watches)
        dependant.dependencies = [*before, *self._placed, *after]

    async def _enter_late(self, request: Request) -> None:
        """Another library has replaced the route's app while the service was running."""

        async def receive() -> Message:
            return {"type": "http.request", "body": await request.body()}

        self.stand_in_front()
        exchange = exchange_of(request.scope)
        await exchange.enter(self._info, request.scope, receive)
        if exchange.body is not None:
            exchange.body.is_untouched = False


def _merge(calls: list[Any]) -> Policy:
    policies = [call.policy for call in calls if isinstance(call, PolicyMarker)]
    return reduce(Policy.refined_by, policies, Policy())


def _role(node: Dependant) -> tuple[str | None, int]:
    """The same for a node and for a copy of it."""
    return node.name, id(node.call)
