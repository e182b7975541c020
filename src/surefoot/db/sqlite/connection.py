"""What to ask SQLite about a transaction, and the queue for its one writer."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.expression import RollbackToSavepointClause, SavepointClause
from sqlalchemy.util import await_only

from surefoot.core.errors import WriterBusy
from surefoot.core.semaphore import FairSemaphore, Permit
from surefoot.db.connection import DriverConnection
from surefoot.db.faults import error_state
from surefoot.db.kinds import Kind
from surefoot.db.runner import wait_for
from surefoot.db.sql import Rows, Sql

# The seconds between two tries for the write lock. SQLite may refuse a try without waiting at all.
_LOCK_PAUSE = 0.02
_MOST_EXPLAINED = 1024
# A cache of whether each raw SQL statement needs the writer, as EXPLAIN has reported.
_needs_writer: dict[str, bool] = {}


class WriterQueue(FairSemaphore):
    """The queue for a file's one writer. SQLite's own wait sleeps and polls, in no fair order."""

    def __init__(self) -> None:
        super().__init__(1)
        self.holder: SqliteConnection | None = None


class SqliteConnection(DriverConnection):
    """A connection to SQLite. A transaction begins at its first write, and reads hold no lock."""

    FILLINGS: ClassVar[Mapping[str, str]] = {
        "own": "surefoot_",
        "now": "(CAST((julianday('now') - 2440587.5) * 86400000 AS integer) + :skew)",
        "skip_locked": "",
    }

    writer: WriterQueue | None = None
    _writer_permit: Permit | None = None

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        # The driver's `total_changes` before the open transaction. If a transaction is open
        # already, it may have changed rows, so subtract one to count it as having done so.
        self._changes_before: int = self.driver.total_changes - self.driver.in_transaction
        self._savepoints: dict[str, int] = {}

    def run_with(self, sql: Sql, parameters: dict[str, Any]) -> Rows:
        if sql.writes and self.writer is not None and not self.in_transaction():
            self._take_writer(self.writer)
        return super().run_with(sql, parameters)

    def in_transaction(self) -> bool | None:
        try:
            return bool(self.driver.in_transaction)
        except (ValueError, self.dialect.loaded_dbapi.Error):
            # Both drivers raise once they are closed.
            return None

    def holds_locks(self) -> bool:
        return bool(self.in_transaction()) and (
            self._writer_permit is not None or self._changes() > 0
        )

    def has_changed_rows(self) -> bool:
        return bool(self.in_transaction()) and self._changes() > 0

    may_have_written = has_changed_rows

    def has_committed_unseen(self) -> bool:
        if self.in_transaction() is not False:
            return False
        self.release_writer()
        self._changes_before += (changes := self._changes())
        return changes > 0

    def prepare_for(self, kind: Kind, statement: str, values: Any, context: Any) -> None:
        if self.writer is None or self._writer_permit is not None or self.autocommits():
            return
        if self.in_transaction():
            if kind is Kind.WRITE and not self._changes():
                # The app's own BEGIN took no lock, and SQLite has no FOR UPDATE. This write of no
                # rows takes the lock.
                self._lock_file("DELETE FROM surefoot_version WHERE 0")
        elif kind is Kind.WRITE or (
            kind is Kind.OTHER and self._statement_needs_writer(statement, values, context)
        ):
            self._take_writer(self.writer)

    def note_sent(self, context: Any) -> None:
        if context is None:
            # Some errors make SQLite roll back. Reset the count, or `has_committed_unseen` would
            # mistake that for a commit.
            if self.in_transaction() is False:
                self._changes_before = self.driver.total_changes
            return
        clause = context.compiled and context.compiled.statement
        if isinstance(clause, SavepointClause):
            self._savepoints[clause.ident] = self._changes()
        elif isinstance(clause, RollbackToSavepointClause) and clause.ident in self._savepoints:
            self._changes_before = self.driver.total_changes - self._savepoints[clause.ident]

    def release_writer(self) -> None:
        if self._writer_permit is not None:
            turn, self._writer_permit = self._writer_permit, None
            turn.release()

    def _changes(self) -> int:
        return int(self.driver.total_changes - self._changes_before)

    def _take_writer(self, writer: WriterQueue) -> None:
        # An `after_commit` hook runs before its session has released the writer. Release it here,
        # or a hook that writes would wait for its own session.
        if (holder := writer.holder) and holder.is_ending and not holder.in_transaction():
            holder.release_writer()
        self.release_writer()
        self._writer_permit = wait_for(writer, self.caller, self.patience, self.dialect.is_async)
        if self._writer_permit is None:
            raise WriterBusy
        writer.holder = self
        try:
            self._lock_file("BEGIN IMMEDIATE")
        except BaseException:
            self.release_writer()
            raise

    def _lock_file(self, statement: str) -> None:
        """Run a statement that takes the file's write lock, which another process may hold.

        Nothing can interrupt SQLite's own wait, so a long wait is made of many short ones.
        """
        while True:
            try:
                self.run_text(statement)
                return
            except DBAPIError as error:
                is_busy = error_state(error) == "SQLITE_BUSY"
                if not (is_busy and self.keeps_waiting and self.keeps_waiting()):
                    raise
            if self.dialect.is_async:
                await_only(asyncio.sleep(_LOCK_PAUSE))
            else:
                time.sleep(_LOCK_PAUSE)

    def _statement_needs_writer(self, statement: str, values: Any, context: Any) -> bool:
        """Ask SQLite whether a statement would write, or make a savepoint.

        A first savepoint needs a transaction around it, or releasing it would commit. The answer is
        read from EXPLAIN, whose output may change between SQLite releases. If that hides a write,
        the driver still begins a transaction for it.
        """
        if (known := _needs_writer.get(statement)) is not None:
            return known
        # Ignore a statement that does not compile: it raises its own error when it runs.
        with suppress(DBAPIError):
            first = values[0] if context and context.executemany else values
            steps = [step[1:4] for step in self.run_text(f"EXPLAIN {statement}", first)]
            names = {name for name, _, _ in steps}
            writes = any(name == "Transaction" and file != 1 and mode for name, file, mode in steps)
            if len(_needs_writer) >= _MOST_EXPLAINED:
                _needs_writer.clear()
            # `AutoCommit` is the app's own BEGIN or COMMIT.
            known = (writes or "Savepoint" in names) and "AutoCommit" not in names
            _needs_writer[statement] = known
        return bool(known)

    def _fetch(self, statement: str, values: Any) -> Rows:
        if not self.dialect.is_async:
            return super()._fetch(statement, values)
        # This takes one round trip to aiosqlite's thread, where a cursor takes four.
        return list(await_only(self.driver.execute_fetchall(statement, values)))
