"""`Service`, the state behind a `Surefoot` that all threads and event loops share."""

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
    """A service's settings, database and registered operations, and a `Runtime` per event loop.

    Blocking code has no event loop, so it uses the runtime of a private loop that `portal` runs.
    No setting is read and no connection is opened until it is needed.
    """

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
        # The factory of async sessions is under True, and that of blocking sessions under False.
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
        # Each event loop's runtime, and the task that closes that runtime when it is cancelled.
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
        """Return the running event loop's runtime, making and starting it on first use.

        A server has one loop, but a test client may make a new loop for each request.
        """
        loop = asyncio.get_running_loop()
        if loop not in self._runtimes:
            pools = Pools(self.database, blocking=loop is self.portal.loop)
            runtime = Runtime(pools, self.settings, self.clock, self.errors, self.telemetry)
            closer = loop.create_task(
                self._close_when_cancelled(runtime), context=contextvars.Context()
            )
            self._runtimes[loop] = (runtime, closer)
        runtime = self._runtimes[loop][0]
        if not runtime.is_ready:
            await runtime.start(self._prepare, self._set_up_tables, self.operations)
        return runtime

    def blocking_runtime(self) -> Runtime:
        """Return the private event loop's runtime, for blocking code."""
        running = self._runtimes.get(self.portal.running_loop())
        return running[0] if running and running[0].is_ready else self.portal.call(self.runtime())

    def current_runtime(self) -> Runtime | None:
        """Return the running event loop's runtime, if it has one. It may not have started yet."""
        running = self._runtimes.get(asyncio.get_running_loop())
        return running[0] if running else None

    def runtimes(self) -> list[Runtime]:
        """Return the started runtimes of all event loops."""
        return [runtime for runtime, _ in list(self._runtimes.values()) if runtime.is_ready]

    async def stop_serving(self) -> None:
        """Let this event loop's operations finish, or release them for another worker to run.

        Call it before the app's lifespan ends, because operations may use the app's resources.
        """
        if runtime := self.current_runtime():
            if runtime.is_ready:
                await runtime.operations.drain()
            await runtime.stop_working()

    async def aclose(self) -> None:
        """Close the running event loop's runtime."""
        if running := self._runtimes.get(asyncio.get_running_loop()):
            _, closer = running
            # Let the task start: one that is cancelled before then never reaches its `finally`.
            await asyncio.sleep(0)
            closer.cancel()
            await asyncio.wait([closer])

    def close(self) -> None:
        """Close the private event loop's runtime, and stop that loop."""
        if self.portal.loop is not None:
            self.portal.call(self.aclose())
            self.portal.stop()

    async def _runner(self) -> Runner:
        return (await self.runtime()).operations

    async def _prepare(self, pools: Pools) -> Keyring:
        """Set up the tables and derive the keyring, unless another event loop has done so."""
        if self._keyring is None:
            self._keyring = Keyring(await self._set_up_tables(pools))
        return self._keyring

    async def _set_up_tables(self, pools: Pools) -> bytes:
        """Migrate Surefoot's tables, and return the root secret from which all keys are derived.

        This runs again if the app drops the tables. It then stores the secret that this process
        already uses, so that all workers keep the same secret.
        """
        main, backend, settings = pools.main, self.database.backend, self.settings
        await main.transact(backend.check)
        await main.call(migrations.migrate, main, backend, settings.auto_migrate)
        root = await main.transact(load_root, settings.secret, settings.secret_previous, self._root)
        if self._root not in (None, root):
            raise ConfigurationError("The database has a new secret. Restart this worker.")
        self._root = root
        return root

    async def _close_when_cancelled(self, runtime: Runtime) -> None:
        """Wait to be cancelled, and then close the runtime.

        An event loop cancels its tasks as it ends, so this also cleans up where no lifespan runs.
        """
        try:
            # The loop holds on to a sleeping task through its timer. A task that waited on a future
            # would be garbage-collected if the app dropped its `Surefoot`.
            while True:
                await asyncio.sleep(3600)
        finally:
            try:
                await runtime.close()
            finally:
                del self._runtimes[asyncio.get_running_loop()]
