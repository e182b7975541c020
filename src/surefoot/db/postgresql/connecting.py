"""Opening connections to PostgreSQL: choosing the driver, and detecting a pooler."""

import os
import selectors
import socket
import threading
from typing import Any
from urllib.parse import urlencode

from sqlalchemy import URL, Dialect, Engine, event
from sqlalchemy.util import await_only

from surefoot.core.errors import import_extra
from surefoot.db import engines
from surefoot.db.connection import ACQUIRE_TIMEOUT
from surefoot.db.postgresql.urls import bad_url

# The options that asyncpg reads as libpq does.
_ASYNCPG_OPTIONS = {
    *("host", "passfile", "application_name"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword"),
}
# These options exist only in asyncpg. They are translated for psycopg, so that one URL serves both.
_TIMEOUT, _CACHE_SIZES = "timeout", ("prepared_statement_cache_size", "statement_cache_size")
# poll() needs no descriptor of its own, and unlike select() it takes descriptors of any number.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def make_engine(url: URL, *, is_async: bool, pool_size: int, **options: Any) -> Engine:
    timeout = int(str(url.query.get(_TIMEOUT, int(ACQUIRE_TIMEOUT))))
    cache_size = next((int(str(url.query[n])) for n in _CACHE_SIZES if n in url.query), None)
    url = url.difference_update_query([_TIMEOUT, *_CACHE_SIZES])
    if is_async and _suits_asyncpg(url):
        arguments = _asyncpg_arguments(url, timeout, cache_size)
        url, connect = URL.create("postgresql+asyncpg"), _connect_asyncpg
    else:
        arguments = _psycopg_arguments(url, timeout, cache_size)
        url, connect = url.set(drivername="postgresql+psycopg"), _connect_psycopg
    engine = engines.create(
        url, is_async=is_async, pool_size=pool_size, connect_args=arguments, **options
    )
    event.listen(engine, "do_connect", connect)
    return engine


def _suits_asyncpg(url: URL) -> bool:
    """Whether asyncpg can serve this URL. Any other goes to psycopg, which uses libpq itself.

    A URL with several hosts has a `port` option after `normalise`, and so goes to psycopg.
    """
    return (
        "+psycopg" not in url.drivername
        and url.query.keys() <= _ASYNCPG_OPTIONS
        and url.query.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) != "system"
        and str(url.query.get("host", "/")).startswith("/")
    )


def _asyncpg_arguments(url: URL, timeout: int, cache_size: int | None) -> dict[str, Any]:
    import_extra("asyncpg", "postgres")
    return {
        # asyncpg accepts libpq's TLS options only inside a DSN.
        "dsn": f"postgresql://?{urlencode(url.query)}",
        "host": url.query.get("host", url.host),
        "port": url.port,
        "user": url.username or None,
        "password": url.password or None,
        "database": url.database or None,
        "timeout": timeout or None,
        **({} if cache_size is None else dict.fromkeys(_CACHE_SIZES, cache_size)),
    }


def _psycopg_arguments(url: URL, timeout: int, cache_size: int | None) -> dict[str, Any]:
    libpq = import_extra("psycopg", "postgres").pq
    known = {option.keyword.decode() for option in libpq.Conninfo.get_defaults()}
    if unknown := sorted(url.query.keys() - known):
        raise bad_url(f"PostgreSQL has no connection option named {', '.join(unknown)}")
    return {
        "connect_timeout": url.query.get("connect_timeout", timeout),
        **({"prepare_threshold": None} if cache_size == 0 else {}),
    }


def is_alive(driver: Any) -> bool:
    """Whether an idle connection is still open. This sends nothing to the server."""
    if hasattr(driver, "is_closed"):
        # asyncpg reads its socket whenever the event loop runs.
        return not driver.is_closed()
    if not hasattr(driver, "fileno") or driver.closed:
        return not getattr(driver, "closed", False)
    # The server has no reason to write to an idle connection, except to say that it is closing.
    with _Selector() as selector:
        selector.register(driver.fileno(), selectors.EVENT_READ)
        return not selector.select(0)


def hang_up(driver: Any) -> None:
    """Break a connection at once. Nothing else frees a thread that is blocked inside libpq."""
    if hasattr(driver, "terminate"):
        driver.terminate()
    else:
        with socket.socket(fileno=os.dup(driver.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


# The next two functions open a connection, and turn prepared statements off if it goes through a
# pooler such as PgBouncer, where they would be gone by the next transaction. A pooler is recognised
# by its handshake, which reports a process id other than the server's `pg_backend_pid()`. That
# query has a time-out, because a pooler accepts connections even while its server hangs.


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
    unprepared = {**dict.fromkeys(_CACHE_SIZES, 0), "prepared_statement_name_func": lambda: ""}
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
