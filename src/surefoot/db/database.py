"""The app's database: choosing its backend from the URL, and making an engine for each purpose."""

import asyncio
import os
import re
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any
from urllib.parse import unquote
from weakref import WeakSet

from sqlalchemy import URL, Dialect, Engine, make_url
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import AsyncEngine

from surefoot.core.clock import Clock
from surefoot.core.counters import CounterStore
from surefoot.core.errors import ConfigurationError
from surefoot.core.logs import logger
from surefoot.core.quantities import bare, has_stray_text
from surefoot.core.settings import Settings
from surefoot.db import engines
from surefoot.db.backend import Backend
from surefoot.db.factory import SessionFactory
from surefoot.db.postgresql.backend import Postgres
from surefoot.db.postgresql.counters import PostgresCounters
from surefoot.db.runner import EngineRunner
from surefoot.db.sqlite.backend import Sqlite
from surefoot.db.sqlite.connection import WriterQueue
from surefoot.db.sqlite.counters import SqliteCounters
from surefoot.db.tracking import track
from surefoot.db.watchdog import Watchdog

_BACKENDS: dict[str, Callable[[URL], Backend]] = {"postgresql": Postgres, "sqlite": Sqlite}
_COUNTERS: dict[str, Callable[[EngineRunner, Callable[[], EngineRunner], Clock], CounterStore]] = {
    "postgresql": lambda side, counting, _: PostgresCounters(counting(), side),
    "sqlite": lambda side, _, clock: SqliteCounters(side, clock),
}
_OWN_POOL_SIZE = 2
# A renewal that hangs for longer would let the worker's lease lapse.
_RENEWAL_TIMEOUT = 5.0
# The query is split off first, because it may hold an `@`. Only a `?` before `name=` starts it,
# because a password may hold an unescaped `?` or `/`.
_QUERY = re.compile(r"\?(?=\w+=|$)")
# The groups are the scheme with the user and password, the hosts, and the path.
_HOSTS = re.compile(r"(?s)([\w+]+://(?:[^:/]*(?::[^@]*)?@)?)([^/]*)(.*)")


class Database:
    """Makes each engine that a process needs, wrapped in an `EngineRunner`.

    `pools.py` keeps the runners. Those with a blocking driver go in `shared_runners`, as every
    thread and event loop can use them. Each event loop has async ones of its own.
    """

    def __init__(
        self,
        given: URL | Engine | AsyncEngine | None,
        factories: Mapping[bool, SessionFactory],
        settings: Settings,
        clock: Clock,
    ) -> None:
        """`given` is what the app passed as its database. `factories` is keyed by `is_async`."""
        given = given.sync_engine if isinstance(given, AsyncEngine) else given
        written = (given.url if isinstance(given, Engine) else given) or settings.database_url
        if not written:
            raise ConfigurationError("APP_DATABASE_URL is not set; set it, or name a database.")
        self.backend = open_backend(written)
        self.factories = factories
        self.idle_limit_ms = int(settings.database_idle_timeout * 1000)
        self.shared_runners: dict[str, EngineRunner] = {}
        # The dialect object of each of the service's engines. It identifies an engine's
        # connections, because copies of an engine share it.
        self.dialects: WeakSet[Dialect] = WeakSet()
        self._settings = settings
        self._clock = clock
        # The app's own engines, by whether they are async.
        self._given: dict[bool, Engine] = {}
        if isinstance(given, Engine):
            is_async = given.dialect.is_async
            other = factories[not is_async].engine
            self._given = {is_async: given} | ({not is_async: other} if other else {})
        for engine in self._given.values():
            engines.refuse_shared_connections(engine)
            self.backend.adopt(engine)
            self._track(engine)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=_fork_hook(self, EngineRunner.before_fork),
                after_in_child=_fork_hook(self, EngineRunner.after_fork),
            )

    @property
    def sync_runner(self) -> EngineRunner:
        """The runner of blocking sessions."""
        if "requests" not in self.shared_runners:
            self.shared_runners.setdefault("requests", self.make_for_requests(is_async=False))
        return self.shared_runners["requests"]

    @property
    def prefers_async(self) -> bool:
        """Whether the library's own statements use an async driver, given an event loop."""
        return True in self._given or (self.backend.prefers_async and not self._given)

    def given_engine(self, is_async: bool) -> Engine | None:
        """The app's own engine, if it passed one of this kind."""
        return self._given.get(is_async)

    def check_session_kind(self, is_async: bool) -> None:
        """Refuse a kind of session, async or blocking, that would bypass the app's engine set-up.

        If the app passed an engine of only the other kind, this session must connect from the URL
        alone, and would miss a role, a `search_path` or a listener that the app relies on.
        """
        if self._given and is_async not in self._given and (difference := self._missing_from_url):
            kind, name = ("An async", "session") if is_async else ("A blocking", "sync_session")
            raise ConfigurationError(
                f"{kind} session cannot use the engine that Surefoot was given, and a connection "
                f"made from that engine's URL would lack {difference}. Pass {name}_factory=, a "
                "sessionmaker that is bound to an engine of the session's kind."
            )

    def make_for_requests(self, is_async: bool) -> EngineRunner:
        """Make the runner for handlers' sessions, on the app's own engine if it passed one."""
        given, set_by_app = self.given_engine(is_async), self._settings.model_fields_set
        engine = given or self._make_engine(is_async, self._settings.database_pool_size)
        # An engine of the app's gets no time-out that the app did not set.
        return self._runner(
            engine,
            covers_app=not given or "database_timeout" in set_by_app,
            limits_idling=not self._given or "database_idle_timeout" in set_by_app,
            acquire_timeout=engines.timeout_of(engine),
        )

    def make_for_operations(self, is_async: bool) -> EngineRunner:
        """Make the runner for operations' sessions, which has a pool of its own.

        It has no time-outs, because an operation may idle or run a long statement. If its worker
        dies, another worker ends the transaction.
        """
        size = self._settings.operations_concurrency
        if (given := self.given_engine(is_async)) is None:
            engine = self._make_engine(is_async, size)
        else:
            engine, size = engines.with_own_pool(given), min(size, engines.capacity_of(given))
            # A copied engine shares the original's listeners, unless the original came from
            # `execution_options()`.
            if engine.dispatch is not given.dispatch:
                self._track(engine)
        return self._runner(engine, capacity=size)

    def make_own(self, is_async: bool, pool_size: int = _OWN_POOL_SIZE) -> EngineRunner:
        """Make a runner for the library's single statements."""
        given = self.given_engine(is_async)
        engine = self.backend.make_own_engine(given, is_async=is_async, pool_size=pool_size)
        capacity = engines.capacity_of(engine)
        if given is not None and engine.dialect is given.dialect:
            # A copy of the app's engine has a pool as large as the app's, so use only a part of it.
            capacity = min(capacity, pool_size)
        return self._runner(engine, capacity=capacity, is_private=True)

    def make_side(self, *, for_claims: bool) -> EngineRunner | None:
        """Make a runner for SQLite's side file. Returns None on PostgreSQL."""
        if (engine := self.backend.make_side_engine(for_claims=for_claims)) is None:
            return None
        writer = None if for_claims else WriterQueue()
        return self._runner(engine, writer=writer, is_private=for_claims)

    def make_for_worker(self) -> EngineRunner:
        """Make the runner with which a worker's thread renews its row and holds its lock."""
        runner = self.make_side(for_claims=True) or self.make_own(self.prefers_async, pool_size=1)
        runner.watchdog = Watchdog(min(self._settings.database_timeout, _RENEWAL_TIMEOUT))
        return runner

    def make_counters(
        self, side: EngineRunner, counting: Callable[[], EngineRunner]
    ) -> CounterStore:
        """Make the store for rate-limit counters that lives in this database."""
        return _COUNTERS[self.backend.name](side, counting, self._clock)

    def log_budget(self) -> None:
        """Log how many connections this worker may open, so that the server can be sized for it."""
        settings = self._settings
        given = [self.given_engine(is_async) for is_async in (True, False)]
        sessions = [engines.capacity_of(e) if e else settings.database_pool_size for e in given]
        counting = int(settings.rate_limit_enabled and not settings.rate_limit_store)
        parts = [*sessions, settings.operations_concurrency, _OWN_POOL_SIZE + 1, counting]
        # Only PostgreSQL limits the number of connections.
        if self.backend.writer is None:
            logger.info(
                "This worker may open %d database connections: %d for async sessions, %d for "
                "blocking ones, %d for operations, %d for keys and its lease, and %d for counting.",
                sum(parts),
                *parts,
            )

    @cached_property
    def _missing_from_url(self) -> str | None:
        """Name a setting of the app's only engine that a connection from its URL would lack."""
        [(is_async, given)] = self._given.items()
        if (listener := engines.find_customisation(given)) or self.backend.writer is not None:
            return listener

        async def describe(runner: EngineRunner) -> dict[str, str]:
            try:
                return await runner.transact(self.backend.describe_session)
            finally:
                await runner.dispose()

        # An engine does not reveal its `connect_args`, so open a connection of each kind and
        # compare the server's settings. This runs on a new thread, because the caller may be on an
        # event loop.
        with ThreadPoolExecutor(1) as thread:
            theirs, ours = (
                thread.submit(asyncio.run, describe(self.make_own(kind, 1))).result()
                for kind in (is_async, not is_async)
            )
        return next((f"its {name}" for name in theirs if theirs[name] != ours.get(name)), None)

    def _make_engine(self, is_async: bool, size: int) -> Engine:
        is_plain = bool(self._given)
        engine = self.backend.make_engine(is_async=is_async, pool_size=size, is_plain=is_plain)
        self._track(engine)
        return engine

    def _track(self, engine: Engine) -> None:
        self.dialects.add(engine.dialect)
        track(engine, self.backend.connection_class)

    def _runner(self, engine: Engine, *, covers_app: bool = False, **options: Any) -> EngineRunner:
        watchdog = Watchdog(self._settings.database_timeout, covers_app=covers_app)
        options = {"capacity": engines.capacity_of(engine), "writer": self.backend.writer} | options
        return EngineRunner(engine, self.backend.connection_class, self._clock, watchdog, **options)


def open_backend(written: str | URL) -> Backend:
    """Return the backend for a database URL. It does not connect yet."""
    try:
        url = _parse_url(bare(written)) if isinstance(written, str) else written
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


def _parse_url(written: str) -> URL:
    """Parse a database URL in libpq's forms as well as SQLAlchemy's.

    The result's `host` is left as written, so it may hold ports and a list of several hosts.
    """
    if has_stray_text(written):
        raise ConfigurationError("APP_DATABASE_URL has a comment or a line break in it.")
    address, query = [*_QUERY.split(written, 1), ""][:2]
    if (parts := _HOSTS.fullmatch(address)) is None or "?" in parts[2] + parts[3]:
        raise ValueError("not a URL")
    # SQLAlchemy 2.0 would leave the database's name quoted.
    url = make_url(parts[1]).set(host=parts[2] or None, database=unquote(parts[3][1:]) or None)
    for option in filter(None, query.split("&")):
        name, value = option.split("=", 1)
        # libpq reads `+` literally, while SQLAlchemy writes a space as `+`. So it is a space if the
        # URL names a SQLAlchemy driver, and in `options`, whose value is full of spaces.
        if "+" in url.drivername or name == "options":
            value = value.replace("+", " ")
        url = url.update_query_pairs([(name, unquote(value))] if value else [], append=True)
    return url


def _fork_hook(database: Database, method: Callable[[EngineRunner], None]) -> Callable[[], None]:
    """Make a hook that calls `method` on each shared runner.

    Fork hooks cannot be unregistered, so the hook holds the database only weakly.
    """
    reference = weakref.ref(database)

    def call() -> None:
        for runner in list(alive.shared_runners.values()) if (alive := reference()) else ():
            method(runner)

    return call
