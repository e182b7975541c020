"""Reading a route's dependency tree: who authenticates, what guards, and what the handler uses."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fastapi.security.api_key import APIKeyBase
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.web import compat
from surefoot.web.authentication import Authentication
from surefoot.web.compat import Dependant, walk
from surefoot.web.routes import Credential

_CREDENTIAL_HEADERS = frozenset(
    {"authorization", "proxy-authorization", "cookie", "x-api-key", "api-key", "x-auth-token"}
)
_OF_ONE_DELIVERY = """x-csrf-token x-csrftoken x-xsrf-token dpop user-agent idempotency-key
    x-request-id x-correlation-id traceparent tracestate baggage b3 x-b3-traceid x-b3-spanid
    x-b3-parentspanid x-b3-sampled sentry-trace x-amzn-trace-id x-cloud-trace-context x-trace-id
    x-forwarded-for x-real-ip forwarded content-length content-type"""
_NOT_IN_FINGERPRINT = _CREDENTIAL_HEADERS.union(_OF_ONE_DELIVERY.split())


class Wiring:
    """What a route's dependency tree says, under one set of `dependency_overrides`."""

    def __init__(
        self,
        root: Dependant,
        authentication: Authentication,
        sessions: Mapping[bool, Any],
        overrides: Mapping[Any, Any],
    ) -> None:
        self.root = root
        self.authentication = authentication
        self.overrides = dict(overrides)
        self._session_calls = list(sessions.values())
        tree = compat.with_overrides(root, overrides) if overrides else root
        ways, extras = authentication.dependencies, authentication.extras
        identifying = [compat.get_dependant(path=root.path or "", call=extras)] if extras else []
        self._identifying = [child.call for node in identifying for child in node.dependencies]

        found = [node for node in walk(tree.dependencies) if node.call in ways]
        self.authenticators = sorted(distinct(found), key=lambda node: ways.index(node.call))
        self._in_authentication = list(walk(found + identifying)) if found else []
        listed = [
            d for d in tree.dependencies if d.name is None and compat.scope_of(d) != "lifespan"
        ]
        beside_authentication = list(walk(tree.dependencies, self._authenticates))
        self.outside_authentication = [tree, *beside_authentication]
        self.guards = distinct(
            [node for node in listed if node.call not in ways]
            + [node for node in beside_authentication if self._is_guard(node)]
        )
        # Everything that runs after the claim, the handler itself included.
        own = replace(tree, dependencies=[d for d in tree.dependencies if d.name is not None])
        self.handler_side = [own, *walk(own.dependencies, self._authenticates)]
        # The handler's dependencies that are asked again before a replay.
        self.access_checks = distinct(list(self._find_access_checks(own.dependencies)))
        calls = [node.call for node in self.handler_side]
        calls += [self.overrides.get(call) for call in calls]
        self.sessions = tuple(is_async for is_async, call in sessions.items() if call in calls)
        # The library's session dependencies that a test has overridden, by whether they are async.
        self.overridden = {k: sessions[k] for k in self.sessions if sessions[k] in self.overrides}
        # These count whoever declares them, as a handler can reach a guard's session.
        nodes = list(walk(tree.dependencies))
        self.exit_late = [node for node in nodes if compat.exits_after_response(node)]
        # Whether one of those takes the library's session, and so may commit it.
        self.may_commit_late = any(n.call in self._session_calls for n in walk(self.exit_late))
        self.exits_early = any(
            compat.is_generator(n.call) and not compat.exits_after_response(n) for n in nodes
        )
        self.has_background_tasks = any(n.background_tasks_param_name for n in (tree, *nodes))
        self.schemes = compat.security_schemes(walk(tree.dependencies))

    def uses(self, call: Any) -> bool:
        return any(node.call is call for node in self.outside_authentication)

    def credentials(self) -> tuple[Credential, ...]:
        """Every place where authentication, or any other security scheme, may look."""
        found = [_credential_of(scheme) for scheme in self.schemes]
        for node in self._in_authentication:
            found += [Credential("header", name) for name in compat.header_names(node)]
            found += [Credential("cookie", n) for n in compat.parameter_names(node.cookie_params)]
            if not self.schemes and (node.request_param_name or node.http_connection_param_name):
                # It reads the request itself, and a session cookie is what such code looks for.
                found.append(Credential("cookie", ""))
        return tuple(dict.fromkeys(found))

    def guest_credentials(self) -> tuple[Credential, ...]:
        """The cookies and credentials that the handler declares. They tell guests apart."""
        nodes = self.outside_authentication
        found = [_credential_of(scheme) for scheme in compat.security_schemes(nodes)]
        for node in nodes:
            headers = _CREDENTIAL_HEADERS.intersection(compat.header_names(node))
            found += [Credential("header", name) for name in headers]
            found += [Credential("cookie", n) for n in compat.parameter_names(node.cookie_params)]
        return tuple(sorted(set(found)))

    def query_names(self, *, of_authentication: bool) -> frozenset[str]:
        nodes = self._in_authentication if of_authentication else self.outside_authentication
        return frozenset(compat.parameter_names(p for node in nodes for p in node.query_params))

    def meaningful_headers(self) -> tuple[bytes, ...]:
        return self._without_credentials(self.outside_authentication)

    def authentication_headers(self) -> tuple[bytes, ...]:
        """Beside a credential they say whom the caller acts for. Alone, they are the credential."""
        nodes = self._in_authentication
        has_credential = compat.security_schemes(nodes) or any(
            node.cookie_params or not _CREDENTIAL_HEADERS.isdisjoint(compat.header_names(node))
            for node in nodes
        )
        return self._without_credentials(nodes) if has_credential else ()

    def _without_credentials(self, nodes: list[Dependant]) -> tuple[bytes, ...]:
        declared = {name for node in nodes for name in compat.header_names(node)}
        credentials = {getattr(scheme.model, "name", "").lower() for scheme in self.schemes}
        return tuple(
            n.encode("latin-1") for n in sorted(declared - credentials - _NOT_IN_FINGERPRINT)
        )

    def _authenticates(self, node: Dependant) -> bool:
        if node.call in self._session_calls:
            return False
        return node.call in self.authentication.dependencies or node.call in self._identifying

    def _is_guard(self, node: Dependant) -> bool:
        """Whether it looks at the caller and at nothing else."""
        return (
            bool(node.dependencies)
            and not compat.reads_request(node)
            and not compat.exits_after_response(node)
            and all(self._authenticates(d) or self._is_guard(d) for d in node.dependencies)
        )

    def _find_access_checks(self, nodes: list[Dependant]) -> Iterator[Dependant]:
        for node in nodes:
            has_run = any(node.call is other.call for other in self._in_authentication)
            if has_run or self._is_guard(node) or self._gives_session(node):
                continue
            if self._looks_at_caller(node) and self._can_be_asked_again(node):
                yield node
            else:
                yield from self._find_access_checks(node.dependencies)

    def _looks_at_caller(self, node: Dependant) -> bool:
        """Whether it takes the caller, or the request, as every security scheme does."""
        return any(
            self._authenticates(each) or compat.takes_request(each)
            for each in walk([node], self._gives_session)
        )

    def _gives_session(self, node: Dependant) -> bool:
        """Whether it gives one of the library's sessions, or one of the app's own."""
        if node.call in self._session_calls:
            return True
        returned = compat.yielded_type(self.overrides.get(node.call, node.call))
        if isinstance(returned, type):
            return issubclass(returned, Session | AsyncSession)
        # Without an annotation, the usual `get_db` is known by its shape.
        return compat.is_generator(node.call) and not (node.dependencies or node.path_params)

    def _can_be_asked_again(self, node: Dependant) -> bool:
        """Whether it takes nothing but the caller, the request, path parameters and a session."""
        if self._authenticates(node) or node.call in self._session_calls:
            return True
        # The library's other dependencies, such as `IfMatch`, belong to the handler's work.
        if str(getattr(node.call, "__module__", "")).startswith("surefoot.web."):
            return False
        takes_anything = node.dependencies or node.path_params or compat.takes_request(node)
        return (
            bool(takes_anything or self._gives_session(node))
            and not compat.takes_input(node)
            and all(map(self._can_be_asked_again, node.dependencies))
        )


def identity(node: Dependant) -> tuple[Any, ...]:
    """The same for two nodes that share one cached value."""
    return node.call, compat.scope_of(node), sorted(compat.marker(node).scopes or ())


def distinct(nodes: list[Dependant]) -> list[Dependant]:
    identities = [identity(node) for node in nodes]
    return [node for n, node in enumerate(nodes) if identities.index(identities[n]) == n]


def _credential_of(scheme: Any) -> Credential:
    if isinstance(scheme, APIKeyBase):
        return Credential(scheme.model.in_.value, scheme.model.name)
    return Credential("header", "Authorization")
