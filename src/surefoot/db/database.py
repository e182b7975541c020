"""The app's database: its engines, and what must be in place before the first request."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from sqlalchemy import URL, Engine
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import AsyncEngine

from surefoot.core.clock import Clock
from surefoot.core.counters import CounterStore
from surefoot.core.errors import ConfigurationError
from surefoot.core.logs import logger
from surefoot.core.quantities import bare
from surefoot.core.semaphore import FairSemaphore
from surefoot.core.settings import Settings
from surefoot.db import engines
from surefoot.db.backend import Backend
from surefoot.db.connection import add_listeners
from surefoot.db.postgresql.backend import Postgres
from surefoot.db.postgresql.counters import PostgresCounters
from surefoot.db.runner import EngineRunner
from surefoot.db.sqlite.backend import Sqlite
from surefoot.db.sqlite.counters import SqliteCounters
from surefoot.db.urls import parse_url
from surefoot.db.watchdog import Watchdog

_BACKENDS: dict[str, Callable[[URL], Backend]] = {"postgresql": Postgres, "sqlite": Sqlite}
_COUNTERS: dict[str, Callable[[EngineRunner, Callable[[], EngineRunner], Clock], CounterStore]] = {
    "postgresql": lambda side, counting, _: PostgresCounters(counting(), side),
    "sqlite": lambda side, _, clock: SqliteCounters(side, clock),
}
_OWN_POOL_SIZE = 3


class Database:
    """Makes the runners of one process. Blocking ones are shared by its threads and loops."""

    def __init__(
        self, given: URL | Engine | AsyncEngine | None, settings: Settings, clock: Clock
    ) -> None:
        given = given.sync_engine if isinstance(given, AsyncEngine) else given
        self._given = given if isinstance(given, Engine) else None
        written = (given.url if isinstance(given, Engine) else given) or settings.database_url
        if not written:
            raise ConfigurationError("APP_DATABASE_URL is not set; set it, or name a database.")
        self.backend = open_backend(written)
        self.idle_limit = int(settings.database_idle_timeout * 1000)
        self.shared_runners: dict[str, EngineRunner] = {}
        self._settings = settings
        self._clock = clock
        if self._given is not None:
            engines.refuse_shared_connections(self._given)
            self.backend.adopt(self._given)
            add_listeners(self._given)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=_for_each(self, EngineRunner.before_fork),
                after_in_child=_for_each(self, EngineRunner.after_fork),
            )

    @property
    def sync_runner(self) -> EngineRunner:
        """The runner of blocking sessions."""
        if "requests" not in self.shared_runners:
            self.shared_runners.setdefault("requests", self.make_for_requests(is_async=False))
        return self.shared_runners["requests"]

    def given_engine(self, is_async: bool) -> Engine | None:
        """The app's own engine, if it passed one of this kind."""
        given = self._given
        return given if given is not None and given.dialect.is_async == is_async else None

    def make_for_requests(self, is_async: bool) -> EngineRunner:
        if (engine := self.given_engine(is_async)) is None:
            size = self._settings.database_pool_size
            engine = self.backend.make_engine(is_async=is_async, pool_size=size)
            add_listeners(engine)
        # An engine of the app's gets no time-out that the app did not set.
        stated = self._settings.model_fields_set
        is_ours = engine is not self._given
        return self._runner(
            engine,
            covers_app=is_ours or "database_timeout" in stated,
            acquire_timeout=engines.timeout_of(engine),
            idle_limit=self.idle_limit if is_ours or "database_idle_timeout" in stated else 0,
            lock_idle_limit=self.idle_limit,
        )

    def make_for_operations(self, is_async: bool) -> EngineRunner:
        """An operation may idle, or run a long statement. Its lease is what bounds its locks."""
        size = self._settings.operations_concurrency
        if (given := self.given_engine(is_async)) is None:
            engine = self.backend.make_engine(is_async=is_async, pool_size=size)
        else:
            engine, size = engines.with_own_pool(given), min(size, engines.capacity_of(given))
        # A copy shares its original's listeners.
        if given is None or engine.dispatch is not given.dispatch:
            add_listeners(engine)
        return self._runner(engine, capacity=size)

    def make_own(self, is_async: bool, pool_size: int = _OWN_POOL_SIZE) -> EngineRunner:
        given = self.given_engine(is_async)
        engine = self.backend.make_own_engine(given, is_async=is_async, pool_size=pool_size)
        # A pool that is modelled on the app's would open as many connections as the app's does.
        is_modelled = given is not None and engine.dialect is given.dialect
        capacity = pool_size if is_modelled else engines.capacity_of(engine)
        return self._runner(engine, capacity=capacity)

    def make_side(self) -> EngineRunner | None:
        engine = self.backend.make_side_engine()
        return self._runner(engine, writer=FairSemaphore(1)) if engine else None

    def make_counters(
        self, side: EngineRunner, counting: Callable[[], EngineRunner]
    ) -> CounterStore:
        return _COUNTERS[self.backend.name](side, counting, self._clock)

    def log_budget(self) -> None:
        """Say how many connections a worker may open, which its server must have room for."""
        settings = self._settings
        given = [self.given_engine(is_async) for is_async in (True, False)]
        sessions = [engines.capacity_of(e) if e else settings.database_pool_size for e in given]
        counting = int(settings.rate_limit_enabled and not settings.rate_limit_store)
        parts = [*sessions, settings.operations_concurrency, _OWN_POOL_SIZE, counting]
        # A database with one writer is a file, which has no such limit.
        if self.backend.writer is None:
            logger.info(
                "This worker may open %d database connections: %d for async sessions, %d for "
                "blocking ones, %d for operations, %d for keys and leases, and %d for counting.",
                sum(parts),
                *parts,
            )

    def _runner(self, engine: Engine, *, covers_app: bool = False, **options: Any) -> EngineRunner:
        watchdog = Watchdog(self._settings.database_timeout, covers_app=covers_app)
        options = {"capacity": engines.capacity_of(engine), "writer": self.backend.writer} | options
        return EngineRunner(engine, self.backend.connection_class, self._clock, watchdog, **options)


def open_backend(written: str | URL) -> Backend:
    try:
        url = parse_url(bare(written)) if isinstance(written, str) else written
    except (ArgumentError, ValueError):
        raise ConfigurationError(
            "APP_DATABASE_URL is not a URL; write postgresql://user@host/name or sqlite:///app.db."
        ) from None
    name, plus, driver = url.drivername.lower().partition("+")
    name = "postgresql" if name == "postgres" else name
    if name not in _BACKENDS:
        raise ConfigurationError(
            f"APP_DATABASE_URL: Surefoot works with PostgreSQL and SQLite, not with {name}."
        )
    return _BACKENDS[name](url.set(drivername=name + plus + driver))


def _for_each(database: Database, method: Callable[[EngineRunner], None]) -> Callable[[], None]:
    reference = weakref.ref(database)

    def call() -> None:
        for runner in list(alive.shared_runners.values()) if (alive := reference()) else ():
            method(runner)

    return call
