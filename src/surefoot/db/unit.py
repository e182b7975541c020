"""A unit of work: the session that a handler is given, and the transaction beneath it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
from sqlalchemy import Engine
from sqlalchemy.exc import IllegalStateChangeError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.errors import ApiError, ConfigurationError, Outage
from surefoot.core.logs import logger
from surefoot.db.connection import (
    ManagedConnection,
    session_is_over,
)
from surefoot.db.engines import ACQUIRE_TIMEOUT
from surefoot.db.hooks import DeferredHooks
from surefoot.db.runner import EngineRunner
from surefoot.db.sessions import make_session

T = TypeVar("T")


class _UnitEngine(Engine):
    """The lane's engine as one session sees it: its connections are the unit's."""

    def __init__(self, unit: "Unit") -> None:
        engine = unit.lane.engine
        vars(self).update(vars(engine))
        self.pool = engine.pool
        # Otherwise it follows the class, where a listener may yet be added.
        if engine._has_events:
            self._has_events = True
        self._lane, self._state = unit.lane, unit.state
        self.unit: Unit | None = unit
        self.pinned: ManagedConnection | None = None

    def connect(self, to_write: bool = False) -> ManagedConnection:
        if self._state.closed:
            raise session_is_over()
        if not self._state.held:
            return ManagedConnection(self, self._lane, self._state)
        if self.pinned is None:
            self.pinned = ManagedConnection(self, self._lane, self._state, to_write)
        return self.pinned


class Unit:
    """Until `hold` and after it ends, the session behaves as any other."""

    def __init__(self, lane: EngineRunner) -> None:
        self.lane = lane
        self.state = lane.new_state()
        # The request or operation that the unit serves.
        self.origin: Any = None
        self.versioned_rows: list[Any] | None = None
        self.sync_session: Session | None = None
        self._session: Session | AsyncSession | None = None
        self._engine = _UnitEngine(self)
        self._hooks: DeferredHooks | None = None
        self._has_place = False

    @property
    def session(self) -> Any:
        if self._session is None:
            make, is_async = self.lane.sessions, self.lane.is_async
            bind = AsyncEngine(self._engine) if is_async else self._engine
            if make is None:
                self._session = make_session(self.lane, bind)
            else:
                self._session = _refuse_other_binds(make(bind=bind), self._engine)
            self.sync_session = getattr(self._session, "sync_session", self._session)
            self._defer_hooks()
        return self._session

    def connection(self) -> ManagedConnection:
        return self._engine.connect()

    async def reserve(self) -> None:
        """Queue for one of the pool's connections."""
        # One who has a connection already must not queue behind those who wait for it.
        if self._has_place or self._engine.pinned or self._session_connection():
            return
        started = time.monotonic()
        self._has_place = await self.lane.places.enter(ACQUIRE_TIMEOUT)
        if not self._has_place:
            raise Outage("no database connection came free")
        self.state.patience = ACQUIRE_TIMEOUT - (time.monotonic() - started)

    def hand_to_handler(self, *, eager: bool) -> None:
        """What authentication did with the session is not the handler's doing."""
        state = self.state
        state.eager, state.is_handlers = eager, True
        state.changed = state.committed = state.rolled_back = False

    def hold(self) -> None:
        """From now on `commit()` only marks. A transaction that is open carries on."""
        self._engine.pinned = self._engine.pinned or self._session_connection()
        self.state.held = True
        self._defer_hooks()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function(connection, *args)`, which is to write, in the held transaction."""
        await self.reserve()
        return await self._call(lambda: function(self._engine.connect(to_write=True), *args))

    async def transact(self, function: Callable[..., T], *args: Any) -> T:
        """Run one short transaction of its own, after giving back the unit's connection."""
        await self.release()
        await self.reserve()
        try:
            return await self.lane.transact(function, *args)
        finally:
            await self.release()

    async def settle_changes(self, commit_them: bool) -> None:
        """After a success: rows that were changed and never committed must not vanish silently."""
        session, state = self.sync_session, self.state
        if session is None:
            return
        if commit_them:
            if session.in_transaction():
                await self._call(session.commit)
        elif not (state.committed or state.rolled_back) and (state.changed or _pending(session)):
            logger.error(
                "The handler changed rows and succeeded, but never called commit() or rollback(). "
                "Call one, or pass Surefoot(commit_on_success=True)."
            )
            raise ApiError("INTERNAL_ERROR")

    async def commit(self, record: Callable[[ManagedConnection], bool] | None = None) -> bool:
        """Commit the marked work together with `record`, or neither if that returns False."""
        try:
            if record is None and self._engine.pinned is None and not self.state.committed:
                self._let_go()
                return True
            return await self._call(self._commit, record)
        finally:
            self._leave()

    def carry_settings(self) -> None:
        """Call it before ending a transaction that authentication or a guard may have begun."""
        if connection := self._engine.pinned or self._session_connection():
            connection.carry_settings()

    async def step_aside(self) -> None:
        """Give the connection back before a wait, keeping what authentication has written."""
        self.carry_settings()
        if self.state.changed and (connection := self._engine.pinned or self._session_connection()):
            await self._call(connection.commit_for_real)
            self.state.changed = False
        await self.release()

    async def release(self) -> None:
        """End the transaction and give the connection back. Loaded objects stay usable."""
        session = self.sync_session
        if not (self.state.held or self._has_place or (session and session.in_transaction())):
            self.state.eager = False
            return
        try:
            if self._engine.pinned or self._session_connection(any_bind=True):
                # In a cancelled scope every await fails, and the connection would never go back.
                with anyio.CancelScope(shield=True):
                    await self._call(self._let_go)
            else:
                self._let_go()
        finally:
            self._leave()

    async def close(self) -> None:
        self.state.closed = True
        # Both point back here, and a cycle would leave each request to the garbage collector.
        self._engine.unit = self.origin = None
        # A cancelled handler's thread may be inside a method of the session.
        with suppress(IllegalStateChangeError):
            await self.release()
            if self.sync_session is not None:
                self.sync_session.close()

    def _commit(self, record: Callable[[ManagedConnection], bool] | None) -> bool:
        hooks = self._hooks if self.state.committed else None
        try:
            self._end_session_transaction()
            if record is not None or self._engine.pinned is not None:
                connection = self.connection()
                connection.discard_unmarked_work()
                if record is not None and not record(connection):
                    return False
                connection.commit_for_real()
        finally:
            self._let_go()
        try:
            if hooks is not None:
                hooks.fire()
        except Exception:
            logger.exception("An after_commit hook failed; the commit stands.")
        return True

    def _let_go(self) -> None:
        pinned, self._engine.pinned = self._engine.pinned or self._session_connection(), None
        self.state.held = self.state.eager = False
        self.state.lock = None
        if self._hooks is not None:
            self._hooks.restore()
            self._hooks = None
        try:
            self._end_session_transaction()
        finally:
            if pinned is not None:
                pinned.release()

    def _end_session_transaction(self) -> None:
        # close(), unlike rollback(), expires nothing: the caller's row must stay readable.
        session = self.sync_session
        while session and (outer := session.get_transaction()):
            (session.get_nested_transaction() or outer).close()

    def _session_connection(self, any_bind: bool = False) -> Any:
        transaction = self.sync_session and self.sync_session.get_transaction()
        for connection in transaction.connections if transaction else ():
            if any_bind or connection.engine is self._engine:
                return connection
        return None

    def _defer_hooks(self) -> None:
        if self.state.held and self._hooks is None and self.sync_session is not None:
            self._hooks = DeferredHooks(self.sync_session, self.state)

    def _leave(self) -> None:
        if self._has_place:
            self._has_place = False
            self.lane.places.leave()

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        if self.lane.is_async:
            return await self.lane.call(function, *args)
        job = asyncio.ensure_future(self.lane.call(function, *args))
        try:
            return await asyncio.shield(job)
        finally:
            # A thread runs on when its task is cancelled, and the clean-up must come after it.
            while not job.done():
                with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
                    await asyncio.wait([job])


def unit_of(session: Session) -> Unit | None:
    """None for a session that is not the library's."""
    return session.bind.unit if isinstance(session.bind, _UnitEngine) else None


def _refuse_other_binds(session: Any, engine: _UnitEngine) -> Any:
    inner = getattr(session, "sync_session", session)
    if inner.binds:
        raise ConfigurationError(
            "The session factory has `binds`, whose writes could not commit with a key's record. "
            "Give Surefoot a factory without them."
        )
    if type(inner).get_bind is not Session.get_bind:
        inner.get_bind = partial(_own_bind, inner.get_bind, engine)
    return session


def _own_bind(route: Callable[..., Any], engine: _UnitEngine, *args: Any, **kwargs: Any) -> Any:
    bind = route(*args, **kwargs)
    if engine._state.held and bind.engine is not engine:
        raise ConfigurationError(
            "The session's get_bind() chose another engine, whose writes could not commit with "
            "the library's record. In a keyed route or an operation, return `self.bind`."
        )
    return bind


def _pending(session: Session) -> bool:
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))
