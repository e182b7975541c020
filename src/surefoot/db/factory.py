"""Making sessions, with the app's own class and options where it has named a factory."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from surefoot.db.executors import run_in_greenlet


class _AsyncSession(AsyncSession):
    """SQLAlchemy's own, but the two calls that every write makes take a pooled greenlet."""

    async def flush(self, objects: Sequence[Any] | None = None) -> None:
        await run_in_greenlet(self.sync_session.flush, objects)

    async def commit(self) -> None:
        await run_in_greenlet(self.sync_session.commit)


class SessionFactory:
    def __init__(self, given: Callable[..., Any] | None, *, is_async: bool) -> None:
        self._given = given
        self._is_async = is_async
        self._listeners: list[tuple[str, Callable[..., None]]] = []
        # A class of its own, so that listeners on it reach no other session.
        self._own_class = type("Session", (Session,), {})

    def listen(self, name: str, listener: Callable[..., None]) -> None:
        """Add a listener to every session that is made from now on."""
        if (name, listener) not in self._listeners:
            self._listeners.append((name, listener))
            event.listen(self._own_class, name, listener)

    def copy(self) -> "SessionFactory":
        """One that makes the same sessions, with listeners of its own."""
        return SessionFactory(self._given, is_async=self._is_async)

    def make(self, engine: Engine) -> Any:
        bind = AsyncEngine(engine) if self._is_async else engine
        if self._given is not None:
            session = self._given(bind=bind)
            for name, listener in self._listeners:
                event.listen(sync_side(session), name, listener)
            return session
        # An async session cannot reload what a commit expired, so nothing expires.
        if isinstance(bind, AsyncEngine):
            return _AsyncSession(bind, sync_session_class=self._own_class, expire_on_commit=False)
        return self._own_class(bind, expire_on_commit=False)

    @cached_property
    def reaches_other_engines(self) -> bool:
        """Whether a session may commit somewhere that the library's record cannot follow."""
        if self._given is None:
            return False
        session = self._given(bind=None)
        inner = sync_side(session)
        # Only SQLAlchemy 2.1 shows a blocking session's `binds`.
        binds = getattr(session, "binds", None) or getattr(self._given, "kw", {}).get("binds")
        return bool(binds or inner.twophase or type(inner).get_bind is not Session.get_bind)


def sync_side(session: Session | AsyncSession) -> Session:
    return session.sync_session if isinstance(session, AsyncSession) else session
