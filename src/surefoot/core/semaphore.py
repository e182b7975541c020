"""A semaphore that threads and event loops can share, and that is fair between callers."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable

from surefoot.core.blocking import is_blocking

# Once this many wait for one semaphore, the caller with the most waiting is refused. Others still
# queue, so it is no maximum. It applies to connections, SQLite's writer and handlers' threads.
LONGEST_QUEUE = 1000


class Permit:
    """One of a semaphore's slots, or the wait for one. Releasing it twice does no harm."""

    __slots__ = ("_release", "caller", "is_held", "wake")
    wake: Callable[[], object]

    def __init__(self, release: Callable[["Permit"], None], caller: Hashable) -> None:
        self._release = release
        self.caller = caller
        self.is_held = False

    def release(self) -> None:
        self._release(self)


class FairSemaphore:
    """A fixed number of slots, shared between callers.

    One caller holds at most three quarters of four or more slots, because a slow request cannot be
    asked to give its slot back. A slot that comes free goes to the waiting caller who holds the
    fewest. The caller `None` is the library itself, which may hold them all.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._share = capacity * 3 // 4 if capacity >= 4 else capacity
        self.reset()

    def reset(self) -> None:
        """Forget every holder and waiter, as a forked process must."""
        self.waiting = 0
        self._free = self.capacity
        self._held: dict[Hashable, int] = {}
        self._queues: dict[Hashable, deque[Permit]] = {}
        self._lock = threading.Lock()

    @property
    def in_use(self) -> int:
        return self.capacity - self._free

    def turns_away(self, caller: Hashable) -> bool:
        """Whether to refuse this caller: the queue is full, and nobody else has more of it."""
        if self.waiting < LONGEST_QUEUE:
            return False
        with self._lock:
            most = max(map(len, self._queues.values()), default=0)
            return len(self._queues.get(caller, ())) + 1 >= most

    def try_acquire(self, caller: Hashable) -> Permit | None:
        with self._lock:
            if self._free and (caller is None or self._held.get(caller, 0) < self._share):
                return self._grant(Permit(self._release, caller))
        return None

    async def acquire(self, caller: Hashable, timeout: float) -> Permit | None:
        """Wait for a slot without holding a thread. Returns None if the time runs out."""
        if (permit := self.try_acquire(caller)) is not None:
            return permit
        if is_blocking():
            return self.acquire_blocking(caller, timeout)
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        woken = loop.create_future()

        def end_wait() -> None:
            if not woken.done():
                woken.set_result(None)

        def wake() -> None:
            if threading.get_ident() == thread:
                end_wait()
            else:
                loop.call_soon_threadsafe(end_wait)

        permit = self._enqueue(caller, wake)
        timer = loop.call_later(timeout, end_wait)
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
        """Wait for a slot in this thread. Returns None if the time runs out."""
        if (permit := self.try_acquire(caller)) is not None:
            return permit
        woken = threading.Event()
        permit = self._enqueue(caller, woken.set)
        try:
            woken.wait(timeout)
        except BaseException:
            self._leave_queue(permit)
            permit.release()
            raise
        return self._leave_queue(permit)

    def _enqueue(self, caller: Hashable, wake: Callable[[], object]) -> Permit:
        permit = Permit(self._release, caller)
        permit.wake = wake
        with self._lock:
            self._queues.setdefault(caller, deque()).append(permit)
            self.waiting += 1
            # Another thread may have released a slot since this caller last looked.
            self._grant_to_waiters()
        return permit

    def _leave_queue(self, permit: Permit) -> Permit | None:
        """Stop waiting. Returns the permit if it was granted in the meantime."""
        with self._lock:
            if permit.is_held:
                return permit
            queue = self._queues[permit.caller]
            queue.remove(permit)
            self.waiting -= 1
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
                self._grant_to_waiters()

    def _grant(self, permit: Permit) -> Permit:
        self._free -= 1
        self._held[permit.caller] = self._held.get(permit.caller, 0) + 1
        permit.is_held = True
        return permit

    def _grant_to_waiters(self) -> None:
        """Give free slots to waiters. Callers who hold equally many take turns."""
        while self._free:
            chosen, fewest = None, self.capacity
            for caller, queue in self._queues.items():
                held = self._held.get(caller, 0)
                if held < fewest and (caller is None or held < self._share):
                    chosen, fewest = queue, held
                if not fewest:
                    break
            if chosen is None:
                return
            permit = self._grant(chosen.popleft())
            # Moving the caller to the end of the dict is what makes callers take turns.
            del self._queues[permit.caller]
            if chosen:
                self._queues[permit.caller] = chosen
            self.waiting -= 1
            permit.wake()
