"""A semaphore that threads and event loops can share, and that no one caller can take whole."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable

from surefoot.core.blocking import is_blocking


class Permit:
    """One place in a semaphore. Releasing it twice does no harm."""

    __slots__ = ("_release", "caller", "is_held", "wake")
    wake: Callable[[], object]

    def __init__(self, release: Callable[["Permit"], None], caller: Hashable) -> None:
        self._release = release
        self.caller = caller
        self.is_held = False

    def release(self) -> None:
        self._release(self)


class FairSemaphore:
    """A place that comes free goes to the waiting caller who holds the fewest.

    The caller None is the library itself, whose share has no limit.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # The rest is kept free, so that a newcomer need not wait for a slow request to end.
        self._share = capacity - capacity // 7
        self.reset()

    def reset(self) -> None:
        self._free = self.capacity
        self._held: dict[Hashable, int] = {}
        self._queues: dict[Hashable, deque[Permit]] = {}
        self._lock = threading.Lock()

    @property
    def in_use(self) -> int:
        return self.capacity - self._free

    @property
    def waiting(self) -> int:
        return sum(map(len, list(self._queues.values())))

    async def acquire(self, caller: Hashable, timeout: float) -> Permit | None:
        """Wait without holding a thread. None means that the time ran out."""
        if (permit := self.try_acquire(caller)) is not None:
            return permit
        if is_blocking():
            return self.acquire_blocking(caller, timeout)
        loop = asyncio.get_running_loop()
        thread = threading.get_ident()
        woken = loop.create_future()

        def wake() -> None:
            if threading.get_ident() != thread:
                loop.call_soon_threadsafe(wake)
            elif not woken.done():
                woken.set_result(None)

        permit = self._enqueue(caller, wake)
        timer = loop.call_later(max(timeout, 0), wake)
        try:
            await woken
        except BaseException:
            self._leave_queue(permit)
            permit.release()
            raise
        finally:
            timer.cancel()
        return self._leave_queue(permit)

    def acquire_blocking(self, caller: Hashable, timeout: float) -> Permit | None:
        if (permit := self.try_acquire(caller)) is not None:
            return permit
        woken = threading.Event()
        permit = self._enqueue(caller, woken.set)
        try:
            woken.wait(max(timeout, 0))
        except BaseException:
            self._leave_queue(permit)
            permit.release()
            raise
        return self._leave_queue(permit)

    def try_acquire(self, caller: Hashable) -> Permit | None:
        with self._lock:
            if self._free and (caller is None or self._held.get(caller, 0) < self._share):
                return self._grant(Permit(self._release, caller))
        return None

    def _enqueue(self, caller: Hashable, wake: Callable[[], object]) -> Permit:
        permit = Permit(self._release, caller)
        permit.wake = wake
        with self._lock:
            self._queues.setdefault(caller, deque()).append(permit)
            # Another thread may have released a place since this caller looked.
            self._hand_over()
        return permit

    def _leave_queue(self, permit: Permit) -> Permit | None:
        with self._lock:
            if permit.is_held:
                return permit
            queue = self._queues[permit.caller]
            queue.remove(permit)
            if not queue:
                del self._queues[permit.caller]
        return None

    def _release(self, permit: Permit) -> None:
        with self._lock:
            if not permit.is_held:
                return
            permit.is_held = False
            self._free += 1
            if (left := self._held.pop(permit.caller, 1) - 1) > 0:
                self._held[permit.caller] = left
            if self._queues:
                self._hand_over()

    def _grant(self, permit: Permit) -> Permit:
        self._free -= 1
        self._held[permit.caller] = self._held.get(permit.caller, 0) + 1
        permit.is_held = True
        return permit

    def _hand_over(self) -> None:
        """Give a free place to a waiter. Callers who hold equally many take turns."""
        chosen, fewest = None, self._share
        for caller, queue in self._queues.items():
            held = 0 if caller is None else self._held.get(caller, 0)
            if held < fewest:
                chosen, fewest = queue, held
            if not fewest:
                break
        if self._free and chosen:
            permit = self._grant(chosen.popleft())
            del self._queues[permit.caller]
            if chosen:
                self._queues[permit.caller] = chosen
            permit.wake()
