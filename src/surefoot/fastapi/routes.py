"""What is known of a route before any request comes, and the ASGI app that stands before it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from fastapi import params
from fastapi.dependencies.utils import get_typed_return_annotation
from fastapi.routing import APIRoute, RouteContext
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.core.errors import ConfigurationError
from surefoot.fastapi import compat
from surefoot.fastapi.conditional import read_if_match
from surefoot.fastapi.fusing import fuse
from surefoot.fastapi.setup import Setup
from surefoot.fastapi.wiring import Wiring
from surefoot.http.answers import WithMeta
from surefoot.http.fingerprint import FORM_TYPES
from surefoot.http.policy import Policy
from surefoot.http.request import exchange_of
from surefoot.ratelimit.limiter import Quota

KEYED_METHODS = frozenset({"POST", "PATCH"})
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "QUERY", "TRACE"})


class Plan:
    """A route that FastAPI knows nothing more about: Starlette's own, or a mounted app."""

    wiring: Wiring | None = None
    # The media types that it takes and gives; none means that they are not known.
    takes: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    has_meta = has_session = evaluates_if_match = False
    max_body_size: int | None = None
    # Its quotas, once they are known to be the same for every caller.
    fixed_quotas: tuple[Quota, ...] | None = None

    def __init__(
        self,
        context: RouteContext,
        prefix: str,
        *,
        wraps_responses: bool,
        rate_limited: bool = True,
    ) -> None:
        self.route: Any = compat.served_by(context)
        self.template = prefix + getattr(self.route, "path_format", "")
        self.methods = frozenset(context.methods or ())
        self.span = f"{','.join(sorted(self.methods))} {self.template}"
        self.has_verb = re.search(r":[A-Za-z][\w-]*$", self.template) is not None
        self.wraps_responses = wraps_responses
        self.policy = Policy(rate_limited=rate_limited)
        self._app: ASGIApp = self.route.app

    def is_keyed(self, method: str) -> bool:
        return method in KEYED_METHODS and self.policy.key != "ignored"

    def hides(self, verb: "Plan") -> bool:
        """Whether this route's last parameter would swallow the other's `:verb`."""
        return (
            not self.has_verb
            and bool(self.methods & verb.methods)
            and self.template.count("/") == verb.template.count("/")
            and self.route.path_regex.match(verb.route.path_format) is not None
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            receive = await exchange_of(scope).enter(self, scope, receive)
        await self._app(scope, receive, send)

    @property
    def routes(self) -> Any:
        """Starlette looks into an app that is served under a `Host` for its routes."""
        return getattr(self._app, "routes", [])


class ApiPlan(Plan):
    wiring: Wiring

    def __init__(self, context: RouteContext, prefix: str, setup: Setup) -> None:
        super().__init__(context, prefix, wraps_responses=True)
        route, self._setup = self.route, setup
        declared = route.dependant.dependencies
        for dependency in declared:
            if isinstance(dependency.call, Policy):
                self.policy = self.policy.refined_by(dependency.call)
        others = [d for d in declared if not isinstance(d.call, Policy)]
        self._dependant = replace(route.dependant, dependencies=others)
        self._overrides_provider = route.dependency_overrides_provider
        self.wiring = self.declared_wiring = Wiring(setup, self._dependant, {})
        self.has_session = bool(self.wiring.sessions)
        self.max_body_size = route.max_body_size
        # A route class of the app's own may decode what FastAPI could not.
        handler = type(context.original_route).get_route_handler  # type: ignore[attr-defined]
        self.has_own_decoding = handler is not APIRoute.get_route_handler
        self.takes = _takes(route)
        self.gives = _gives(route)
        model = route.response_model
        self.has_meta = isinstance(model, type) and issubclass(model, WithMeta)
        self.evaluates_if_match = any(n.call is read_if_match for n in self.wiring.handler_side)
        writes = self.methods - SAFE_METHODS
        if self.policy.if_match == "required" and self.requires_if_match_on(writes):
            self._check_evaluates_if_match()
        # The overrides that its requests are served under; None before the first request.
        self._served_under: Mapping[Any, Any] | None = None
        route.dependant.dependencies = self.wiring.gated()
        self._placed = list(route.dependant.dependencies)

    def unfuse(self) -> None:
        """FastAPI's start-up looks for lifespan dependencies, and for overrides, by `call`."""
        if self._served_under is not None:
            self._served_under = None
            self._rewire(self.declared_wiring)

    def requires_if_match_on(self, methods: frozenset[str]) -> bool:
        """A router may require it for all its routes; a POST that creates has nothing to match."""
        return self.policy.if_match == "required" and bool(
            methods & {"PUT", "PATCH", "DELETE"} or (self.evaluates_if_match and "POST" in methods)
        )

    def unregistered_schemes(self) -> list[str]:
        """Security schemes that the route uses although it has no `authenticate` dependency."""
        wiring = self.declared_wiring
        nodes = [] if wiring.authenticators else wiring.outside_authentication
        return sorted({scheme.scheme_name for scheme in compat.security_schemes(nodes)})

    @property
    def is_transactional(self) -> bool:
        return len(self.wiring.sessions) == 1 and not self.policy.outside_effects

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        overrides: Mapping[Any, Any] = getattr(self._overrides_provider, "dependency_overrides", {})
        if overrides != self._served_under:
            if overrides != self.wiring.overrides:
                self._rewire(Wiring(self._setup, self._dependant, overrides))
            # Under overrides, FastAPI reads every dependency's signature again.
            if not overrides:
                self._fuse_gate()
            self._served_under = self.wiring.overrides
        await self._app(scope, await exchange_of(scope).enter(self, scope, receive), send)

    def _rewire(self, wiring: Wiring) -> None:
        """What another library has put before or after the route's dependencies since, stays."""
        current, placed = self.route.dependant.dependencies, set(map(_role, self._placed))
        before = list(takewhile(lambda node: _role(node) not in placed, current))
        after = [node for node in current[len(before) :] if _role(node) not in placed]
        self.wiring, self._placed = wiring, wiring.gated()
        self.route.dependant.dependencies = [*before, *self._placed, *after]

    def _fuse_gate(self) -> None:
        nodes = self.route.dependant.dependencies
        for at, node in enumerate(nodes):
            if _role(node) == _role(self._placed[0]):
                nodes[at] = self._placed[0] = fuse(node, nodes[:at] + nodes[at + 1 :])
                return

    def _check_evaluates_if_match(self) -> None:
        if not self.evaluates_if_match:
            raise ConfigurationError(
                f"{self.span} requires If-Match but cannot evaluate it; "
                "give its handler an IfMatch parameter and call check()."
            )


def _role(node: compat.Dependant) -> tuple[str | None, int]:
    """The same for a node and for a copy of it."""
    return node.name, id(node.call)


def _takes(route: Any) -> tuple[str, ...]:
    if route.body_field is None:
        return ()
    declared = route.body_field.field_info
    if isinstance(declared, params.Form):
        return FORM_TYPES
    takes_anything = declared.annotation in (bytes, bytes | None, str, str | None)
    if takes_anything and declared.media_type == "application/json":
        return ()
    documented = (route.openapi_extra or {}).get("requestBody", {}).get("content", ())
    return (declared.media_type.lower(), *documented)


def _gives(route: Any) -> tuple[str, ...]:
    documented = [
        media_type
        for status, response in route.responses.items()
        if str(status).startswith("2")
        for media_type in response.get("content", ())
    ]
    if "*/*" in documented:
        # Only the response can say what it is.
        return ()
    returned = get_typed_return_annotation(route.endpoint)
    response_class = compat.response_class(route)
    is_undeclared = route.response_field is None and response_class is not route.response_class
    if isinstance(returned, type) and issubclass(returned, Response):
        response_class = returned
    elif route.is_json_stream:
        return ("application/jsonl", *documented)
    elif route.status_code in (204, 205):
        return ()
    elif is_undeclared and route.methods <= SAFE_METHODS:
        # It may return any response. A read can be judged afterwards; a write cannot.
        return ()
    return (response_class.media_type, *documented) if response_class.media_type else (*documented,)
