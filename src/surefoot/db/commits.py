"""Noticing commits that leased work makes, on the library's session or on engines of its own."""

from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection, Engine, event


class CommitObserver:
    saw_commit = False
    is_dismissed = False

    def watch(self) -> None:
        """Watch this task, and the threads that it hands work to."""
        # Leased work may call `run_once`, whose witness must not displace this one.
        _watching.set((*(other for other in _watching.get() if not other.is_dismissed), self))


_watching: ContextVar[tuple[CommitObserver, ...]] = ContextVar("surefoot_witness", default=())


class _WhileWatching:
    """Stands in for SQLAlchemy's flag that engines have listeners, which slows every statement.

    It is true only where a witness watches. Whoever else listens replaces it with `True`.
    """

    def __bool__(self) -> bool:
        return bool(_watching.get())


def _note_commit(_connection: Connection) -> None:
    for witness in _watching.get():
        witness.saw_commit = True


def listen_for_commits() -> None:
    if not event.contains(Engine, "commit", _note_commit):
        flag: Any = Engine._has_events or _WhileWatching()
        event.listen(Engine, "commit", _note_commit)
        Engine._has_events = flag
