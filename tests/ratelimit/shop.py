"""The app under test. A token reads `id[,tenant=…][,kind=…][,org=…]`; `wrong…` is refused."""

import asyncio
import logging
import os
import time
from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException
from fastapi.security import APIKeyQuery

from surefoot import Caller, Surefoot, policy
from tests.support.parts import service_of

HOUR, DAY = 3600, 86400
QUERY_KEY = APIKeyQuery(name="key", auto_error=False)


def make_app(database=None, key_scheme=QUERY_KEY, **settings):
    calls = Counter()

    async def user(authorization: Annotated[str, Header()] = ""):
        calls["authentication"] += 1
        token = authorization.removeprefix("Bearer ").partition("#")[0]
        if not token or token.startswith("wrong"):
            raise HTTPException(int(token.partition("=")[2] or 401))
        name, *claims = token.split(",")
        return Caller(name, **dict(claim.split("=") for claim in claims))

    async def maybe_user(key: Annotated[str, Depends(key_scheme)]):
        return Caller("ana") if key == "right" else None

    surefoot = Surefoot(database, authenticate=[user, maybe_user], **settings)
    app = FastAPI()
    app.state.calls, app.state.surefoot, app.state.user = calls, surefoot, user
    surefoot.install(app)

    async def handler():
        calls["handler"] += 1
        return {"call": calls["handler"], "authentications": calls["authentication"]}

    def plan_limit(caller):
        return {"free": "1/hour", "pro": "3/hour"}.get(caller and caller.org)

    signed_in = Depends(user)
    for path, dependencies in {
        "/me": [signed_in],
        "/other": [signed_in],
        "/maybe": [Depends(maybe_user)],
        "/status": [],
        "/items/{id}": [],
        "/health": [policy(rate_limited=False)],
        "/report": [signed_in, policy(limits="1/hour")],
        "/search": [signed_in, policy(limits=["2/minute", "3/hour"])],
        "/planned": [signed_in, policy(limits=plan_limit)],
    }.items():
        app.add_api_route(path, handler, dependencies=dependencies)

    @app.post("/orders", status_code=201, dependencies=[signed_in])
    async def create(order: dict):
        return await handler()

    @app.get("/fails", dependencies=[signed_in])
    async def fails(status: int):
        raise RuntimeError("broken") if status == 500 else HTTPException(status)

    inner, outer = APIRouter(), APIRouter(dependencies=[policy(limits="2/hour")])
    inner.add_api_route("/deep", handler)
    outer.include_router(inner, prefix="/inner")
    app.include_router(outer, prefix="/outer")
    return app


def serve():
    """For a server process. `DAY_BEGAN` moves the clock, so that no test meets a window's edge."""
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    app = make_app()
    began = float(os.environ["DAY_BEGAN"])
    service_of(app).clock.skew_ms = int(-began % DAY * 1000) + 1

    @app.get("/busy/{id}")
    async def busy(id: int):
        until = time.perf_counter() + 0.005
        while time.perf_counter() < until:
            pass

    @app.get("/export", dependencies=[Depends(app.state.user), policy(concurrency=2)])
    async def export(seconds: float = 0):
        logging.info("exporting")
        await asyncio.sleep(seconds)

    @app.get("/authentications", dependencies=[policy(rate_limited=False)])
    async def authentications():
        return app.state.calls["authentication"]

    return app


def serve_traced():
    """With an OpenTelemetry SDK, for which FastAPI wraps `receive`."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    return serve()


def serve_wrapped():
    """Inside ASGI middleware that hides the server's `receive`."""
    app = serve()

    async def wrapped(scope, receive, send):
        await app(scope, lambda: receive(), send)

    return wrapped
