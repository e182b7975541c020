"""The life of the session that Surefoot gives to one request or call."""

import threading
import time
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn
from weakref import ref

import anyio
from sqlalchemy import Connection, event
from sqlalchemy.exc import DBAPIError, IllegalStateChangeError
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util.concurrency import in_greenlet

from surefoot.core.blocking import is_blocking
from surefoot.core.errors import ApiError, Overload
from surefoot.core.logs import logger
from surefoot.core.semaphore import Permit
from surefoot.db.commits import CommitHook
from surefoot.db.connection import ACQUIRE_TIMEOUT
from surefoot.db.factory import Listener, SessionFactory, has_unflushed_changes, sync_side
from surefoot.db.kinds import Kind
from surefoot.db.runner import EngineRunner
from surefoot.db.tracking import TrackedTransaction, transaction_of

_INFO_KEY = "surefoot"
# Surefoot wraps these methods of a session, because SQLAlchemy has no event that fires early enough
# in them.
_WRAPPED = ("get_bind", "connection", "close", "reset")

_open_scopes: ContextVar[tuple["ref[SessionScope]", ...]] = ContextVar("surefoot_open", default=())


class SessionScope:
    """Holds a plain SQLAlchemy session, and decides when it connects, commits and closes."""

    # The request or operation that the session serves, if any.
    origin: Any = None
    # The caller whose share of the connection pool the session uses.
    caller: Hashable = None
    # How many seconds the session waits for a connection or SQLite's writer. None means the
    # default.
    patience: float | None = None
    # Whether the session is refused at once when too many requests are waiting for a connection.
    sheds_load = False
    isolation: str | None = None
    # Whether APP_DATABASE_IDLE_TIMEOUT must apply (True) or must not (False). With None, the
    # connection keeps its default.
    limits_idling: bool | None = None
    # Whether Surefoot can still commit the session when its work succeeds. This is false in a
    # script, and in a request once the response has gone.
    is_managed = False
    commits_on_success = False
    # Whether to notice if the app closes the session with uncommitted changes, so that no success
    # is reported for them.
    guards_changes = False
    # For a request's blocking session: the thread of the event loop, where it must not write.
    loop_thread: int | None = None
    # The hook that may add to the session's commits or refuse them, whichever thread makes them.
    hook: CommitHook | None = None

    sync_session: Session | None = None
    # The session's latest transaction on the service's engine.
    transaction: TrackedTransaction | None = None
    uses_other_engines = False
    # Whether the session has committed a transaction that may have written.
    has_committed = False
    was_closed_on_changes = False
    is_closed = False
    # Whether the session's request was cancelled. The session must not connect again, because
    # nobody would end that transaction.
    is_abandoned = False
    # Whether the request has ended, though a thread of its handler may still be using the session.
    may_be_in_use = False
    _session: Any = None
    _slot: Permit | None = None
    _borrowed_listeners: tuple[Listener, ...] = ()
    # Whether the session has sent an INSERT, UPDATE or DELETE since its last commit or rollback.
    _has_sent_write = False

    def __init__(self, runner: EngineRunner, factory: SessionFactory) -> None:
        """The `factory` must have been through `add_listeners`."""
        self.runner = runner
        self._factory = factory

    @property
    def session(self) -> Any:
        if self._session is None:
            session = self._attach(self._factory.make(self.runner.engine_at(self.isolation)))
            for name in _WRAPPED:
                setattr(session, name, partial(getattr(self, f"_{name}"), getattr(session, name)))
        return self._session

    def borrow(self, given: Any) -> None:
        """Use a test's session instead of making one. The test must close it."""
        session = self._attach(given)
        self._borrowed_listeners = (*self._factory.listeners, _TEST_COMMIT_LISTENER)
        for name, listener in self._borrowed_listeners:
            event.listen(session, name, listener)

    @property
    def is_in_transaction(self) -> bool:
        return self.sync_session is not None and self.sync_session.in_transaction()

    @property
    def has_only_read(self) -> bool:
        """Whether the session has only read, so that ending its transaction loses nothing."""
        transaction = self._open_transaction()
        return not self._is_dirty() and not (transaction and transaction.possible_writes)

    @property
    def change_mark(self) -> object:
        """A value that differs after the session may have changed, added or deleted rows."""
        session, transaction = self.sync_session, self._open_transaction()
        pending = (*session.new, *session.dirty, *session.deleted) if session else ()
        rows = [tuple(map(id, vars(row).values())) for row in pending]
        return transaction, transaction and transaction.possible_writes, rows

    async def has_changes(self) -> bool:
        """Whether a rollback now would lose anything."""
        return self._is_dirty() or await self.has_changed_rows()

    async def has_changed_rows(self) -> bool:
        """Whether the database says that rows have changed. Unflushed objects do not count."""
        transaction = self._transaction_that_may_have_written()
        return transaction is not None and await self.runner.call(
            transaction.connection.has_changed_rows
        )

    @property
    def owes_commit(self) -> bool:
        """Whether the open transaction has started an operation or sent an event."""
        return (transaction := self._open_transaction()) is not None and transaction.is_promised

    async def holds_locks(self) -> bool:
        if self._is_dirty() or (transaction := self._open_transaction()) is None:
            return self._is_dirty()
        return await self.runner.call(transaction.connection.holds_locks)

    def begin_transaction(self) -> TrackedTransaction:
        """Return the session's transaction, beginning one if need be. This may block."""
        session = sync_side(self.session)
        return transaction_of(type(session).connection(session))

    async def flush(self) -> None:
        if self.sync_session is not None and self._is_dirty():
            await self.runner.call(self.sync_session.flush)

    async def commit(self) -> None:
        """Commit the session's transaction, if it has one, after the work has succeeded."""
        if self.is_in_transaction:
            await self.runner.call(self._commit)

    async def release(self, *, drop_pending: bool = False) -> None:
        """End the transaction and give the connection back. Loaded objects stay usable."""
        if not self.is_in_transaction:
            return
        if self._open_transaction() is None and self._slot is None and not self.uses_other_engines:
            self._release(drop_pending)
        else:
            await self._release_shielded(drop_pending)

    async def close(self) -> None:
        session = self.sync_session
        try:
            if session is not None and not self._borrowed_listeners:
                # A cancelled handler's thread may be inside a method of the session.
                with suppress(IllegalStateChangeError):
                    await self.release()
                    type(session).close(session)
        finally:
            self.is_closed, self.origin = True, None
            self._end_transaction()
            if session is not None:
                self._detach(session)

    def refuse_if_overloaded(self) -> None:
        for queue in (self.runner.slots, self.runner.writer):
            if queue is not None and queue.turns_away(self.caller):
                raise too_many_waiting()

    def refuse_to_block_loop(self) -> None:
        """Raise if a blocking session that Surefoot commits is used to write on the event loop.

        The write might wait for a lock that another request holds. That request needs the event
        loop in order to commit, so both would wait for ever.
        """
        if self.commits_on_success and self.loop_thread == threading.get_ident():
            raise RuntimeError(
                "A blocking session that Surefoot commits must not write on the event loop, as "
                "that can freeze the worker. Make the function `def`, or use surefoot.session."
            )

    # Called from SQLAlchemy's events

    def own(self, transaction: TrackedTransaction) -> None:
        """Make a transaction that has just begun this session's."""
        self.transaction, transaction.owner = transaction, self
        if not self.is_closed:
            self.runner.equip(transaction.connection, self.caller, self.patience or ACQUIRE_TIMEOUT)

    def note_rollback(self) -> None:
        """Forget an earlier close on uncommitted changes: a rollback shows that none are wanted.

        This does not hold where Surefoot commits, as the work may still expect those changes to be
        saved.
        """
        if not self.commits_on_success:
            self.was_closed_on_changes = False

    def check_statement(self, transaction: TrackedTransaction, kind: Kind, ran: bool) -> None:
        """Apply the session's rules before one of its statements, or after it if `ran` is true."""
        driver = transaction.connection
        self._has_sent_write |= kind is Kind.WRITE
        if transaction.is_new and self.limits_idling is not None:
            driver.limit_idling(self.limits_idling and self.runner.limits_idling)
        if self.loop_thread is not None and self.loop_thread == threading.get_ident():
            is_text = ran and kind is Kind.OTHER and self.commits_on_success
            if kind is Kind.WRITE or (is_text and driver.holds_locks()):
                self.refuse_to_block_loop()
        if not ran and self.isolation is not None:
            # On SQLite, an isolation level is met by taking the writer before the first read.
            driver.prepare_for(Kind.WRITE, "", (), None)

    # The session's wrapped methods. Each is given the session's own method.

    def _get_bind(self, get_bind: Any, *args: Any, **kwargs: Any) -> Any:
        """Wait for a slot in the pool, because the session is about to connect."""
        bind = get_bind(*args, **kwargs)
        if self._slot is None and bind.dialect is self.runner.engine.dialect:
            self._take_slot()
        return bind

    def _connection(self, connect: Any, *args: Any, **kwargs: Any) -> Connection:
        connection: Connection = connect(*args, **kwargs)
        if connection.dialect is self.runner.engine.dialect:
            # The app can now use the driver directly, where Surefoot sees no statements. So assume
            # that the transaction writes.
            transaction = transaction_of(connection)
            self.check_statement(transaction, Kind.OTHER, ran=False)
            transaction.is_new = False
            if self.hook is not None:
                self.hook.watch(transaction)
            transaction.possible_writes += 1
            transaction.connection.begin()
        return connection

    def _close(self, close: Any) -> None:
        drops_changes = self.was_closed_on_changes
        try:
            drops_changes |= self.guards_changes and self._has_changes()
        finally:
            close()
            self.was_closed_on_changes = drops_changes

    _reset = _close

    def _attach(self, given: Any) -> Session:
        self._session = given
        self.sync_session = session = sync_side(given)
        session.info[_INFO_KEY] = self
        _open_scopes.set((*map(ref, open_scopes()), ref(self)))
        return session

    def _detach(self, session: Session) -> None:
        """Break the reference cycles, which would leave each session to the garbage collector."""
        for name in () if self._borrowed_listeners else _WRAPPED:
            vars(session).pop(name, None)
        if self.is_abandoned and not self._borrowed_listeners:
            vars(session)["get_bind"] = _refuse_to_connect
        for name, listener in self._borrowed_listeners:
            event.remove(session, name, listener)
        # A thread that a failed handler has left behind must still find the hook that stops it.
        if not (self.hook and self.hook.is_open) or self._borrowed_listeners:
            session.info.pop(_INFO_KEY, None)
            if self.transaction is not None:
                self.transaction.owner = None

    def _take_slot(self) -> None:
        # Async code that merely asks for the session's engine is in no greenlet, and cannot wait.
        if self.runner.is_async and not in_greenlet():
            return
        if self.sheds_load and self.runner.slots.turns_away(self.caller):
            raise too_many_waiting(nothing_happened=False)
        slot = self.runner.take_slot(self.caller, self.patience or self.runner.acquire_timeout)
        # Statements under `gather` all wait at once, and share one connection.
        if self._slot is None and not self.is_closed:
            self._slot = slot
        else:
            slot.release()

    def _end_transaction(self) -> None:
        """Record the outcome of the transaction that has ended, and release its pool slot."""
        transaction, self._has_sent_write = self.transaction, False
        if transaction and transaction.owner is self and not self._borrowed_listeners:
            transaction.end()
            transaction.owner = None
            self.has_committed |= transaction.has_committed and transaction.possible_writes > 0
        if self._slot is not None:
            slot, self._slot = self._slot, None
            slot.release()

    def _commit(self) -> None:
        session = sync_side(self.session)
        session.flush()
        if (transaction := self._open_transaction()) is not None:
            transaction.is_promised = True
        try:
            session.commit()
        except Exception:
            if transaction is not None:
                transaction.note_outcome()
            if transaction is None or not transaction.has_committed or self.uses_other_engines:
                raise
            logger.exception("An after_commit hook failed; the commit stands.")

    async def _release_shielded(self, drop_pending: bool) -> None:
        # In a cancelled scope every await fails, and the connection would never go back.
        with nullcontext() if is_blocking() else anyio.CancelScope(shield=True):
            release = self._release_from_handler if self.may_be_in_use else self._release
            await self.runner.call(release, drop_pending)

    def _release_from_handler(self, drop_pending: bool) -> None:
        """Release the session although a cancelled handler's thread may be using it."""
        deadline = time.monotonic() + ACQUIRE_TIMEOUT
        while time.monotonic() < deadline:
            if (transaction := self._open_transaction()) is not None:
                transaction.take_from_other_threads()
            # SQLAlchemy raises this while the other thread is connecting or committing.
            with suppress(IllegalStateChangeError):
                return self._release(drop_pending)
            time.sleep(0.001)
        return self._release(drop_pending)

    def _release(self, drop_pending: bool) -> None:
        session = sync_side(self.session)
        # A connection that the server has ended has nothing left to roll back.
        with suppress(DBAPIError):
            if drop_pending and not self.has_only_read:
                session.rollback()
            # Use close() because rollback() would expire loaded objects, such as the current user,
            # which the app may still read.
            while outer := session.get_transaction():
                (session.get_nested_transaction() or outer).close()

    def _open_transaction(self) -> TrackedTransaction | None:
        return self.transaction if self.transaction and self.transaction.is_open else None

    def _has_changes(self) -> bool:
        if self._is_dirty():
            return True
        transaction = self._transaction_that_may_have_written()
        return transaction is not None and transaction.connection.has_changed_rows()

    def _transaction_that_may_have_written(self) -> TrackedTransaction | None:
        if (transaction := self._open_transaction()) is None or not transaction.possible_writes:
            return None
        # A test's outer transaction also holds its fixtures and all that the session has committed,
        # so the database would always say that rows have changed.
        is_joined = self._borrowed_listeners and isinstance(
            sync_side(self.session).bind, Connection
        )
        return None if is_joined and not self._has_sent_write else transaction

    def _is_dirty(self) -> bool:
        if self.sync_session is None:
            return False
        # The work may have rolled back on the session's connection, which the session misses.
        transaction = self.transaction
        if transaction and transaction.owner is self and transaction.is_rolled_back:
            return False
        return has_unflushed_changes(self.sync_session)


def add_listeners(factory: SessionFactory) -> SessionFactory:
    """Have the factory's sessions tell their scopes when a transaction begins and ends."""
    factory.listen("after_begin", _after_begin)
    factory.listen("after_transaction_end", _after_transaction_end)
    return factory


def _after_begin(session: Session, _transaction: Any, connection: Connection) -> None:
    if (scope := session.info.get(_INFO_KEY)) is None:
        return
    if connection.dialect is scope.runner.engine.dialect:
        scope.own(transaction_of(connection))
    else:
        scope.uses_other_engines = True
    # The thread may have begun to connect just before its request was cancelled.
    if scope.is_abandoned and not scope._borrowed_listeners:
        connection.close()
        _refuse_to_connect()


def _after_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (scope := session.info.get(_INFO_KEY)) is not None:
        scope._end_transaction()


def _refuse_to_connect(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "This session's request was cancelled, and a retry may be running. Work that outlives "
        "it needs a session from surefoot.open_session() or open_sync_session()."
    )


def _note_test_commit(session: Session) -> None:
    """Report `commit()` on a test's session, which sends no COMMIT inside an outer transaction."""
    scope = scope_of(session)
    if scope and scope.hook and scope.hook.is_open and not session.in_nested_transaction():
        if scope.transaction is not None:
            scope.transaction.note_outcome()
        scope.hook.note_other_commit(scope.runner.is_async)


_TEST_COMMIT_LISTENER: Listener = "after_commit", _note_test_commit


def scope_of(session: Session) -> SessionScope | None:
    """Return the session's scope, or None if the session is not Surefoot's or is finished with."""
    scope: SessionScope | None = session.info.get(_INFO_KEY)
    return None if scope is None or scope.is_closed else scope


def open_scopes() -> list[SessionScope]:
    """The scopes whose sessions this task, or the one that started it, has taken."""
    scopes = (reference() for reference in _open_scopes.get())
    return [scope for scope in scopes if scope and not scope.is_closed]


def too_many_waiting(*, nothing_happened: bool = True) -> Overload:
    return Overload("too many requests wait for the database", nothing_happened=nothing_happened)


FORGOTTEN_COMMIT = (
    "The handler changed rows and succeeded, but never called commit() or rollback() after that. "
    "Call one, or pass commit_on_success=True."
)

CLOSED_EARLY = (
    "The session was closed, as by `with session:`, before its changes were committed. "
    "Leave closing it to Surefoot, or call commit() or rollback() first."
)


async def refuse_lost_changes(scope: SessionScope, *, is_strict: bool = True) -> None:
    """Report any changes that successful work has made and that will never be committed."""
    if scope.was_closed_on_changes:
        report_lost_changes(CLOSED_EARLY, is_strict=is_strict or scope.commits_on_success)
    elif not scope.commits_on_success and await scope.has_changes():
        report_lost_changes(FORGOTTEN_COMMIT, is_strict=is_strict)


def report_lost_changes(why: str, *, is_strict: bool = True) -> None:
    """Log why changes were lost. If `is_strict`, also fail the request."""
    if is_strict:
        logger.error(why)
        raise ApiError("INTERNAL_ERROR")
    logger.warning(why)
