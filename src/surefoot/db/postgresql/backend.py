"""PostgreSQL as the library's database."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Engine, event
from sqlalchemy.engine import ExceptionContext

from surefoot.core.errors import ConfigurationError
from surefoot.core.logs import logger
from surefoot.core.semaphore import FairSemaphore
from surefoot.db.connection import DriverConnection
from surefoot.db.engines import with_own_pool
from surefoot.db.faults import is_read_only
from surefoot.db.postgresql import connecting
from surefoot.db.postgresql.connection import MARK, PostgresConnection
from surefoot.db.postgresql.urls import normalise
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql

_MIGRATION_LOCK = int.from_bytes(b"surefoot")
# asyncpg waits for the server between preparing a statement and running it. A client lost just
# then counts as active, so idle_in_transaction_session_timeout would never free its locks.
# Its mark, or its lock on the table of keys, tells it from the other clients of the database.
_END_ABANDONED = Sql(f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
        AND state = 'active' AND wait_event = 'ClientRead' AND query !~* '^[[:space:]]*copy'
        AND state_change < clock_timestamp() - CAST(:limit AS bigint) * interval '1 ms'
        AND pid IN (
            SELECT pid FROM pg_locks WHERE relation = CAST('surefoot.idempotency_keys' AS regclass)
                OR (locktype = 'advisory' AND objsubid = 2 AND (classid, objid) = {MARK})
        )
""")
# PostgreSQL asks for CREATE on the database even where IF NOT EXISTS has nothing to do.
_CREATE_SCHEMA = "CREATE SCHEMA IF NOT EXISTS surefoot;"
_CREATE_SCHEMA_IF_MISSING = """DO $$ BEGIN
    IF to_regnamespace('surefoot') IS NULL THEN CREATE SCHEMA surefoot; END IF;
END $$;"""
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
    name = "postgresql"
    connection_class: type[DriverConnection] = PostgresConnection
    writer: FairSemaphore | None = None
    prefers_async = True

    def __init__(self, url: URL) -> None:
        self.url = normalise(url)

    def exists(self) -> bool:
        return True

    def make_engine(self, *, is_async: bool, pool_size: int, **options: Any) -> Engine:
        engine = connecting.make_engine(self.url, is_async=is_async, pool_size=pool_size, **options)
        self.adopt(engine)
        return engine

    def adopt(self, engine: Engine) -> None:
        if not event.contains(engine, "handle_error", _note_error):
            event.listen(engine, "handle_error", _note_error)

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        if given is not None:
            return with_own_pool(given).execution_options(isolation_level="AUTOCOMMIT")
        return self.make_engine(
            is_async=is_async, pool_size=pool_size, isolation_level="AUTOCOMMIT"
        )

    def make_side_engine(self) -> Engine | None:
        return None

    def check(self, connection: DriverConnection) -> None:
        if getattr(connection.connection, "autocommit", False):
            raise ConfigurationError(
                "The engine is in AUTOCOMMIT, so a write and its key could not commit together. "
                "Give Surefoot an engine with transactions."
            )
        if missing := [grant for (grant,) in connection.run(_MISSING_GRANTS)]:
            raise ConfigurationError(
                f"The database role may not use Surefoot's schema. Its owner must run: "
                f"{' '.join(missing)}"
            )

    def adapt_migration(self, statement: str) -> str:
        return _CREATE_SCHEMA_IF_MISSING if statement == _CREATE_SCHEMA else statement

    def begin_migrating(self, connection: DriverConnection) -> None:
        # At a stricter level, what follows the lock would not see the other worker's commit.
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")

    async def keep_watching(
        self, runners: Callable[[], list[EngineRunner]], own: EngineRunner, idle_limit: int
    ) -> None:
        await asyncio.gather(_watch_server(runners), _watch_clients(own, idle_limit))


async def _watch_server(runners: Callable[[], list[EngineRunner]]) -> None:
    while True:
        await asyncio.sleep(0.25)
        for runner in runners():
            runner.watchdog.end_overdue(connecting.hang_up)


async def _watch_clients(own: EngineRunner, limit: int) -> None:
    while True:
        await asyncio.sleep(min(limit / 4000, 5))
        # Requests report an outage; another warning from here would add nothing.
        with suppress(Exception):
            if await own.transact(lambda connection: connection.run(_END_ABANDONED, limit=limit)):
                logger.warning("Ended a transaction whose client went silent in mid-statement.")


def _note_error(context: ExceptionContext) -> None:
    if isinstance(context.connection, DriverConnection):
        context.connection.has_failed = True
    # After a failover, a connection may stay with the old primary. A new one finds the new.
    if is_read_only(context.original_exception):
        context.is_disconnect = True
