"""The session of an operation or a step, whose writes must commit together with its result.

The session joins an outer transaction, and only the library commits that, in `commit_with`. When
the app calls `session.commit()`, its work so far is merely kept: later work runs in a savepoint, so
that `session.rollback()` undoes only what came after.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Dialect, Transaction, event
from sqlalchemy.orm import Session, SessionTransaction

from surefoot.core.errors import ConfigurationError
from surefoot.db.connection import DriverConnection
from surefoot.db.factory import SessionFactory, has_unflushed_changes, sync_side
from surefoot.db.kinds import Kind
from surefoot.db.runner import EngineRunner
from surefoot.db.scope import CLOSED_EARLY, SessionScope, report_lost_changes
from surefoot.db.tracking import TrackedTransaction, transaction_of

# Writes the result of the operation or step, inside the transaction that is about to commit.
Record = Callable[[DriverConnection], None]


class JoinedScope(SessionScope):
    """A `SessionScope` whose session cannot really commit.

    The scope is its own `CommitHook`, and refuses every COMMIT but the one from `commit_with`.
    """

    is_managed = commits_on_success = guards_changes = is_open = True

    def __init__(self, runner: EngineRunner, factory: SessionFactory, lock: int) -> None:
        """`factory` must come from `adapt`.

        `lock` is a number that labels the transaction, so that another worker can find and end it.
        """
        super().__init__(runner, factory)
        self.hook = self
        # An exception to raise at the session's next statement, which is how a thread is stopped.
        self.interruption: type[BaseException] | None = None
        # The task that flushes and commits the session.
        self._task = asyncio.current_task()
        self._lock = lock
        self._needs_label = False
        self._outer: Connection | None = None
        # What the session's transaction has joined: the outer one, or a savepoint in it.
        self._joined: Transaction | None = None
        # Whether the outer transaction holds changes for which the app has called `commit()`.
        self._has_kept_work = False
        # Whether the outer transaction was ended by something other than `commit_with`.
        self._was_ended_early = False
        self._may_commit = False
        self._record: Record | None = None
        sync_side(self.session).join_transaction_mode = "rollback_only"

    async def commit_with(self, record: Record) -> None:
        """Commit the session's work together with `record`, or neither if that raises."""
        if self.was_closed_on_changes:
            report_lost_changes(CLOSED_EARLY)
        await self.runner.call(self._commit_with, record)

    async def reserve_connection(self) -> None:
        """Wait for a slot in the connection pool now, and not at the session's first statement."""
        while self._slot is None:
            self._slot = await self.runner.slots.acquire(self.caller, 3600)

    def abandon(self) -> None:
        """Free SQLite's write lock and the pool slot, although a thread still has the session.

        This is for a thread that has timed out or been cancelled, and cannot be interrupted. The
        session can commit nothing afterwards.
        """
        self._was_ended_early = True
        transaction = self._open_transaction()
        if transaction is not None and self.runner.writer is not None:
            # Interrupt any running statement first, or the rollback would wait for it.
            transaction.connection.driver.interrupt()
            transaction.connection.roll_back()
            transaction.connection.release_writer()
        if self._outer is not None and not (self._outer.closed or self._outer.invalidated):
            self._outer.detach()
        if self._slot is not None:
            self._slot.release()

    async def release(self, *, drop_pending: bool = False) -> None:
        if self._outer is not None and not self._outer.closed:
            # After the app's `commit()` the session has no transaction, but the outer one is still
            # open.
            await self._release_shielded(drop_pending)

    async def close(self) -> None:
        self.hook = None
        if self.transaction is not None:
            # The method points back here, and a cycle would wait for the garbage collector.
            self.transaction.connection.keeps_waiting = None
        await super().close()

    def own(self, transaction: TrackedTransaction) -> None:
        super().own(transaction)
        transaction.connection.keeps_waiting = self._is_still_wanted

    def _is_still_wanted(self) -> bool:
        """Whether nothing has asked the work to stop. A cancellation does not reach its thread."""
        return self.interruption is None and not (self._task and self._task.cancelling())

    # The methods of `CommitHook`

    def is_ours(self, dialect: Dialect) -> bool:
        return True

    def watch(self, transaction: TrackedTransaction) -> None:
        if self._was_ended_early:
            raise _ended_early()

    def before_commit(self, transaction: TrackedTransaction) -> None:
        if not self._may_commit:
            raise RuntimeError(
                "An operation's writes are committed together with its result, so its connection "
                "must not be committed. Call commit() on the session instead."
            )

    def note_other_commit(self, is_async: bool) -> None:
        self._was_ended_early = True

    # Committing

    def _commit_with(self, record: Record) -> None:
        session = sync_side(self.session)
        # The real COMMIT is sent from the session's last `before_commit` listener, so that the
        # app's own listeners run before and after it as usual. If the app has any, add ours behind
        # them.
        if len(session.dispatch.before_commit) > 1:
            event.listen(session, "before_commit", lambda _: self._commit_outer(session, record))
        else:
            self._record = record
        self.begin_transaction()
        self._commit()
        if self.transaction is None or not self.transaction.has_committed:
            raise RuntimeError("The session's commit() did not reach the operation's transaction.")
        # Release the connection here, which saves a blocking session a second switch to a thread.
        self._release(drop_pending=False)

    def _commit_outer(self, session: Session, record: Record) -> None:
        """Write the record, and send the real COMMIT."""
        if session.in_nested_transaction():
            return
        session.flush()
        transaction = transaction_of(connection := self._begin())
        transaction.report_unseen_commit(self)
        self.watch(transaction)
        self._label(transaction, Kind.WRITE)
        transaction.connection.leave_read_only()
        record(transaction.connection)
        self._joined, self._record, self._may_commit = None, None, True
        try:
            connection.commit()
        finally:
            self._may_commit = False
        transaction.end()

    # Joining the outer transaction

    def _get_bind(self, get_bind: Any, *args: Any, **kwargs: Any) -> Connection:
        """Wrap `session.get_bind`: give the session the outer connection in place of an engine."""
        if self.interruption is not None:
            raise self.interruption
        if get_bind(*args, **kwargs) is not self.runner.engine:
            raise ConfigurationError(
                "The session has `binds`, or its get_bind() chose another engine, whose writes "
                "could not commit with an operation's result. In an operation, use `self.bind`."
            )
        if self._outer is not None and self._joined is not None:
            return self._outer
        connection, joins_savepoint = self._begin(), self._has_kept_work
        self._joined = (
            connection.begin_nested() if joins_savepoint else connection.get_transaction()
        )
        # Only what follows the last commit() could be lost by closing the session.
        transaction_of(connection).possible_writes = 0
        return connection

    def _begin(self) -> Connection:
        """Return the outer connection, which is opened and in a transaction from now on."""
        if self._outer is None:
            if self._slot is None:
                self._take_slot()
            opened = self.runner.engine.connect()
            # Statements under `asyncio.gather` can each open a connection at once. Keep only the
            # first, because they must share one transaction.
            self._outer = self._outer or opened
            if opened is not self._outer:
                opened.close()
        connection = self._outer
        if not connection.in_transaction():
            if self._has_kept_work:
                raise _ended_early()
            connection.begin()
            self.own(transaction_of(connection))
            self._needs_label = True
        return connection

    def check_statement(self, transaction: TrackedTransaction, kind: Kind, ran: bool) -> None:
        self._label(transaction, kind)
        super().check_statement(transaction, kind, ran)

    def _label(self, transaction: TrackedTransaction, first: Kind) -> None:
        """Label the outer transaction, just before its first statement."""
        if self._needs_label:
            self._needs_label = False
            transaction.connection.label(self._lock, first)

    def _is_dirty(self) -> bool:
        return self.sync_session is not None and has_unflushed_changes(self.sync_session)

    def _has_changes(self) -> bool:
        return self._is_dirty() or (self._joined is not None and super()._has_changes())

    def _release(self, drop_pending: bool) -> None:
        try:
            super()._release(drop_pending)
        finally:
            if self._outer is not None:
                self._outer.close()
            self._end_transaction()

    @classmethod
    def adapt(cls, factory: SessionFactory) -> SessionFactory:
        """Copy a session factory, and add the listeners that a `JoinedScope` needs."""
        factory = factory.copy()
        factory.listen("before_commit", cls._before_commit)
        factory.listen("after_commit", cls._keep_work)
        factory.listen("after_transaction_end", cls._drop_unkept_work)
        return factory

    @staticmethod
    def _before_commit(session: Session) -> None:
        if (scope := _scope_of(session)) is not None and scope._record is not None:
            scope._commit_outer(session, scope._record)

    @staticmethod
    def _keep_work(session: Session) -> None:
        """After the app's `commit()`: keep its changes in the outer transaction."""
        scope = _scope_of(session)
        if scope is not None and scope._joined and not session.in_nested_transaction():
            joined, scope._joined = scope._joined, None
            transaction = transaction_of(scope._begin())
            if scope._has_kept_work:
                joined.commit()
            else:
                # Use savepoints only once there are changes to keep. On SQLite a savepoint takes
                # the write lock, which work that has only read must not hold.
                scope._has_kept_work = transaction.connection.has_changed_rows()

    @staticmethod
    def _drop_unkept_work(session: Session, transaction: SessionTransaction) -> None:
        """When the session's transaction ends, roll back what the app did not `commit()`."""
        scope = _scope_of(session) if transaction.parent is None else None
        if scope is not None and scope._joined is not None:
            joined, scope._joined = scope._joined, None
            joined.close()


def _scope_of(session: Session) -> JoinedScope | None:
    """Find the scope through the wrapped `get_bind`, as the app may clear `session.info`."""
    scope = getattr(getattr(session.get_bind, "func", None), "__self__", None)
    return scope if isinstance(scope, JoinedScope) else None


def _ended_early() -> RuntimeError:
    return RuntimeError(
        "The operation's transaction was ended without its session, as by a COMMIT in SQL text or "
        "on the connection. Use only the session's commit() and rollback()."
    )
