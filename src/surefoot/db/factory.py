"""Making SQLAlchemy sessions, through the app's own sessionmaker if it has passed one."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session, sessionmaker

Listener = tuple[str, Callable[..., None]]


class SessionFactory:
    """Makes plain sessions of one kind, async or blocking, that have the library's listeners."""

    def __init__(self, given: Callable[..., Any] | None, *, is_async: bool) -> None:
        self._given = given
        self._is_async = is_async
        self.listeners: list[Listener] = []
        # Listening on a private sessionmaker is cheaper than listening on each session, and affects
        # none of the app's other sessions. Objects do not expire on commit, because an async
        # session cannot reload them lazily.
        self._maker = sessionmaker(expire_on_commit=False)

    @property
    def engine(self) -> Engine | None:
        """The engine that the app's own sessionmaker is bound to, if any."""
        bind = getattr(self._given, "kw", {}).get("bind")
        bind = bind.sync_engine if isinstance(bind, AsyncEngine) else bind
        return bind if isinstance(bind, Engine) else None

    def listen(self, name: str, listener: Callable[..., None]) -> None:
        """Add a listener to every session that is made from now on."""
        if (name, listener) not in self.listeners:
            self.listeners.append((name, listener))
            event.listen(self._maker, name, listener)

    def copy(self) -> "SessionFactory":
        """A factory that makes the same sessions, and has no listeners yet."""
        return SessionFactory(self._given, is_async=self._is_async)

    def make(self, engine: Engine) -> Any:
        bind = AsyncEngine(engine) if self._is_async else engine
        if self._given is not None:
            session = self._given(bind=bind)
            for name, listener in self.listeners:
                event.listen(sync_side(session), name, listener)
            return session
        if isinstance(bind, AsyncEngine):
            return AsyncSession(bind, sync_session_class=self._maker.class_, expire_on_commit=False)
        return self._maker(bind=bind)


def sync_side(session: Session | AsyncSession) -> Session:
    """Return the blocking `Session` inside an async one, or a blocking session itself."""
    return session.sync_session if isinstance(session, AsyncSession) else session


def has_unflushed_changes(session: Session) -> bool:
    if not session.in_transaction():
        return False
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))
