"""Reading a route's dependency tree: who authenticates, what guards, and what the handler uses."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fastapi.security.api_key import APIKeyBase

from surefoot.web import compat
from surefoot.web.authentication import Authentication
from surefoot.web.compat import Dependant, walk
from surefoot.web.route import Credential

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
        listed = [d for d in tree.dependencies if d.name is None and d.scope != "lifespan"]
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
        calls = [self.overrides.get(node.call, node.call) for node in self.handler_side]
        self.sessions = tuple(is_async for is_async, call in sessions.items() if call in calls)
        # Whoever declares it: a handler can reach a guard's session, or its user's.
        self.exit_late = [n for n in walk(tree.dependencies) if compat.exits_after_response(n)]
        self.schemes = compat.security_schemes(walk(tree.dependencies))

    def uses(self, call: Any) -> bool:
        return any(node.call is call for node in self.outside_authentication)

    def credentials(self) -> tuple[Credential, ...]:
        """Every place where authentication, or any other security scheme, may look."""
        found = [
            Credential(scheme.model.in_.value, scheme.model.name)
            if isinstance(scheme, APIKeyBase)
            else Credential("header", "Authorization")
            for scheme in self.schemes
        ]
        for node in self._in_authentication:
            found += [Credential("header", name) for name in compat.header_names(node)]
            found += [Credential("cookie", n) for n in compat.parameter_names(node.cookie_params)]
            if not self.schemes and (node.request_param_name or node.http_connection_param_name):
                # It reads the request itself, and a session cookie is what such code looks for.
                found.append(Credential("cookie", ""))
        return tuple(dict.fromkeys(found))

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
            if self._authenticates(node) or self._is_guard(node):
                continue
            takes_caller = any(map(self._authenticates, walk(node.dependencies)))
            if takes_caller and self._can_be_asked_again(node):
                yield node
            else:
                yield from self._find_access_checks(node.dependencies)

    def _can_be_asked_again(self, node: Dependant) -> bool:
        """Whether it takes nothing but the caller, path parameters and the library's session."""
        if self._authenticates(node) or node.call in self._session_calls:
            return True
        return (
            bool(node.dependencies or node.path_params)
            and not compat.reads_request(node, but_path=True)
            and all(map(self._can_be_asked_again, node.dependencies))
        )


def identity(node: Dependant) -> tuple[Any, ...]:
    """The same for two nodes that share one cached value."""
    return node.call, node.scope, sorted(compat.marker(node).scopes or ())


def distinct(nodes: list[Dependant]) -> list[Dependant]:
    identities = [identity(node) for node in nodes]
    return [node for n, node in enumerate(nodes) if identities.index(identities[n]) == n]
