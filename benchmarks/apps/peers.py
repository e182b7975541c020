"""The stack that Surefoot replaces, each part in its fastest set-up that is still correct."""

import math
import os
from typing import Annotated, Any

import fastapi_idempotency_key
import idemkit
from asgi_correlation_id import CorrelationIdMiddleware
from fastapi import Depends, FastAPI, Request
from fastapi_idempotency_key.backends.sqlite import SQLiteBackend
from fastapi_pagination import Page, add_pagination
from fastapi_pagination.ext.sqlalchemy import apaginate
from idemkit.backends.postgres import PostgresBackend
from idemkit.backends.redis import RedisBackend
from slowapi import Limiter
from slowapi.middleware import SlowAPIASGIMiddleware
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncSession
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from throttled.asyncio import RedisStore, Throttled

from benchmarks.apps import database
from benchmarks.apps.shop import (
    POOL_SIZE,
    UNREACHABLE_LIMIT,
    USERS,
    CurrentUser,
    Order,
    OrderOut,
    create_shop,
    orders_of,
)


def _user_id(headers: Any) -> str:
    # Middleware runs before the route's authentication, so it has to find the user for itself.
    # It is spared verifying the JWT again, which a real service would have to do.
    user = USERS.get(headers.get("authorization", "").removeprefix("Bearer "))
    return str(user.id) if user else "anonymous"


def _caller(request: Request) -> str:
    return _user_id(request.headers)


class ScopeKeyByUser:
    """fastapi-idempotency-key has one namespace, in which users get each other's responses."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = MutableHeaders(scope=scope)
            if key := headers.get("idempotency-key"):
                headers["idempotency-key"] = f"{_user_id(headers)}:{key}"
        await self.app(scope, receive, send)


class ThrottleByUser:
    """Counts each request with throttled-py, and sends the limit headers that Surefoot sends."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        # The fixed window is its fastest algorithm: one INCRBY for each request, and no script.
        store = RedisStore(server=os.environ["BENCH_REDIS_URL"])
        self.throttle = Throttled(using="fixed_window", quota=UNREACHABLE_LIMIT, store=store)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        result = await self.throttle.limit(_user_id(Headers(scope=scope)))
        state = result.state
        limit_headers = [
            (b"x-ratelimit-limit", b"%d" % state.limit),
            (b"x-ratelimit-remaining", b"%d" % state.remaining),
            (b"x-ratelimit-reset", b"%d" % math.ceil(state.reset_after)),
        ]

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *limit_headers]}
            await send(message)

        app = self.app
        if result.limited:
            retry_after = str(math.ceil(state.retry_after))
            app = Response(status_code=429, headers={"Retry-After": retry_after})
        await app(scope, receive, send_with_headers)


async def _skip_reset(connection: object) -> None:
    """idemkit leaves no session state, so asyncpg's reset on release is a wasted round trip."""


def _add_idempotency(app: FastAPI, store: str) -> None:
    url = os.environ["BENCH_DATABASE_URL"]
    if store == "sqlite":
        # In a file of its own, so that it never waits for the app's writer.
        app.add_middleware(
            fastapi_idempotency_key.IdempotencyMiddleware,
            backend=SQLiteBackend(f"{make_url(url).database}.keys"),
            replay_header_name="Idempotent-Replayed",
        )
        app.add_middleware(ScopeKeyByUser)
        return
    backend = (
        RedisBackend.from_url(os.environ["BENCH_REDIS_URL"])
        if store == "redis"
        else PostgresBackend.from_url(url, max_size=POOL_SIZE, reset=_skip_reset)
    )
    # Its "stripe" mode only renames the replay header and two statuses.
    config = idemkit.HttpConfig(scope=_caller, compat_mode="stripe")
    app.add_middleware(idemkit.IdempotencyMiddleware, backend=backend, config=config)


def _add_limiter(app: FastAPI, library: str) -> None:
    if library == "throttled":
        app.add_middleware(ThrottleByUser)
        return
    app.state.limiter = Limiter(
        key_func=_caller,
        application_limits=[UNREACHABLE_LIMIT],
        storage_uri=os.environ["BENCH_REDIS_URL"],
        # The headers cost slowapi two more round trips, but without them a 429 has no Retry-After.
        headers_enabled=True,
    )
    app.add_middleware(SlowAPIASGIMiddleware)


def create_app() -> FastAPI:
    app = create_shop(database.session, database.sync_session)

    @app.get("/v1/orders")
    async def list_orders(
        user: CurrentUser, session: Annotated[AsyncSession, Depends(database.session)]
    ) -> Page[OrderOut]:
        return await apaginate(session, orders_of(user).order_by(Order.id), subquery_count=False)

    add_pagination(app)
    _add_idempotency(app, os.environ["BENCH_KEY_STORE"])
    _add_limiter(app, os.environ.get("BENCH_LIMITER", "throttled"))
    app.add_middleware(CorrelationIdMiddleware)
    return app
