"""The connection beneath every session that the library hands out.

It is SQLAlchemy's own, and every commit on it is real. It adds a hook on each side of COMMIT, and a
way to run the library's statements without the session noticing a transaction.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

from sqlalchemy import Connection, Engine, RootTransaction, event
from sqlalchemy.exc import DBAPIError

from surefoot.core.clock import Clock
from surefoot.core.semaphore import Permit
from surefoot.db.commits import report_commit
from surefoot.db.faults import is_read_only
from surefoot.db.sql import Rows, Sql
from surefoot.db.state import Progress, TransactionState
from surefoot.db.statements import (
    BACK_TO,
    CHANGES_ROWS,
    ENDS_TRANSACTION,
    SAVEPOINT,
    SETS,
    may_hold_up_others,
    takes_locks,
)
from surefoot.db.watchdog import Watchdog

T = TypeVar("T")
Write = tuple[Sql, dict[str, Any]]

_TRANSACTION_OPTIONS = frozenset(
    {"isolation_level", "postgresql_readonly", "postgresql_deferrable"}
)


class DriverConnection(Connection):
    """Each database has a subclass, which knows how to lock and how to tell a write."""

    FILLINGS: ClassVar[Mapping[str, str]]

    def __init__(
        self, engine: Engine, state: TransactionState, clock: Clock, watchdog: Watchdog
    ) -> None:
        self.state = state
        # Whether the open transaction has changed rows, going by its statements.
        self.has_changes = False
        self.may_hold_up_others = False
        # Whether one of its statements has failed, which on PostgreSQL dooms it.
        self.has_failed = False
        # Whether the library has answered for its rows, so that it must not end in silence.
        self.is_promised = False
        # The statements by which it has changed a setting, each with its values.
        self.settings: list[tuple[str, Any]] = []
        self.commits = 0
        self.is_committing = False
        # By the name of each savepoint: `has_changes` and the work's progress when it was made.
        self.savepoints: dict[str, tuple[bool, Progress]] = {}
        # What runs just before this transaction's COMMIT. Unless it is set by then, the state's.
        self.commit_hook: Callable[[DriverConnection], None] | None = None
        # A write that goes with the library's next one, or else before the app's next statement.
        self.postponed: Write | None = None
        # Called if this transaction commits, with the write that was postponed until then.
        self.on_commit: tuple[Callable[[], object], ...] = ()
        # Its place in the pool and, while it writes, its turn as the one writer.
        self.place: Permit | None = None
        self.turn: Permit | None = None
        self._clock = clock
        self._watchdog = watchdog
        # A cancelled handler's thread runs on, and must not share its connection with the pool.
        self._in_use = threading.RLock()
        super().__init__(engine)

    def __enter__(self) -> Self:
        return self

    # For the library

    def run(self, sql: Sql, **parameters: Any) -> Rows:
        return self.run_with(sql, parameters)

    def run_with(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        parameters["skew"] = self._clock.skew_ms
        statement, values = sql.bind(self.dialect, self.FILLINGS, parameters)
        return self.run_text(statement, values)

    def run_by_commit(self, write: Write) -> None:
        """Write something that nobody reads before COMMIT, so it may share a later trip."""
        self.run_with(*write)

    def run_postponed(self) -> None:
        write, self.postponed = self.postponed, None
        if write is not None:
            self.run_with(*write)

    def refuse_if_doomed(self) -> None:
        """PostgreSQL would answer the COMMIT of a doomed transaction with a quiet ROLLBACK."""
        if self.has_failed:
            self.run_text("SELECT 1")

    def run_text(self, statement: str, values: Any = ()) -> Rows:
        return self._on_driver(self._fetch, statement, values)

    def commit_on_driver(self) -> None:
        self.run_postponed()
        self._on_driver(lambda pooled, *_: self.dialect.do_commit(pooled), "COMMIT")
        self.ended()

    def roll_back_on_driver(self) -> None:
        try:
            if not self.invalidated:
                with suppress(DBAPIError):
                    self._on_driver(lambda pooled, *_: self.dialect.do_rollback(pooled), "ROLLBACK")
        finally:
            self.ended()

    def roll_back_if_idle(self) -> None:
        """From another thread than its own, unless that one is in mid-statement."""
        if self._in_use.acquire(blocking=False):
            try:
                if not self.closed:
                    self.roll_back_on_driver()
            finally:
                self._in_use.release()

    def run_locking(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        """Run a query that takes `state.lock` itself, where the database has such locks."""
        raise NotImplementedError

    def try_lock(self) -> bool:
        """Take `state.lock` until the transaction ends, unless another transaction has it."""
        raise NotImplementedError

    def has_written(self) -> bool:
        """Whether a COMMIT now may change the database, by whatever means it was written to."""
        raise NotImplementedError

    def leave_read_only(self) -> None:
        """Make room for the record of work that has declared itself READ ONLY, and is over."""

    def isolate(self, level: str) -> None:
        raise NotImplementedError

    def renew_snapshot(self) -> None:
        """Commit, so as to see what others have committed since, and keep the local settings."""
        settings = self.settings
        self.commit_on_driver()
        for statement, values in settings:
            self.run_text(statement, values)
        self.settings = settings

    def note_change(self) -> None:
        self.has_changes = True
        self.state.changes += 1
        if self.state.progress is Progress.UNCHANGED:
            self.state.progress = Progress.CHANGED

    def ended(self) -> None:
        """Note that the transaction is over."""
        self.has_changes = self.may_hold_up_others = self.has_failed = self.is_promised = False
        self.settings, self.savepoints, self.on_commit = [], {}, ()
        self.commit_hook = self.postponed = None
        if self.turn is not None:
            self.turn.release()
            self.turn = None

    def release_permits(self) -> None:
        for permit in (self.turn, self.place):
            if permit is not None:
                permit.release()

    # For the app's session

    @property
    def connection(self) -> Any:
        """The driver's connection, whose own `commit()` would go past the hook."""
        pooled = super().connection
        return (
            pooled if self.state.before_commit is None or self.is_committing else _NoCommit(pooled)
        )

    def before_statement(self, statement: str, context: Any) -> str:
        """Give the statement to send in place of this one."""
        if self.state.before_commit is not None and ENDS_TRANSACTION.match(statement):
            raise _would_part("That statement", "call the session's commit() or rollback()")
        if self.state.loop_thread and takes_locks(statement):
            self.refuse_to_block_loop()
        return statement

    def refuse_to_block_loop(self) -> None:
        """It might wait there for the lock of another request, which needs the loop to commit."""
        if self.state.commits_on_success and self.state.loop_thread == threading.get_ident():
            raise RuntimeError(
                "A blocking session that Surefoot commits must not write on the event loop, as "
                "that can freeze the worker. Make the function `def`, or use surefoot.session."
            )

    def autocommits(self) -> bool:
        return self.get_execution_options().get("isolation_level") == "AUTOCOMMIT"

    def has_matched_rows(self, cursor: Any) -> bool:
        return bool(cursor.rowcount != 0)

    def begin(self) -> RootTransaction:
        return super().begin() if self.get_transaction() else _Transaction(self)

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self.watched(super().execute, *args, **kwargs)

    def scalar(self, *args: Any, **kwargs: Any) -> Any:
        return self.watched(super().scalar, *args, **kwargs)

    def exec_driver_sql(self, *args: Any, **kwargs: Any) -> Any:
        return self.watched(super().exec_driver_sql, *args, **kwargs)

    def execution_options(self, **options: Any) -> Self:
        if self.state.lock is not None and not _TRANSACTION_OPTIONS.isdisjoint(options):
            if str(options.get("isolation_level")).upper() == "AUTOCOMMIT":
                raise _would_part("AUTOCOMMIT", "use a session of your own for that")
            if not self.in_transaction():
                # The claim has begun a transaction. The next one takes its lock again.
                self.roll_back_on_driver()
        super().execution_options(**options)
        return self

    def close(self) -> None:
        with self._in_use:
            try:
                if not (self.closed or self.in_transaction()) and self.is_open_on_driver():
                    # SQLAlchemy knows of no transaction, and its pool may be set not to reset.
                    self.roll_back_on_driver()
                super().close()
            finally:
                self.release_permits()
                if self in (self.state.connections or ()):
                    self.state.connections.remove(self)  # type: ignore[union-attr]

    def is_open_on_driver(self) -> bool:
        """Whether the library may have begun a transaction that is still open."""
        raise NotImplementedError

    def watched(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call something of the app's that waits for the server."""
        with self._in_use:
            is_watched = self._watchdog.covers_app and self._watchdog.start(self)
            try:
                return function(*args, **kwargs)
            finally:
                if is_watched:
                    self._watchdog.stop(self)

    def _fetch(self, pooled: Any, statement: str, values: Any) -> Rows:
        cursor = pooled.cursor()
        cursor.execute(statement, values)
        return cursor.fetchall() if cursor.description else ()

    def _on_driver(self, send: Callable[[Any, str, Any], T], statement: str, values: Any = ()) -> T:
        pooled, failure = super().connection, self.dialect.loaded_dbapi.Error
        is_watched = self._watchdog.start(self)
        try:
            return send(pooled, statement, values)
        except failure as error:
            if is_lost := self.dialect.is_disconnect(error, pooled, None):
                # Meeting the dead connection itself, SQLAlchemy discards its neighbours too.
                with suppress(Exception):
                    Connection.exec_driver_sql(self, "SELECT 1")
            if (is_lost or is_read_only(error)) and not self.invalidated:
                self.invalidate(error)
            raise DBAPIError.instance(
                statement, None, error, failure, connection_invalidated=self.invalidated
            ) from error
        except BaseException as error:
            # Interrupted in mid-statement, so its state is unknown.
            self.invalidate(error)
            raise
        finally:
            if is_watched:
                self._watchdog.stop(self)


class _NoCommit:
    """A pooled connection, but for its `commit()`."""

    def __init__(self, pooled: Any) -> None:
        self._pooled = pooled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pooled, name)

    def commit(self) -> None:
        raise _would_part("The driver's commit()", "call the session's")


class _Transaction(RootTransaction):
    """Tells its connection how it ended, for which SQLAlchemy has no event."""

    __slots__ = ()
    connection: DriverConnection

    def commit(self) -> None:
        connection, state = self.connection, self.connection.state
        if connection.has_changes:
            state.progress = Progress.DECIDED
        connection.commit_hook = connection.commit_hook or state.before_commit
        connection.is_committing = True
        try:
            connection.watched(super().commit)
        except BaseException:
            # After a refused COMMIT, SQLAlchemy would pool the connection with its locks held.
            if not connection.closed:
                connection.roll_back_on_driver()
            raise
        finally:
            connection.is_committing = False
        connection.commits += 1
        if connection.has_changes:
            state.has_committed_rows = True
            report_commit(has_rows=True)
        for act in connection.on_commit:
            act()
        connection.ended()
        if state.after_commit is not None:
            state.after_commit()

    def rollback(self) -> None:
        self.connection.state.progress = Progress.DECIDED
        self._end(super().rollback)

    def close(self) -> None:
        self._end(super().close)

    def _end(self, end: Callable[[], None]) -> None:
        try:
            self.connection.watched(end)
        finally:
            if not self.connection.in_transaction():
                self.connection.ended()


def add_listeners(engine: Engine) -> None:
    """Let managed connections hear of their statements, and observers of every commit.

    A view of an engine needs its own, as a `ScopedEngine` takes over only what the view itself has.
    """
    event.listen(engine, "before_cursor_execute", _before_statement, retval=True)
    event.listen(engine, "after_cursor_execute", _after_statement)
    event.listen(engine, "commit", _before_commit)


def _before_statement(
    connection: Connection, _cursor: Any, statement: str, values: Any, context: Any, _: bool
) -> tuple[str, Any]:
    if isinstance(connection, DriverConnection):
        statement = connection.before_statement(statement, context)
    return statement, values


def _after_statement(
    connection: Connection, cursor: Any, statement: str, values: Any, _context: Any, _: bool
) -> None:
    if not isinstance(connection, DriverConnection):
        return
    state = connection.state
    connection.may_hold_up_others = connection.may_hold_up_others or may_hold_up_others(statement)
    if CHANGES_ROWS.match(statement) and connection.has_matched_rows(cursor):
        connection.note_change()
        if connection.autocommits():
            report_commit(has_rows=True)
    elif SETS.match(statement):
        connection.settings.append((statement, values))
    elif savepoint := SAVEPOINT.match(statement):
        connection.savepoints[savepoint[1]] = connection.has_changes, state.progress
    elif (rollback := BACK_TO.match(statement)) and rollback[1] in connection.savepoints:
        connection.has_changes, state.progress = connection.savepoints[rollback[1]]


def _before_commit(connection: Connection) -> None:
    """Where a key's record joins the commit, whoever makes that."""
    if not isinstance(connection, DriverConnection):
        # It may yet fail. A managed connection reports its commit once that is real.
        report_commit(has_rows=False)
        return
    if connection.is_promised:
        connection.refuse_if_doomed()
    if (hook := connection.commit_hook) is not None:
        # Once, although a view and its engine both have this listener.
        connection.commit_hook = None
        hook(connection)
    connection.run_postponed()


def _would_part(what: str, advice: str) -> RuntimeError:
    return RuntimeError(f"{what} would part the work from its record; {advice}.")
