"""SQLite as the library's database."""

import sqlite3
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Engine, event
from sqlalchemy.pool import PoolResetState
from sqlalchemy.util import asbool

from surefoot.core.errors import ConfigurationError
from surefoot.core.semaphore import FairSemaphore
from surefoot.db import engines
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner
from surefoot.db.sqlite.connection import SqliteConnection
from surefoot.db.state import ACQUIRE_TIMEOUT

# Connections to a file cost little, and with these a read never waits behind those that write.
_OWN_POOL_SIZE = 32


class Sqlite:
    name = "sqlite"
    connection_class: type[DriverConnection] = SqliteConnection
    prefers_async = False

    def __init__(self, url: URL) -> None:
        try:
            is_uri = asbool(url.query.get("uri")) and str(url.database).startswith("file:")
            float(str(url.query.get("timeout", 0)))
        except ValueError:
            raise _bad_url("takes uri=true or false, and a timeout in seconds") from None
        written = url.database or ""
        self._file = Path(unquote(urlsplit(written).path) if is_uri else written)
        _check(url, self._file)
        # Outside a URI the driver would pass over `mode`, which the check has now honoured.
        self.url = url if is_uri else url.difference_update_query(["mode", "uri"])
        self.writer: FairSemaphore | None = FairSemaphore(1)

    def exists(self) -> bool:
        return self._file.exists()

    def make_engine(self, *, is_async: bool, pool_size: int) -> Engine:
        return self._make(self.url, is_async, pool_size)

    def adopt(self, engine: Engine) -> None:
        # On checkout, not on connect: an app's own engine may have opened connections already.
        if not event.contains(engine, "checkout", _configure):
            event.listen(engine, "checkout", _configure)
            event.listen(engine, "reset", _end_transaction)

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        return self._make(self.url, False, _OWN_POOL_SIZE)

    def make_side_engine(self) -> Engine | None:
        url = URL.create("sqlite", database=f"{self._file}-surefoot")
        engine = self._make(url, False, _OWN_POOL_SIZE)
        event.listen(engine, "checkout", _prepare_side_file)
        return engine

    def check(self, connection: DriverConnection) -> None:
        """Writes begin a transaction of their own, whatever the driver is set to do."""

    def adapt_migration(self, statement: str) -> str:
        return statement

    def begin_migrating(self, connection: DriverConnection) -> None:
        assert isinstance(connection, SqliteConnection)
        connection.begin_writing()

    async def keep_watching(
        self, runners: Callable[[], list[EngineRunner]], own: EngineRunner, idle_limit: int
    ) -> None:
        """Nothing can take a file's lock from the process that holds it."""

    def _make(self, url: URL, is_async: bool, pool_size: int) -> Engine:
        url = url.set(drivername="sqlite+aiosqlite" if is_async else "sqlite")
        # The connection that was used last has the best cache of pages.
        # `_end_transaction` resets it, and saves aiosqlite's thread a trip where none is open.
        options = {"pool_use_lifo": True, "pool_reset_on_return": None}
        engine = engines.create(url, is_async=is_async, pool_size=pool_size, **options)
        self.adopt(engine)
        return engine


def _check(url: URL, file: Path) -> None:
    mode = url.query.get("mode", "rwc")
    if url.host or url.username or not file.name or ":memory:" in file.name or mode == "memory":
        raise _bad_url(
            "must name a file, as in sqlite:///app.db; a database in memory would forget every key"
        )
    if (driver := url.drivername.partition("+")[2]) not in ("", "pysqlite", "aiosqlite"):
        raise _bad_url(
            f"names the driver {driver}; Surefoot opens SQLite with sqlite3 or aiosqlite"
        )
    if mode not in ("rw", "rwc") or url.query.keys() & {"immutable", "nolock"}:
        raise _bad_url("must let Surefoot lock and write: mode=rw or rwc, no immutable or nolock")
    if not file.parent.is_dir():
        raise _bad_url(f"names a file in {file.parent}, which is no folder")
    if mode == "rw" and not file.is_file():
        raise _bad_url(f"says mode=rw, and there is no database at {file}")
    if sqlite3.sqlite_version_info < (3, 35):
        raise ConfigurationError(f"SQLite is {sqlite3.sqlite_version}; 3.35 or later is needed.")


def _bad_url(reason: str) -> ConfigurationError:
    return ConfigurationError(f"APP_DATABASE_URL {reason}.")


def _end_transaction(connection: Any, _record: Any, reset: PoolResetState) -> None:
    """A COMMIT that SQLite refuses leaves the write lock held, and SQLAlchemy pools it so."""
    if reset.asyncio_safe and getattr(connection, "driver_connection", connection).in_transaction:
        connection.rollback()


def _configure(connection: Any, record: Any, _proxy: Any) -> None:
    if record.info.get("surefoot_configured"):
        return
    cursor = connection.cursor()
    cursor.execute("PRAGMA foreign_keys = ON")
    # An acknowledged commit must survive a power cut.
    cursor.execute("PRAGMA synchronous = FULL")
    # Changing the journal ignores the busy time-out, and workers race to it on a new file.
    deadline = time.monotonic() + ACQUIRE_TIMEOUT
    while True:
        try:
            cursor.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
    cursor.close()
    record.info["surefoot_configured"] = True


def _prepare_side_file(connection: Any, record: Any, _proxy: Any) -> None:
    if not record.info.get("surefoot_prepared"):
        # A power cut may cost the last counts. Unlike OFF, NORMAL cannot corrupt the file.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.executescript(files(__package__).joinpath("side.sql").read_text("utf-8"))
        record.info["surefoot_prepared"] = True
