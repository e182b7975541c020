"""Sending the library's statements in as few round trips as each driver allows.

A trip costs more than everything else that a keyed write adds. So the claim travels with BEGIN
and the record with COMMIT, and the write makes the three trips that it would make unprotected.
"""

import sqlite3
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Dialect
from sqlalchemy.util import await_

from surefoot.clock import Clock
from surefoot.storage.sql import Sql

Rows = Sequence[Sequence[Any]]
_Step = tuple[str, Any]


class Driver:
    """Any DBAPI driver that begins its own transactions: one trip for each statement."""

    def __init__(self, dialect: Dialect, clock: Clock) -> None:
        self._dialect, self._clock = dialect, clock

    def query(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> Rows:
        return self.run(connection, *self._bind(sql, parameters))

    def run(self, connection: Any, statement: str, values: Any = ()) -> Rows:
        cursor = connection.cursor()
        cursor.execute(statement, values)
        return cursor.fetchall() if cursor.description else ()

    def begin_and_run(self, connection: Any, statements: list[str]) -> None:
        """Begin a transaction with statements that have no parameters."""
        for statement in statements:
            self.run(connection, statement)

    def begin_and_test(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> bool:
        """Begin a writing transaction, and say whether a query in it gives a row."""
        return bool(self.query(connection, sql, parameters))

    def run_and_commit(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> None:
        self.query(connection, sql, parameters)
        connection.commit()

    def run_alone(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> bool:
        """Run a statement as a transaction of its own, and say whether it returned a row."""
        rows = self.query(connection, sql, parameters)
        connection.commit()
        return bool(rows)

    def _bind(self, sql: Sql, parameters: dict[str, Any]) -> _Step:
        parameters["skew"] = self._clock.skew_ms
        return sql.bind(self._dialect, parameters)

    def _inline(self, sql: Sql, parameters: dict[str, Any]) -> str | None:
        parameters["skew"] = self._clock.skew_ms
        return sql.inline(parameters)


class _Sqlite(Driver):
    def run(self, connection: Any, statement: str, values: Any = ()) -> Rows:
        return self._together(connection, (statement, values))

    def begin_and_test(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> bool:
        query = self._bind(sql, parameters)
        return bool(self._together(connection, ("BEGIN IMMEDIATE", ()), query))

    def run_and_commit(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> None:
        self._together(connection, self._bind(sql, parameters), ("COMMIT", ()))

    def _together(self, connection: Any, *steps: _Step) -> Rows:
        driver = connection.driver_connection
        if self._dialect.is_async:
            return await_(driver._execute(_run_steps, driver._conn, steps))  # type: ignore[no-any-return]
        return _run_steps(driver, steps)


def _run_steps(connection: sqlite3.Connection, steps: Sequence[_Step]) -> Rows:
    return [connection.execute(*step).fetchall() for step in steps][-1]


class _Psycopg(Driver):
    def run_and_commit(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> None:
        if (statement := self._inline(sql, parameters)) is None:
            return super().run_and_commit(connection, sql, parameters)
        # Two statements cannot be prepared, whatever `prepare_threshold` the app has chosen.
        sent = connection.driver_connection.execute(f"{statement}; COMMIT", prepare=False)
        if self._dialect.is_async:
            await_(sent)
        return None


class _Asyncpg(Driver):
    """Only the simple protocol takes two statements at once, and it takes no parameters."""

    def begin_and_run(self, connection: Any, statements: list[str]) -> None:
        self._begin(connection.dbapi_connection, "; ".join(statements))

    def begin_and_test(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> bool:
        if (query := self._inline(sql, parameters)) is None:
            return super().begin_and_test(connection, sql, parameters)
        return self._begin(connection.dbapi_connection, query) != "SELECT 0"

    def run_alone(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> bool:
        if (statement := self._inline(sql, parameters)) is None:
            return super().run_alone(connection, sql, parameters)
        return not self._script(connection.dbapi_connection, statement).endswith(" 0")

    def _begin(self, adapter: Any, script: str) -> str:
        if adapter._transaction is None:
            if adapter.isolation_level or adapter.readonly or adapter.deferrable:
                await_(adapter._start_transaction())
            else:
                adapter._transaction = _BegunByHand(adapter.driver_connection)
                script = f"BEGIN; {script}"
        return self._script(adapter, script)

    def run_and_commit(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> None:
        adapter, statement = connection.dbapi_connection, self._inline(sql, parameters)
        if statement is None or not isinstance(adapter._transaction, _BegunByHand):
            return super().run_and_commit(connection, sql, parameters)
        self._script(adapter, f"{statement}; COMMIT")
        adapter._transaction = adapter.driver_connection._top_xact = None
        return None

    def _script(self, adapter: Any, script: str) -> str:
        try:
            return await_(adapter.driver_connection.execute(script))  # type: ignore[no-any-return]
        except Exception as error:
            adapter._handle_exception(error)
            raise


class _BegunByHand:
    """Tells asyncpg and SQLAlchemy's adapter that a transaction is open, and how to end it."""

    _isolation = None

    def __init__(self, driver: Any) -> None:
        self._driver, driver._top_xact = driver, self

    async def commit(self) -> None:
        self._driver._top_xact = None
        await self._driver.execute("COMMIT")

    async def rollback(self) -> None:
        self._driver._top_xact = None
        await self._driver.execute("ROLLBACK")


def driver_for(dialect: Dialect, clock: Clock) -> Driver:
    if dialect.name == "sqlite":
        return _Sqlite(dialect, clock)
    return {"asyncpg": _Asyncpg, "psycopg": _Psycopg}.get(dialect.driver, Driver)(dialect, clock)
