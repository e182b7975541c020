"""Noticing commits that leased work makes, on the library's session or on engines of its own."""

from contextvars import ContextVar

from sqlalchemy import Connection, Engine, event


class Witness:
    saw_commit = False

    def watch(self) -> None:
        """Watch this task, and the threads that it hands work to."""
        _watching.set(self)


_watching: ContextVar[Witness | None] = ContextVar("surefoot_witness", default=None)


def _note_commit(_connection: Connection) -> None:
    if witness := _watching.get():
        witness.saw_commit = True


def listen_for_commits() -> None:
    """Only apps with leased work call this, as any listener slows every engine a little."""
    if not event.contains(Engine, "commit", _note_commit):
        event.listen(Engine, "commit", _note_commit)
