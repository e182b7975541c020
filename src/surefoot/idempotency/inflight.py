"""Duplicates within one process: they queue here, holding no connection and no thread."""

from dataclasses import dataclass, field

from surefoot.core.semaphore import FairSemaphore
from surefoot.idempotency.records import Record


@dataclass(slots=True)
class Line:
    """The requests that carry one key. Whoever has the turn asks the database for all."""

    turn: FairSemaphore = field(default_factory=lambda: FairSemaphore(1))
    length: int = 0
    finished: Record | None = None


class InFlightKeys:
    def __init__(self) -> None:
        self._lines: dict[bytes, Line] = {}

    def join(self, key_digest: bytes) -> Line:
        if (line := self._lines.get(key_digest)) is None:
            line = self._lines[key_digest] = Line()
        line.length += 1
        return line

    def leave(self, key_digest: bytes) -> None:
        line = self._lines[key_digest]
        line.length -= 1
        if not line.length:
            del self._lines[key_digest]
