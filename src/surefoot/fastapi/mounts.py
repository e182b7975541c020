"""Finding the FastAPI apps and the routers that are mounted in an app, however they are wrapped."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.routing import Host, Mount, Router

from surefoot.core.compat import mounted_app

_DEEPEST_WRAPPING = 12


def app_behind(mount: Mount | Host, outer: list[FastAPI]) -> Starlette | Router | None:
    """The app or router that a mount serves. `outer` are the apps that the mount is in."""
    layer, seen = [mounted_app(mount)], {id(app) for app in outer}
    for _ in range(_DEEPEST_WRAPPING):
        layer = [each for each in layer if callable(each) and id(each) not in seen]
        seen.update(map(id, layer))
        if found := next((each for each in layer if isinstance(each, Starlette | Router)), None):
            return found
        layer = [inner for wrapper in layer for inner in _held_by(wrapper)]
    return None


def holds_fastapi(app: Starlette | Router, outer: list[FastAPI]) -> bool:
    """Whether a FastAPI app, or a route of FastAPI's, is anywhere in it."""
    for route in app.routes:
        inner = app_behind(route, outer) if isinstance(route, Mount | Host) else None
        if hasattr(route, "dependant") or isinstance(inner, FastAPI):
            return True
        if inner is not None and holds_fastapi(inner, outer):
            return True
    return False


def _held_by(wrapper: Any) -> Iterator[Any]:
    """Middleware keeps the next app in an attribute, a closure or a partial's arguments."""
    if isinstance(wrapper, partial):
        yield from (wrapper.func, *wrapper.args, *wrapper.keywords.values())
    elif not isinstance(wrapper, type):
        yield getattr(wrapper, "app", None)
        yield from getattr(wrapper, "__dict__", {}).values()
        for cell in getattr(wrapper, "__closure__", None) or ():
            with suppress(ValueError):
                yield cell.cell_contents
