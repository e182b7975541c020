"""How one service meets FastAPI: its ways to authenticate and its session dependencies."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from surefoot.core.caller import Caller
from surefoot.core.errors import ConfigurationError
from surefoot.db.unit import Unit
from surefoot.fastapi import compat
from surefoot.http.request import exchange_of
from surefoot.service import Service

Dependency = Callable[..., Any]


class Setup:
    def __init__(
        self,
        service: Service,
        authenticators: Sequence[Dependency],
        identify: Dependency | None,
        envelope: bool,
    ) -> None:
        self.service = service
        self.envelope = envelope
        self.authenticate_with(authenticators, identify)

        async def session(connection: HTTPConnection) -> AsyncSession:
            return await self._session(connection, is_async=True)  # type: ignore[no-any-return]

        # Async too, so that the wait for a connection takes none of the handlers' threads.
        async def sync_session(connection: HTTPConnection) -> Session:
            return await self._session(connection, is_async=False)  # type: ignore[no-any-return]

        self.session, self.sync_session = session, sync_session

    def authenticate_with(
        self, authenticators: Sequence[Dependency], identify: Dependency | None
    ) -> None:
        self.authenticators, self.identify = authenticators, identify
        self.realms = _name_realms(authenticators)

    async def to_caller(self, user: Any, extras: dict[str, Any]) -> Caller | None:
        caller = user
        if self.identify is not None:
            # With dependencies it may query a database; a plain mapping is not worth a thread.
            if extras and not inspect.iscoroutinefunction(self.identify):
                caller = await run_in_threadpool(self.identify, user, **extras)
            else:
                caller = self.identify(user, **extras)
            if not isinstance(caller, Caller) and inspect.isawaitable(caller):
                caller = await caller
        if caller is None or isinstance(caller, Caller):
            return caller
        raise ConfigurationError(
            f"Authentication gave a {type(caller).__name__}, not a Caller. "
            "Pass Surefoot(identify=lambda user: Caller(str(user.id)))."
        )

    async def _session(self, connection: HTTPConnection, is_async: bool) -> Any:
        if connection.scope["type"] == "websocket":
            unit = Unit((await self.service.runtime()).session_lane(is_async))
            compat.at_teardown(connection.scope, unit.close)
            return unit.session
        exchange = exchange_of(connection.scope)
        if exchange.setup is not self:
            raise ConfigurationError("This session belongs to another Surefoot than the app's.")
        return await exchange.session(is_async)


def _name_realms(authenticators: Sequence[Dependency]) -> list[str]:
    """The first has no name, so that adding a second way to authenticate forgets no key."""
    realms: list[str] = []
    for position, dependency in enumerate(authenticators):
        name = getattr(dependency, "__name__", type(dependency).__name__) if position else ""
        realms.append(f"{name}#{position}" if name in realms else name)
    return realms
