"""A first-come, first-served semaphore that threads and event loops can share."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class _Waiter:
    __slots__ = ("admitted", "wake")

    def __init__(self, wake: Callable[[], object]) -> None:
        self.admitted = False
        self.wake = wake


class FairSemaphore:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.reset()

    def reset(self) -> None:
        self._free = self._capacity
        self._queue: deque[_Waiter] = deque()
        self._lock = threading.Lock()

    @property
    def queue_length(self) -> int:
        return len(self._queue)

    async def enter(self, timeout: float, *, gave_way: bool = False) -> bool:
        """Wait without holding a thread. False means that the time ran out.

        One who `gave_way` when its turn came goes to the head of the queue.
        """
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            loop, thread = asyncio.get_running_loop(), threading.get_ident()
            woken = loop.create_future()

            def finish() -> None:
                if not woken.done():
                    woken.set_result(None)

            def wake() -> None:
                if threading.get_ident() == thread:
                    finish()
                else:
                    loop.call_soon_threadsafe(finish)

            self._queue.insert(0 if gave_way else len(self._queue), waiter := _Waiter(wake))
        timer = loop.call_later(max(timeout, 0), finish)
        try:
            await woken
        except BaseException:
            if self._stop_waiting(waiter):
                self.leave()
            raise
        finally:
            timer.cancel()
        return self._stop_waiting(waiter)

    def enter_blocking(self, timeout: float) -> bool:
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            woken = threading.Event()
            self._queue.append(waiter := _Waiter(woken.set))
        woken.wait(max(timeout, 0))
        return self._stop_waiting(waiter)

    def leave(self) -> None:
        with self._lock:
            if not self._queue:
                self._free += 1
                return
            # The place is handed over, not freed, so that a newcomer cannot jump the queue.
            waiter = self._queue.popleft()
            waiter.admitted = True
        waiter.wake()

    def _stop_waiting(self, waiter: _Waiter) -> bool:
        with self._lock:
            if not waiter.admitted:
                with suppress(ValueError):
                    self._queue.remove(waiter)
            return waiter.admitted
