"""The dependencies that Surefoot puts before a route's own: they count, and claim or replay.

FastAPI solves dependencies in order, and skips one whose own dependencies failed validation.
So the gates depend on what must precede them, and a replay never slips past a failed guard:

    claim gate <- identity gate <- authenticators
               <- guards
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Depends, Request
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.exceptions import HTTPException

from surefoot.core.errors import ConfigurationError
from surefoot.db.factory import sync_side
from surefoot.web import compat
from surefoot.web.body_digest import digest_body
from surefoot.web.compat import Dependant
from surefoot.web.dependency_tree import Wiring, distinct, identity
from surefoot.web.exchange import Exchange, exchange_of
from surefoot.web.failures import as_refusal

# Called by the first gate, for a request that has come to its route by another way.
Enter = Callable[[Request], Awaitable[None]]


# The values of authentication and the guards, by their dependency.
_SOLVED = "surefoot.solved"


class Replay(HTTPException):
    """Ends the solving of dependencies. To a tracer, this kind of exception is no fault."""

    def __init__(self) -> None:
        super().__init__(200)


def with_gates(wiring: Wiring, enter: Enter, takes_keys: bool) -> list[Dependant]:
    """The route's dependencies, with the gates first."""
    root = wiring.root
    rest = [d for d in root.dependencies if d.name is not None or compat.scope_of(d) == "lifespan"]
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
    if wiring.overridden:
        nodes.insert(1, compat.get_dependant(path=path, call=_borrowing(wiring), scope="function"))
    if takes_keys and wiring.exit_late:
        nodes.append(compat.get_dependant(path=path, call=_watching(wiring)))
    if takes_keys and wiring.exits_early:
        nodes.append(compat.get_dependant(path=path, call=_note_return, scope="function"))
    return nodes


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
            # Its commit() only flushes, so that no `after_commit` hook fires either.
            session: Any = sync_side(scope.session)
            session.commit = session.flush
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


def _borrowing(wiring: Wiring) -> Callable[..., Any]:
    """A dependency that hands the library the sessions which a test has put in place of its own."""

    async def borrow(request: Request, **given: Any) -> None:
        exchange = exchange_of(request.scope)
        for is_async, call in wiring.overridden.items():
            # A test whose handler never reaches the database may give None, or a mock.
            if not isinstance(session := given[f"session_{is_async}"], Session | AsyncSession):
                continue
            scope, override = exchange.sessions.open(is_async, exchange), wiring.overrides[call]
            if scope.commits_on_success and compat.always_exits_before_response(override):
                raise ConfigurationError(
                    "FastAPI before 0.118 ends this `yield` override before Surefoot can commit "
                    "its session. Override it with a function that returns the session."
                )
            scope.borrow(session)

    needs = {f"session_{is_async}": Depends(call) for is_async, call in wiring.overridden.items()}
    return compat.needing(borrow, needs)


def _watching(wiring: Wiring) -> Callable[..., Any]:
    """A dependency that looks at what the route's `yield` dependencies give, and may yet commit.

    It comes last, so it ends first: an exception that reaches it is not from one of them.
    """
    late = distinct(wiring.exit_late)
    # Asking again for one that has parameters would report each of their errors twice.
    shared = [
        node
        for node in late
        if node.use_cache
        and not any(each.path_params or compat.takes_input(each) for each in compat.walk([node]))
    ]

    async def watch(request: Request, **given: Any) -> AsyncIterator[None]:
        exchange = exchange_of(request.scope)
        pending = exchange.request.pending
        if exchange.attempt is not None:
            pending.note_dependencies(given.values(), are_all=len(shared) == len(late))
        try:
            yield
        except Exception:
            pending.has_failed_in_background = True
            raise
        finally:
            pending.has_hidden_work = False

    return compat.needing(watch, {f"given_{n}": compat.marker(v) for n, v in enumerate(shared)})


async def _note_return(request: Request) -> AsyncIterator[None]:
    """A dependency that comes last, so it ends as soon as the handler has returned."""
    yield
    exchange_of(request.scope).is_tearing_down = True


def _giving(value: Any) -> Callable[[], Awaitable[Any]]:
    async def give() -> Any:
        return value

    return give
