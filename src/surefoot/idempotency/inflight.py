"""Duplicates within one process: they queue here, holding no connection and no thread."""

import threading
from dataclasses import dataclass

from surefoot.core.semaphore import FairSemaphore, Permit
from surefoot.idempotency.records import Record


@dataclass(slots=True)
class KeyQueue:
    """The requests that carry one key. Whoever has the turn asks the database for all."""

    length: int = 1
    answered: Record | None = None
    # Made when a second request comes, with the first one's permit taken for it.
    turns: FairSemaphore | None = None
    first_turn: Permit | None = None


class InFlightKeys:
    def __init__(self) -> None:
        self.queues: dict[bytes, KeyQueue] = {}
        self._lock = threading.Lock()

    def join(self, key_digest: bytes) -> tuple[KeyQueue, FairSemaphore | None]:
        """The key's queue, and the turns to wait for. The first to come has its turn at once."""
        with self._lock:
            if (queue := self.queues.get(key_digest)) is None:
                queue = self.queues[key_digest] = KeyQueue()
                return queue, None
            queue.length += 1
            if queue.turns is None:
                queue.turns = FairSemaphore(1)
                queue.first_turn = queue.turns.try_acquire(None)
            return queue, queue.turns

    def leave(self, key_digest: bytes, was_first: bool) -> None:
        with self._lock:
            queue = self.queues[key_digest]
            queue.length -= 1
            if not queue.length:
                del self.queues[key_digest]
            elif was_first and queue.first_turn is not None:
                queue.first_turn.release()
