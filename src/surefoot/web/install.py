"""`install`, which wraps a FastAPI app in Surefoot's two middlewares and joins its lifespan.

The outer middleware (`headers.py`) is outside all of the app's own. The inner one,
`ExchangeMiddleware`, is inside them all, just before the router.
"""

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.core.errors import ApiError, ConfigurationError, Registry
from surefoot.core.logs import install_logging, log_refusal, log_unhandled
from surefoot.db.faults import explain
from surefoot.rest.answers import Answer
from surefoot.runtime import Runtime
from surefoot.web.dependencies import WEBSOCKET_SCOPES
from surefoot.web.exchange import EXCHANGE_KEY, Exchange
from surefoot.web.failures import answer_failure, as_refusal, replace_default_handlers
from surefoot.web.gates import Replay
from surefoot.web.headers import with_headers
from surefoot.web.installed_app import InstalledApp, Options
from surefoot.web.rendering import render_failure
from surefoot.web.request import REQUEST_KEY, RequestInfo
from surefoot.web.response_buffer import Stop
from surefoot.web.selfcheck import check_fastapi

# The middleware classes in these packages never commit a database transaction.
_NEVER_COMMITTING_PACKAGES = ("starlette.middleware.", "fastapi.middleware.", "uvicorn.middleware.")


def install(options: Options, app: FastAPI, parent: InstalledApp | None = None) -> InstalledApp:
    """Install Surefoot on an app. `parent` is the installed app that it is mounted in, if any."""
    installed = InstalledApp(options, app, parent, partial(install, options))
    install_logging()
    build, app_class = app.build_middleware_stack, type(app)
    app.build_middleware_stack = partial(_build_stack, installed, build)  # type: ignore[method-assign]
    app.middleware_stack = None
    app.exception_handlers[Replay] = _stop_for_replay
    openapi = options.amend_openapi(installed, app.openapi)

    def replace_openapi(_app: FastAPI, generate: Callable[[], Any]) -> None:
        nonlocal openapi
        openapi = options.amend_openapi(installed, generate)

    def serve(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return _serve_lifespan(
                installed, partial(app_class.__call__, app), scope, receive, send
            )
        return app_class.__call__(app, scope, receive, send)

    call = with_headers(serve, options.envelope)
    # The app gets a subclass of its own class, for two reasons. The outer middleware has to be in
    # `__call__`, because other libraries expect the middleware stack to begin with Starlette's own
    # layer. And `openapi` has to be a property, because an app customises its OpenAPI document by
    # assigning to it, and the new document must be amended too.
    members = {"__call__": call, "openapi": property(lambda _: openapi, replace_openapi)}
    app.__class__ = type(app_class.__name__, (app_class,), members)
    return installed


class ExchangeMiddleware:
    """The innermost middleware. It runs each HTTP request in an `Exchange`."""

    def __init__(self, app: ASGIApp, installed: InstalledApp) -> None:
        self.app = app
        self._installed = installed

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Not `async`, for speed: every coroutine in the call chain is resumed after each wait."""
        if scope["type"] == "websocket":
            return self._serve_websocket(scope, receive, send)
        if scope["type"] != "http":
            return self.app(scope, receive, send)
        installed = self._installed
        if (outer := scope.get(EXCHANGE_KEY)) is not None:
            # This app is mounted in another. The outer app's exchange must only forward messages
            # from here on, as the request is about to get a new exchange.
            outer.hand_over()
        scope[REQUEST_KEY].arrive(scope, installed.table, is_outermost=installed.parent is None)
        if (runtime := installed.ready_runtime()) is None:
            return self._start_and_serve(scope, receive, send)
        return self._serve(runtime, scope, receive, send)

    def _serve(
        self, runtime: Runtime, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        exchange = Exchange(runtime, self._installed.table, scope[REQUEST_KEY], scope, send)
        return exchange.run(self.app, receive)

    async def _start_and_serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Finish start-up first. The lifespan may not have run, or routes may be new."""
        try:
            await check_fastapi()
            runtime = await self._installed.runtime()
        except Exception as error:
            answer = answer_failure(error, explain(error), self._errors(), "start-up")
            await _as_response(answer, scope[REQUEST_KEY])(scope, receive, send)
            if explain(error) is None:
                raise
        else:
            await self._serve(runtime, scope, receive, send)

    def _errors(self) -> Registry:
        return self._installed.options.service.errors

    async def _serve_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a WebSocket, then close the database sessions that it has opened."""
        opened = scope[WEBSOCKET_SCOPES] = []
        try:
            await self.app(scope, receive, send)
        finally:
            for each in opened:
                await each.close()


def _build_stack(installed: InstalledApp, build: Callable[[], ASGIApp]) -> ASGIApp:
    """Build the app's middleware stack, with `ExchangeMiddleware` innermost.

    Starlette calls this at start-up, so it also covers middleware that was added after `install`.
    """
    app: Any = installed.app
    own, own_limit = app.user_middleware, getattr(app, "max_body_size", None)
    installed.table.has_middleware |= any(map(_may_commit, own))
    app.user_middleware = [*own, Middleware(ExchangeMiddleware, installed=installed)]
    if installed.table.envelope:
        replace_default_handlers(app)
        if not app.exception_handlers.keys() & {500, Exception}:
            app.exception_handlers[Exception] = partial(_answer_middleware_error, installed)
        # An earlier call may have set the handler, as other libraries rebuild the stack.
        handler = app.exception_handlers.get(Exception)
        if isinstance(handler, partial) and handler.func is _answer_middleware_error:
            # Starlette calls this handler outside CORSMiddleware, so its response would lack the
            # headers that let a browser read it. Catch errors just inside CORSMiddleware too.
            for position, outer in enumerate(own[:-1]):
                if isinstance(outer.cls, type) and issubclass(outer.cls, CORSMiddleware):
                    inner = Middleware(ServerErrorMiddleware, handler=handler)
                    app.user_middleware.insert(position + 1, inner)
                    break
        if own_limit is not None:
            # Surefoot enforces the app's `max_body_size` itself, because FastAPI's own 413 is plain
            # text, without the envelope.
            installed.table.max_body_size, app.max_body_size = own_limit, None
            # The router enforces the app's limit too, which would override a route's higher limit.
            app.router.middleware_stack = app.router.app
    try:
        return build()
    finally:
        app.user_middleware = own
        if own_limit is not None:
            app.max_body_size = own_limit


def _may_commit(middleware: Middleware) -> bool:
    """Whether this middleware might commit a database transaction after the handler has run."""
    module = getattr(middleware.cls, "__module__", "")
    # `BaseHTTPMiddleware` is Starlette's class, but runs a function of the app's.
    return (
        not module.startswith(_NEVER_COMMITTING_PACKAGES) or module == "starlette.middleware.base"
    )


async def _stop_for_replay(_request: Request, _error: Exception) -> Response:
    """Handle `Replay` by unwinding to the exchange, which sends the stored response."""
    raise Stop from None


async def _answer_middleware_error(
    installed: InstalledApp, incoming: Request, error: Exception
) -> Response:
    """Answer with the envelope when the app's own middleware raises, outside any exchange."""
    request: RequestInfo = incoming.scope[REQUEST_KEY]
    errors = installed.options.service.errors
    # A middleware may refuse a request by raising, but only before the request has reached the
    # router, which sets `root_path`. After that the handler may have run, so any error is a fault.
    if request.root_path is None and (known := as_refusal(error)):
        if request.refusal is not error:
            log_refusal(known, errors.entry(known), "middleware")
        request.refusal = error
    else:
        known = explain(error)
        log_unhandled(error, "middleware")
        request.announce_close(incoming.scope)
    answer = Answer.of_failure(errors.resolve(known or ApiError("INTERNAL_ERROR")), error)
    request.pending.middleware_error = error
    if request.pending.will_store(error):
        answer.make_final()
    return _as_response(answer, request)


def _as_response(answer: Answer, request: RequestInfo) -> Response:
    assert answer.failure is not None
    render_failure(answer, answer.failure, request)
    response = Response(answer.body, answer.status)
    response.raw_headers += answer.headers
    return response


async def _serve_lifespan(
    installed: InstalledApp, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Run the app's lifespan. Surefoot starts before the app does, and closes after it."""
    service = installed.options.service
    startup = [await receive()]

    async def receive_startup_first() -> Message:
        if startup:
            return startup.pop()
        shutdown = await receive()
        # Stop running operations before the app's own shutdown closes the resources that they use.
        await service.stop_serving()
        return shutdown

    async def send_when_done(message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            # Routes are protected only now, because the app's start-up may add routes and another
            # library's start-up may change them.
            await _start_all(installed)
        else:
            await service.aclose()
            # Starlette sends a failure from within its `except` block, with the whole traceback as
            # the message. A mistake in the configuration is clearer without the traceback.
            if isinstance(error := sys.exception(), ConfigurationError):
                message = {**message, "message": str(error)}
        await send(message)

    try:
        await check_fastapi()
        # Start Surefoot first, because the app's own start-up code may use it.
        await service.runtime()
    except Exception as error:
        await send_when_done(
            {"type": "lifespan.startup.failed", "message": _startup_failure_message(error)}
        )
        raise
    await app(scope, receive_startup_first, send_when_done)


async def _start_all(installed: InstalledApp) -> None:
    """Protect the routes of this app, and of the apps that are mounted in it."""
    installed.refresh(again=True)
    await installed.runtime()
    for mounted in installed.mounted:
        if mounted.options is installed.options:
            await _start_all(mounted)


def _startup_failure_message(error: Exception) -> str:
    if isinstance(error, ConfigurationError):
        return str(error)
    cause = " ".join(str(getattr(error, "orig", error)).split()) or type(error).__name__
    return f"{'The database cannot be reached' if explain(error) else 'Start-up failed'}: {cause}"
