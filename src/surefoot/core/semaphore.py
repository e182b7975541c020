"""A semaphore that threads and event loops can share, and that no one caller can take whole."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

from surefoot.core.blocking import is_blocking

# The reserve shrinks by one place each time that it has not been wanted for so long.
_RESERVE_SECONDS = 2.0
# A line this short is never cut. The first holds under overload, and the second before it.
_SHORT_LINE, _BURST = 64, 1024
# Under overload a line is kept to what is served in this time, over which that is also measured.
_OVERLOAD_WAIT = 1.0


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

    Anyone may take a first place. Further ones leave room for others, as a slow request cannot be
    asked to give its place back: one place in seven stays free, and as many are in reserve as
    other callers have lately wanted at once, up to three in four. The caller None is the library
    itself, whose share has no limit.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._kept_free = max(capacity // 7, capacity > 3)
        self.reset()

    def reset(self) -> None:
        self.waiting = 0
        self._free = self.capacity
        self._held: dict[Hashable, int] = {}
        self._queues: dict[Hashable, deque[Permit]] = {}
        self._reserve = self._kept_free
        self._reserved_at = 0.0
        self._line = _Line()
        self._lock = threading.Lock()

    @property
    def in_use(self) -> int:
        return self.capacity - self._free

    def turns_away(self, caller: Hashable, timeout: float) -> bool:
        """Whether the caller's wait would be so long that it is better refused at once."""
        with self._lock:
            # Callers take turns, so only a caller's own crowd makes its line long.
            own = len(self._queues.get(caller, ()))
            return self._line.is_too_long(min(self.waiting, (own + 1) * len(self._queues)), timeout)

    async def acquire(self, caller: Hashable, timeout: float) -> Permit | None:
        """Wait without holding a thread. None means that the time ran out."""
        if (permit := self.try_acquire(caller)) is not None:
            return permit
        if is_blocking():
            return self.acquire_blocking(caller, timeout)
        loop = asyncio.get_running_loop()
        thread = threading.get_ident()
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
        timer = loop.call_later(max(timeout, 0), end_wait)
        try:
            await woken
        except BaseException:
            self._leave_queue(permit)
            permit.release()
            raise
        finally:
            timer.cancel()
        return self._end_wait(permit, timeout)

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
        return self._end_wait(permit, timeout)

    def try_acquire(self, caller: Hashable) -> Permit | None:
        with self._lock:
            if self._free and (caller is None or caller not in self._held or self._has_spare()):
                return self._grant(Permit(self._release, caller))
        return None

    def _enqueue(self, caller: Hashable, wake: Callable[[], object]) -> Permit:
        permit = Permit(self._release, caller)
        permit.wake = wake
        with self._lock:
            if not self._queues:
                self._line = _Line()
            if caller not in self._held:
                self._make_room(len(self._held) + len(self._queues))
            self._queues.setdefault(caller, deque()).append(permit)
            self.waiting += 1
            # Another thread may have released a place since this caller looked.
            self._hand_over()
        return permit

    def _end_wait(self, permit: Permit, timeout: float) -> Permit | None:
        if not permit.is_held:
            with self._lock:
                # A reserve may have lapsed since the last release.
                self._hand_over()
        granted = self._leave_queue(permit)
        if granted is None and timeout >= _OVERLOAD_WAIT:
            self._line.is_overloaded = True
        return granted

    def _leave_queue(self, permit: Permit) -> Permit | None:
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
                self._hand_over()

    def _grant(self, permit: Permit) -> Permit:
        self._free -= 1
        self._held[permit.caller] = self._held.get(permit.caller, 0) + 1
        permit.is_held = True
        if len(self._held) > 1:
            self._make_room(len(self._held) - 1)
        return permit

    def _make_room(self, others: int) -> None:
        """Note that so many other callers want a place at once, as they are likely to again."""
        if (wanted := min(others, self.capacity * 3 // 4)) >= self._reserve:
            self._reserve, self._reserved_at = wanted, time.monotonic()

    def _has_spare(self) -> bool:
        """Whether a caller who holds a place may take another."""
        if self._reserve > self._kept_free:
            now = time.monotonic()
            if lapsed := int((now - self._reserved_at) / _RESERVE_SECONDS):
                self._reserve, self._reserved_at = max(self._reserve - lapsed, self._kept_free), now
        # What one caller would hold who had every place beyond the callers' first.
        largest = self.in_use - len(self._held) + 1
        return self._free > self._kept_free and largest < self.capacity - self._reserve

    def _hand_over(self) -> None:
        """Give free places to waiters. Callers who hold equally many take turns."""
        while self._free:
            chosen, fewest = None, self.capacity if self._has_spare() else 1
            for caller, queue in self._queues.items():
                held = 0 if caller is None else self._held.get(caller, 0)
                if held < fewest:
                    chosen, fewest = queue, held
                if not fewest:
                    break
            if chosen is None:
                return
            permit = self._grant(chosen.popleft())
            del self._queues[permit.caller]
            if chosen:
                self._queues[permit.caller] = chosen
            self.waiting -= 1
            self._line.served += 1
            permit.wake()


class _Line:
    """How fast a queue has moved since it was last empty, and whether it has failed to keep up."""

    def __init__(self) -> None:
        self.served = 0
        self.is_overloaded = False
        self._since = time.monotonic()
        self._per_second = math.inf

    def is_too_long(self, ahead: int, timeout: float) -> bool:
        now = time.monotonic()
        if now - self._since >= _OVERLOAD_WAIT:
            self._per_second, self.served, self._since = self.served / (now - self._since), 0, now
        self.is_overloaded |= ahead > max(_BURST, self._per_second * timeout)
        return self.is_overloaded and ahead > max(_SHORT_LINE, self._per_second * _OVERLOAD_WAIT)
