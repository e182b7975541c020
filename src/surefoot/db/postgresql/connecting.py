"""Opening connections to PostgreSQL from the URL that a host hands out."""

import os
import socket
import threading
from typing import Any

from sqlalchemy import URL, Dialect, Engine, event
from sqlalchemy.util import await_only

from surefoot.core.errors import import_extra
from surefoot.db import engines
from surefoot.db.state import ACQUIRE_TIMEOUT

_ASYNCPG_OPTIONS = {
    *("host", "port", "user", "password", "dbname", "passfile", "application_name"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword"),
}
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}


def normalise(url: URL) -> URL:
    # asyncpg's URLs say `ssl`. `pgbouncer` is a hint that the connection is asked for instead.
    query = {"sslmode" if k == "ssl" else k: v for k, v in url.query.items() if k != "pgbouncer"}
    if isinstance(mode := query.get("sslmode"), str):
        query["sslmode"] = _SSL_MODES.get(mode.lower(), mode.lower())
    return url.set(query=query)


def make_engine(url: URL, *, is_async: bool, pool_size: int, **options: Any) -> Engine:
    arguments: dict[str, Any]
    if is_async and "+psycopg" not in url.drivername and url.query.keys() <= _ASYNCPG_OPTIONS:
        import_extra("asyncpg", "postgres")
        # As a DSN, asyncpg reads libpq's options itself. SQLAlchemy caches statements for it.
        dsn = url.set(drivername="postgresql").render_as_string(hide_password=False)
        arguments = {"dsn": dsn, "timeout": ACQUIRE_TIMEOUT, "statement_cache_size": 0}
        url, connect = URL.create("postgresql+asyncpg"), _connect_asyncpg
    else:
        import_extra("psycopg", "postgres")
        timeout = url.query.get("connect_timeout", int(ACQUIRE_TIMEOUT))
        arguments = {"connect_timeout": timeout}
        url, connect = url.set(drivername="postgresql+psycopg"), _connect_psycopg
    engine = engines.create(
        url, is_async=is_async, pool_size=pool_size, connect_args=arguments, **options
    )
    event.listen(engine, "do_connect", connect)
    return engine


def hang_up(driver: Any) -> None:
    """Break a connection at once. Only that frees a thread that waits inside libpq."""
    if hasattr(driver, "terminate"):
        driver.terminate()
    else:
        with socket.socket(fileno=os.dup(driver.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


# Behind PgBouncer a prepared statement is gone by the next transaction, so none may be used. A
# pooler gives itself away by greeting with a process id that is not the server's. It accepts a
# connection even while its server hangs, so the question has a time limit.


def _connect_asyncpg(dialect: Dialect, _record: Any, args: Any, options: dict[str, Any]) -> Any:
    connection: Any = dialect.connect(*args, **options)
    driver = connection.driver_connection
    try:
        direct = f"SELECT WHERE pg_backend_pid() = {driver.get_server_pid():d}"
        if await_only(driver.execute(direct, timeout=ACQUIRE_TIMEOUT)) != "SELECT 0":
            return connection
    except BaseException:
        driver.terminate()
        raise
    connection.close()
    unprepared = {"prepared_statement_cache_size": 0, "prepared_statement_name_func": lambda: ""}
    return dialect.connect(*args, **options | unprepared)


def _connect_psycopg(dialect: Dialect, _record: Any, args: Any, options: dict[str, Any]) -> Any:
    connection: Any = dialect.connect(*args, **options)
    driver = getattr(connection, "driver_connection", connection)
    timer = threading.Timer(ACQUIRE_TIMEOUT, hang_up, [driver])
    timer.daemon = True
    timer.start()
    try:
        cursor = connection.cursor()
        cursor.execute("SELECT pg_backend_pid()")
        if cursor.fetchall()[0][0] != driver.info.backend_pid:
            driver.prepare_threshold = None
        connection.rollback()
    finally:
        timer.cancel()
    return connection
