"""What is known of a route before any request comes."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, get_args

from surefoot.idempotency.decision import Rerun
from surefoot.operations.states import Accepted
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
