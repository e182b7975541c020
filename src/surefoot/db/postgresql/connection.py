"""A connection to PostgreSQL: advisory locks, and a bound on how long locks are held."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

from sqlalchemy.exc import DBAPIError

from surefoot.db.connection import DriverConnection, Write
from surefoot.db.faults import is_aborted
from surefoot.db.sql import Rows, Sql
from surefoot.db.statements import PREAMBLE, takes_locks

# It must come before any query, so the library's own waits for the next statement.
_SETS = re.compile(PREAMBLE + r"set\b")
_SETS_READ_ONLY = re.compile(PREAMBLE + r"set\s+transaction\b.*\bread\s+only\b")

# A shared lock that tells the watchdog whose transaction this is. Any role may take it.
MARK = int.from_bytes(b"sure"), int.from_bytes(b"foot")
_LOCK_TEMPLATE = f"""
    SELECT pg_try_advisory_xact_lock(CAST(%(lock)s AS bigint)),
        CASE WHEN CAST(%(limit)s AS text) <> '0'
            THEN set_config('idle_in_transaction_session_timeout', %(limit)s, true) END,
        pg_try_advisory_xact_lock_shared{MARK}
"""
_LOCK = Sql(_LOCK_TEMPLATE % {"lock": ":lock", "limit": ":limit"})
# A row lock also gives the transaction an id, but only a write takes one of these table locks.
_HAS_WRITTEN = Sql("""
    SELECT CASE WHEN txid_current_if_assigned() IS NULL THEN false ELSE EXISTS (
        SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype IN ('relation', 'object')
            AND mode NOT IN ('AccessShareLock', 'RowShareLock')
    ) END
""")


class PostgresConnection(DriverConnection):
    FILLINGS: ClassVar[Mapping[str, str]] = {
        "own": "surefoot.",
        "now": "(CAST(date_part('epoch', clock_timestamp()) * 1000 AS bigint)"
        " + CAST(:skew AS bigint))",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
    }

    # Whether this transaction has its lock and its idle limit.
    _is_bounded = False
    # The driver's connection, once it has been given those to send with its BEGIN.
    _driver: Any = None

    def run_with(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        if self.postponed and sql.writes and self.postponed[1].keys().isdisjoint(parameters):
            (first, its_parameters), self.postponed = self.postponed, None
            sql, parameters = _together(first, sql), dict(**its_parameters, **parameters)
        return super().run_with(sql, parameters)

    def run_by_commit(self, write: Write) -> None:
        self.run_postponed()
        # Only where COMMIT has a hook is another write to come, and no COMMIT sent as text.
        if self.state.before_commit is None or self.in_nested_transaction():
            super().run_with(*write)
        else:
            self.postponed = write

    def run_locking(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        self._is_bounded = True
        parameters.update(lock=self.state.lock, idle_limit=str(self.state.idle_limit))
        return self.run_with(sql, parameters)

    def try_lock(self) -> bool:
        self._is_bounded = True
        return bool(self.run(_LOCK, lock=self.state.lock, limit=str(self.state.idle_limit))[0][0])

    def has_written(self) -> bool:
        try:
            return self.has_changes or bool(self.run(_HAS_WRITTEN)[0][0])
        except DBAPIError as error:
            if is_aborted(error):
                return False
            raise

    def leave_read_only(self) -> None:
        for statement, _ in self.settings:
            if _SETS_READ_ONLY.match(statement) and not self.has_written():
                self.commit_on_driver()
                self.try_lock()
                return

    def isolate(self, level: str) -> None:
        self.execution_options(isolation_level=level)

    def is_open_on_driver(self) -> bool:
        return self._is_bounded

    def ended(self) -> None:
        if self._driver is not None:
            self._driver.with_begin = ""
        self._is_bounded, self._driver = False, None
        super().ended()

    def before_statement(self, statement: str, context: Any) -> str:
        self.run_postponed()
        if not self._is_bounded and self._needs_bound(statement):
            self._lock_before_statement()
        return super().before_statement(statement, context)

    def _lock_before_statement(self) -> None:
        """`try_lock`, in the trip of its BEGIN if the driver can and the watchdog sees that."""
        driver, lock = self.connection.driver_connection, self.state.lock
        can_join = hasattr(driver, "with_begin") and not driver.is_in_transaction()
        if can_join and self._watchdog.covers_app and not self.autocommits():
            driver.with_begin = _LOCK_TEMPLATE % {
                "lock": "NULL" if lock is None else f"{lock:d}",
                "limit": f"'{self.state.idle_limit:d}'",
            }
            self._is_bounded, self._driver = True, driver
        else:
            self.try_lock()

    def _needs_bound(self, statement: str) -> bool:
        if self.state.lock is not None:
            return not _SETS.match(statement)
        return bool(self.state.idle_limit) and takes_locks(statement)


@cache
def _together(first: Sql, second: Sql) -> Sql:
    """Two writes in one statement. Neither sees the other's rows."""
    texts = first.for_database("postgresql"), second.for_database("postgresql")
    return Sql("WITH postponed AS ({}) {}".format(*texts))
