"""Sorting a route's dependencies into authentication, guards and the handler's own.

An authenticator is one of the service's `authenticate` dependencies. It runs first.

A guard runs next, before the idempotency key is claimed. Guards are the entries of a route's,
router's or app's `dependencies=[...]`, and those of the handler's dependencies that look only at
the caller, such as `require_admin`.

An access check is a dependency of the handler that looks at the caller or the request, and takes
nothing else but path parameters and a session. It runs with the handler, but also before a replay,
so that a caller who has lost access gets a 401 or 403 and not the stored response.
"""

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
# These headers identify nobody, and a retry may send other values in them.
_INCIDENTAL_NAMES = """x-csrf-token x-csrftoken x-xsrf-token dpop user-agent idempotency-key
    x-request-id x-correlation-id traceparent tracestate baggage b3 x-b3-traceid x-b3-spanid
    x-b3-parentspanid x-b3-sampled sentry-trace x-amzn-trace-id x-cloud-trace-context x-trace-id
    x-forwarded-for x-real-ip forwarded content-length content-type"""
_INCIDENTAL_HEADERS = frozenset(_INCIDENTAL_NAMES.split())
_NOT_IN_FINGERPRINT = _CREDENTIAL_HEADERS | _INCIDENTAL_HEADERS
# A session cookie whose name is not known. It puts Cookie in Vary. No cookie can have ";" as its
# name, so a visitor is never taken to have sent it, which would count as a failed login.
_UNKNOWN_COOKIE = Credential("cookie", ";")


class Wiring:
    """The roles of one route's dependencies, under one set of `dependency_overrides`."""

    def __init__(
        self,
        root: Dependant,
        authentication: Authentication,
        sessions: Mapping[bool, Any],
        overrides: Mapping[Any, Any],
    ) -> None:
        """`sessions` holds the library's two session dependencies, by whether they are async."""
        self.root = root
        self.authentication = authentication
        self.overrides = dict(overrides)
        self._session_calls = list(sessions.values())
        tree = compat.with_overrides(root, overrides) if overrides else root
        configured, extras = authentication.dependencies, authentication.extras
        # What `identify` depends on counts as a part of authentication.
        identifying = [compat.get_dependant(path=root.path or "", call=extras)] if extras else []
        self._identifying = [child.call for node in identifying for child in node.dependencies]

        found = [node for node in walk(tree.dependencies) if node.call in configured]
        self.authenticators = sorted(distinct(found), key=lambda node: configured.index(node.call))
        self._in_authentication = list(walk(found + identifying)) if found else []
        # The entries of `dependencies=[...]` have no name, since no parameter takes their value.
        listed = [
            d for d in tree.dependencies if d.name is None and compat.scope_of(d) != "lifespan"
        ]
        beside_authentication = list(walk(tree.dependencies, self._authenticates))
        self.outside_authentication = [tree, *beside_authentication]
        self.guards = distinct(
            [node for node in listed if node.call not in configured]
            + [node for node in beside_authentication if self._is_guard(node)]
        )
        # Everything that runs after the claim, the handler itself included.
        own = replace(tree, dependencies=[d for d in tree.dependencies if d.name is not None])
        self.handler_side = [own, *walk(own.dependencies, self._authenticates)]
        # The handler's dependencies that also run before a replay.
        self.access_checks = distinct(list(self._find_access_checks(own.dependencies)))
        calls = [node.call for node in self.handler_side]
        calls += [self.overrides.get(call) for call in calls]
        self.sessions = tuple(is_async for is_async, call in sessions.items() if call in calls)
        # The library's session dependencies that a test has overridden, by whether they are async.
        self.overridden = {k: sessions[k] for k in self.sessions if sessions[k] in self.overrides}
        # The rest looks at the whole tree, since a handler can reach a session that a guard has
        # opened. `exit_late` lists the `yield` dependencies that exit after the response is sent.
        nodes = list(walk(tree.dependencies))
        self.exit_late = [node for node in nodes if compat.exits_after_response(node)]
        # Whether any of `exit_late` takes the library's session, and so may commit it.
        self.may_commit_late = any(n.call in self._session_calls for n in walk(self.exit_late))
        self.exits_early = any(
            compat.is_generator(n.call) and not compat.exits_after_response(n) for n in nodes
        )
        self.has_background_tasks = any(n.background_tasks_param_name for n in (tree, *nodes))
        self.schemes = compat.security_schemes(walk(tree.dependencies))

    def uses(self, call: Any) -> bool:
        """Whether the route has this dependency anywhere outside authentication."""
        return any(node.call is call for node in self.outside_authentication)

    def credentials(self) -> tuple[Credential, ...]:
        """Return every header, cookie and query parameter that may carry a credential."""
        found = [_credential_of(scheme) for scheme in self.schemes]
        for node in self._in_authentication:
            headers = (n for n in compat.header_names(node) if n not in _INCIDENTAL_HEADERS)
            found += [Credential("header", name) for name in headers]
            found += [Credential("cookie", n) for n in compat.parameter_names(node.cookie_params)]
            if not self.schemes and (node.request_param_name or node.http_connection_param_name):
                # Authentication that reads the request itself usually looks for a session cookie.
                found.append(_UNKNOWN_COOKIE)
        return tuple(dict.fromkeys(found))

    def guest_credentials(self) -> tuple[Credential, ...]:
        """Return the cookies and credentials that the handler declares, which tell guests apart."""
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
        """Return the headers, declared outside authentication, that count in the fingerprint."""
        return self._without_credentials(self.outside_authentication)

    def authentication_headers(self) -> tuple[bytes, ...]:
        """Return the headers, declared by authentication, that count in the fingerprint.

        Where authentication has a recognisable credential, its other headers say whom the caller
        acts for, as `X-Tenant` does, so they count. Where it has none, those headers must be the
        credential, which a retry may have refreshed, so they do not count.
        """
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
        """Whether the dependency is an authenticator, or something that `identify` depends on."""
        if node.call in self._session_calls:
            return False
        return node.call in self.authentication.dependencies or node.call in self._identifying

    def _is_guard(self, node: Dependant) -> bool:
        """Whether the dependency looks at the caller and at nothing else."""
        return (
            bool(node.dependencies)
            and not compat.reads_request(node)
            and not compat.exits_after_response(node)
            and all(self._authenticates(d) or self._is_guard(d) for d in node.dependencies)
        )

    def _find_access_checks(self, nodes: list[Dependant]) -> Iterator[Dependant]:
        """Yield the outermost dependencies that qualify as access checks."""
        for node in nodes:
            has_run = any(node.call is other.call for other in self._in_authentication)
            if has_run or self._is_guard(node) or self._gives_session(node):
                continue
            if self._looks_at_caller(node) and self._can_run_before_replay(node):
                yield node
            else:
                yield from self._find_access_checks(node.dependencies)

    def _looks_at_caller(self, node: Dependant) -> bool:
        """Whether the dependency takes the caller, or the request as every security scheme does."""
        return any(
            self._authenticates(each) or compat.takes_request(each)
            for each in walk([node], self._gives_session)
        )

    def _gives_session(self, node: Dependant) -> bool:
        """Whether the dependency gives a SQLAlchemy session, the library's or the app's own."""
        if node.call in self._session_calls:
            return True
        returned = compat.yielded_type(self.overrides.get(node.call, node.call))
        if isinstance(returned, type):
            return issubclass(returned, Session | AsyncSession)
        # With no return type to go by, take it for the usual `get_db` if it is a generator that has
        # no dependencies and no path parameters.
        return compat.is_generator(node.call) and not (node.dependencies or node.path_params)

    def _can_run_before_replay(self, node: Dependant) -> bool:
        """Whether the dependency takes only the caller, request, path parameters or a session."""
        if self._authenticates(node) or node.call in self._session_calls:
            return True
        # The library's other dependencies, such as `IfMatch`, belong to the handler's work.
        if str(getattr(node.call, "__module__", "")).startswith("surefoot.web."):
            return False
        takes_anything = node.dependencies or node.path_params or compat.takes_request(node)
        return (
            bool(takes_anything or self._gives_session(node))
            and not compat.takes_input(node)
            and all(map(self._can_run_before_replay, node.dependencies))
        )


def identity(node: Dependant) -> tuple[Any, ...]:
    """Return a key that is equal for two nodes if FastAPI caches one value for both."""
    return node.call, compat.scope_of(node), sorted(compat.marker(node).scopes or ())


def distinct(nodes: list[Dependant]) -> list[Dependant]:
    """Drop each node that shares its cached value with an earlier node."""
    identities = [identity(node) for node in nodes]
    return [node for n, node in enumerate(nodes) if identities.index(identities[n]) == n]


def _credential_of(scheme: Any) -> Credential:
    if isinstance(scheme, APIKeyBase):
        return Credential(scheme.model.in_.value, scheme.model.name)
    return Credential("header", "Authorization")
