"""The dependencies that Surefoot puts before a route's own: they count, and claim or replay.

FastAPI solves dependencies in order, and skips one whose own dependencies failed validation.
So the gates depend on what must precede them, and a replay never slips past a failed guard:

    claim gate <- identity gate <- authenticators
               <- guards
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from surefoot.web import compat
from surefoot.web.bodies import digest_body
from surefoot.web.compat import Dependant
from surefoot.web.exchange import Exchange, exchange_of
from surefoot.web.failures import as_refusal
from surefoot.web.wiring import Wiring, identity

# Called by the first gate, for a request that has come to its route by another way.
Enter = Callable[[Request], Awaitable[None]]


# The values of authentication and the guards, by their dependency.
_SOLVED = "surefoot.solved"


class Replay(HTTPException):
    """Ends the solving of dependencies. To a tracer, this kind of exception is no fault."""

    def __init__(self) -> None:
        super().__init__(200)


def with_gates(wiring: Wiring, enter: Enter, watches_commits: bool) -> list[Dependant]:
    """The route's dependencies, with the gates first."""
    root = wiring.root
    rest = [d for d in root.dependencies if d.name is not None or d.scope == "lifespan"]
    name, handed_on = None, None
    for position, node in enumerate(wiring.authenticators):
        # The gate passes the user on, which saves solving authentication's parameters twice.
        if twin := next((d for d in rest if identity(d) == identity(node)), None):
            name, handed_on = twin.name, position
            rest = [d for d in rest if d is not twin]
            break
    gate = _identity_gate(wiring, enter, handed_on)
    if wiring.guards:
        gate = _claim_gate(wiring, gate)
    hoisted = [identity(node) for node in wiring.authenticators + wiring.guards]
    rest = [replace(d, use_cache=True) if identity(d) in hoisted else d for d in rest]
    path = root.path or ""
    nodes = [compat.get_dependant(path=path, call=gate, name=name, scope="function"), *rest]
    return list(map(_watching_commits, nodes)) if watches_commits else nodes


def _identity_gate(wiring: Wiring, enter: Enter, handed_on: int | None) -> Callable[..., Any]:
    authentication = wiring.authentication
    users = {f"user_{n}": node for n, node in enumerate(wiring.authenticators)}
    user_to_hand_on = f"user_{handed_on}"

    async def gate(request: Request, **solved: Any) -> Any:
        exchange, caller, realm = exchange_of(request.scope), None, ""
        if exchange.request.route is None:
            await enter(request)
        for name, node in users.items():
            if solved[name] is not None:
                caller = await authentication.to_caller(solved[name], solved.get("extras", {}))
                realm = authentication.realm_of(node.call)
                break
        exchange.limiter.incoming = request
        await exchange.admit(caller, realm)
        if wiring.access_checks:
            request.scope[_SOLVED] = {node.call: solved[name] for name, node in users.items()}
        if not (wiring.guards or await exchange.claim(partial(digest_body, request))):
            await _replay(wiring, exchange, request)
        return solved.get(user_to_hand_on)

    needs: dict[str, Any] = {name: compat.marker(node) for name, node in users.items()}
    if users and authentication.extras:
        needs["extras"] = Depends(authentication.extras)
    return compat.needing(gate, needs)


def _claim_gate(wiring: Wiring, identity_gate: Callable[..., Any]) -> Callable[..., Any]:
    guards = {f"guard_{n}": node for n, node in enumerate(wiring.guards)}

    async def gate(request: Request, **solved: Any) -> Any:
        exchange = exchange_of(request.scope)
        if not await exchange.claim(partial(digest_body, request)):
            if wiring.access_checks:
                request.scope[_SOLVED] |= {n.call: solved[name] for name, n in guards.items()}
            await _replay(wiring, exchange, request)
        return solved["user"]

    needs = {name: compat.marker(node) for name, node in guards.items()}
    return compat.needing(gate, {"user": Depends(identity_gate), **needs})


async def _replay(wiring: Wiring, exchange: Exchange, request: Request) -> None:
    """Ask the handler's access checks again. The exchange lets only their 401 or 403 stand."""
    failures: list[Exception] = []
    for node in wiring.access_checks:
        for scope in exchange.sessions.scopes.values():
            scope.keep_nothing()
        # Authentication and the guards have run, and must not run twice.
        known = {call: _giving(value) for call, value in request.scope[_SOLVED].items()}
        try:
            await compat.solve(request, node, wiring.overrides | known)
        except Exception as error:
            refusal = as_refusal(error)
            if refusal and exchange.runtime.errors.resolve(refusal).status in (401, 403):
                raise
            failures.append(error)
            for scope in exchange.sessions.scopes.values():
                await scope.release()
    # An exception handler of the app's may yet make a 403 of one.
    raise next((error for error in failures if not as_refusal(error)), Replay())


def _watching_commits(node: Dependant) -> Dependant:
    """The tree, with a node above each `yield` dependency that watches the session it gives."""
    node = replace(node, dependencies=list(map(_watching_commits, node.dependencies)))
    if not compat.exits_after_response(node):
        return node

    async def watch(request: Request, given: Any) -> Any:
        if b"idempotency-key" in (info := exchange_of(request.scope).request).headers:
            info.commits.watch(given)
        return given

    call = compat.needing(watch, {"given": compat.marker(node)})
    watcher = compat.get_dependant(path=node.path or "", call=call, name=node.name)
    return replace(watcher, dependencies=[replace(node, name="given")])


def _giving(value: Any) -> Callable[[], Awaitable[Any]]:
    async def give() -> Any:
        return value

    return give
