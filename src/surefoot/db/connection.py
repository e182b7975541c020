"""A connection whose COMMIT can be held back.

It overrides SQLAlchemy's internals. Working beneath the session is what lets an app keep its own
session class and its own `commit()` calls.
"""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from sqlalchemy import Connection, CursorResult, Engine, RootTransaction
from sqlalchemy.pool import reset_rollback
from sqlalchemy.util import await_

from surefoot.core.errors import Outage, WriterBusy
from surefoot.db.drivers import Rows
from surefoot.db.engines import ACQUIRE_TIMEOUT
from surefoot.db.sql import Sql

if TYPE_CHECKING:
    from surefoot.db.runner import EngineRunner

Method = TypeVar("Method", bound=Callable[..., Any])
T = TypeVar("T")
# Statements that change a setting, each with its values, as the driver was given them.
Settings = tuple[tuple[str, Any], ...]

_LEADING_NOISE = r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+"
_CHANGES_ROWS = re.compile(
    _LEADING_NOISE + r"(?:(?:insert|update|delete|merge|replace|truncate)\b"
    r"|with\b.*\b(?:insert\s+into|update\s+\S+\s+set|delete\s+from)\b)",
    re.IGNORECASE | re.DOTALL,
)
_ONLY_READS = re.compile(_LEADING_NOISE + r"(?:select|with|pragma|explain)\b", re.I | re.DOTALL)
_ENDS_TRANSACTION = re.compile(r"\s*(?:commit|end|rollback|abort)(?:\s+\w+)?[\s;]*$", re.I)
_SETS = re.compile(_LEADING_NOISE + r"(?:set|select\s+(?:pg_catalog\.)?set_config)\b", re.I | re.S)
TRY_LOCK = Sql("SELECT pg_try_advisory_xact_lock(:lock)")
_FAILS_IF_ABORTED = Sql("SELECT 1")


@dataclass(slots=True)
class TransactionState:
    """What a unit of work asks of its connections, and what they have seen it do."""

    # commit() marks a savepoint; only `commit_for_real` commits.
    held: bool = False
    # The transaction counts as writing from its first statement, not from its first write.
    eager: bool = False
    # The key's advisory lock, taken again after a rollback() has let it go.
    lock: int | None = None
    # Milliseconds that PostgreSQL lets the writing transaction idle; 0 is for ever.
    idle_limit: int = 0
    is_handlers: bool = False
    patience: float = ACQUIRE_TIMEOUT
    changed: bool = False
    committed: bool = False
    rolled_back: bool = False
    # What the guards set in a transaction that the library then ended. The handler's repeats it.
    carried: Settings = ()
    # Its request is over. A thread or task that outlives it would commit without the record.
    closed: bool = False


class _Transaction(RootTransaction):
    """Tells a rollback(), which is a decision, from a close(), which may be an oversight."""

    __slots__ = ()

    def _do_rollback(self) -> None:
        assert isinstance(self.connection, ManagedConnection)
        self.connection.state.rolled_back = True
        super()._do_rollback()


def _watched(method: Method) -> Method:
    """For a method that waits for the server: the watchdog ends a wait that lasts too long."""

    @wraps(method)
    def watched(self: "ManagedConnection", *args: Any, **kwargs: Any) -> Any:
        watchdog = self.lane.watchdog
        if watchdog is None or self in watchdog.waiting:
            return method(self, *args, **kwargs)
        watchdog.waiting[self] = time.monotonic()
        try:
            return method(self, *args, **kwargs)
        finally:
            watchdog.waiting.pop(self, None)

    return cast(Method, watched)


class ManagedConnection(Connection):
    _writing = False
    _holds_writer = _gave_way = False
    # Marked work exists; a savepoint was ever set; one stands at the last mark; work follows it.
    _marked = _has_savepoint = _savepoint_current = _unmarked_work = False
    _lost = _statement_failed = False
    _settings: Settings = ()
    _last: tuple[Sql, dict[str, Any]] | None = None

    def __init__(
        self, engine: Engine, lane: "EngineRunner", state: TransactionState, to_write: bool = False
    ) -> None:
        """One that is `to_write` on SQLite queues for the writer before it takes from the pool.

        The queue then leaves the pool to readers, and each writer gets the connection that the
        last one used, whose cache of pages is still good.
        """
        self.lane = lane
        self.state = state
        # A cancelled handler's thread runs on, and must not share its connection with the pool.
        self._in_use = threading.RLock()
        if to_write and lane.queues_for_writer_first:
            self._take_writer_early()
        try:
            super().__init__(engine)
        except BaseException:
            self._ended()
            raise

    @property
    def on_sqlite(self) -> bool:
        return self.lane.writer is not None

    def run(self, sql: Sql, **parameters: Any) -> Rows:
        """Run a statement of the library's. If it fails, the whole transaction is gone."""
        if sql.writes and self.on_sqlite:
            self.begin_writing()
        return self._on_driver(self.lane.driver.query, sql, parameters)

    def begin_writing(self) -> None:
        """On SQLite, become the one writer. On PostgreSQL, bound how long locks can be held."""
        if self._writing:
            return
        if self._take_writer():
            self._run_on_driver("BEGIN IMMEDIATE")
        else:
            limit = self.state.idle_limit
            first = [f"SET LOCAL idle_in_transaction_session_timeout = {limit:d}"]
            if limit and self.state.is_handlers:
                # The lock that a claim takes anyway. It tells the watchdog whose transaction it is.
                first.append("LOCK TABLE surefoot.idempotency_keys IN ACCESS SHARE MODE")
            self._on_driver(self.lane.driver.begin_and_run, first)
            if self.state.lock is not None:
                self.run(TRY_LOCK, lock=self.state.lock)
        self._writing = True

    def begin_and_test(self, sql: Sql, **parameters: Any) -> bool:
        """`begin_writing` and a query in one trip. On PostgreSQL the query sets the bound."""
        if self._writing:
            return bool(self.run(sql, **parameters))
        self._take_writer()
        self._writing = True
        return self._on_driver(self.lane.driver.begin_and_test, sql, parameters)

    def run_at_commit(self, sql: Sql, **parameters: Any) -> None:
        """A last statement, which `commit_for_real` sends in the same trip as the COMMIT."""
        if self.on_sqlite:
            self.begin_writing()
        self._last = (sql, parameters)

    def run_alone(self, sql: Sql, **parameters: Any) -> bool:
        """On a fresh connection: one statement, committed. Says whether it returned a row."""
        self._take_writer()
        returned = self._on_driver(self.lane.driver.run_alone, sql, parameters)
        self._ended()
        return returned

    @_watched
    def commit_for_real(self) -> None:
        if self._last is None and self._marked and not self.on_sqlite:
            # PostgreSQL answers the COMMIT of an aborted transaction with a quiet ROLLBACK.
            self.run_at_commit(_FAILS_IF_ABORTED)
        if self._last is not None:
            self._on_driver(self.lane.driver.run_and_commit, *self._last)
        else:
            self._refuse_if_lost()
            try:
                self.dialect.do_commit(self.connection)
            except BaseException as error:
                self._fail(error, "COMMIT")
        self._ended()

    def carry_settings(self) -> None:
        """Row-level security rests on them, so the handler must not run without."""
        self.state.carried += self._settings
        self._settings = ()

    def discard_unmarked_work(self) -> None:
        if self._unmarked_work:
            self._rollback_impl()

    @_watched
    def release(self) -> None:
        """Give the connection back, rolling back whatever was not committed for real."""
        with self._in_use:
            self._marked = self._lost = False
            try:
                if not self.in_transaction():
                    # SQLAlchemy knows of nothing to roll back, but the driver may.
                    self._transaction = None
                    resets = self.engine.pool._reset_on_return is reset_rollback
                    if self._dbapi_connection is not None and not resets:
                        with suppress(Exception):
                            self.dialect.do_rollback(self.connection)
                super().close()
            finally:
                self._ended()

    # What follows is called by SQLAlchemy on behalf of the app's session.

    def begin(self) -> RootTransaction:
        return super().begin() if self._transaction else _Transaction(self)

    def close(self) -> None:
        if not self.state.held:
            self.release()
        elif transaction := self.get_transaction():
            transaction.close()

    def _begin_impl(self, transaction: Any) -> None:
        # On SQLite an app's own "begin" hook would send a second BEGIN.
        if not self.on_sqlite:
            super()._begin_impl(transaction)
        self._before_statement(writes=False)

    @_watched
    def _execute_context(
        self, dialect: Any, constructor: Any, statement: Any, *args: Any, **kwargs: Any
    ) -> CursorResult[Any]:
        text = statement if isinstance(statement, str) else statement.string
        changes_rows = _CHANGES_ROWS.match(text) is not None
        if not changes_rows and self.state.held and _ENDS_TRANSACTION.match(text):
            raise RuntimeError(
                "That statement would part the work from its key's record; "
                "call the session's commit() or rollback()."
            )
        writes = changes_rows or (self.on_sqlite and _needs_writer(statement, text))
        with self._in_use:
            if self._transaction is None:
                self._autobegin()
            self._before_statement(writes)
            try:
                result = super()._execute_context(dialect, constructor, statement, *args, **kwargs)
            except BaseException:
                # SQLite rolls the whole transaction back on some errors, a full disk for one.
                if self._holds_writer and not self._sqlite_transaction_stands():
                    self._lost = self._marked
                    self._ended()
                raise
        if changes_rows and (result.returns_rows or result.rowcount != 0):
            self.state.changed = True
        if not self.state.is_handlers and _SETS.match(text):
            context: Any = result.context
            self._settings += ((context.statement, context.parameters[0]),)
        return result

    @_watched
    def _commit_impl(self) -> None:
        with self._in_use:
            self._refuse_if_over()
            if not self.state.held:
                super()._commit_impl()
                self._ended()
            elif self._statement_failed and self._is_aborted():
                # As a plain COMMIT would. Marking it would doom the work marked before it too.
                self._rollback_impl()
            else:
                # SQLite has no transaction until it writes, and a savepoint would begin one.
                has_begun = self._writing or not self.on_sqlite
                self._marked = self._marked or (self._unmarked_work and has_begun)
                self._savepoint_current = self._unmarked_work = False
            self.state.committed = True

    @_watched
    def _rollback_impl(self) -> None:
        if self._marked and not self._lost and not self.invalidated:
            if self._unmarked_work:
                self._run_on_driver("ROLLBACK TO SAVEPOINT surefoot_mark")
                self._unmarked_work = False
            return
        self._lost = self._lost or self._marked
        try:
            super()._rollback_impl()
        finally:
            self._ended()

    def _handle_dbapi_exception(self, *args: Any, **kwargs: Any) -> NoReturn:
        # Noted here, as a streamed result fails long after its statement has returned.
        self._statement_failed = True
        super()._handle_dbapi_exception(*args, **kwargs)

    def _revalidate_connection(self) -> Any:
        # A new connection would carry on without the claim and without the marked work.
        if self.state.held:
            raise Outage("the database connection was lost")
        return super()._revalidate_connection()

    def execution_options(self, **options: Any) -> Connection:
        # Drivers roll back to change it, which would drop the claim unnoticed.
        if self.state.held and "isolation_level" in options:
            raise RuntimeError(
                "On a keyed route the transaction has begun before the handler runs. "
                "Set the isolation level on the engine that you give to Surefoot."
            )
        return super().execution_options(**options)

    def _before_statement(self, writes: bool) -> None:
        self._refuse_if_over()
        if writes or self.state.eager:
            self.begin_writing()
        if self.state.carried and self.state.is_handlers:
            for setting in self.state.carried:
                self._run_on_driver(*setting)
            self.state.carried = ()
        # Set only now, so that the usual handler, which ends with commit(), pays for none.
        if self._marked and not self._savepoint_current:
            if self._has_savepoint:
                self._run_on_driver("RELEASE SAVEPOINT surefoot_mark")
            self._run_on_driver("SAVEPOINT surefoot_mark")
            self._has_savepoint = self._savepoint_current = True
        self._unmarked_work = True

    def _take_writer(self) -> bool:
        if (writer := self.lane.writer) is None:
            return False
        if self._holds_writer:
            return True
        if self.lane.is_async:
            self._holds_writer = await_(writer.enter(self.state.patience, gave_way=self._gave_way))
        else:
            self._holds_writer = writer.enter_blocking(self.state.patience)
        if not self._holds_writer:
            raise WriterBusy
        return True

    def _take_writer_early(self) -> None:
        started = time.monotonic()
        self._take_writer()
        # Those who hold the pool's connections may be waiting for the writer themselves.
        if self.lane.is_exhausted:
            self._ended()
            self._gave_way = True
            self.state.patience -= time.monotonic() - started

    def _run_on_driver(self, statement: str, values: Any = ()) -> Rows:
        return self._on_driver(self.lane.driver.run, statement, values)

    @_watched
    def _on_driver(self, send: Callable[..., T], statement: object, *values: Any) -> T:
        self._refuse_if_lost()
        connection = self.connection
        try:
            return send(connection, statement, *values)
        except BaseException as error:
            self._fail(error, str(statement))
            raise

    def _fail(self, error: BaseException, statement: str) -> None:
        """End the transaction, then raise the error as SQLAlchemy would."""
        self._lost = self._marked
        try:
            if isinstance(error, Exception):
                with suppress(Exception):
                    self.dialect.do_rollback(self.connection)
            self._handle_dbapi_exception(error, statement, None, None, None, is_sub_exec=True)
        finally:
            self._ended()

    def _refuse_if_lost(self) -> None:
        if self._lost:
            raise Outage("the transaction was lost")

    def _refuse_if_over(self) -> None:
        self._refuse_if_lost()
        if self.state.closed:
            raise session_is_over()

    def _is_aborted(self) -> bool:
        """PostgreSQL refuses every statement after a failed one, until a rollback."""
        try:
            self.connection.cursor().execute("SELECT 1")
        except self.dialect.loaded_dbapi.Error:
            return True
        return False

    def _sqlite_transaction_stands(self) -> bool:
        if self.invalidated:
            return False
        driver: Any = self.connection.driver_connection
        return bool(driver.in_transaction)

    def _ended(self) -> None:
        self._writing = self._marked = self._unmarked_work = False
        self._has_savepoint = self._savepoint_current = False
        self._settings, self._last = (), None
        if self._holds_writer and self.lane.writer is not None:
            self._holds_writer = False
            self.lane.writer.leave()


def session_is_over() -> RuntimeError:
    return RuntimeError(
        "This session's request or call is over. Work that outlives it needs a session of its "
        "own, from surefoot.open_session() or open_sync_session()."
    )


def _needs_writer(statement: Any, text: str) -> bool:
    # SQLite has no FOR UPDATE; taking the writer gives the same protection.
    locks_rows = getattr(getattr(statement, "statement", None), "_for_update_arg", None)
    return locks_rows is not None or _ONLY_READS.match(text) is None
