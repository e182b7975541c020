"""What is known before any request arrives: about one route, and about all of an app's routes."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, get_args

from surefoot.core.errors import ApiError, ConfigurationError, Registry
from surefoot.core.logs import logger
from surefoot.core.settings import Settings
from surefoot.idempotency.decision import Rerun
from surefoot.operations.states import Accepted
from surefoot.rest.asgi import Scope, route_path
from surefoot.rest.deprecation import Deprecation
from surefoot.web.policy import Policy

KEYED_METHODS = frozenset({"POST", "PATCH"})
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "QUERY", "TRACE"})


class Credential(NamedTuple):
    """Where a credential is sent. `place` is "header", "cookie" or "query"."""

    place: str
    name: str


@dataclass(eq=False)
class RouteInfo:
    """The facts about a route that the stages of a request need.

    `describe_route` fills them in for a FastAPI route. The defaults describe any other route, such
    as a plain Starlette route or a mounted app.
    """

    # The FastAPI or Starlette route object.
    source: Any
    # The path with its parameters, such as "/v1/orders/{id}".
    template: str
    methods: frozenset[str]
    policy: Policy = field(default_factory=Policy)
    # Whether Surefoot's checks (see `gates.py`) are among the route's dependencies.
    has_gates: bool = False
    has_envelope: bool = False
    is_docs_page: bool = False
    deprecation: Deprecation | None = None

    # The media types of the request body and of the response. Empty means that they are not known.
    takes: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    needs_content_type: bool = False
    # Whether the app has its own route class, which may decode a Content-Encoding such as gzip.
    has_own_decoding: bool = False
    max_body_size: int | None = None
    response_model: Any = None
    # Whether the response model brings the envelope's `meta` with it, as a page does.
    has_meta: bool = False
    # Whether the handler, or one of its dependencies, takes `IfMatch`.
    evaluates_if_match: bool = False

    is_authenticated: bool = False
    credentials: tuple[Credential, ...] = ()
    # The query parameters that are declared outside authentication, and those declared inside it.
    query_names: frozenset[str] = frozenset()
    authentication_query_names: frozenset[str] = frozenset()
    # The declared headers that count in a keyed request's fingerprint: those outside
    # authentication, and those inside it.
    meaningful_headers: tuple[bytes, ...] = ()
    authentication_headers: tuple[bytes, ...] = ()
    # The cookies and headers that tell one anonymous caller's keys from another's.
    guest_credentials: tuple[Credential, ...] = ()

    # Whether the route honours Idempotency-Key on PUT and DELETE too, which normally ignore it.
    asks_for_key: bool = False
    # The library's sessions that the handler uses: True for the async one, False for the blocking.
    sessions: tuple[bool, ...] = ()
    # Whether a retry may run the handler again, after an attempt that has committed nothing.
    rerun: Rerun = Rerun.UNSAFE
    commits_on_success: bool = False
    # Whether a `yield` dependency exits after the response is sent, and so may commit that late.
    exits_late: bool = False
    # Whether such a dependency takes the library's session.
    may_commit_late: bool = False
    has_background_tasks: bool = False

    def __str__(self) -> str:
        return f"{','.join(sorted(self.methods))} {self.template}"

    @cached_property
    def has_verb(self) -> bool:
        """Whether the path ends in a custom verb, as "/orders/{id}:cancel" does."""
        return re.search(r":[A-Za-z][\w-]*$", self.template) is not None

    @cached_property
    def may_accept(self) -> bool:
        """Whether the response model includes `Accepted`, the 202 of a started operation."""
        return Accepted in (self.response_model, *get_args(self.response_model))

    @property
    def can_scope_keys(self) -> bool:
        """Whether a key sent here can have an owner: an authenticated caller or a guest."""
        return self.is_authenticated or bool(self.policy.guests)

    def is_keyed(self, method: str) -> bool:
        """Whether the route honours Idempotency-Key for this method."""
        if self.policy.key == "ignored":
            return False
        return method in KEYED_METHODS or (self.asks_for_key and method not in SAFE_METHODS)

    def requires_if_match_on(self, methods: frozenset[str]) -> bool:
        """Whether a request with any of these methods must send If-Match.

        A router may require If-Match of all its routes. A POST is exempt unless its handler takes
        `IfMatch`, because a POST that creates a resource has nothing to match.
        """
        return self.policy.if_match == "required" and bool(
            methods & {"PUT", "PATCH", "DELETE"} or (self.evaluates_if_match and "POST" in methods)
        )

    def hides(self, verb: "RouteInfo") -> bool:
        """Whether this route also matches `verb`'s path, as "/{id}" matches "/7:cancel"."""
        return (
            not self.has_verb
            and bool(self.methods & verb.methods)
            and self.template.count("/") == verb.template.count("/")
            and self.source.path_regex.match(verb.source.path_format) is not None
        )


_METHOD_ORDER = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


@dataclass(eq=False)
class RouteTable:
    """The routes of one app, and the facts that hold for all of them."""

    # False in protection-only mode.
    envelope: bool
    # The path that the app is mounted at, as a template.
    prefix: str = ""
    # Whether the app is under a `Host` route. The host then counts in a request's fingerprint.
    is_under_host: bool = False
    # Keeps this app's rate-limit counters apart from those of another app with the same route
    # templates. It holds the app's host, and any mount path that the templates lack.
    location: str = ""
    # Whether the app has middleware that might commit after a handler.
    has_middleware: bool = False
    # Whether the service has any `authenticate` dependency.
    has_authentication: bool = False
    # The app's own `max_body_size`, which Surefoot enforces in FastAPI's place.
    max_body_size: int | None = None
    routes: list[RouteInfo] = field(default_factory=list)
    # For a method and template with parameters, the use case that its keys are stored under.
    use_cases: dict[str, str] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def body_limit(self, route: RouteInfo, default: int) -> int:
        """Return the largest body allowed: the route's limit, else the app's, else `default`."""
        limit = self.max_body_size if route.max_body_size is None else route.max_body_size
        return default if limit is None else limit

    def methods_at(self, scope: Scope) -> tuple[str, list[str]]:
        """Return the template of the request's path, and every method that is allowed there."""
        routes = self._routes_at(scope)
        if not routes:
            return "", []
        methods = {"OPTIONS"}.union(*(route.methods for route in routes))
        methods |= {"HEAD"} if "GET" in methods else set()
        ordered = [method for method in _METHOD_ORDER if method in methods]
        return routes[0].template, ordered + sorted(methods.difference(ordered))

    def refuse_if_verb(self, scope: Scope) -> None:
        """Raise 405 if the path has a custom verb whose routes do not take the request's method.

        Otherwise the router would give `GET /orders/7:cancel` to `GET /orders/{id}`.
        """
        routes = self._routes_at(scope)
        if routes and routes[0].has_verb and all(scope["method"] not in r.methods for r in routes):
            raise ApiError("METHOD_NOT_ALLOWED")

    def read_route(self, scope: Scope) -> RouteInfo | None:
        """Return the GET route of the resource that a request addresses, ignoring a custom verb."""
        routes = self._routes_at(scope)
        if routes and routes[0].has_verb:
            routes = self._routes_at({**scope, "path": scope["path"].rpartition(":")[0]})
        return next((r for r in routes if "GET" in r.methods and r.has_gates), None)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def check(self, settings: Settings, errors: Registry) -> None:
        """Raise ConfigurationError for a route that is unreachable or has impossible options."""
        for position, route in enumerate(self.routes):
            self._check_policy(route, settings, errors)
            # The router takes the first match, and would hand `7:cancel` to a handler as an id.
            for plain in self.routes[:position] if self.envelope and route.has_verb else ():
                if plain.hides(route):
                    raise ConfigurationError(f"Add {route} before {plain}, which hides it.")

    def _check_policy(self, route: RouteInfo, settings: Settings, errors: Registry) -> None:
        policy = route.policy
        for code in policy.errors:
            if errors.entry(ApiError(code)) is None:
                raise ConfigurationError(
                    f"{route} declares the error {code}, which is not registered; "
                    "pass it in Surefoot(errors=[...])."
                )
        if not self.envelope and (option := policy.needing_envelope()):
            raise ConfigurationError(
                f"{route} sets {option}=, which does nothing with envelope=False; remove it."
            )
        if policy.ttl is not None:
            settings.check_ttl(policy.ttl, f"The ttl of {route}")
        if (
            route.requires_if_match_on(route.methods - SAFE_METHODS)
            and not route.evaluates_if_match
        ):
            raise ConfigurationError(
                f"{route} requires If-Match but cannot evaluate it; "
                "give its handler an IfMatch parameter and call check()."
            )

    def _routes_at(self, scope: Scope) -> list[RouteInfo]:
        """Return the routes that match the request's path. Those with a custom verb win."""
        path = route_path(scope)
        routes = [r for r in self.routes if r.methods and r.source.path_regex.match(path)]
        return [route for route in routes if route.has_verb] or routes
