"""A private event loop in a background thread, on which blocking code can run coroutines."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

T = TypeVar("T")

_WAIT_AFTER_INTERRUPT = 15.0


class Portal:
    """An event loop and its thread, which start on first use and again after a fork."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._pid = 0
        self._lock = threading.Lock()

    def running_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            # A forked worker inherits the loop but not the thread that runs it.
            if self.loop is None or self._pid != os.getpid():
                self.loop, self._pid = asyncio.new_event_loop(), os.getpid()
                threading.Thread(
                    target=_run, args=[self.loop], name="surefoot", daemon=True
                ).start()
            return self.loop

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and block until it returns."""
        outcome = asyncio.run_coroutine_threadsafe(coroutine, self.running_loop())
        try:
            return outcome.result()
        except BaseException:
            # A signal handler may raise here, as Ctrl-C does, while the coroutine is still running.
            # Let it finish, so that the caller's clean-up does not run at the same time.
            wait([outcome], timeout=_WAIT_AFTER_INTERRUPT)
            raise

    def stop(self) -> None:
        with self._lock:
            loop, self.loop = self.loop, None
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
