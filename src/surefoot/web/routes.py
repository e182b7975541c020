"""What is known of a route before any request comes."""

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
    """Where authentication looks: a "header", "cookie" or "query" parameter of this name."""

    place: str
    name: str


@dataclass(eq=False)
class RouteInfo:
    """The defaults describe a route that FastAPI knows nothing of, such as a mounted app."""

    # The framework's own route.
    source: Any
    template: str
    methods: frozenset[str]
    policy: Policy = field(default_factory=Policy)
    # Whether the gates are among its dependencies.
    has_gates: bool = False
    has_envelope: bool = False
    is_docs_page: bool = False
    deprecation: Deprecation | None = None

    # The media types that it takes and gives; none means that they are not known.
    takes: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    needs_content_type: bool = False
    # A route class of the app's own may decode what the framework could not.
    has_own_decoding: bool = False
    max_body_size: int | None = None
    response_model: Any = None
    has_meta: bool = False
    evaluates_if_match: bool = False

    is_authenticated: bool = False
    credentials: tuple[Credential, ...] = ()
    # The query parameters that it declares outside authentication, and those of authentication.
    query_names: frozenset[str] = frozenset()
    authentication_query_names: frozenset[str] = frozenset()
    # The headers that are part of what a request means: its own, and authentication's.
    meaningful_headers: tuple[bytes, ...] = ()
    authentication_headers: tuple[bytes, ...] = ()
    guest_credentials: tuple[Credential, ...] = ()

    # Whether its PUT or DELETE takes a key too.
    asks_for_key: bool = False
    # Whether each of the library's sessions that the handler uses is async.
    sessions: tuple[bool, ...] = ()
    # Whether a retry may run the handler again, after an attempt that has committed nothing.
    rerun: Rerun = Rerun.UNSAFE
    commits_on_success: bool = False
    # Whether a `yield` dependency ends, and so may commit, after the response.
    exits_late: bool = False
    # Whether such a dependency takes the library's session.
    may_commit_late: bool = False
    has_background_tasks: bool = False

    def __str__(self) -> str:
        return f"{','.join(sorted(self.methods))} {self.template}"

    @cached_property
    def has_verb(self) -> bool:
        return re.search(r":[A-Za-z][\w-]*$", self.template) is not None

    @cached_property
    def may_accept(self) -> bool:
        """Whether it declares the answer of an operation."""
        return Accepted in (self.response_model, *get_args(self.response_model))

    @property
    def can_scope_keys(self) -> bool:
        """Whether a key can belong to somebody here: to an authenticated caller, or to a guest."""
        return self.is_authenticated or bool(self.policy.guests)

    def is_keyed(self, method: str) -> bool:
        if self.policy.key == "ignored":
            return False
        return method in KEYED_METHODS or (self.asks_for_key and method not in SAFE_METHODS)

    def requires_if_match_on(self, methods: frozenset[str]) -> bool:
        """A router may require it for all its routes; a POST that creates has nothing to match."""
        return self.policy.if_match == "required" and bool(
            methods & {"PUT", "PATCH", "DELETE"} or (self.evaluates_if_match and "POST" in methods)
        )

    def hides(self, verb: "RouteInfo") -> bool:
        """Whether this route's last parameter would swallow the other's `:verb`."""
        return (
            not self.has_verb
            and bool(self.methods & verb.methods)
            and self.template.count("/") == verb.template.count("/")
            and self.source.path_regex.match(verb.source.path_format) is not None
        )


_METHOD_ORDER = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


@dataclass(eq=False)
class RouteTable:
    # False in protection-only mode.
    envelope: bool
    # The path that the app is mounted at, as a template.
    prefix: str = ""
    # Whether it is served for some host names only, which makes the host part of each request.
    is_under_host: bool = False
    # What tells the app from others with the same templates: its host, or an unlisted mount path.
    location: str = ""
    # Whether the app has middleware that might commit after a handler.
    has_middleware: bool = False
    # Whether the service has any way to authenticate.
    has_authentication: bool = False
    # The app's own `max_body_size`, which Surefoot enforces in FastAPI's place.
    max_body_size: int | None = None
    routes: list[RouteInfo] = field(default_factory=list)
    # For a method and template with parameters, the use case that its keys are stored under.
    use_cases: dict[str, str] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def body_limit(self, route: RouteInfo, default: int) -> int:
        limit = self.max_body_size if route.max_body_size is None else route.max_body_size
        return default if limit is None else limit

    def methods_at(self, scope: Scope) -> tuple[str, list[str]]:
        """The template of the request's path, and every method that any handler takes there."""
        routes = self._routes_at(scope)
        if not routes:
            return "", []
        methods = {"OPTIONS"}.union(*(route.methods for route in routes))
        methods |= {"HEAD"} if "GET" in methods else set()
        ordered = [method for method in _METHOD_ORDER if method in methods]
        return routes[0].template, ordered + sorted(methods.difference(ordered))

    def refuse_if_verb(self, scope: Scope) -> None:
        """`/orders/{id}` also matches `/orders/7:cancel`, which is another route's path."""
        routes = self._routes_at(scope)
        if routes and routes[0].has_verb and all(scope["method"] not in r.methods for r in routes):
            raise ApiError("METHOD_NOT_ALLOWED")

    def read_route(self, scope: Scope) -> RouteInfo | None:
        """The GET route of the resource that a request addresses, custom verb or not."""
        routes = self._routes_at(scope)
        if routes and routes[0].has_verb:
            routes = self._routes_at({**scope, "path": scope["path"].rpartition(":")[0]})
        return next((r for r in routes if "GET" in r.methods and r.has_gates), None)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def check(self, settings: Settings, errors: Registry) -> None:
        """Stop start-up where a route's options cannot be honoured."""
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
        path = route_path(scope)
        routes = [r for r in self.routes if r.methods and r.source.path_regex.match(path)]
        return [route for route in routes if route.has_verb] or routes
