"""What the library needs of a kind of database."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from sqlalchemy import URL, Engine

from surefoot.core.semaphore import FairSemaphore
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner


class Backend(Protocol):
    """One database. An async engine is passed as the blocking one inside it."""

    name: str
    url: URL
    connection_class: type[DriverConnection]
    # The queue for its one writer. None where it has many.
    writer: FairSemaphore | None
    # Whether the library's own statements are faster through an async driver.
    prefers_async: bool

    def exists(self) -> bool:
        """False where connecting would create the database."""

    def make_engine(self, *, is_async: bool, pool_size: int, is_plain: bool) -> Engine:
        """An engine for the app's sessions. A plain one has no setting that the URL lacks."""

    def adopt(self, engine: Engine) -> None:
        """Make an engine of the app's ready for sessions."""

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        """An engine for the library's single statements, which connects as `given` does."""

    def make_side_engine(self, *, for_claims: bool) -> Engine | None:
        """An engine for what must change while a handler writes, if `make_own_engine`'s cannot."""

    def check(self, connection: DriverConnection) -> None:
        """Refuse a connection on which sessions could not keep the library's promises."""

    def describe_session(self, connection: DriverConnection) -> dict[str, str]:
        """The role and the settings that a connection has been opened with."""

    def adapt_migration(self, statement: str) -> str:
        """The statement to run in place of one from a migration's file, which never changes."""

    def begin_migrating(self, connection: DriverConnection) -> None:
        """Begin a transaction that no other worker's migration overlaps."""

    def lock(self, connection: DriverConnection, worker: str) -> bool:
        """Take the lock that dies with this worker. Returns False where there can be none."""

    def unlock(self, worker: str) -> None:
        """Give up the worker's lock, where closing its connection has not done so."""

    def is_locked(self, connection: DriverConnection, worker: str) -> bool:
        """Whether anybody holds that worker's lock."""

    def reap_locks(self) -> None:
        """Remove what dead workers' locks have left behind."""

    def is_alive(self, driver: Any) -> bool:
        """Whether an idle connection is still open. It sends nothing to the server."""

    def watch_server(self, runners: Callable[[], list[EngineRunner]]) -> Awaitable[None]:
        """Hang up on a server that has gone silent, until cancelled."""

    def watch_clients(self, own: EngineRunner, idle_limit_ms: int) -> Awaitable[None]:
        """End the transactions of clients that have gone silent, until cancelled."""
