"""What to do with a key, given its record and the request that brings it."""

from enum import Enum, auto
from typing import NamedTuple

from surefoot.idempotency.keys import ScopedKey
from surefoot.idempotency.records import Record, State


class KeyedRequest(NamedTuple):
    key: ScopedKey
    # The first is the one to store. The others are what earlier releases stored for this request.
    hashes: tuple[bytes, ...]
    ttl: float
    # Whether the claim commits before the work starts, as a rollback cannot undo all of the work.
    is_leased: bool
    rerun_safe: bool


class Decision(Enum):
    RUN = auto()
    REPLAY = auto()
    WAIT = auto()
    MISMATCH = auto()
    UNKNOWN = auto()


def decide(record: Record | None, request: KeyedRequest, is_running: bool) -> Decision:
    if record is None:
        return Decision.RUN
    if record.expires_in <= 0:
        return Decision.WAIT if is_running else Decision.RUN
    if record.request_hash not in request.hashes:
        return Decision.MISMATCH
    if record.has_answer:
        return Decision.REPLAY
    if is_running:
        return Decision.WAIT
    # A rerun would repeat the rows that were committed.
    return Decision.RUN if request.rerun_safe and record.state != State.DONE else Decision.UNKNOWN
