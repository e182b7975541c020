"""Running the library's coroutines in a thread that has no event loop.

Every wait in such a coroutine asks `is_blocking()`, and then blocks instead of suspending. So
`run_once` and `run_once_sync` are one function.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

_blocking = ContextVar("surefoot_blocking", default=False)
is_blocking = _blocking.get


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    context = copy_context()
    context.run(_blocking.set, True)
    try:
        context.run(coroutine.send, None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    context.run(coroutine.close)
    raise RuntimeError("A coroutine that must block has suspended.")


def call_app(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the app's own blocking function, which may start an event loop of its own."""
    context = copy_context()
    context.run(_blocking.set, False)
    return context.run(function, *args, **kwargs)


async def sleep(seconds: float) -> None:
    if is_blocking():
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


async def on_loop(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine that can only suspend. A blocking caller has `loop` run it."""
    if is_blocking():
        return call_app(lambda: asyncio.run_coroutine_threadsafe(coroutine, loop).result())
    return await coroutine
