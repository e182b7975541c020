"""Engines from the URL that a host hands out."""

import copy
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, SingletonThreadPool, StaticPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.pool import PoolResetState
from sqlalchemy.util import await_

from surefoot.core.errors import ConfigurationError, import_extra
from surefoot.core.quantities import bare
from surefoot.db import lean_sqlite
from surefoot.db.watchdog import hang_up

# How long a request waits for a connection or for SQLite's writer before it is told to retry.
ACQUIRE_TIMEOUT = 5.0

_ASYNCPG_OPTIONS = {
    *("host", "port", "user", "password", "dbname", "passfile", "application_name"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword"),
}
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}


def parse_url(written: str | URL) -> URL:
    try:
        url = make_url(bare(written) if isinstance(written, str) else written)
    except (ArgumentError, ValueError):
        raise ConfigurationError(
            "APP_DATABASE_URL is not a URL; write postgresql://user@host/name or sqlite:///app.db."
        ) from None
    backend, plus, driver = url.drivername.lower().partition("+")
    backend = "postgresql" if backend == "postgres" else backend
    if backend not in ("postgresql", "sqlite"):
        raise ConfigurationError(
            f"APP_DATABASE_URL: Surefoot works with PostgreSQL and SQLite, not with {backend}."
        )
    if backend == "sqlite":
        _check_sqlite(url)
    # asyncpg's URLs say `ssl`. `pgbouncer` is a hint that the connection is asked for instead.
    query = {"sslmode" if k == "ssl" else k: v for k, v in url.query.items() if k != "pgbouncer"}
    if backend == "postgresql" and isinstance(mode := query.get("sslmode"), str):
        query["sslmode"] = _SSL_MODES.get(mode.lower(), mode.lower())
    return url.set(drivername=backend + plus + driver, query=query)


def _check_sqlite(url: URL) -> None:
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


def make_engine(url: URL, *, is_async: bool, pool_size: int) -> Engine:
    """An async engine is returned as the sync one inside it, which runs in a greenlet."""
    create: Callable[..., Any] = create_async_engine if is_async else create_engine
    backend, _, driver = url.drivername.partition("+")
    arguments: dict[str, Any] = {}
    if backend == "sqlite":
        url = url.set(drivername="sqlite+aiosqlite" if is_async else "sqlite")
        arguments = {"async_creator_fn": lean_sqlite.connect} if is_async else {}
    elif is_async and driver != "psycopg" and url.query.keys() <= _ASYNCPG_OPTIONS:
        import_extra("asyncpg", "postgres")
        # As a DSN, asyncpg reads libpq's options itself. SQLAlchemy caches statements for it.
        dsn = url.set(drivername="postgresql").render_as_string(hide_password=False)
        arguments = {"dsn": dsn, "timeout": ACQUIRE_TIMEOUT, "statement_cache_size": 0}
        url = URL.create("postgresql+asyncpg")
    else:
        import_extra("psycopg", "postgres")
        arguments = (
            {} if "connect_timeout" in url.query else {"connect_timeout": int(ACQUIRE_TIMEOUT)}
        )
        url = url.set(drivername="postgresql+psycopg")
    made = create(
        url,
        connect_args=arguments,
        pool_size=pool_size,
        max_overflow=0,
        pool_timeout=ACQUIRE_TIMEOUT,
        pool_use_lifo=backend == "sqlite",
        hide_parameters=True,
    )
    engine: Engine = made.sync_engine if is_async else made
    if backend == "postgresql":
        event.listen(engine, "connect", _greet, insert=True)
    return adopt_engine(engine)


def adopt_engine(engine: Engine) -> Engine:
    if isinstance(engine.pool, StaticPool | SingletonThreadPool):
        raise ConfigurationError(
            f"The engine's {type(engine.pool).__name__} shares connections, so one request could "
            "commit another's work. Leave `poolclass` out."
        )
    # On checkout, not on connect: an app's own engine may have opened connections already.
    if engine.name == "sqlite" and not event.contains(engine, "checkout", _configure_sqlite):
        event.listen(engine, "checkout", _configure_sqlite)
        event.listen(engine, "reset", _end_failed_commit)
    return engine


def with_own_pool(engine: Engine) -> Engine:
    """The same way to connect, TLS and event hooks included, with connections of its own."""
    twin = copy.copy(getattr(engine, "_proxied", engine))
    twin.pool = engine.pool.recreate()
    return twin


def _greet(connection: Any, _record: Any) -> None:
    """A pooler accepts a connection even while its server hangs, so bound the first statement."""
    driver = getattr(connection, "driver_connection", connection)
    timer = threading.Timer(ACQUIRE_TIMEOUT, hang_up, [driver])
    timer.daemon = True
    timer.start()
    try:
        _adapt_to_pooler(connection, driver)
    finally:
        timer.cancel()


def _adapt_to_pooler(connection: Any, driver: Any) -> None:
    """Behind PgBouncer a prepared statement is gone by the next transaction, so use none.

    A pooler gives itself away by greeting with a process id that is not the server's.
    """
    if hasattr(driver, "get_server_pid"):
        direct = f"SELECT WHERE pg_backend_pid() = {driver.get_server_pid():d}"
        if await_(driver.execute(direct)) == "SELECT 0":
            connection._prepared_statement_cache = None
            connection._prepared_statement_name_func = lambda: ""
        return
    cursor = connection.cursor()
    cursor.execute("SELECT pg_backend_pid()")
    if cursor.fetchall()[0][0] != driver.info.backend_pid:
        driver.prepare_threshold = None
    connection.rollback()


def _end_failed_commit(connection: Any, _record: Any, reset: PoolResetState) -> None:
    """A COMMIT that SQLite refuses leaves the write lock held, and SQLAlchemy pools it so."""
    if reset.asyncio_safe and getattr(connection, "driver_connection", connection).in_transaction:
        connection.rollback()


def _configure_sqlite(connection: Any, record: Any, _proxy: Any) -> None:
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
