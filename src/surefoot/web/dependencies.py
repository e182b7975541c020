"""The dependencies that give a handler a session, a derived key or the API version."""

import uuid
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Annotated, Any

from fastapi import Depends, Request
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, class_mapper
from starlette.requests import HTTPConnection

from surefoot.core.errors import ConfigurationError
from surefoot.db.scope import scope_of
from surefoot.service import Service
from surefoot.web.exchange import Exchange, exchange_of

# The key, in a WebSocket's ASGI scope, of the sessions to close when the connection ends.
WEBSOCKET_SCOPES = "surefoot.scopes"


class SessionDependencies:
    """The two dependencies behind `surefoot.session` and `surefoot.sync_session`."""

    def __init__(self, service: Service, envelope: bool) -> None:
        self._service = service
        for factory in service.sessions.values() if envelope else ():
            factory.listen("loaded_as_persistent", _note_if_versioned)
            factory.listen("pending_to_persistent", _note_if_versioned)

        async def session(connection: HTTPConnection) -> AsyncSession:
            return await self._open(connection, is_async=True)  # type: ignore[no-any-return]

        # This dependency is async although its session is not, so that waiting here does not hold
        # one of the threads that run blocking handlers.
        async def sync_session(connection: HTTPConnection) -> Session:
            return await self._open(connection, is_async=False)  # type: ignore[no-any-return]

        # The key is whether the dependency's session is async.
        self.by_kind: dict[bool, Callable[..., Awaitable[Any]]] = {
            True: session,
            False: sync_session,
        }

    async def _open(self, connection: HTTPConnection, is_async: bool) -> Any:
        if connection.scope["type"] == "websocket":
            scope = (await self._service.runtime()).pools.open_scope(is_async)
            connection.scope[WEBSOCKET_SCOPES].append(scope)
            return scope.session
        exchange = exchange_of(connection.scope)
        if exchange.runtime.settings is not self._service.settings:
            raise ConfigurationError("This session belongs to another Surefoot than the app's.")
        if exchange.request.route is None:
            raise ConfigurationError("This route is not protected; call surefoot.install(app).")
        return await exchange.session(is_async)


@lru_cache(maxsize=1024)
def _is_versioned(model: type) -> bool:
    return class_mapper(model).version_id_col is not None


def _note_if_versioned(session: Session, row: Any) -> None:
    """Tell the request's renderer of a row with a version column, which its ETag may need."""
    if _is_versioned(row.__class__):
        scope = scope_of(session)
        if scope is not None and isinstance(scope.origin, Exchange):
            scope.origin.renderer.note_versioned(row)


async def read_derived_key(request: Request) -> str:
    attempt = exchange_of(request.scope).attempt
    return attempt.request.key.derived() if attempt else str(uuid.uuid4())


async def read_api_version(request: Request) -> str | None:
    return request.headers.get("x-api-version")


DerivedKey = Annotated[str, Depends(read_derived_key)]
"""Annotate a handler's parameter with this to get an idempotency key to pass on to a provider.

Every retry with the same `Idempotency-Key` gets the same UUID. A request without a key gets a
random one.
"""

ApiVersion = Annotated[str | None, Depends(read_api_version)]
"""Annotate a handler's parameter with this to get the `X-Api-Version` header, or `None`.

The header is only a hint to the handler: the path alone decides which route runs.
"""
