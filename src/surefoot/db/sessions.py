"""The session of an app that names no factory: SQLAlchemy's own, made with less ado."""

from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from surefoot.db.runner import EngineRunner

# A session looks up each of its events on first use, by way of an AttributeError. Here they are
# class attributes. Listeners on `Session` or on one session work as ever.
_BLANK: Any = Session().dispatch
_Dispatch = type("_Dispatch", (type(_BLANK),), dict(_BLANK._empty_listeners))
_UNPATCHED_COMMIT = AsyncSession.commit


class _AsyncSession(AsyncSession):
    _call: Callable[[Callable[[], None]], Awaitable[None]]

    async def commit(self) -> None:
        if AsyncSession.commit is _UNPATCHED_COMMIT:
            # The same, in a greenlet that the lane has ready rather than in a new one.
            await self._call(self.sync_session.commit)
        else:
            await super().commit()


def make_session(lane: EngineRunner, bind: Engine | AsyncEngine) -> Any:
    # An async session cannot reload what a commit expired, so nothing expires.
    session: Any
    if isinstance(bind, AsyncEngine):
        session = _AsyncSession(bind, expire_on_commit=False)
        session._call, inner = lane.call, session.sync_session
    else:
        session = inner = Session(bind, expire_on_commit=False)
    if type(inner) is Session:
        inner.dispatch = _Dispatch(_BLANK._parent, Session)
    return session
