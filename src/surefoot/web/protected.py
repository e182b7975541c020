"""Wrappers around the app's routes, which call `Exchange.enter` before a route runs."""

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
    """Protects a route that has no dependencies, such as a Starlette route or a mounted app."""

    def __init__(self, info: RouteInfo) -> None:
        # What the route declares. A test's `dependency_overrides` change none of it.
        self.declared = info
        info.source.surefoot = self
        self.wrap_app()

    def wrap_app(self) -> None:
        """Wrap the route's ASGI app, unless it is wrapped already.

        This is called more than once, because another library may replace the route's app.
        """
        route = self.declared.source
        if not isinstance(route.app, _RouteWrapper):
            route.app = _RouteWrapper(self, route.app)

    def current(self) -> RouteInfo:
        """Return the route's description, with any `dependency_overrides` applied."""
        return self.declared

    def is_intact(self) -> bool:
        """Whether Surefoot's gates, if the route has any, are still among its dependencies."""
        return True

    def unregistered_schemes(self) -> list[str]:
        """Security schemes that the route uses although it has no `authenticate` dependency."""
        return []

    def token_urls(self) -> list[str]:
        return []


class _RouteWrapper:
    """The ASGI app that calls `Exchange.enter`, and then the route's own app."""

    def __init__(self, route: ProtectedRoute, app: ASGIApp) -> None:
        self._route = route
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            exchange, info = exchange_of(scope), self._route.current()
            # If another library has wrapped this wrapper, Surefoot has added a second one around
            # that. Only the outer one enters the exchange.
            if exchange.request.route is not info:
                receive = await exchange.enter(info, scope, receive)
        await self.app(scope, receive, send)

    @property
    def routes(self) -> Any:
        """The wrapped app's routes. Starlette reads them from an app that is under a `Host`."""
        return getattr(self.app, "routes", [])


def protection_of(route: Any) -> ProtectedRoute | None:
    """Return the route's protection, and wrap its app again if that has been replaced.

    Returns None if the route is new, or if another library has rebuilt its dependencies.
    """
    known: ProtectedRoute | None = getattr(route, "surefoot", None)
    if known is None or known.declared.source is not route or not known.is_intact():
        return None
    known.wrap_app()
    return known


class GatedRoute(ProtectedRoute):
    """Protects a FastAPI route, and keeps the gates among its dependencies."""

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
        self._installed = list(listed)
        self._install_gates(self.declared_wiring, info)

    def current(self) -> RouteInfo:
        provider = self.declared.source.dependency_overrides_provider
        if (overrides := getattr(provider, "dependency_overrides", {})) != self._overrides:
            self._install_gates(*self._describe(overrides) if overrides else self._as_declared())
        return self._info

    def is_intact(self) -> bool:
        return _node_key(self._installed[0]) in map(
            _node_key, self.declared.source.dependant.dependencies
        )

    def unregistered_schemes(self) -> list[str]:
        schemes = [] if self.declared.is_authenticated else self.declared_wiring.schemes
        return sorted({scheme.scheme_name for scheme in schemes})

    def token_urls(self) -> list[str]:
        flows = (getattr(scheme.model, "flows", None) for scheme in self.declared_wiring.schemes)
        stated = [flow for each in flows if each for flow in each.model_dump().values() if flow]
        return [url for f in stated for url in (f.get("tokenUrl"), f.get("refreshUrl")) if url]

    def _as_declared(self) -> tuple[Wiring, RouteInfo]:
        return self.declared_wiring, self.declared

    def _install_gates(self, wiring: Wiring, info: RouteInfo) -> None:
        """Replace the route's dependencies with the gated ones for this wiring.

        Dependencies that another library has since added, before or after them, are kept.
        """
        info.has_envelope = self.declared.has_envelope
        self._overrides, self._info = wiring.overrides, info
        dependant, placed = info.source.dependant, set(map(_node_key, self._installed))
        before = list(takewhile(lambda node: _node_key(node) not in placed, dependant.dependencies))
        after = [n for n in dependant.dependencies[len(before) :] if _node_key(n) not in placed]
        watches = any(map(info.is_keyed, info.methods))
        self._installed = with_gates(wiring, self._enter_late, watches)
        dependant.dependencies = [*before, *self._installed, *after]

    async def _enter_late(self, request: Request) -> None:
        """Enter the exchange from the first gate, for a request that has missed the wrapper.

        That happens when another library replaces the route's app while the service is running.
        """

        async def receive() -> Message:
            return {"type": "http.request", "body": await request.body()}

        self.wrap_app()
        exchange = exchange_of(request.scope)
        await exchange.enter(self._info, request.scope, receive)
        if exchange.body is not None:
            exchange.body.is_untouched = False


def _merge(calls: list[Any]) -> Policy:
    """Combine the policies that these dependencies declare, in order."""
    policies = [call.policy for call in calls if isinstance(call, PolicyMarker)]
    return reduce(Policy.refined_by, policies, Policy())


def _node_key(node: Dependant) -> tuple[str | None, int]:
    """Return a key that is equal for a dependency and for any copy of it."""
    return node.name, id(node.call)
