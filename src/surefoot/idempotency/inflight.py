"""Duplicates within one process: they queue here, holding no connection and no thread."""

import threading
from dataclasses import dataclass, field

from surefoot.core.semaphore import FairSemaphore
from surefoot.idempotency.records import Record


@dataclass(slots=True)
class KeyQueue:
    """The requests that carry one key. Whoever has the turn asks the database for all."""

    turn: FairSemaphore = field(default_factory=lambda: FairSemaphore(1))
    length: int = 0
    answered: Record | None = None


class InFlightKeys:
    def __init__(self) -> None:
        self.queues: dict[bytes, KeyQueue] = {}
        self._lock = threading.Lock()

    def join(self, key_digest: bytes) -> KeyQueue:
        with self._lock:
            if (queue := self.queues.get(key_digest)) is None:
                queue = self.queues[key_digest] = KeyQueue()
            queue.length += 1
            return queue

    def leave(self, key_digest: bytes) -> None:
        with self._lock:
            queue = self.queues[key_digest]
            queue.length -= 1
            if not queue.length:
                del self.queues[key_digest]
