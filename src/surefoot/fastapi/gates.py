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

from surefoot.db.connection import ManagedConnection
from surefoot.fastapi import compat
from surefoot.fastapi.bodies import digest_body
from surefoot.fastapi.compat import Dependant
from surefoot.fastapi.failures import as_refusal
from surefoot.fastapi.wiring import Wiring, distinct, identity
from surefoot.http.exchange import Exchange, exchange_of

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
    gates = [compat.get_dependant(path=path, call=gate, name=name, scope="function")]
    if watches_commits and (watcher := _commit_watcher(wiring)):
        gates.append(compat.get_dependant(path=path, call=watcher, scope="function"))
    return [*gates, *rest]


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
            # The check may commit, but nothing that it writes is kept.
            scope.state.before_commit = ManagedConnection.roll_back_on_driver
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


def _commit_watcher(wiring: Wiring) -> Callable[..., Any] | None:
    """A dependency that watches the sessions which the app's own `yield` dependencies give."""

    async def watch(request: Request, **solved: Any) -> None:
        exchange = exchange_of(request.scope)
        if exchange.attempt is not None:
            others = [s.session for s in exchange.sessions.of_handler if s.reaches_other_engines]
            for value in (*solved.values(), *others):
                exchange.request.commits.watch(value)

    # One with parameters would report their faults twice.
    plain = [node for node in wiring.exit_late if node.use_cache and not _has_parameters(node)]
    needs = {f"given_{n}": compat.marker(node) for n, node in enumerate(distinct(plain))}
    return compat.needing(watch, needs) if needs or wiring.sessions else None


def _has_parameters(node: Dependant) -> bool:
    return any(
        n.path_params or n.query_params or n.header_params or n.cookie_params or n.body_params
        for n in compat.walk([node])
    )


def _giving(value: Any) -> Callable[[], Awaitable[Any]]:
    async def give() -> Any:
        return value

    return give
