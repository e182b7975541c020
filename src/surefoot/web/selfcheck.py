"""A check at start-up that the installed FastAPI runs Surefoot's gates, and in the right order.

Surefoot has no upper bound on FastAPI's version, although `compat.py` relies on undocumented parts
of it. If a release changes those, start-up stops rather than serving unprotected routes.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from fastapi import APIRouter, Depends
from fastapi.applications import FastAPI
from starlette.types import Receive, Scope, Send

from surefoot.web import compat

_ORDER = ["entrance", "authentication", "gate", "dependency", "handler"]
_passed: list[bool] = []


async def check_fastapi() -> None:
    """Raise ConfigurationError if this FastAPI is unsuitable. The check runs once a process."""
    if _passed:
        return
    try:
        for path in ("/own", "/outer/inner/included"):
            if (order := await _trace(path)) != _ORDER:
                raise ValueError(f"a request passed {', '.join(order) or 'nothing'}")
    except Exception as error:
        raise compat.unsupported(str(error) or type(error).__name__) from error
    _passed.append(True)


async def _trace(path: str) -> list[str]:
    """Add a gate to a small app, send it one request, and return the order in which things ran."""
    order: list[str] = []

    def step(name: str) -> Callable[..., Any]:
        async def note(**_: Any) -> None:
            order.append(name)

        return compat.declare(note, [])

    app, outer, inner = FastAPI(openapi_url=None), APIRouter(), APIRouter()
    needs = [Depends(step("dependency")), Depends(step("authentication"))]
    app.add_api_route("/own", step("handler"), dependencies=needs)
    inner.add_api_route("/included", step("handler"), dependencies=needs)
    outer.include_router(inner, prefix="/inner")
    app.include_router(outer, prefix="/outer")
    for _, route in compat.served_routes(app.routes):
        nodes = route.dependant.dependencies
        gate = compat.needing(step("gate"), {"user": compat.marker(nodes[1])})
        route.dependant.dependencies = [compat.get_dependant(path=route.path, call=gate), *nodes]
        route.app = _after(step("entrance"), route.app)

    async def receive() -> dict[str, Any]:
        return {"type": "http.request"}

    async def send(_message: Any) -> None:
        pass

    scope: Scope = {
        "type": "http",
        "method": "GET",
        "path": path,
        "query_string": b"",
        "headers": [],
    }
    # Libraries that patch FastAPI, such as Logfire, expect what its outer layers put in a scope.
    scope.update(app=app, scheme="http", http_version="1.1", root_path="", state={})
    # Only the router is called, so that no tracer takes this for a real request.
    await app.router({**scope, "fastapi_middleware_astack": AsyncExitStack()}, receive, send)
    return order


def _after(first: Callable[..., Any], app: Any) -> Any:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        await first()
        await app(scope, receive, send)

    return serve
