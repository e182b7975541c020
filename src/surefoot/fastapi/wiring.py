"""Reading a route's dependencies, and putting the gates in among them.

FastAPI solves dependencies in order, and skips one whose own dependencies failed validation.
So the gates depend on what must precede them, and a replay never slips past a failed guard:

    claim gate <- identity gate <- authenticators
               <- guards
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fastapi import Depends, Request

from surefoot.fastapi import compat
from surefoot.fastapi.compat import Dependant, walk
from surefoot.fastapi.setup import Setup
from surefoot.http.request import exchange_of

_NOT_IN_FINGERPRINT = frozenset(
    b"""authorization proxy-authorization cookie x-api-key api-key x-auth-token x-csrf-token
    x-csrftoken x-xsrf-token dpop user-agent idempotency-key x-request-id x-correlation-id
    traceparent tracestate baggage b3 x-b3-traceid x-b3-spanid x-b3-parentspanid x-b3-sampled
    sentry-trace x-amzn-trace-id x-cloud-trace-context x-trace-id x-forwarded-for x-real-ip
    forwarded content-length content-type""".split()
)


class Wiring:
    """What a route's dependency tree says, under one set of `dependency_overrides`."""

    def __init__(self, setup: Setup, root: Dependant, overrides: Mapping[Any, Any]) -> None:
        self._setup = setup
        self.overrides = dict(overrides)
        self._root = root
        tree = compat.with_overrides(root, overrides) if overrides else root
        self._extras = self._identify_extras()
        extras = self._extras and compat.get_dependant(path=root.path or "", call=self._extras)
        self._identifying = [child.call for child in extras.dependencies] if extras else []

        found = [node for node in walk(tree.dependencies) if node.call in setup.authenticators]
        self.authenticators = sorted(_distinct(found), key=self._position)
        listed = [d for d in tree.dependencies if d.name is None and d.scope != "lifespan"]
        beside_authentication = list(walk(tree.dependencies, self._authenticates))
        self._guards = _distinct(
            [d for d in listed if d.call not in setup.authenticators]
            + [node for node in beside_authentication if self._is_guard(node)]
        )
        # Everything that runs after the claim, the handler itself included.
        own = replace(tree, dependencies=[d for d in tree.dependencies if d.name is not None])
        self.handler_side = [own, *walk(own.dependencies, self._authenticates)]
        self.outside_authentication = [tree, *beside_authentication]

        calls = [self.overrides.get(node.call, node.call) for node in self.handler_side]
        kinds = {True: setup.session, False: setup.sync_session}
        # Whether each of the library's sessions that the handler uses is async.
        self.sessions = [is_async for is_async, call in kinds.items() if call in calls]
        # Whoever declares it: a handler can reach a guard's session, or its user's.
        self.exits_late = any(map(compat.exits_after_response, walk(tree.dependencies)))
        self.fingerprinted_headers = self._fingerprinted_headers(tree)

    def gated(self) -> list[Dependant]:
        """The route's dependencies, with the gates first."""
        rest = [d for d in self._root.dependencies if d.name is not None or d.scope == "lifespan"]
        name, handed_on = None, None
        for position, node in enumerate(self.authenticators):
            # The gate passes the user on, which saves solving authentication's parameters twice.
            if twin := next((d for d in rest if _identity(d) == _identity(node)), None):
                name, handed_on = twin.name, position
                rest = [d for d in rest if d is not twin]
                break
        gate = self._identity_gate(handed_on)
        if self._guards:
            gate = self._claim_gate(gate)
        hoisted = [_identity(node) for node in self.authenticators + self._guards]
        rest = [replace(d, use_cache=True) if _identity(d) in hoisted else d for d in rest]
        first = compat.get_dependant(
            path=self._root.path or "", call=gate, name=name, scope="function"
        )
        return [first, *rest]

    def _identity_gate(self, handed_on: int | None) -> Callable[..., Any]:
        setup, claims = self._setup, not self._guards
        users = {f"user_{n}": node for n, node in enumerate(self.authenticators)}
        user_to_hand_on = f"user_{handed_on}"
        realms = {name: setup.realms[self._position(node)] for name, node in users.items()}

        async def gate(request: Request, **solved: Any) -> Any:
            exchange, caller, realm = exchange_of(request.scope), None, ""
            for name, realm in realms.items():  # noqa: B007 - the realm that ends the loop counts
                if solved[name] is not None:
                    caller = await setup.to_caller(solved[name], solved.get("extras", {}))
                    break
            await exchange.admit(caller, realm)
            if claims:
                await exchange.claim(request)
            return solved.get(user_to_hand_on)

        needs: dict[str, Any] = {name: compat.marker(node) for name, node in users.items()}
        if users and self._extras:
            needs["extras"] = Depends(self._extras)
        return _needing(gate, needs)

    def _claim_gate(self, identity_gate: Callable[..., Any]) -> Callable[..., Any]:
        async def gate(request: Request, **solved: Any) -> Any:
            await exchange_of(request.scope).claim(request)
            return solved["user"]

        guards = {f"guard_{n}": compat.marker(node) for n, node in enumerate(self._guards)}
        return _needing(gate, {"user": Depends(identity_gate), **guards})

    def _identify_extras(self) -> Callable[..., Any] | None:
        """A dependency that gathers what `identify` asks for besides the user."""
        identify = self._setup.identify
        if identify is None or not (parameters := compat.parameters_after_first(identify)):
            return None

        async def extras(**solved: Any) -> dict[str, Any]:
            return solved

        return compat.declare(extras, parameters)

    def _position(self, node: Dependant) -> int:
        return self._setup.authenticators.index(node.call)

    def _authenticates(self, node: Dependant) -> bool:
        if node.call in (self._setup.session, self._setup.sync_session):
            return False
        return node.call in self._setup.authenticators or node.call in self._identifying

    def _is_guard(self, node: Dependant) -> bool:
        """Whether it looks at the caller and at nothing else."""
        return (
            bool(node.dependencies)
            and not compat.reads_request(node)
            and not compat.exits_after_response(node)
            and all(self._authenticates(d) or self._is_guard(d) for d in node.dependencies)
        )

    def _fingerprinted_headers(self, tree: Dependant) -> list[bytes]:
        declared = {n for node in self.outside_authentication for n in compat.header_names(node)}
        schemes = compat.security_schemes(walk(tree.dependencies))
        credentials = {getattr(scheme.model, "name", "").lower().encode() for scheme in schemes}
        return sorted(declared - credentials - _NOT_IN_FINGERPRINT)


def _identity(node: Dependant) -> tuple[Any, ...]:
    return node.call, node.scope, sorted(compat.marker(node).scopes or ())


def _distinct(nodes: list[Dependant]) -> list[Dependant]:
    identities = [_identity(node) for node in nodes]
    return [node for n, node in enumerate(nodes) if identities.index(identities[n]) == n]


def _needing(gate: Callable[..., Any], needs: Mapping[str, Any]) -> Callable[..., Any]:
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(name, keyword, default=need) for name, need in needs.items()]
    return compat.declare(
        gate, [inspect.Parameter("request", keyword, annotation=Request), *parameters]
    )
