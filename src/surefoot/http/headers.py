"""The outermost layer: start-up, shutdown, and the headers that every response has."""

import sys
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.collector import make_room_for_requests
from surefoot.core.errors import ConfigurationError
from surefoot.core.logs import request_id
from surefoot.db.faults import explain
from surefoot.http.caching import merge_vary, never_public
from surefoot.http.request import SCOPE_KEY, RequestInfo

if TYPE_CHECKING:
    from surefoot.fastapi.app import InstalledApp

# The server sends its own Date, and would send the app's as well.
_DROPPED = frozenset({b"date", b"server", b"x-powered-by", b"x-request-id"})


class HeadersMiddleware:
    def __init__(self, app: ASGIApp, site: "InstalledApp") -> None:
        self.app = app
        self._site = site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if scope["type"] != "http" or SCOPE_KEY in scope:
            return await self.app(scope, receive, send)
        scope[SCOPE_KEY] = visit = RequestInfo(scope, receive)

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = self._complete(message.get("headers", ()), visit)
            return send(message)

        token = request_id.set(visit.request_id.decode())
        try:
            await self.app(scope, receive, send_with_headers)
        except Exception as error:
            if error is not visit.refusal:
                raise
        # After an exception it stays set, so that the server's own log record has it.
        request_id.reset(token)
        # Without cycles, what the request used is freed now rather than by the collector.
        del scope[SCOPE_KEY]
        visit.exchange = None
        return None

    def _complete(
        self, own: list[tuple[bytes, bytes]], visit: RequestInfo
    ) -> list[tuple[bytes, bytes]]:
        if not (visit.exchange or self._site).setup.envelope:
            # An app that has clients keeps its own headers, a request id among them.
            names = {name for name, _ in own}
            return [*own, *(header for header in visit.reply_headers if header[0] not in names)]
        headers, vary, controls = [], b"", []
        for header in own:
            name = header[0].lower()
            if name == b"vary":
                vary += header[1] + b","
            elif name == b"cache-control":
                controls.append(header[1])
            elif name not in _DROPPED:
                headers.append(header)
        control = b", ".join(controls) or b"no-store"
        if controls and visit.exchange is not None and visit.exchange.caller is not None:
            control = never_public(control)
        headers += (b"cache-control", control), (b"vary", merge_vary(vary)), *visit.reply_headers
        return headers

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._site.setup.service
        startup = [await receive()]

        async def receive_startup_first() -> Message:
            if startup:
                return startup.pop()
            shutdown = await receive()
            # Before the app's own shutdown closes what its operations use.
            await service.stop_serving()
            return shutdown

        async def send_when_done(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                await self._site.runtime()
                make_room_for_requests()
            else:
                await service.aclose()
                # Starlette reports from within its `except`, with the whole traceback.
                if isinstance(error := sys.exception(), ConfigurationError):
                    message = {**message, "message": str(error)}
            await send(message)

        try:
            self._site.refresh()
            # Tests start one app many times.
            self._site.unfuse()
            # Ready before the app's own start-up, which may use it.
            await service.runtime()
        except Exception as error:
            await send_when_done({"type": "lifespan.startup.failed", "message": _one_line(error)})
            raise
        await self.app(scope, receive_startup_first, send_when_done)


def _one_line(error: Exception) -> str:
    if isinstance(error, ConfigurationError):
        return str(error)
    cause = " ".join(str(getattr(error, "orig", error)).split()) or type(error).__name__
    return f"{'The database cannot be reached' if explain(error) else 'Start-up failed'}: {cause}"
