"""One service's configuration and its runtimes. Nothing is read or opened until it is needed."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from sqlalchemy import URL, Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from surefoot.core.clock import Clock
from surefoot.core.errors import ConfigurationError, ErrorCode, Registry
from surefoot.core.keyring import Keyring
from surefoot.core.portal import Portal
from surefoot.core.settings import Settings, read_settings
from surefoot.core.telemetry import Telemetry
from surefoot.db import migrations
from surefoot.db.database import Database
from surefoot.db.factory import SessionFactory
from surefoot.db.pools import Pools
from surefoot.db.scope import add_listeners
from surefoot.db.secret import load_root
from surefoot.operations.catalog import Catalog
from surefoot.operations.runner import Runner
from surefoot.operations.starting import Runners
from surefoot.runtime import Runtime


class Service:
    def __init__(
        self,
        *,
        database: str | URL | Engine | AsyncEngine | None,
        errors: Iterable[ErrorCode],
        sessions: Callable[..., Any] | None,
        sync_sessions: Callable[..., Any] | None,
        commit_on_success: bool,
        settings: dict[str, Any],
    ) -> None:
        if isinstance(database, str):
            settings, database = {**settings, "database_url": database}, None
        self._given_database = database
        self._given_settings = settings
        self._own_errors = tuple(errors)
        # By whether they are async.
        self.sessions = {
            True: add_listeners(SessionFactory(sessions, is_async=True)),
            False: add_listeners(SessionFactory(sync_sessions, is_async=False)),
        }
        self._keyring: Keyring | None = None
        self._root: bytes | None = None
        self.commit_on_success = commit_on_success
        self.clock = Clock()
        self.portal = Portal()
        self.operations = Catalog(
            self.portal, Runners(self._runner, lambda: self.blocking_runtime().operations)
        )
        self._runtimes: dict[asyncio.AbstractEventLoop, tuple[Runtime, asyncio.Task[None]]] = {}

    @cached_property
    def settings(self) -> Settings:
        settings = read_settings(self._given_settings)
        settings.check_ttl(settings.idempotency_ttl, "APP_IDEMPOTENCY_TTL")
        return settings

    @cached_property
    def errors(self) -> Registry:
        return Registry(self._own_errors)

    @cached_property
    def database(self) -> Database:
        return Database(self._given_database, self.sessions, self.settings, self.clock)

    @cached_property
    def telemetry(self) -> Telemetry:
        return Telemetry()

    async def runtime(self) -> Runtime:
        """This event loop's runtime, started. A test client may bring a new loop per request."""
        loop = asyncio.get_running_loop()
        if loop not in self._runtimes:
            pools = Pools(self.database, blocking=loop is self.portal.loop)
            runtime = Runtime(pools, self.settings, self.clock, self.errors, self.telemetry)
            keeper = loop.create_task(self._keep(runtime), context=contextvars.Context())
            self._runtimes[loop] = (runtime, keeper)
        runtime = self._runtimes[loop][0]
        if not runtime.is_ready:
            await runtime.start(self._prepare, self._set_up_tables, self.operations)
        return runtime

    def blocking_runtime(self) -> Runtime:
        """The runtime of the private loop, for callers who have none."""
        running = self._runtimes.get(self.portal.running_loop())
        return running[0] if running and running[0].is_ready else self.portal.call(self.runtime())

    def current_runtime(self) -> Runtime | None:
        running = self._runtimes.get(asyncio.get_running_loop())
        return running[0] if running else None

    def runtimes(self) -> list[Runtime]:
        return [runtime for runtime, _ in list(self._runtimes.values()) if runtime.is_ready]

    async def stop_serving(self) -> None:
        """Finish or hand back this event loop's work, while the app's resources are still open."""
        if runtime := self.current_runtime():
            if runtime.is_ready:
                await runtime.operations.drain()
            await runtime.stop_working()

    async def aclose(self) -> None:
        if running := self._runtimes.get(asyncio.get_running_loop()):
            # A task that is cancelled before its first step never reaches its `finally`.
            await asyncio.sleep(0)
            running[1].cancel()
            await asyncio.wait([running[1]])

    def close(self) -> None:
        if self.portal.loop is not None:
            self.portal.call(self.aclose())
            self.portal.stop()

    async def _runner(self) -> Runner:
        return (await self.runtime()).operations

    async def _prepare(self, pools: Pools) -> Keyring:
        """Bring the database up to date, once for all event loops."""
        if self._keyring is None:
            self._keyring = Keyring(await self._set_up_tables(pools))
        return self._keyring

    async def _set_up_tables(self, pools: Pools) -> bytes:
        """Migrate, and return the root secret. It runs again if the app has dropped the tables.

        The root that this process uses is then stored again, so that all workers keep agreeing.
        """
        main, backend, settings = pools.main, self.database.backend, self.settings
        await main.transact(backend.check)
        await main.call(migrations.migrate, main, backend, settings.auto_migrate)
        root = await main.transact(load_root, settings.secret, settings.secret_previous, self._root)
        if self._root not in (None, root):
            raise ConfigurationError("The database has a new secret. Restart this worker.")
        self._root = root
        return root

    async def _keep(self, runtime: Runtime) -> None:
        """A loop cancels its tasks as it ends, so this also cleans up where no lifespan runs."""
        try:
            # A timer, as the loop then keeps this task alive when the app drops its Surefoot.
            while True:
                await asyncio.sleep(3600)
        finally:
            try:
                await runtime.close()
            finally:
                del self._runtimes[asyncio.get_running_loop()]
