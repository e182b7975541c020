"""A private event loop, through which blocking code shares the one async implementation."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_STEP = 15.0


class Portal:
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
        outcome = asyncio.run_coroutine_threadsafe(coroutine, self.running_loop())
        try:
            return outcome.result()
        except BaseException:
            # A signal handler may raise here. The caller's clean-up must follow the step.
            wait([outcome], timeout=_LONGEST_STEP)
            raise

    def stop(self) -> None:
        with self._lock:
            loop, self.loop = self.loop, None
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
