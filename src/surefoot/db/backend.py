"""The interface that PostgreSQL and SQLite each implement."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from sqlalchemy import URL, Engine

from surefoot.core.semaphore import FairSemaphore
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner


class Backend(Protocol):
    """Everything that differs between kinds of database, apart from `DriverConnection`.

    Each `Engine` here is a blocking one, or the `sync_engine` of an async one.
    """

    name: str
    url: URL
    connection_class: type[DriverConnection]
    # The queue for SQLite's write lock. None on a database that allows concurrent writers.
    writer: FairSemaphore | None
    # Whether the library's own statements are faster through an async driver.
    prefers_async: bool

    def exists(self) -> bool:
        """Whether the database exists. False only if connecting would create it, as on SQLite."""

    def make_engine(self, *, is_async: bool, pool_size: int, is_plain: bool) -> Engine:
        """Make an engine for the app's sessions.

        With `is_plain` it gets none of the library's optional settings, so that it behaves like the
        engine that the app passed in.
        """

    def adopt(self, engine: Engine) -> None:
        """Add the listeners that the library needs to an engine that the app passed in."""

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        """Make an engine for the library's single statements.

        `given` is the app's engine, if it passed one. On PostgreSQL the new one connects alike.
        """

    def make_side_engine(self, *, for_claims: bool) -> Engine | None:
        """Make an engine for SQLite's side file, or return None on PostgreSQL.

        Claims, workers, counters and progress must be written while a handler holds the write lock
        of the app's file, so they are kept in a second file.
        """

    def check(self, connection: DriverConnection) -> None:
        """Raise `ConfigurationError` if sessions could not work on this connection."""

    def describe_session(self, connection: DriverConnection) -> dict[str, str]:
        """The role and the settings that a connection has been opened with."""

    def adapt_migration(self, statement: str) -> str:
        """Return the statement to run in place of one from a migration file.

        A released migration file is never edited, so corrections are made here.
        """

    def begin_migrating(self, connection: DriverConnection) -> None:
        """Begin a transaction, and take the lock that lets only one worker migrate at a time."""

    def lock(self, connection: DriverConnection, worker: str) -> bool:
        """Take the worker's lock, which its death releases. Returns False if it cannot have one."""

    def unlock(self, worker: str) -> None:
        """Give up the worker's lock, where closing its connection has not done so."""

    def is_locked(self, connection: DriverConnection, worker: str) -> bool:
        """Whether anybody holds that worker's lock."""

    def reap_locks(self) -> None:
        """Remove what dead workers' locks have left behind."""

    def is_alive(self, driver: Any) -> bool:
        """Whether an idle connection is still open. It sends nothing to the server."""

    def watch_server(self, runners: Callable[[], list[EngineRunner]]) -> Awaitable[None]:
        """Break connections whose server has stopped answering. Runs until cancelled."""

    def watch_clients(self, own: EngineRunner, idle_limit_ms: int) -> Awaitable[None]:
        """End transactions that hold locks while their client is idle. Runs until cancelled."""
