"""SQLite as the library's database."""

import sqlite3
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, event
from sqlalchemy.pool import PoolResetState

from surefoot.core.errors import ConfigurationError
from surefoot.core.semaphore import FairSemaphore
from surefoot.db import engines
from surefoot.db.connection import ManagedConnection
from surefoot.db.runner import EngineRunner
from surefoot.db.sqlite.connection import SqliteConnection
from surefoot.db.state import ACQUIRE_TIMEOUT

# Connections to a file cost little, and with these a read never waits behind those that write.
_OWN_POOL_SIZE = 32


class Sqlite:
    name = "sqlite"
    connection_class: type[ManagedConnection] = SqliteConnection
    prefers_async = False

    def __init__(self, url: URL) -> None:
        _check(url)
        self.url = url
        self.writer: FairSemaphore | None = FairSemaphore(1)

    def exists(self) -> bool:
        return "uri" in self.url.query or Path(self.url.database or "").exists()

    def make_engine(self, *, is_async: bool, pool_size: int) -> Engine:
        return self._make(self.url, is_async, pool_size)

    def adopt(self, engine: Engine) -> None:
        # On checkout, not on connect: an app's own engine may have opened connections already.
        if not event.contains(engine, "checkout", _configure):
            event.listen(engine, "checkout", _configure)
            event.listen(engine, "reset", _end_failed_commit)

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        return self._make(self.url, False, _OWN_POOL_SIZE)

    def make_side_engine(self) -> Engine | None:
        url = self.url.set(database=f"{self.url.database}-surefoot")
        engine = self._make(url, False, _OWN_POOL_SIZE)
        event.listen(engine, "checkout", _prepare_side_file)
        return engine

    def check(self, connection: ManagedConnection) -> None:
        """Writes begin a transaction of their own, whatever the driver is set to do."""

    def begin_migrating(self, connection: ManagedConnection) -> None:
        assert isinstance(connection, SqliteConnection)
        connection.begin_writing()

    async def keep_watching(
        self, runners: Callable[[], list[EngineRunner]], own: EngineRunner, idle_limit: int
    ) -> None:
        """Nothing can take a file's lock from the process that holds it."""

    def _make(self, url: URL, is_async: bool, pool_size: int) -> Engine:
        url = url.set(drivername="sqlite+aiosqlite" if is_async else "sqlite")
        # The connection that was used last has the best cache of pages.
        engine = engines.create(url, is_async=is_async, pool_size=pool_size, pool_use_lifo=True)
        self.adopt(engine)
        return engine


def _check(url: URL) -> None:
    if not url.database or ":memory:" in url.database or url.query.get("mode") == "memory":
        raise ConfigurationError(
            "APP_DATABASE_URL must name a file, as in sqlite:///app.db; "
            "a database in memory would forget every key."
        )
    folder = Path(url.database).parent
    if not (url.database.startswith("file:") or folder.is_dir()):
        raise ConfigurationError(f"APP_DATABASE_URL names a file in {folder}, which is no folder.")
    if sqlite3.sqlite_version_info < (3, 35):
        raise ConfigurationError(f"SQLite is {sqlite3.sqlite_version}; 3.35 or later is needed.")


def _end_failed_commit(connection: Any, _record: Any, reset: PoolResetState) -> None:
    """A COMMIT that SQLite refuses leaves the write lock held, and SQLAlchemy pools it so."""
    if reset.asyncio_safe and getattr(connection, "driver_connection", connection).in_transaction:
        connection.rollback()


def _configure(connection: Any, record: Any, _proxy: Any) -> None:
    if record.info.get("surefoot_configured"):
        return
    cursor = connection.cursor()
    cursor.execute(f"PRAGMA busy_timeout = {int(ACQUIRE_TIMEOUT * 1000)}")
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
