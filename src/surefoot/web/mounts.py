"""Finding the apps and routers behind a `Mount`, even where middleware wraps them.

ASGI has no way to ask a wrapper for the app inside it, so the wrapper's attributes are searched. A
FastAPI app that was missed would have no protection on its own routes.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

# Tracers put a subclass in the place of `fastapi.FastAPI`.
from fastapi.applications import FastAPI
from starlette.applications import Starlette
from starlette.routing import Host, Mount, Router
from starlette.staticfiles import StaticFiles

_DEEPEST_WRAPPING = 12
_APPS = (Starlette, Router, StaticFiles)


def apps_behind(mount: Mount | Host, outer: list[Any]) -> list[Any]:
    """Return the apps that a mount may serve. A wrapper that dispatches has several.

    `outer` lists the apps that the mount is inside, which the search must not return to.
    """
    layer: list[Any] = [mount.app]
    found = []
    seen = {id(each) for app in outer for each in (app, getattr(app, "router", app))}
    for _ in range(_DEEPEST_WRAPPING):
        fresh = {id(each): each for each in layer if callable(each) and id(each) not in seen}
        seen.update(fresh)
        found += [each for each in fresh.values() if isinstance(each, _APPS)]
        wrappers = [each for each in fresh.values() if not isinstance(each, (*_APPS, type))]
        layer = [app for each in wrappers for held in _held_by(each) for app in _unpacked(held)]
    return found


def holds_fastapi(app: Any, outer: list[Any]) -> bool:
    """Whether `app` is a FastAPI app, or contains a FastAPI app or route at any depth."""
    if isinstance(app, FastAPI):
        return True
    outer = [*outer, app]
    for route in getattr(app, "routes", ()):
        inner = apps_behind(route, outer) if isinstance(route, Mount | Host) else []
        if hasattr(route, "dependant") or hasattr(route, "original_router"):
            return True
        if any(holds_fastapi(each, outer) for each in inner):
            return True
    return False


def _held_by(wrapper: Any) -> Iterator[Any]:
    """Yield every value in which a wrapper might keep the app that it calls."""
    if isinstance(wrapper, partial):
        yield from (wrapper.func, *wrapper.args, *wrapper.keywords.values())
    elif inspect.ismethod(wrapper):
        yield from (wrapper.__self__, wrapper.__func__)
    elif inspect.isfunction(wrapper):
        yield from wrapper.__defaults__ or ()
        for cell in wrapper.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents
        # Follow the globals that the function names, but not those that are functions, because they
        # would lead the search all over the program.
        for name in wrapper.__code__.co_names:
            named = _unpacked(wrapper.__globals__.get(name))
            yield from (each for each in named if not inspect.isroutine(each))
    else:
        yield from getattr(wrapper, "__dict__", {}).values()
        slots = getattr(wrapper, "__slots__", ())
        yield from (getattr(wrapper, name, None) for name in ("app", *slots))


def _unpacked(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]
