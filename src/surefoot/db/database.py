"""The app's database: its lanes, and what must be in place before the first request."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from sqlalchemy import URL, Engine, event
from sqlalchemy.ext.asyncio import AsyncEngine

from surefoot.core.clock import Clock
from surefoot.core.errors import ConfigurationError
from surefoot.core.keyring import Keyring
from surefoot.core.semaphore import FairSemaphore
from surefoot.core.settings import Settings
from surefoot.db import migrations
from surefoot.db.connection import ManagedConnection
from surefoot.db.engines import adopt_engine, make_engine, parse_url, with_own_pool
from surefoot.db.runner import EngineRunner
from surefoot.db.secret import load_root
from surefoot.db.watchdog import Watchdog

SessionFactory = Callable[..., Any]


class Database:
    """Shared by every thread and event loop of a process."""

    def __init__(
        self,
        given: URL | Engine | AsyncEngine | None,
        settings: Settings,
        clock: Clock,
        sessions: SessionFactory | None = None,
        sync_sessions: SessionFactory | None = None,
    ) -> None:
        self.settings, self.clock = settings, clock
        self._sessions = {True: sessions, False: sync_sessions}
        self._given = given.sync_engine if isinstance(given, AsyncEngine) else given
        written = self._given.url if isinstance(self._given, Engine) else self._given
        if not (written := written or settings.database_url):  # type: ignore[assignment]
            raise ConfigurationError("APP_DATABASE_URL is not set; set it, or name a database.")
        self.url = parse_url(written)
        self.on_sqlite = self.url.get_backend_name() == "sqlite"
        self._writer = FairSemaphore(1) if self.on_sqlite else None
        self.watchdog = None if self.on_sqlite else Watchdog(settings.database_timeout)
        self._keyring: Keyring | None = None

    def given_engine(self, is_async: bool) -> Engine | None:
        """The app's own engine, if it passed one of this kind."""
        given = self._given
        return given if isinstance(given, Engine) and given.dialect.is_async == is_async else None

    def make_lane(self, is_async: bool) -> EngineRunner:
        """An async lane's connections belong to one event loop, so each loop makes its own."""
        if given := self.given_engine(is_async):
            engine = adopt_engine(given)
        else:
            size = self.settings.database_pool_size
            engine = make_engine(self.url, is_async=is_async, pool_size=size)
        return self._lane(engine, self._writer, self._sessions[is_async])

    @cached_property
    def sync_lane(self) -> EngineRunner:
        return self.make_lane(is_async=False)

    def make_side_lane(self, main: EngineRunner) -> EngineRunner:
        """For counters and heartbeats, which must not queue behind handlers."""
        if self.on_sqlite:
            return self._side_file
        engine = with_own_pool(main.engine).execution_options(isolation_level="AUTOCOMMIT")
        return self._lane(engine, None)

    @cached_property
    def sqlite_reader(self) -> EngineRunner:
        """A connection that no handler can be holding."""
        return self._lane(make_engine(self.url, is_async=False, pool_size=2), self._writer)

    @cached_property
    def _side_file(self) -> EngineRunner:
        url = self.url.set(database=f"{self.url.database}-surefoot")
        engine = make_engine(url, is_async=False, pool_size=4)
        event.listen(engine, "checkout", _skip_fsync)
        return self._lane(engine, FairSemaphore(1))

    async def prepare(self, lane: EngineRunner) -> Keyring:
        if self._keyring is None:
            settings = self.settings
            await lane.transact(_refuse_autocommit)
            await lane.transact(migrations.migrate, settings.auto_migrate)
            if self.on_sqlite:
                await self._side_file.transact(migrations.prepare_side_file)
            root = await lane.transact(load_root, settings.secret, settings.secret_previous)
            self._keyring = Keyring(root)
        return self._keyring

    def _lane(
        self, engine: Engine, writer: FairSemaphore | None, sessions: SessionFactory | None = None
    ) -> EngineRunner:
        idle_limit = self.settings.database_idle_timeout
        return EngineRunner(
            engine,
            self.clock,
            writer=writer,
            idle_limit=idle_limit,
            sessions=sessions,
            watchdog=self.watchdog,
        )


def _refuse_autocommit(connection: ManagedConnection) -> None:
    if not connection.on_sqlite and getattr(connection.connection, "autocommit", False):
        raise ConfigurationError(
            "The engine is in AUTOCOMMIT, so a write and its key could not commit together. "
            "Give Surefoot an engine with transactions."
        )


def _skip_fsync(connection: Any, record: Any, _proxy: Any) -> None:
    # A power cut may cost the last counts. Unlike OFF, NORMAL cannot corrupt the file.
    if not record.info.get("surefoot_relaxed"):
        connection.execute("PRAGMA synchronous = NORMAL")
        record.info["surefoot_relaxed"] = True
