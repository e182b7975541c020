"""SQLAlchemy's `greenlet_spawn`, with greenlets that are used again.

Each new greenlet maps memory for its frames and unmaps it at the end. Those two system calls and
the page fault between them cost about as much as a round trip to the database.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from greenlet import getcurrent, greenlet

T = TypeVar("T")

_MOST_IDLE = 64


class _Worker(greenlet):
    # Lets SQLAlchemy's `await_` hand an awaitable to the parent.
    __sqlalchemy_greenlet_provider__ = True


def _work(tray: list[Any]) -> None:
    """Jobs come and results go on the tray, so that an idle worker keeps neither alive."""
    while True:
        tray.append(tray.pop()())
        cast(greenlet, getcurrent().parent).switch(tray)


class Greenlets:
    def __init__(self) -> None:
        self._idle: list[tuple[_Worker, list[Any]]] = []

    def close(self) -> None:
        """An idle worker can be unwound only while its thread lives."""
        self._idle.clear()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call blocking code that may use `await_`. A worker whose job raises ends with it."""
        current = getcurrent()
        worker, tray = self._idle.pop() if self._idle else (None, [])
        # A loop can move to another thread, where its greenlets cannot follow.
        if worker is None or worker.parent is not current:
            worker, tray = _Worker(_work), []
        tray.append(partial(function, *args))
        worker.gr_context = current.gr_context
        step = worker.switch(tray)
        while step is not tray:
            try:
                value = await step
            except BaseException as error:
                step = worker.throw(type(error), error, error.__traceback__)
            else:
                step = worker.switch(value)
        worker.gr_context = None
        if len(self._idle) < _MOST_IDLE:
            self._idle.append((worker, tray))
        return tray.pop()  # type: ignore[no-any-return]
