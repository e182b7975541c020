"""Running the library's own statements, and asking a driver about its transaction."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, TypeVar, cast
from weakref import ref

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from surefoot.core.clock import Clock
from surefoot.core.semaphore import FairSemaphore
from surefoot.db.faults import is_read_only
from surefoot.db.kinds import Kind
from surefoot.db.sql import BatchSql, Rows, Sql
from surefoot.db.watchdog import Watchdog

T = TypeVar("T")

# How long a request waits for a connection or for SQLite's writer before it is told to retry.
ACQUIRE_TIMEOUT = 5.0


class DriverConnection:
    """The driver's connection beneath one of SQLAlchemy's.

    Statements go straight to the driver, so SQLAlchemy begins no transaction for them and fires no
    event. Each database has a subclass, which knows what to ask its drivers. Call the methods
    where blocking code may run: in a greenlet if the driver is async, and otherwise in a thread.
    """

    # The SQL that replaces each placeholder, such as `{now}`, in Surefoot's statements.
    FILLINGS: ClassVar[Mapping[str, str]]

    # `EngineRunner.equip` sets these.
    clock: Clock | None = None
    watchdog: Watchdog | None = None
    # The queue for SQLite's one writer, the caller to queue as, and how many seconds to wait.
    writer: FairSemaphore | None = None
    caller: Hashable = None
    patience = ACQUIRE_TIMEOUT
    # Says whether to wait again when SQLite's own wait for another process's write lock runs out.
    keeps_waiting: Callable[[], bool] | None = None
    # Whether SQLAlchemy has been told to commit or roll back.
    is_ending = False
    # Whether one of the transaction's statements has failed, the app's or the library's.
    has_failed = False

    def __init__(self, connection: Connection) -> None:
        pooled = connection.connection
        # The reference to SQLAlchemy's connection is weak, because the pool gets a forgotten
        # connection back only when the garbage collector takes it.
        self.source = ref(connection)
        self._dbapi: Any = pooled.dbapi_connection
        self.dialect = connection.dialect
        self.driver: Any = self.dialect.get_driver_connection(cast(Any, self._dbapi))
        # A dict that lasts as long as the driver's connection does.
        self.info = pooled.info

    def run(self, sql: Sql, **parameters: Any) -> Rows:
        return self.run_with(sql, parameters)

    def run_batch(self, batch: BatchSql, rows: Rows, **parameters: Any) -> Rows:
        sql, columns = batch.with_rows(self.dialect, rows)
        return self.run_with(sql, columns | parameters)

    def run_with(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        parameters["skew"] = self.clock.skew_ms if self.clock else 0
        return self.run_text(*sql.bind(self.dialect, self.FILLINGS, parameters))

    def run_text(self, statement: str, values: Any = ()) -> Rows:
        return self._send(statement, self._fetch, statement, values)

    def commit(self) -> None:
        if self.in_transaction() is not False:
            self._send("COMMIT", self._dbapi.commit)

    def roll_back(self) -> None:
        """Roll back, unless the server has ended the connection and so has done that itself."""
        if (connection := self.source()) and not (connection.closed or connection.invalidated):
            with suppress(DBAPIError):
                self._send("ROLLBACK", self._dbapi.rollback)

    def autocommits(self) -> bool:
        """Whether the app has asked for AUTOCOMMIT on this connection."""
        options = (connection := self.source()) and connection.get_execution_options()
        return bool(options and options.get("isolation_level") == "AUTOCOMMIT")

    def in_transaction(self) -> bool | None:
        """Whether the driver has an open transaction. None if it is closed or cannot tell."""
        raise NotImplementedError

    def holds_locks(self) -> bool:
        """Whether the transaction has written or locked a row."""
        raise NotImplementedError

    def has_changed_rows(self) -> bool:
        """Whether a rollback now would lose anything. On PostgreSQL this asks the server."""
        raise NotImplementedError

    def may_have_written(self) -> bool:
        """Whether a commit might save anything. This errs towards True, and sends no query."""
        raise NotImplementedError

    def has_committed_unseen(self) -> bool:
        """Whether a commit has bypassed SQLAlchemy since the last call of this method."""
        raise NotImplementedError

    def begin(self) -> None:
        """Make sure that what the app now does on the driver is part of a transaction."""

    def prepare_for(self, kind: Kind, statement: str, values: Any, context: Any) -> None:
        """Take any lock that the app's next statement needs."""

    def note_sent(self, context: Any) -> None:
        """Note that one of the app's statements has ended. `context` is None if it failed."""

    def limit_idling(self, is_limited: bool) -> None:
        """Say whether other workers may end this transaction if it idles while it holds locks."""

    def label(self, lock: int, first: Kind) -> None:
        """Name the transaction, so that another worker can find it and end it.

        `first` is the kind of the transaction's first statement, which is about to run.
        """

    def leave_read_only(self) -> None:
        """End a transaction that the app has declared READ ONLY, so that the library can write."""

    def release_writer(self) -> None:
        """Give SQLite's writer to the next in the queue, now that the transaction is over."""

    def _fetch(self, statement: str, values: Any) -> Rows:
        cursor = self._dbapi.cursor()
        cursor.execute(statement, values)
        return cursor.fetchall() if cursor.description else ()

    def _send(self, statement: str, send: Callable[..., T], *args: Any) -> T:
        """Call the driver, and treat its errors as SQLAlchemy would."""
        connection, failure = self.source(), self.dialect.loaded_dbapi.Error
        if connection is None or connection.closed:
            # The driver's connection is back in the pool, and another request may be using it.
            raise RuntimeError("This connection is closed.")
        is_watched = self.watchdog is not None and self.watchdog.start(self)
        try:
            return send(*args)
        except failure as error:
            self.has_failed = True
            if self.dialect.is_disconnect(error, self._dbapi, None) or is_read_only(error):
                # After a failover, only a new connection finds the server that takes writes.
                connection.invalidate(error)
            raise DBAPIError.instance(
                statement, None, error, failure, connection_invalidated=connection.invalidated
            ) from error
        except BaseException as error:
            # The call was interrupted in mid-statement, so the connection's state is unknown.
            connection.invalidate(error)
            raise
        finally:
            if is_watched and self.watchdog is not None:
                self.watchdog.stop(self)
