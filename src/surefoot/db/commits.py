"""Noticing the commits that leased work makes on engines and sessions that the library knows."""

from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.db.factory import sync_side


class CommitObserver:
    """While entered, it watches this task and the tasks and threads that it hands work to."""

    # A commit that may have kept something, and one that certainly kept rows.
    saw_commit = saw_rows = False

    def reset(self) -> None:
        self.saw_commit = self.saw_rows = False

    def __enter__(self) -> None:
        # Leased work may call `run_once`, whose observer must not displace this one.
        self._token = _observers.set((*_observers.get(), self))

    def __exit__(self, *_: object) -> None:
        _observers.reset(self._token)
        del self._token

    def watch(self, candidate: Any) -> None:
        """Watch a value that the work is given, if it is a session or a connection."""
        if isinstance(candidate, Session | AsyncSession):
            event.listen(sync_side(candidate), "after_commit", self._note_session)
        elif isinstance(connection := getattr(candidate, "sync_connection", candidate), Connection):
            event.listen(connection, "commit", self._note)

    def _note_session(self, session: Session) -> None:
        self.saw_commit |= not session.in_nested_transaction()

    def _note(self, _connection: Connection) -> None:
        self.saw_commit = True


_observers: ContextVar[tuple[CommitObserver, ...]] = ContextVar("surefoot_commits", default=())


def report_commit(*, has_rows: bool) -> None:
    for observer in _observers.get():
        observer.saw_commit = True
        observer.saw_rows |= has_rows
