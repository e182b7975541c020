"""A connection to SQLite: it queues for the one writer, at its first write."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from sqlalchemy import Compiled
from sqlalchemy.util import await_only

from surefoot.core.errors import WriterBusy
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import wait_for
from surefoot.db.sql import Rows, Sql
from surefoot.db.statements import PREAMBLE

_READS = re.compile(PREAMBLE + r"(?:select|pragma|explain|values)\b")
_READS_WITH = re.compile(PREAMBLE + r"with\b(?!.*\b(?:insert|update|delete)\b)")
_BEGINS = re.compile(PREAMBLE + r"begin\b\s*(immediate|exclusive)?")
_NEEDS_NO_TRANSACTION = re.compile(PREAMBLE + r"(?:vacuum|attach|detach|commit|end|rollback)\b")

_locking_reads: WeakKeyDictionary[Compiled, bool] = WeakKeyDictionary()


class SqliteConnection(DriverConnection):
    FILLINGS: ClassVar[Mapping[str, str]] = {
        "own": "surefoot_",
        "now": "(CAST((julianday('now') - 2440587.5) * 86400000 AS integer) + :skew)",
        "skip_locked": "",
    }

    # The connection's count of changed rows when it became the writer; None while it is not.
    _changes_before: int | None = None

    def run_with(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        if sql.writes:
            self.begin_writing()
        return super().run_with(sql, parameters)

    def run_locking(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        self.try_lock()
        return self.run_with(sql, parameters)

    def try_lock(self) -> bool:
        """The one writer serves as every lock."""
        if not self.begin_writing():
            # The app has begun a transaction that takes the file's lock only when it writes.
            self.run_text("DELETE FROM surefoot_version WHERE 0")
        return True

    def begin_writing(self) -> bool:
        """False where the app's own BEGIN has come first."""
        driver = self._driver
        if self._changes_before is not None and driver.in_transaction:
            return True
        self._take_turn()
        self._changes_before = driver.total_changes
        if driver.in_transaction:
            return False
        self.run_text("BEGIN IMMEDIATE")
        return True

    def has_written(self) -> bool:
        driver = self._driver
        return bool(driver.in_transaction and driver.total_changes != self._changes_before)

    def isolate(self, level: str) -> None:
        """Any level is met by taking the writer at the first statement."""

    def is_open_on_driver(self) -> bool:
        return self._changes_before is not None

    def ended(self) -> None:
        self._changes_before = None
        super().ended()

    def before_statement(self, statement: str, context: Any) -> str:
        statement = super().before_statement(statement, context)
        if _READS.match(statement) or _READS_WITH.match(statement):
            # SQLite has no FOR UPDATE; taking the writer gives the same protection.
            if self.turn is None and (self.state.isolation or _locks_rows(context.compiled)):
                self.begin_writing()
        elif begins := _BEGINS.match(statement):
            if begins[1]:
                self._take_turn()
        elif not _NEEDS_NO_TRANSACTION.match(statement) and not self.autocommits():
            self.begin_writing()
        return self._unless_begun(statement)

    def has_matched_rows(self, cursor: Any) -> bool:
        # With RETURNING, the count is known only once the rows have been read.
        return bool(cursor.description or cursor.rowcount != 0)

    def exec_driver_sql(self, statement: str, *args: Any, **kwargs: Any) -> Any:
        return super().exec_driver_sql(self._unless_begun(statement), *args, **kwargs)

    def _fetch(self, pooled: Any, statement: str, values: Any) -> Rows:
        if not self.dialect.is_async:
            return super()._fetch(pooled, statement, values)
        # One trip to aiosqlite's thread, where a cursor takes four.
        return list(await_only(pooled.driver_connection.execute_fetchall(statement, values)))

    def _unless_begun(self, statement: str) -> str:
        """An app's "begin" hook may send BEGIN when the library has begun the transaction."""
        return "SELECT 1" if _BEGINS.match(statement) and self._driver.in_transaction else statement

    @property
    def _driver(self) -> Any:
        return self.connection.driver_connection

    def _take_turn(self) -> None:
        state = self.state
        if self.turn is None and state.writer is not None:
            for other in state.connections or ():
                if other.turn is not None and other.state.lock and not other.has_written():
                    # It has the writer only for a key's claim, and would wait for this one.
                    other.commit_on_driver()
            is_async = self.dialect.is_async
            self.turn = wait_for(state.writer, state.caller, state.writer_timeout, is_async)
            if self.turn is None:
                raise WriterBusy


def _locks_rows(compiled: Compiled | None) -> bool:
    """SQLite's compiler leaves FOR UPDATE out, so the neutral one is asked."""
    if compiled is None:
        return False
    if compiled not in _locking_reads:
        try:
            _locking_reads[compiled] = " FOR UPDATE" in str(compiled.statement)
        except Exception:
            # Some constructs compile for SQLite alone.
            _locking_reads[compiled] = False
    return _locking_reads[compiled]
