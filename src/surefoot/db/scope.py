"""The session that one request or call is given, from its first use to its end."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import anyio
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError, IllegalStateChangeError
from sqlalchemy.orm import Session

from surefoot.core.blocking import is_blocking
from surefoot.core.errors import ApiError
from surefoot.core.logs import logger
from surefoot.db.connection import ManagedConnection
from surefoot.db.factory import SessionFactory, sync_side
from surefoot.db.runner import EngineRunner
from surefoot.db.state import Progress, TransactionState

T = TypeVar("T")

_INFO_KEY = "surefoot"

# The scopes of the request that is being served.
request_scopes: ContextVar[Mapping[bool, "SessionScope"]] = ContextVar("surefoot_scopes")


class ScopedEngine(Engine):
    """The engine as one session sees it. Its first connection is the one that holds the claim.

    So the session knows of no transaction until it begins one, and `get_bind()` is an engine.
    """

    def __init__(self, engine: Engine, runner: EngineRunner, state: TransactionState) -> None:
        vars(self).update(vars(engine))
        self.pool = engine.pool
        self.claimed: ManagedConnection | None = None
        self._runner = runner
        self._state = state

    def connect(self) -> ManagedConnection:
        claimed, self.claimed = self.claimed, None
        return claimed or self._runner.connect(self, self._state)

    def execution_options(self, **options: Any) -> Any:
        return ScopedEngine(super().execution_options(**options), self._runner, self._state)


class SessionScope:
    """An ordinary session, and what the library does before and after the work that uses it."""

    def __init__(self, runner: EngineRunner, factory: SessionFactory) -> None:
        self.runner = runner
        self.state = runner.new_state()
        # The request or operation that it serves, if any.
        self.origin: Any = None
        self.commits_on_success = False
        self.sync_session: Session | None = None
        self._factory = factory
        self._session: Any = None
        self._engine = ScopedEngine(runner.session_engine, runner, self.state)

    @property
    def session(self) -> Any:
        if self._session is None:
            self._session = self._factory.make(self._engine)
            self.sync_session = sync_side(self._session)
            self.sync_session.info[_INFO_KEY] = self
        return self._session

    @property
    def has_changes(self) -> bool:
        """Whether a rollback now would lose anything."""
        return self._is_dirty() or any(each.has_changes for each in self.state.connections or ())

    @property
    def change_count(self) -> int:
        """A number that differs after the work has changed or added rows."""
        session = self.sync_session
        pending = len(session.new) + len(session.dirty) + len(session.deleted) if session else 0
        return self.state.changes + pending

    @property
    def reaches_other_engines(self) -> bool:
        return self._factory.reaches_other_engines

    @property
    def forgot_to_commit(self) -> bool:
        progress = self.state.progress
        return progress is Progress.CHANGED or (progress is Progress.UNCHANGED and self._is_dirty())

    def start_work(self) -> None:
        """What authentication did with the session is not the handler's doing."""
        self.state.progress = Progress.UNCHANGED
        self.state.has_committed_rows = False

    async def run_locking(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function(connection, *args)` on the connection that the work will use."""
        self.state.idle_limit = self.runner.lock_idle_limit
        if self.state.connections:
            return await self.runner.call(function, self.state.connections[0], *args)
        place, turn = await self.runner.queue_to_write(self.state)

        def connect_and_run() -> T:
            try:
                connection = self.runner.connect(self._engine, self.state, place)
            except BaseException:
                if turn is not None:
                    turn.release()
                raise
            self._engine.claimed, connection.turn = connection, turn
            return function(connection, *args)

        return await self.runner.call(connect_and_run)

    async def stand_aside(self) -> None:
        """Hold up nobody while waiting. A transaction that authentication began goes on.

        Only where it has the database's one writer is it committed, as no other could write.
        """
        if self._engine.claimed or any(each.turn for each in self.state.connections or ()):
            await self.runner.call(self._stand_aside)

    async def flush(self) -> None:
        if self.sync_session is not None and self._is_dirty():
            await self.runner.call(self.sync_session.flush)

    async def commit(self, before_commit: Callable[[Any], None] | None = None) -> None:
        """Commit the session for the work, which has succeeded."""
        if self._engine.claimed or (self.sync_session and self.sync_session.in_transaction()):
            await self.runner.call(self._commit, before_commit)

    async def release(self, *, drop_pending: bool = False) -> None:
        """End the transaction and give the connection back. Loaded objects stay usable."""
        if not self.state.connections and not self._has_other_connections():
            self._release(drop_pending)
        elif is_blocking():
            await self.runner.call(self._release, drop_pending)
        else:
            # In a cancelled scope every await fails, and the connection would never go back.
            with anyio.CancelScope(shield=True):
                await self.runner.call(self._release, drop_pending)

    async def close(self) -> None:
        try:
            # A cancelled handler's thread may be inside a method of the session.
            with suppress(IllegalStateChangeError):
                await self.release()
                if self.sync_session is not None:
                    self.sync_session.close()
        finally:
            left_open, self.state.connections = self.state.connections, None
            for connection in left_open or ():
                connection.release_permits()
            self.state.writer = self.origin = None
            if self.sync_session is not None:
                self.sync_session.info.pop(_INFO_KEY, None)

    def _stand_aside(self) -> None:
        if self._engine.claimed is not None:
            self._engine.connect().close()
        for connection in self.state.connections or ():
            if connection.turn is not None:
                connection.commit_on_driver()

    def _commit(self, before_commit: Callable[[Any], None] | None) -> None:
        session, state = sync_side(self.session), self.state
        session.flush()
        if self._engine.claimed is not None:
            session.connection()
        state.before_commit = before_commit or state.before_commit
        commits = state.commits
        try:
            session.commit()
        except Exception:
            if state.commits == commits:
                raise
            logger.exception("An after_commit hook failed; the commit stands.")

    def _release(self, drop_pending: bool) -> None:
        session = self.sync_session
        # A connection that the server has ended has nothing left to roll back.
        with suppress(DBAPIError):
            if self._engine.claimed is not None:
                self._engine.connect().close()
            if session is not None and drop_pending and self.has_changes:
                session.rollback()
            # close(), unlike rollback(), expires nothing: the caller's row must stay readable.
            while session is not None and (outer := session.get_transaction()):
                (session.get_nested_transaction() or outer).close()

    def _has_other_connections(self) -> bool:
        session = self.sync_session
        return bool(session and self.reaches_other_engines and session.in_transaction())

    def _is_dirty(self) -> bool:
        if (session := self.sync_session) is None or not session.in_transaction():
            return False
        return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))


def scope_of(session: Session) -> SessionScope | None:
    """None for a session that is not the library's, or whose request is over."""
    return session.info.get(_INFO_KEY)


def enclosing_scopes() -> Iterable[SessionScope]:
    return request_scopes.get({}).values()


FORGOTTEN_COMMIT = (
    "The handler changed rows and succeeded, but never called commit() or rollback(). "
    "Call one, or pass commit_on_success=True."
)


def refuse_forgotten_commit() -> NoReturn:
    """Rows that were changed and never committed must not vanish silently."""
    logger.error(FORGOTTEN_COMMIT)
    raise ApiError("INTERNAL_ERROR")
