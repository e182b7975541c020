"""Noticing commits that leased work makes, on the library's session or on engines of its own."""

from contextvars import ContextVar

from sqlalchemy import Connection, Engine, event


class Witness:
    saw_commit = False
    is_dismissed = False

    def watch(self) -> None:
        """Watch this task, and the threads that it hands work to."""
        # Leased work may call `run_once`, whose witness must not displace this one.
        _watching.set((*(other for other in _watching.get() if not other.is_dismissed), self))


_watching: ContextVar[tuple[Witness, ...]] = ContextVar("surefoot_witness", default=())


def _note_commit(_connection: Connection) -> None:
    for witness in _watching.get():
        witness.saw_commit = True


def listen_for_commits() -> None:
    """Only apps with leased work call this, as any listener slows every engine a little."""
    if not event.contains(Engine, "commit", _note_commit):
        event.listen(Engine, "commit", _note_commit)
