"""What to ask PostgreSQL, and its drivers, about a transaction."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sqlalchemy.exc import DBAPIError

from surefoot.db.connection import DriverConnection
from surefoot.db.faults import is_aborted
from surefoot.db.kinds import Kind
from surefoot.db.sql import Sql

# The `application_name` that marks a request's transaction. Other workers end such a transaction if
# it idles while it holds locks. `HAS_LIMITED_NAME` is set in the `info` of a connection that was
# opened with this name.
LIMITED_NAME = "surefoot"
HAS_LIMITED_NAME = "surefoot.is_named"

_HOLDS_LOCKS = Sql("SELECT pg_current_xact_id_if_assigned() IS NOT NULL")
# A transaction that has only locked a row has an id too. So look for the table locks that only a
# write takes.
_HAS_CHANGED_ROWS = Sql("""
    SELECT CASE WHEN pg_current_xact_id_if_assigned() IS NULL THEN false ELSE EXISTS (
        SELECT FROM pg_locks JOIN pg_class ON pg_class.oid = relation
        WHERE pid = pg_backend_pid() AND mode NOT IN ('AccessShareLock', 'RowShareLock')
            AND relkind IN ('r', 'm') AND relpersistence <> 't'
    ) END
""")
_LABEL = Sql("SELECT set_config('application_name', :label, true)")
_END_LABELLED = Sql(
    "SELECT 1",
    postgresql="""
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :label
    """,
)
# libpq's PQTRANS_IDLE and PQTRANS_UNKNOWN.
_STATES = {0: False, 4: None}


class PostgresConnection(DriverConnection):
    """A connection to PostgreSQL, through asyncpg or psycopg."""

    FILLINGS: ClassVar[Mapping[str, str]] = {
        "own": "surefoot.",
        "now": "(CAST(date_part('epoch', clock_timestamp()) * 1000 AS bigint)"
        " + CAST(:skew AS bigint))",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
    }

    # Whether a statement has run, so that the driver should be in a transaction.
    _has_begun = False
    # Whether a statement has run that returned no count of rows, as `SET` does.
    _has_run_command = False

    def in_transaction(self) -> bool | None:
        driver = self.driver
        if self.dialect.driver == "asyncpg":
            return None if driver.is_closed() else bool(driver.is_in_transaction())
        if not hasattr(driver, "info"):
            return None
        return None if driver.closed else _STATES.get(driver.info.transaction_status, True)

    def holds_locks(self) -> bool:
        return self._ask(_HOLDS_LOCKS)

    def has_changed_rows(self) -> bool:
        return self._ask(_HAS_CHANGED_ROWS)

    def may_have_written(self) -> bool:
        return self.in_transaction() is not False

    def has_committed_unseen(self) -> bool:
        if self._has_begun and self.in_transaction() is False:
            self._has_begun = False
            return True
        return False

    def begin(self) -> None:
        if self.in_transaction() is False and not self.autocommits():
            # The drivers send BEGIN only with a statement. SHOW takes no snapshot, so the app
            # can still SET TRANSACTION.
            self.run_text("SHOW transaction_isolation")
            self._has_begun = True

    def note_sent(self, context: Any) -> None:
        if context is not None:
            self._has_begun = True
            self._has_run_command |= context.cursor.rowcount < 0

    def limit_idling(self, is_limited: bool) -> None:
        # Neither statement below takes a snapshot, so the app can still SET TRANSACTION.
        if is_limited == self.info.get(HAS_LIMITED_NAME, False) or self.autocommits():
            return
        if is_limited:
            # The connection does not have Surefoot's `application_name`, so mark the transaction
            # with this harmless lock instead.
            self.run_text("LOCK surefoot.version IN ROW SHARE MODE")
        else:
            self.run_text("SET LOCAL application_name = ''")

    def label(self, lock: int, first: Kind) -> None:
        if first is Kind.OTHER:
            # The app's statement may be SET TRANSACTION, which fails after any query.
            self.run_text(f"SET LOCAL application_name = '{_label(lock)}'")
        else:
            # Unlike SET, this takes a parameter, so the driver need not prepare it each time.
            self.run(_LABEL, label=_label(lock))
        self._has_begun = True

    def leave_read_only(self) -> None:
        if self._has_run_command and self.run_text("SHOW transaction_read_only")[0][0] == "on":
            self.commit()

    def server_pid(self) -> int | None:
        """Return the process id that the server, or a pooler, reported on connecting."""
        if self.dialect.driver == "asyncpg":
            return int(self.driver.get_server_pid())
        return int(self.driver.info.backend_pid) if hasattr(self.driver, "info") else None

    def _ask(self, question: Sql) -> bool:
        try:
            return self.may_have_written() and bool(self.run(question)[0][0])
        except DBAPIError as error:
            # After a failed statement, PostgreSQL has dropped the transaction's work already.
            if is_aborted(error):
                return False
            raise


def end_labelled(connection: DriverConnection, lock: int) -> None:
    """End the transactions with this label, to free their locks. On SQLite this does nothing."""
    connection.run(_END_LABELLED, label=_label(lock))


def _label(lock: int) -> str:
    return f"surefoot operation {lock:x}"
