"""What is asked of one session's connections, and what they have seen it do."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from surefoot.core.semaphore import FairSemaphore

# How long a request waits for a connection or for SQLite's writer before it is told to retry.
ACQUIRE_TIMEOUT = 5.0


class Progress(Enum):
    """How far the work has come with its changes to rows."""

    UNCHANGED = auto()
    CHANGED = auto()
    # It has called commit() or rollback(), so what it leaves uncommitted is no oversight.
    DECIDED = auto()


@dataclass(slots=True)
class TransactionState:
    # Whose share of the pool the connections come from; None for the library's own.
    caller: Hashable = None
    # The queue for the database's one writer, if it has only one.
    writer: FairSemaphore | None = None
    writer_timeout: float = ACQUIRE_TIMEOUT
    isolation: str | None = None
    # Whether the library commits once the work has succeeded.
    commits_on_success: bool = False
    # For a request's blocking session: the thread of the event loop.
    loop_thread: int | None = None
    # Milliseconds that a writing transaction may idle; 0 is for ever.
    idle_limit: int = 0
    # The advisory lock of a key or an operation whose record has still to commit.
    lock: int | None = None
    # Given the connection, just before and just after each COMMIT. Raising refuses the commit.
    before_commit: Callable[[Any], None] | None = None
    after_commit: Callable[[], None] | None = None
    progress: Progress = Progress.UNCHANGED
    # How many statements have changed rows.
    changes: int = 0
    has_committed_rows: bool = False
    # The connections that are open. None once the request is over, and nobody will close them.
    connections: list[Any] | None = field(default_factory=list)
