"""SQLite as the library's database."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, AsyncAdaptedQueuePool, Engine, event
from sqlalchemy.util import asbool

from surefoot.core.errors import ConfigurationError
from surefoot.core.semaphore import FairSemaphore
from surefoot.db import engines
from surefoot.db.connection import ACQUIRE_TIMEOUT, DriverConnection
from surefoot.db.kinds import Kind
from surefoot.db.runner import EngineRunner
from surefoot.db.sqlite.connection import SqliteConnection, WriterQueue

# SQLite connections are cheap, and a large pool means that a read never waits for a connection
# behind statements that are queuing for the write lock.
_OWN_POOL_SIZE = 32


class Sqlite:
    """The `Backend` for SQLite. That protocol describes each method."""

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
        file = Path(unquote(urlsplit(written).path) if is_uri else written)
        _check_url(url, file)
        # The driver ignores `mode` unless the file is named by a URI. `_check_url` has enforced it.
        self.url = url if is_uri else url.difference_update_query(["mode", "uri"])
        # Engines are made when they are first needed, and the working directory may change by then.
        self._file = file.absolute()
        absolute = self._file.as_uri() if is_uri else str(self._file)
        self._absolute_url = self.url if file.is_absolute() else self.url.set(database=absolute)
        self.writer: FairSemaphore | None = WriterQueue()
        self._lock_folder = Path(f"{self._file}-surefoot-workers")
        self._locks: dict[str, sqlite3.Connection] = {}

    def exists(self) -> bool:
        return self._file.exists()

    def make_engine(self, *, is_async: bool, pool_size: int, is_plain: bool) -> Engine:
        url = self._absolute_url.set(drivername="sqlite+aiosqlite" if is_async else "sqlite")
        engine = _create_engine(url, is_async, pool_size)
        if not is_plain:
            event.listen(engine, "connect", _set_safe_pragmas)
        return engine

    def adopt(self, engine: Engine) -> None:
        # Listen on checkout and not on connect, because the app's engine may have connections
        # already.
        event.listen(engine, "checkout", _use_wal)

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        return self.make_engine(is_async=False, pool_size=_OWN_POOL_SIZE, is_plain=False)

    def make_side_engine(self, *, for_claims: bool) -> Engine | None:
        url = URL.create("sqlite", database=f"{self._file}-surefoot")
        # In AUTOCOMMIT each claim takes and releases the write lock within one call into SQLite. So
        # a process whose threads wait for the GIL between calls never keeps other processes
        # waiting.
        options = {"isolation_level": "AUTOCOMMIT"} if for_claims else {}
        engine = _create_engine(url, False, _OWN_POOL_SIZE, **options)
        event.listen(engine, "connect", _prepare_side_file)
        if for_claims:
            # A claim's statement reads the records too, which are in the app's file.
            attach = "ATTACH ? AS app", (str(self._file),)
            event.listen(engine, "connect", lambda connection, _: connection.execute(*attach))
        return engine

    def check(self, connection: DriverConnection) -> None:
        """Nothing to check: the library begins a write's transaction itself, in any driver mode."""

    def describe_session(self, connection: DriverConnection) -> dict[str, str]:
        """Nothing to compare: SQLite has no roles, and an app sets its pragmas in a listener."""
        return {}

    def adapt_migration(self, statement: str) -> str:
        return statement

    def begin_migrating(self, connection: DriverConnection) -> None:
        connection.prepare_for(Kind.WRITE, "", (), None)

    def lock(self, connection: DriverConnection, worker: str) -> bool:
        """Hold an exclusive transaction on an empty file, which is a portable file lock."""
        if worker not in self._locks:
            self._lock_folder.mkdir(exist_ok=True)
            lock = sqlite3.connect(self._lock_folder / worker, check_same_thread=False)
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            self._locks[worker] = lock
        return True

    def unlock(self, worker: str) -> None:
        if (lock := self._locks.pop(worker, None)) is not None:
            lock.close()
            with suppress(OSError):
                (self._lock_folder / worker).unlink()

    def is_locked(self, connection: DriverConnection, worker: str) -> bool:
        return _is_locked(self._lock_folder / worker)

    def reap_locks(self) -> None:
        for file in self._lock_folder.glob("*"):
            with suppress(OSError):
                # Leave new files alone, because a starting worker creates its file before it locks
                # it.
                if time.time() - file.stat().st_mtime > 60 and not _is_locked(file):
                    file.unlink()

    def is_alive(self, driver: Any) -> bool:
        return True

    async def watch_server(self, runners: Callable[[], list[EngineRunner]]) -> None:
        """A file has no server that could go silent."""

    async def watch_clients(self, own: EngineRunner, idle_limit_ms: int) -> None:
        """Nothing can take a file's lock from the process that holds it."""


def _create_engine(url: URL, is_async: bool, pool_size: int, **options: Any) -> Engine:
    # Reuse the most recently used connection, which has the warmest page cache.
    options["pool_use_lifo"] = True
    if is_async:
        # Before SQLAlchemy 2.0.38, aiosqlite has no pool by default.
        options["poolclass"] = AsyncAdaptedQueuePool
    engine = engines.create(url, is_async=is_async, pool_size=pool_size, **options)
    event.listen(engine, "connect", _use_wal)
    return engine


def _is_locked(file: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.OperationalError:
        # Treat any error on an existing file as "locked". If the worker is dead, its lease runs
        # out.
        return file.exists()
    return False


def _check_url(url: URL, file: Path) -> None:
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
        raise _bad_url(
            "must let Surefoot lock and write the file; use mode=rw or mode=rwc, and leave out "
            "immutable and nolock"
        )
    if not file.parent.is_dir():
        raise _bad_url(f"names a file in {file.parent}, which is not a folder")
    if mode == "rw" and not file.is_file():
        raise _bad_url(f"says mode=rw, and there is no database at {file}")
    if sqlite3.sqlite_version_info < (3, 35):
        raise ConfigurationError(f"SQLite is {sqlite3.sqlite_version}; 3.35 or later is needed.")


def _bad_url(reason: str) -> ConfigurationError:
    return ConfigurationError(f"APP_DATABASE_URL {reason}.")


def _set_safe_pragmas(connection: Any, _record: Any) -> None:
    cursor = connection.cursor()
    cursor.execute("PRAGMA foreign_keys = ON")
    # An acknowledged commit must survive a power cut.
    cursor.execute("PRAGMA synchronous = FULL")
    cursor.close()


def _use_wal(connection: Any, record: Any, _proxy: Any = None) -> None:
    """Switch the file to write-ahead logging, in which readers do not wait for the writer."""
    if record.info.get("surefoot.uses_wal"):
        return
    cursor = connection.cursor()
    # Workers race to change a new file's journal mode, and SQLite's busy time-out does not cover
    # that pragma, so retry it here.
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
    record.info["surefoot.uses_wal"] = True


def _prepare_side_file(connection: Any, _record: Any) -> None:
    # With NORMAL, a power cut may lose the last counts but cannot corrupt the file, as OFF could.
    # Claims that must survive a power cut switch to FULL.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.executescript(files(__package__).joinpath("side.sql").read_text("utf-8"))
