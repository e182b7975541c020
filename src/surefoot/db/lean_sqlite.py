"""aiosqlite with one trip to its thread for a statement, where it makes four.

SQLite has one writer, so every trip inside a transaction is time that all other writers wait.
"""

import sqlite3
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import aiosqlite

_READ_AHEAD = 256


class _Cursor:
    """Reads the first rows along with the statement. A longer result is read as it is asked for."""

    arraysize = 1
    description: Any = None
    lastrowid: int | None = None
    rowcount = -1

    def __init__(self, connection: aiosqlite.Connection) -> None:
        self._connection: Any = connection
        self._rows: deque[Any] = deque()
        self._unfinished: sqlite3.Cursor | None = None

    async def __aenter__(self) -> "_Cursor":
        return self

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (row := await self.fetchone()) is not None:
            yield row

    async def execute(self, *arguments: Any) -> None:
        await self._connection._execute(self._start, self._connection._conn.execute, arguments)

    async def executemany(self, *arguments: Any) -> None:
        await self._connection._execute(self._start, self._connection._conn.executemany, arguments)

    async def fetchone(self) -> Any:
        return next(iter(await self.fetchmany(1)), None)

    async def fetchmany(self, size: int | None = None) -> list[Any]:
        size = size or self.arraysize
        if self._unfinished is not None and len(self._rows) < size:
            await self._connection._execute(self._read, self._unfinished, max(size, _READ_AHEAD))
        return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]

    async def fetchall(self) -> list[Any]:
        return await self.fetchmany(2**31 - 1)

    async def close(self) -> None:
        cursor, self._unfinished = self._unfinished, None
        if cursor is not None:
            await self._connection._execute(cursor.close)

    def _start(self, execute: Callable[..., sqlite3.Cursor], arguments: tuple[Any, ...]) -> None:
        cursor = execute(*arguments)
        self.description, self.lastrowid = cursor.description, cursor.lastrowid
        self._rows.clear()
        self._read(cursor, _READ_AHEAD)

    def _read(self, cursor: sqlite3.Cursor, size: int) -> None:
        rows = cursor.fetchmany(size)
        self._rows.extend(rows)
        self.rowcount = cursor.rowcount
        self._unfinished = cursor if len(rows) == size else None


class _Connection(aiosqlite.Connection):
    def cursor(self) -> Any:
        return _Cursor(self)

    async def commit(self) -> None:
        if self.in_transaction:
            await super().commit()

    async def rollback(self) -> None:
        if self.in_transaction:
            await super().rollback()


def connect(*arguments: Any, **options: Any) -> aiosqlite.Connection:
    connection = _Connection(partial(sqlite3.connect, *arguments, **options), _READ_AHEAD)
    # As SQLAlchemy does: a connection left open must not keep the process alive.
    connection._thread.daemon = True
    return connection
