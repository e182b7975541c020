"""Noticing commits that leased work makes, on the library's session or on engines of its own."""

from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection, Engine, event

# True enough for SQLAlchemy, which replaces it with `True` once anyone else listens.
_ONLY_WITNESSES: Any = "witnesses"


class Witness:
    saw_commit = False
    is_dismissed = False

    def watch(self) -> None:
        """Watch this task, and the threads that it hands work to."""
        # Leased work may call `run_once`, whose witness must not displace this one.
        _watching.set((*(other for other in _watching.get() if not other.is_dismissed), self))


_watching: ContextVar[tuple[Witness, ...]] = ContextVar("surefoot_witness", default=())


def note_commit(_connection: Connection) -> None:
    for witness in _watching.get():
        witness.saw_commit = True


def listen_for_commits() -> None:
    """Only apps with leased work call this, as any listener slows every engine a little."""
    if not event.contains(Engine, "commit", note_commit):
        is_first = not Engine._has_events
        event.listen(Engine, "commit", note_commit)
        if is_first:
            Engine._has_events = _ONLY_WITNESSES


def has_other_listeners(engine: Engine) -> bool:
    """Without any, the library's connections skip SQLAlchemy's events and call `note_commit`."""
    flag = engine._has_events
    # An engine with options hides its own flag behind its parent's.
    return bool(flag) and (flag is not _ONLY_WITNESSES or type(engine) is not Engine)
