"""The session that one request or call is given, from its first use to its end."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import anyio
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError, IllegalStateChangeError
from sqlalchemy.orm import Session

from surefoot.core.blocking import is_blocking
from surefoot.core.errors import ApiError
from surefoot.core.logs import logger
from surefoot.db.connection import DriverConnection, add_listeners
from surefoot.db.factory import SessionFactory, sync_side
from surefoot.db.runner import EngineRunner
from surefoot.db.state import Progress, TransactionState

T = TypeVar("T")

_INFO_KEY = "surefoot"
_CLOSING = ("close", "reset")

_open_scopes: ContextVar[tuple["ref[SessionScope]", ...]] = ContextVar("surefoot_open", default=())

OUTLIVED = (
    "This session's request or call has failed, and a retry may be running. Work that "
    "outlives it needs a session from surefoot.open_session() or open_sync_session()."
)


class ScopedEngine(Engine):
    """The engine as one session sees it. Its first connection is the one that holds the claim.

    So the session knows of no transaction until it begins one, and `get_bind()` is an engine.
    """

    def __init__(self, engine: Engine, runner: EngineRunner, state: TransactionState) -> None:
        vars(self).update(vars(engine))
        self.pool = engine.pool
        self.claimed: DriverConnection | None = None
        self._runner = runner
        self._state = state

    def connect(self) -> DriverConnection:
        if self._state.connections is None and self._state.lock is not None:
            # A cancelled handler's thread would take the key's lock, and nobody would free it.
            raise RuntimeError(OUTLIVED)
        claimed, self.claimed = self.claimed, None
        return claimed or self._runner.connect(self, self._state)

    def execution_options(self, **options: Any) -> Any:
        add_listeners(view := super().execution_options(**options))
        return ScopedEngine(view, self._runner, self._state)


class SessionScope:
    """An ordinary session, and what the library does before and after the work that uses it."""

    def __init__(self, runner: EngineRunner, factory: SessionFactory) -> None:
        self.runner = runner
        self.state = runner.new_state()
        # The request or operation that it serves, if any.
        self.origin: Any = None
        self.sync_session: Session | None = None
        self._factory = factory
        self._session: Any = None
        self._was_closed_with_changes = False
        self._engine = ScopedEngine(runner.engine, runner, self.state)

    @property
    def session(self) -> Any:
        if self._session is None:
            self._session = self._factory.make(self._engine)
            self.sync_session = sync_side(self._session)
            self.sync_session.info[_INFO_KEY] = self
            # No event tells what a session held when it was closed.
            for name in _CLOSING:
                setattr(self.sync_session, name, partial(self._close_for_app, name))
            _open_scopes.set((*map(ref, open_scopes()), ref(self)))
        return self._session

    @property
    def has_changes(self) -> bool:
        """Whether a rollback now would lose anything."""
        return self._is_dirty() or any(each.has_changes for each in self.state.connections or ())

    @property
    def has_uncommitted_work(self) -> bool:
        """`has_changes`, but not for those that authentication has made."""
        return self._is_dirty() if self.state.progress is Progress.UNCHANGED else self.has_changes

    @property
    def change_mark(self) -> object:
        """A value that differs after the work has changed, added or deleted rows."""
        session = self.sync_session
        pending = (*session.new, *session.dirty, *session.deleted) if session else ()
        return self.state.changes, [tuple(map(id, vars(row).values())) for row in pending]

    @property
    def has_snapshot(self) -> bool:
        """Whether a transaction is blind to what others commit after its first query."""
        engine = self._engine
        level = self.state.isolation or engine.get_execution_options().get("isolation_level")
        level = level or getattr(engine.dialect, "default_isolation_level", None)
        return self.runner.writer is None and level in ("REPEATABLE READ", "SERIALIZABLE")

    @property
    def is_idle(self) -> bool:
        """Whether ending its transaction would make no difference to any later use of it."""
        return not (self.has_changes or any(c.settings for c in self.state.connections or ()))

    @property
    def reaches_other_engines(self) -> bool:
        return self._factory.reaches_other_engines

    @property
    def forgot_to_commit(self) -> bool:
        if self.state.progress is Progress.DECIDED:
            return False
        # A statement may look like a change and have matched no row.
        is_empty = [not c.has_written() for c in self.state.connections or () if c.has_changes]
        has_changed = self.state.progress is Progress.CHANGED and not (is_empty and all(is_empty))
        return has_changed or self._was_closed_with_changes or self._is_dirty()

    def start_work(self) -> None:
        """What authentication did with the session is not the handler's doing."""
        self.state.progress = Progress.UNCHANGED
        self.state.has_committed_rows = self._was_closed_with_changes = False

    def keep_nothing(self) -> None:
        """From now on `commit()` only flushes, and fires no hook. Any other commit rolls back."""
        session = sync_side(self.session)
        session.commit = session.flush  # type: ignore[method-assign]
        self.state.before_commit = DriverConnection.roll_back_on_driver

    async def give_way(self) -> None:
        """Let the requests that are ready with this one come as far, before it goes on.

        Each piece of code then runs for all of them in a row, from the processor's cache. Where
        there is one writer they come singly. It is not for clean-up, as it can be cancelled.
        """
        if self.runner.is_async and self.runner.writer is None:
            for connection in self.state.connections or ():
                if connection.may_hold_up_others:
                    return
            await asyncio.sleep(0)

    async def run_on_claim_connection(self, function: Callable[[DriverConnection], T]) -> T:
        """Run `function(connection)` on the connection that the work will use."""
        self.state.idle_limit = self.runner.lock_idle_limit
        if self.state.connections:
            return await self.runner.call(function, self.state.connections[0])
        place, turn = await self.runner.queue_to_write(self.state)

        def connect_and_run() -> T:
            try:
                connection = self.runner.connect(self._engine, self.state, place)
            except BaseException:
                if turn is not None:
                    turn.release()
                raise
            self._engine.claimed, connection.turn = connection, turn
            return function(connection)

        return await self.runner.call(connect_and_run)

    async def give_up_claim(self) -> None:
        """Hold up nobody while waiting. A transaction that authentication began goes on."""
        if self._engine.claimed or any(each.turn for each in self.state.connections or ()):
            await self.runner.call(self._give_up_claim)

    async def free_writer(self) -> None:
        """Let another connection write. Where there is one writer, that commits this one's."""
        for connection in self.state.connections or ():
            if connection.turn is not None:
                await self.runner.call(connection.commit_on_driver)

    async def renew_snapshot(self) -> None:
        for connection in self.state.connections or () if self.has_snapshot else ():
            await self.runner.call(connection.renew_snapshot)

    async def has_written(self) -> bool:
        """`has_changes`, also where a statement does not look like a write."""
        for connection in self.state.connections or ():
            if await self.runner.call(connection.has_written):
                return True
        return self._is_dirty()

    def refuse_if_closed_early(self) -> None:
        """For work that has succeeded, and left its commit to the library."""
        if self._was_closed_with_changes:
            report_lost_changes(_CLOSED_EARLY)

    async def flush(self) -> None:
        if self.sync_session is not None and self._is_dirty():
            await self.runner.call(self.sync_session.flush)

    async def commit(self, before_commit: Callable[[Any], None] | None = None) -> None:
        """Commit for work that has succeeded. `before_commit` replaces the state's, this once."""
        if self._engine.claimed or (self.sync_session and self.sync_session.in_transaction()):
            await self.give_way()
            await self.runner.call(self._commit, before_commit)

    async def release(self, *, drop_pending: bool = False) -> None:
        """End the transaction and give the connection back. Loaded objects stay usable."""
        session = self.sync_session
        if not self.state.connections and (session is None or not session.in_transaction()):
            return
        if not self.state.connections and not self.reaches_other_engines:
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
                    type(self.sync_session).close(self.sync_session)
        finally:
            left_open, self.state.connections = self.state.connections, None
            for connection in left_open or ():
                connection.release_permits()
            self.state.writer = self.origin = None
            if self.sync_session is not None:
                self.sync_session.info.pop(_INFO_KEY, None)
                for name in _CLOSING:
                    vars(self.sync_session).pop(name, None)

    def _close_for_app(self, method: str) -> None:
        self._was_closed_with_changes |= self.has_uncommitted_work
        getattr(type(self.sync_session), method)(self.sync_session)

    def _give_up_claim(self) -> None:
        if self._engine.claimed is not None:
            self._engine.connect().close()
        for connection in self.state.connections or ():
            if connection.turn is not None and not connection.has_written():
                connection.commit_on_driver()

    def _commit(self, before_commit: Callable[[Any], None] | None) -> None:
        session, state = sync_side(self.session), self.state
        session.flush()
        for connection in state.connections or ():
            connection.refuse_if_doomed()
        if before_commit is not None and isinstance(own := session.connection(), DriverConnection):
            # On this connection alone, as a hook of the app's may commit another.
            own.commit_hook = before_commit
        writing = [each for each in state.connections or () if each.in_transaction()]
        commits = [each.commits for each in writing]
        try:
            session.commit()
        except Exception:
            if not writing or any(c.commits == n for c, n in zip(writing, commits, strict=True)):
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

    def _is_dirty(self) -> bool:
        if (session := self.sync_session) is None or not session.in_transaction():
            return False
        return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))


def scope_of(session: Session) -> SessionScope | None:
    """None for a session that is not the library's, or whose request is over."""
    return session.info.get(_INFO_KEY)


def open_scopes() -> list[SessionScope]:
    """The scopes whose sessions this task, or the one that started it, has taken."""
    scopes = (reference() for reference in _open_scopes.get())
    return [scope for scope in scopes if scope and scope.state.connections is not None]


FORGOTTEN_COMMIT = (
    "The handler changed rows and succeeded, but never called commit() or rollback(). "
    "Call one, or pass commit_on_success=True."
)

_CLOSED_EARLY = (
    "The session was closed, as by `with session:`, before Surefoot could commit its changes. "
    "Leave closing it to Surefoot, or call commit() or rollback() first."
)


def report_lost_changes(why: str, *, is_strict: bool = True) -> None:
    """Rows that were changed and never committed must not vanish silently."""
    if is_strict:
        logger.error(why)
        raise ApiError("INTERNAL_ERROR")
    logger.warning(why)
