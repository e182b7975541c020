"""Following the transactions on the service's engines, through SQLAlchemy's events.

The `commit` listener is on the `Engine` class, so it sees every commit in the process. It does
nothing to a commit that no hook applies to. The other listeners are on the service's engines.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import anyio
from sqlalchemy import Connection, Dialect, Engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.pool import PoolResetState
from sqlalchemy.util import greenlet_spawn

from surefoot.core.blocking import is_blocking
from surefoot.core.logs import request_id
from surefoot.db.commits import CommitHook, hook_in_context
from surefoot.db.connection import DriverConnection
from surefoot.db.kinds import Kind, kind_of

_INFO_KEY = "surefoot.transaction"
# An execution option that names the only thread which may still use a connection.
_ONLY_THREAD = "surefoot_only_thread"

# The connection class of each tracked engine. The key is the engine's dialect object, which its
# copies, such as those from `execution_options`, share.
_connection_classes: WeakKeyDictionary[Dialect, type[DriverConnection]] = WeakKeyDictionary()


class Owner(Protocol):
    """What a transaction needs from the `SessionScope` that it belongs to."""

    hook: CommitHook | None

    def own(self, transaction: "TrackedTransaction") -> None: ...

    def note_rollback(self) -> None: ...

    def check_statement(self, transaction: "TrackedTransaction", kind: Kind, ran: bool) -> None: ...


class TrackedTransaction:
    """What Surefoot knows about one SQLAlchemy transaction on one of the service's engines."""

    owner: Owner | None = None
    # Whether the transaction has yet to run its first statement.
    is_new = True
    # How many of its statements may have changed something, if only a setting.
    possible_writes = 0
    # Whether a response or a result will report these rows as saved. If so, a COMMIT that would
    # silently roll back must raise instead.
    is_promised = False
    # Whether a statement is on its way to the driver, or running there.
    is_executing = False
    is_committing = False
    has_committed = is_rolled_back = False
    is_over = False
    # Called once the transaction is known to have committed.
    on_commit: tuple[Callable[[], object], ...] = ()

    def __init__(self, connection: DriverConnection) -> None:
        self.connection = connection

    @property
    def is_open(self) -> bool:
        return not (self.is_over or self.connection.is_ending)

    @property
    def may_have_written(self) -> bool:
        """Whether the transaction is open and has run a statement that may write.

        A write that changed no row counts too, because it holds SQLite's writer.
        """
        is_begun = self.is_open and self.connection.in_transaction() is not False
        return is_begun and self.possible_writes > 0

    async def has_changed_rows(self) -> bool:
        """Ask the database whether rows have changed. The app must not be using the connection."""
        if not self.may_have_written:
            return False
        if self.connection.dialect.is_async:
            return await greenlet_spawn(self.connection.has_changed_rows)
        if is_blocking():
            return self.connection.has_changed_rows()
        return await anyio.to_thread.run_sync(self.connection.has_changed_rows)

    def take_from_other_threads(self) -> None:
        """Refuse the statements of other threads, and wait for one that has begun.

        A cancelled handler's thread runs on. If it wrote on the connection after that has gone back
        to the pool, the next user would commit its rows.
        """
        if (connection := self.connection.source()) is not None:
            connection.execution_options(**{_ONLY_THREAD: threading.get_ident()})
        # The wait has a limit, as no event says that an app's listener has stopped a statement.
        # A statement that takes this long is inside the driver, where a rollback waits for it.
        deadline = time.monotonic() + 2 * self.connection.patience
        while self.is_executing and time.monotonic() < deadline:
            time.sleep(0.001)

    def hook(self) -> CommitHook | None:
        """Return the hook of the transaction's session if it is open, or else the context's."""
        hook = self.owner and self.owner.hook
        return hook if hook and hook.is_open else hook_in_context()

    def report_unseen_commit(self, hook: CommitHook | None) -> None:
        """Tell the hook of any commit that has bypassed SQLAlchemy, such as a raw `COMMIT`."""
        if self.connection.has_committed_unseen() and hook is not None:
            # The rows are committed already, so an error here could prevent nothing.
            with suppress(Exception):
                hook.note_other_commit(self.connection.dialect.is_async)

    def note_outcome(self) -> None:
        """Find out whether its COMMIT went through. SQLAlchemy has no event that says so.

        Call it from the connection's own task or thread, where no COMMIT can be under way.
        """
        if self.is_committing:
            self.is_committing = False
            self.has_committed = self.connection.in_transaction() is not True
            for act in self.on_commit if self.has_committed else ():
                act()

    def note_rollback(self) -> None:
        self.is_rolled_back = self.connection.is_ending = True
        if self.owner is not None:
            self.owner.note_rollback()

    def end(self) -> None:
        """Note the outcome, stop the watchdog and free the writer. A second call does nothing."""
        if not self.is_over:
            self.is_over, connection = True, self.connection
            self.note_outcome()
            self.on_commit = ()
            if connection.watchdog is not None:
                connection.watchdog.stop(connection)
            connection.release_writer()

    def start_watchdog(self) -> None:
        """Start the watchdog, if it covers the app's statements. This does not itself wait."""
        watchdog = self.connection.watchdog
        if watchdog is not None and watchdog.covers_app:
            watchdog.start(self.connection)


def track(engine: Engine, connection_class: type[DriverConnection]) -> None:
    """Follow the engine's transactions from now on. Calling it again changes nothing."""
    _connection_classes[engine.dialect] = connection_class
    if not event.contains(Engine, "commit", _before_commit):
        event.listen(Engine, "commit", _before_commit)
        event.listen(Engine, "begin_twophase", _refuse_two_phases)
    # An engine ignores a listener that it already has, so these need no check. `event.contains`
    # would be wrong here: it goes by the engine's id, which a new engine may share with one that
    # has been garbage collected.
    event.listen(engine, "before_cursor_execute", _before_statement)
    event.listen(engine, "after_cursor_execute", _after_statement)
    event.listen(engine, "rollback", _before_rollback)
    event.listen(engine, "handle_error", _on_error)
    event.listen(engine, "reset", _on_return_to_pool)


def transaction_of(connection: Connection) -> TrackedTransaction:
    """Return the current transaction of a tracked engine's connection, or start to track one."""
    info = connection.info
    last: TrackedTransaction | None = info.get(_INFO_KEY)
    if last is not None and last.connection.source() is not connection:
        # A cancelled handler's thread left this behind while the connection went to the pool.
        last = None
    if last is not None and last.is_open:
        return last
    info[_INFO_KEY] = new = TrackedTransaction(_connection_classes[connection.dialect](connection))
    if last is not None:
        last.end()
        # The app has committed directly on its session's connection, and is still using it. The new
        # transaction belongs to the same session.
        if last.owner is not None:
            last.owner.own(new)
    return new


def last_transaction(connection: Connection | None) -> TrackedTransaction | None:
    """The connection's latest transaction, even if that is ending."""
    if connection is None or connection.closed or connection.invalidated:
        return None
    return connection.info.get(_INFO_KEY)


def _before_statement(
    connection: Connection, _cursor: Any, statement: str, values: Any, context: Any, _many: bool
) -> None:
    transaction = transaction_of(connection)
    # Set this before the check, so that `take_from_other_threads` either waits or is noticed here.
    transaction.is_executing = True
    try:
        only_thread = connection.get_execution_options().get(_ONLY_THREAD)
        if only_thread is not None and only_thread != threading.get_ident():
            raise RuntimeError("This session's request has ended, so its statement was not sent.")
        _prepare_statement(transaction, statement, values, context)
    except BaseException:
        transaction.is_executing = False
        raise


def _prepare_statement(
    transaction: TrackedTransaction, statement: str, values: Any, context: Any
) -> None:
    owner, hook, kind = transaction.owner, transaction.hook(), kind_of(context and context.compiled)
    if transaction.is_new and owner is None:
        # A script or a migration on `surefoot.engine` may pause for as long as it likes.
        if hook is None and request_id.get() == "-":
            transaction.connection.limit_idling(False)
    elif owner is not None:
        owner.check_statement(transaction, kind, ran=False)
    transaction.is_new = False
    transaction.report_unseen_commit(hook)
    if hook is not None:
        hook.watch(transaction)
    transaction.possible_writes += kind is not Kind.READ
    transaction.connection.prepare_for(kind, statement, values, context)
    transaction.start_watchdog()


def _after_statement(
    connection: Connection, _cursor: Any, _statement: str, _values: Any, context: Any, _many: bool
) -> None:
    transaction = transaction_of(connection)
    driver = transaction.connection
    try:
        if driver.watchdog is not None:
            driver.watchdog.stop(driver)
        driver.note_sent(context)
        transaction.report_unseen_commit(transaction.hook())
        if (owner := transaction.owner) is not None:
            owner.check_statement(transaction, kind_of(context and context.compiled), True)
    finally:
        transaction.is_executing = False


def _before_commit(connection: Connection) -> None:
    """Pass a commit to its hook, which is how a key's record joins the app's transaction."""
    dialect, transaction = connection.dialect, None
    if dialect in _connection_classes and not connection.invalidated:
        transaction = transaction_of(connection)
    hook = transaction.hook() if transaction else hook_in_context()
    try:
        if transaction is not None:
            transaction.report_unseen_commit(hook)
            if transaction.is_promised and transaction.connection.has_failed:
                # After a failed statement, PostgreSQL silently turns COMMIT into ROLLBACK. Run a
                # query first, because that raises an error instead.
                transaction.connection.run_text("SELECT 1")
        if hook is not None and transaction is not None and hook.is_ours(dialect):
            hook.before_commit(transaction)
        elif hook is not None and not connection.invalidated:
            hook.note_other_commit(dialect.is_async)
    except BaseException:
        # Roll back here. Otherwise SQLAlchemy would return the connection to the pool with its
        # transaction open, and the next user would commit it.
        _abort(connection)
        if transaction is not None:
            transaction.note_rollback()
            transaction.end()
        raise
    if transaction is not None:
        transaction.is_committing = transaction.connection.is_ending = True
        transaction.start_watchdog()


def _abort(connection: Connection) -> None:
    try:
        if not connection.invalidated:
            connection.connection.rollback()
    except BaseException as error:
        connection.invalidate(error)


def _before_rollback(connection: Connection) -> None:
    if (transaction := last_transaction(connection)) is not None and transaction.is_open:
        transaction.report_unseen_commit(transaction.hook())
        transaction.note_rollback()
        transaction.start_watchdog()


def _on_error(context: ExceptionContext) -> None:
    if (transaction := last_transaction(context.connection)) is not None:
        if transaction.is_committing:
            transaction.note_rollback()
        driver = transaction.connection
        driver.has_failed, transaction.is_committing, transaction.is_executing = True, False, False
        driver.note_sent(None)
        if context.is_disconnect:
            transaction.end()
        elif driver.watchdog is not None:
            driver.watchdog.stop(driver)


def _on_return_to_pool(dbapi_connection: Any, record: Any, reset: PoolResetState) -> None:
    transaction: TrackedTransaction | None = record and record.info.pop(_INFO_KEY, None)
    if transaction is None:
        return
    driver = transaction.connection
    try:
        transaction.note_outcome()
        # A COMMIT that SQLite refuses leaves the transaction open, and SQLAlchemy would return it
        # to the pool that way.
        if reset.asyncio_safe and driver.is_ending and driver.in_transaction():
            dbapi_connection.rollback()
    finally:
        transaction.end()


def _refuse_two_phases(_connection: Connection, _xid: Any) -> None:
    if hook_in_context() is not None:
        raise RuntimeError(
            "A two-phase commit cannot carry an idempotency record. Leave `twophase` out, or give "
            'the route policy(key="ignored").'
        )
