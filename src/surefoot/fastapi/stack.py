"""Surefoot's two places among an app's middleware: outermost and innermost."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.core.errors import ApiError
from surefoot.core.logs import log_refusal, log_unhandled
from surefoot.db.faults import explain
from surefoot.fastapi.failures import as_refusal, replace_default_handlers
from surefoot.http.answers import Answer, render_failure
from surefoot.http.exchange import Exchange
from surefoot.http.headers import HeadersMiddleware
from surefoot.http.request import SCOPE_KEY, RequestInfo

if TYPE_CHECKING:
    from surefoot.fastapi.app import InstalledApp


def build_stack(site: "InstalledApp", build: Callable[[], ASGIApp]) -> ASGIApp:
    """Built at start-up, so the exchange is innermost whenever middleware was added."""
    app = site.app
    own, own_limit = app.user_middleware, app.max_body_size
    app.user_middleware = [*own, Middleware(_Inner, site=site)]
    if site.setup.envelope:
        replace_default_handlers(app)
        if not app.exception_handlers.keys() & {500, Exception}:
            app.exception_handlers[Exception] = last_resort = partial(_last_resort, site)
            # Starlette calls it outside CORS, where a browser could not read the answer.
            for position, outer in enumerate(own[:-1]):
                if isinstance(outer.cls, type) and issubclass(outer.cls, CORSMiddleware):
                    inner = Middleware(ServerErrorMiddleware, handler=last_resort)
                    app.user_middleware.insert(position + 1, inner)
                    break
        # FastAPI's own limiter would answer in plain text.
        site.max_body_size, app.max_body_size = own_limit, None
        if own_limit is not None:
            # The router has a copy of it, which would undercut a route's higher limit.
            app.router.middleware_stack = app.router.app
    try:
        return HeadersMiddleware(build(), site)
    finally:
        app.user_middleware, app.max_body_size = own, own_limit


async def _last_resort(site: "InstalledApp", request: Request, error: Exception) -> Response:
    """The envelope for an exception in the app's middleware, outside any exchange."""
    visit: RequestInfo = request.scope[SCOPE_KEY]
    errors = site.setup.service.errors
    # Once the handler may have run, it is too late to refuse.
    if visit.exchange is None and (known := as_refusal(error)):
        if visit.refusal is not error:
            log_refusal(known, errors.entry(known), "middleware")
        visit.refusal = error
    else:
        known = explain(error)
        log_unhandled(error, "middleware")
        visit.announce_close(request.scope)
    failure = errors.resolve(known or ApiError("INTERNAL_ERROR"))
    render_failure(answer := Answer.of_failure(failure), failure, visit)
    response = Response(answer.body, failure.status)
    response.raw_headers += answer.headers
    return response


class _Inner:
    def __init__(self, app: ASGIApp, site: "InstalledApp") -> None:
        self.app = app
        self._site = site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        visit: RequestInfo = scope[SCOPE_KEY]
        if visit.exchange is not None:
            # This app is mounted in another, whose exchange now only passes messages on.
            visit.exchange.outlet.is_open = True
        if scope["headers"] != visit.raw_headers:
            # The app's middleware has rewritten them.
            visit.read_headers(scope)
        visit.exchange = Exchange(self._site, visit, scope, send)
        return await visit.exchange.run(self.app, receive)
