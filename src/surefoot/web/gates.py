"""The gates: dependencies that run before a route's own, to apply rate limits and claim the key.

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

# The first gate calls this for a request that has reached its route without `Exchange.enter`.
Enter = Callable[[Request], Awaitable[None]]


# The key in the ASGI scope under which the results of authentication and the guards are kept.
_SOLVED = "surefoot.solved"


class Replay(HTTPException):
    """Stops FastAPI from solving the remaining dependencies, so that the handler does not run.

    It is an `HTTPException` because tracing libraries do not report those as errors.
    """

    def __init__(self) -> None:
        super().__init__(200)


def with_gates(wiring: Wiring, enter: Enter, takes_keys: bool) -> list[Dependant]:
    """Return the route's dependencies, with the gates first."""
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
        nodes.insert(
            1, compat.get_dependant(path=path, call=_session_borrower(wiring), scope="function")
        )
    if takes_keys and wiring.exit_late:
        nodes.append(compat.get_dependant(path=path, call=_yield_watcher(wiring)))
    if takes_keys and wiring.exits_early:
        nodes.append(compat.get_dependant(path=path, call=_note_return, scope="function"))
    return nodes


def _identity_gate(wiring: Wiring, enter: Enter, handed_on: int | None) -> Callable[..., Any]:
    """Make the dependency that identifies the caller and applies the rate limits.

    On a route without guards it also claims the key. It returns the user from the authenticator at
    position `handed_on`.
    """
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
    """Make the dependency that claims the key, once the route's guards have passed."""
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
    """Run the handler's access checks before a replay, and then raise to skip the handler.

    Only a 401 or 403 from a check replaces the stored response.
    """
    failures: list[Exception] = []
    for node in wiring.access_checks:
        for scope in exchange.sessions.scopes.values():
            # Make commit() only flush, so that a check neither saves rows nor fires `after_commit`
            # hooks.
            session: Any = sync_side(scope.session)
            session.commit = session.flush
        # Authentication and the guards have run, and must not run twice.
        known = {
            call: _constant_dependency(value) for call, value in request.scope[_SOLVED].items()
        }
        try:
            await compat.solve(request, node, wiring.overrides | known)
        except Exception as error:
            refusal = as_refusal(error)
            if refusal and exchange.runtime.errors.resolve(refusal).status in (401, 403):
                raise
            failures.append(error)
            for scope in exchange.sessions.scopes.values():
                await scope.release()
    # Raise an unrecognised error in preference to `Replay`, because one of the app's exception
    # handlers may turn it into a 403.
    raise next((error for error in failures if not as_refusal(error)), Replay())


def _session_borrower(wiring: Wiring) -> Callable[..., Any]:
    """Make a dependency that gives Surefoot the sessions from a test's `dependency_overrides`."""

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


def _yield_watcher(wiring: Wiring) -> Callable[..., Any]:
    """Make a dependency that notes what the route's `yield` dependencies give, and may commit.

    It is the last dependency, so it exits first. An exception that reaches it therefore did not
    come from another dependency's exit.
    """
    late = distinct(wiring.exit_late)
    # Leave out dependencies that take request parameters. Depending on one a second time would
    # report each of its validation errors twice.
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
    """Note that the handler has returned. This dependency comes last, so it exits first."""
    yield
    exchange_of(request.scope).is_tearing_down = True


def _constant_dependency(value: Any) -> Callable[[], Awaitable[Any]]:
    async def give() -> Any:
        return value

    return give
