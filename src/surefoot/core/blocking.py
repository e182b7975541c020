"""Running Surefoot's coroutines in a thread that has no event loop.

Wherever such a coroutine would wait, it checks `is_blocking()` and blocks instead of suspending.
This lets `run_once` and `run_once_sync` share one implementation.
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
    """Run a coroutine to its end in this thread. It must block wherever it would suspend."""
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
    """Await a coroutine that has no blocking form. In blocking mode, run it on `loop` and wait."""
    if is_blocking():
        return call_app(lambda: asyncio.run_coroutine_threadsafe(coroutine, loop).result())
    return await coroutine
