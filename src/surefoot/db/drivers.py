"""Sending the library's statements in as few round trips as each driver allows.

A trip costs more than everything else that a keyed write adds. So the claim travels with BEGIN
and the record with COMMIT, and the write makes the three trips that it would make unprotected.
"""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from sqlalchemy import Dialect
from sqlalchemy.util import await_

from surefoot.core.clock import Clock
from surefoot.core.errors import import_extra
from surefoot.db.sql import Sql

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


class _Scripted(Driver, ABC):
    """PostgreSQL's simple protocol takes two statements at once, but no parameters."""

    def begin_and_run(self, connection: Any, statements: list[str]) -> None:
        self._begin(connection, "; ".join(statements))

    def begin_and_test(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> bool:
        if (query := self._inline(sql, parameters)) is None:
            return super().begin_and_test(connection, sql, parameters)
        return self._begin(connection, query) != "SELECT 0"

    def run_and_commit(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> None:
        statement = self._inline(sql, parameters)
        if statement is None or not self._commit(connection, statement):
            super().run_and_commit(connection, sql, parameters)

    def run_alone(self, connection: Any, sql: Sql, parameters: dict[str, Any]) -> bool:
        if (statement := self._inline(sql, parameters)) is None:
            return super().run_alone(connection, sql, parameters)
        return not self._script(connection, statement).endswith(" 0")

    @abstractmethod
    def _script(self, connection: Any, script: str) -> str:
        """Send it as it is, and give the status of its last statement."""

    @abstractmethod
    def _begin(self, connection: Any, script: str) -> str:
        """`_script`, in a transaction that is begun if need be."""

    @abstractmethod
    def _commit(self, connection: Any, statement: str) -> bool:
        """Send it with COMMIT. False, with nothing sent, where the driver must commit itself."""


class _Psycopg(_Scripted):
    """It asks libpq whether a transaction is open, so it need not be told of BEGIN or COMMIT."""

    def _script(self, connection: Any, script: str) -> str:
        psycopg, driver = self._psycopg, connection.driver_connection
        self._outcome(driver.lock.acquire())
        try:
            driver.pgconn.send_query(script.encode())
            results = self._outcome(driver.wait(psycopg.generators.execute(driver.pgconn)))
        finally:
            driver.lock.release()
        for result in results:
            if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, driver.info.encoding)
        return str(results[-1].command_status, "ascii")

    def _begin(self, connection: Any, script: str) -> str:
        driver = connection.driver_connection
        is_idle = driver.pgconn.transaction_status == self._psycopg.pq.TransactionStatus.IDLE
        if is_idle and not driver.autocommit:
            script = f"{driver._get_tx_start_command().decode()}; {script}"
        return self._script(connection, script)

    def _commit(self, connection: Any, statement: str) -> bool:
        self._begin(connection, f"{statement}; COMMIT")
        return True

    def _outcome(self, called: Any) -> Any:
        return await_(called) if self._dialect.is_async else called

    @cached_property
    def _psycopg(self) -> Any:
        return import_extra("psycopg", "postgres")


class _Asyncpg(_Scripted):
    def _script(self, connection: Any, script: str) -> str:
        adapter = connection.dbapi_connection
        try:
            return await_(adapter.driver_connection.execute(script))  # type: ignore[no-any-return]
        except Exception as error:
            adapter._handle_exception(error)
            raise

    def _begin(self, connection: Any, script: str) -> str:
        adapter = connection.dbapi_connection
        if adapter._transaction is None:
            if adapter.isolation_level or adapter.readonly or adapter.deferrable:
                await_(adapter._start_transaction())
            else:
                adapter._transaction = _BegunByHand(adapter.driver_connection)
                script = f"BEGIN; {script}"
        return self._script(connection, script)

    def _commit(self, connection: Any, statement: str) -> bool:
        adapter = connection.dbapi_connection
        if not isinstance(adapter._transaction, _BegunByHand):
            return False
        self._script(connection, f"{statement}; COMMIT")
        adapter._transaction = adapter.driver_connection._top_xact = None
        return True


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
