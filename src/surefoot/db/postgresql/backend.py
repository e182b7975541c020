"""PostgreSQL as the library's database."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError, DisconnectionError

from surefoot.core.errors import ConfigurationError
from surefoot.core.logs import logger
from surefoot.core.semaphore import FairSemaphore
from surefoot.db.connection import DriverConnection
from surefoot.db.engines import with_own_pool
from surefoot.db.faults import is_forbidden, is_read_only
from surefoot.db.postgresql import connecting
from surefoot.db.postgresql.connection import HAS_LIMITED_NAME, LIMITED_NAME, PostgresConnection
from surefoot.db.postgresql.urls import normalise
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql

_MIGRATION_LOCK = int.from_bytes(b"surefoot")
# This ends each request's transaction that holds locks while its client has been silent for too
# long. A request's transaction is marked by its `application_name` or by a lock on
# `surefoot.version`: see `limit_idling`. PostgreSQL's own idle time-out is not used, because it
# would also end a transaction that has only read. It would also miss a client that was lost between
# preparing a statement and running it, which PostgreSQL counts as active.
_END_ABANDONED = Sql(f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
        AND backend_xid IS NOT NULL AND wait_event = 'ClientRead'
        AND state_change < clock_timestamp() - CAST(:limit AS bigint) * interval '1 ms'
        AND pid NOT IN (SELECT pid FROM pg_stat_progress_copy)
        AND (application_name = '{LIMITED_NAME}' OR pid IN (
            SELECT pid FROM pg_locks
            WHERE relation = CAST('surefoot.version' AS regclass) AND mode = 'RowShareLock'
        ))
""")
_SERVER_PID = Sql("SELECT pg_backend_pid()")
_LOCK = Sql("SELECT 1 FROM pg_advisory_lock(CAST(:lock AS bigint))")
_LOCK_HOLDERS = Sql("""
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND objsubid = 1
        AND (CAST(classid AS bigint) << 32) | CAST(objid AS bigint) = CAST(:lock AS bigint)
""")
_TERMINATE = Sql("SELECT pg_terminate_backend(CAST(:pid AS integer))")
_IS_LOCKED = Sql("SELECT NOT pg_try_advisory_xact_lock_shared(CAST(:lock AS bigint))")
_SESSION = Sql("""
    SELECT 'role', CAST(current_user AS text) UNION ALL
    SELECT 'database', CAST(current_database() AS text) UNION ALL
    SELECT name, setting FROM pg_settings WHERE source IN ('client', 'session')
        AND name IN ('search_path', 'row_security', 'default_transaction_read_only', 'TimeZone')
""")
# `CREATE SCHEMA IF NOT EXISTS` needs the CREATE privilege on the database even if the schema
# exists, so the first migration's statement is replaced with one that looks first.
_CREATE_SCHEMA = "CREATE SCHEMA IF NOT EXISTS surefoot;"
_CREATE_SCHEMA_IF_MISSING = """DO $$ BEGIN
    IF to_regnamespace('surefoot') IS NULL THEN CREATE SCHEMA surefoot; END IF;
END $$;"""
# This returns the GRANT statements that the current role still needs.
_MISSING_GRANTS = Sql("""
    SELECT DISTINCT 'GRANT ' || what || ' SCHEMA surefoot TO ' || quote_ident(current_user) || ';'
    FROM (
        SELECT 'USAGE ON', oid, has_schema_privilege(oid, 'USAGE') FROM pg_namespace
        UNION ALL
        SELECT 'EXECUTE ON ALL FUNCTIONS IN', pronamespace, has_function_privilege(oid, 'EXECUTE')
        FROM pg_proc WHERE pronamespace = to_regnamespace('surefoot')
        UNION ALL
        SELECT 'SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN', relnamespace,
            has_table_privilege(oid, 'SELECT')
        FROM pg_class WHERE relkind = 'r' AND relnamespace = to_regnamespace('surefoot')
    ) AS needs (what, namespace, is_granted)
    WHERE namespace = to_regnamespace('surefoot') AND NOT is_granted
    ORDER BY 1
""")


class Postgres:
    """The `Backend` for PostgreSQL. That protocol describes each method."""

    name = "postgresql"
    connection_class: type[DriverConnection] = PostgresConnection
    writer: FairSemaphore | None = None
    prefers_async = True

    def __init__(self, url: URL) -> None:
        self.url = normalise(url)

    def exists(self) -> bool:
        return True

    def make_engine(self, *, is_async: bool, pool_size: int, is_plain: bool) -> Engine:
        if is_plain or "application_name" in self.url.query or "PGAPPNAME" in os.environ:
            return self._create_engine(self.url, is_async, pool_size)
        named = self.url.update_query_dict({"application_name": LIMITED_NAME})
        event.listen(
            engine := self._create_engine(named, is_async, pool_size),
            "connect",
            _note_application_name,
        )
        return engine

    def adopt(self, engine: Engine) -> None:
        event.listen(engine, "handle_error", _disconnect_if_read_only)

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        if given is not None:
            return with_own_pool(given).execution_options(isolation_level="AUTOCOMMIT")
        return self._create_engine(self.url, is_async, pool_size, isolation_level="AUTOCOMMIT")

    def make_side_engine(self, *, for_claims: bool) -> Engine | None:
        return None

    def check(self, connection: DriverConnection) -> None:
        connection.run(_SERVER_PID)
        if connection.in_transaction() is False:
            raise ConfigurationError(
                "The engine is in AUTOCOMMIT, so a write and its key could not commit together. "
                "Give Surefoot an engine with transactions."
            )
        if missing := [grant for (grant,) in connection.run(_MISSING_GRANTS)]:
            raise ConfigurationError(
                f"The database role may not use Surefoot's schema. Its owner must run: "
                f"{' '.join(missing)}"
            )

    def describe_session(self, connection: DriverConnection) -> dict[str, str]:
        return {row[0]: row[1] for row in connection.run(_SESSION)}

    def adapt_migration(self, statement: str) -> str:
        return _CREATE_SCHEMA_IF_MISSING if statement == _CREATE_SCHEMA else statement

    def begin_migrating(self, connection: DriverConnection) -> None:
        # At a stricter isolation level, this transaction would not see a migration that another
        # worker committed while this one waited for the lock.
        connection.run_text("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.run_text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")

    def lock(self, connection: DriverConnection, worker: str) -> bool:
        assert isinstance(connection, PostgresConnection)
        # Take no lock behind a pooler, where it would stay on a server connection that other
        # clients go on to use. A pooler reports a process id that is not the server's.
        if connection.run(_SERVER_PID)[0][0] != connection.server_pid():
            return False
        lock = int(worker, 16)
        # After a network failure, the server may keep this worker's previous connection, and its
        # lock, for hours. Waiting for that lock would stop the worker's renewals for as long.
        try:
            for (pid,) in connection.run(_LOCK_HOLDERS, lock=lock):
                connection.run(_TERMINATE, pid=pid)
        except DBAPIError as error:
            if not is_forbidden(error):
                raise
            return False
        return bool(connection.run(_LOCK, lock=lock))

    def unlock(self, worker: str) -> None:
        """Nothing to do: closing the worker's connection has released its advisory lock."""

    def is_locked(self, connection: DriverConnection, worker: str) -> bool:
        return bool(connection.run(_IS_LOCKED, lock=int(worker, 16))[0][0])

    def reap_locks(self) -> None:
        """An advisory lock leaves nothing behind."""

    def is_alive(self, driver: Any) -> bool:
        return connecting.is_alive(driver)

    async def watch_server(self, runners: Callable[[], list[EngineRunner]]) -> None:
        while True:
            await asyncio.sleep(0.25)
            for runner in runners():
                runner.watchdog.end_overdue(connecting.hang_up)

    async def watch_clients(self, own: EngineRunner, idle_limit_ms: int) -> None:
        while True:
            await asyncio.sleep(min(idle_limit_ms / 4000, 5))
            # Ignore errors: if the database is down, the requests that fail report it already.
            with suppress(Exception):
                if await own.transact(lambda c: c.run(_END_ABANDONED, limit=idle_limit_ms)):
                    logger.warning("Ended a transaction that idled past APP_DATABASE_IDLE_TIMEOUT.")

    def _create_engine(self, url: URL, is_async: bool, pool_size: int, **options: Any) -> Engine:
        engine = connecting.make_engine(url, is_async=is_async, pool_size=pool_size, **options)
        self.adopt(engine)
        event.listen(engine, "checkout", _replace_if_closed)
        return engine


def _replace_if_closed(_dbapi_connection: Any, record: Any, _proxy: Any) -> None:
    """At checkout, have the pool replace a connection that the server closed while it was idle."""
    # Skip new connections. The pool retries only once, and would then hide the driver's own error.
    if record.info.get("surefoot.was_used") and not connecting.is_alive(record.driver_connection):
        raise DisconnectionError
    record.info["surefoot.was_used"] = True


def _note_application_name(_dbapi_connection: Any, record: Any) -> None:
    record.info[HAS_LIMITED_NAME] = True


def _disconnect_if_read_only(context: ExceptionContext) -> None:
    # After a failover, a connection may still lead to the old primary, which is now read-only.
    # Discard it, so that a new connection finds the new primary.
    if is_read_only(context.original_exception):
        context.is_disconnect = True
