"""What the library needs of a kind of database."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from sqlalchemy import URL, Engine

from surefoot.core.semaphore import FairSemaphore
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner


class Backend(Protocol):
    """One database. An async engine is passed as the sync one inside it."""

    name: str
    url: URL
    connection_class: type[DriverConnection]
    # The queue for its one writer. None where it has many.
    writer: FairSemaphore | None
    # Whether the library's own statements are faster through an async driver.
    prefers_async: bool

    def exists(self) -> bool:
        """False where connecting would create the database."""

    def make_engine(self, *, is_async: bool, pool_size: int) -> Engine:
        """An engine for the app's sessions."""

    def adopt(self, engine: Engine) -> None:
        """Make an engine of the app's ready for sessions, or refuse it."""

    def make_own_engine(self, given: Engine | None, *, is_async: bool, pool_size: int) -> Engine:
        """An engine for the library's single statements, which connects as `given` does."""

    def make_side_engine(self) -> Engine | None:
        """An engine for what must change while a handler writes, if `make_own_engine`'s cannot."""

    def check(self, connection: DriverConnection) -> None:
        """Refuse a connection on which sessions could not keep the library's promises."""

    def adapt_migration(self, statement: str) -> str:
        """The statement to run in place of one from a migration's file, which never changes."""

    def begin_migrating(self, connection: DriverConnection) -> None:
        """Begin a transaction that no other worker's migration overlaps."""

    def keep_watching(
        self, runners: Callable[[], list[EngineRunner]], own: EngineRunner, idle_limit: int
    ) -> Awaitable[Any]:
        """End the transactions of a client or a server that has gone silent, until cancelled."""
