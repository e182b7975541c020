"""`Runtime`, the parts of a service that belong to one event loop."""

import asyncio
import contextvars
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from surefoot.core.clock import Clock
from surefoot.core.errors import Registry
from surefoot.core.keyring import Keyring
from surefoot.core.logs import logger
from surefoot.core.settings import Settings
from surefoot.core.telemetry import Telemetry
from surefoot.db.pools import Pools
from surefoot.db.workers import Worker
from surefoot.idempotency.codec import ResultCodec
from surefoot.idempotency.object_store import ObjectStore
from surefoot.idempotency.operators import keep_reporting
from surefoot.idempotency.store import KeyStore
from surefoot.operations.catalog import Catalog
from surefoot.operations.runner import Runner
from surefoot.operations.store import OperationStore
from surefoot.ratelimit.assembly import make_limiter
from surefoot.ratelimit.storage import has_room_to_store

_LONGEST_REAP_INTERVAL = 60.0
_LONGEST_CLEAN_UP = 10.0


class Runtime:
    """One event loop's connection pools, key store, rate limiter and operation runner.

    It also owns their background tasks, such as the reaper, which deletes expired rows.
    """

    # `start` sets these two, because they need the secret that is stored in the database.
    keyring: Keyring
    operations: Runner

    def __init__(
        self, pools: Pools, settings: Settings, clock: Clock, errors: Registry, telemetry: Telemetry
    ) -> None:
        self.pools = pools
        self.settings = settings
        self.clock = clock
        self.errors = errors
        self.telemetry = telemetry
        self.is_ready = False
        url = settings.object_store
        objects = ObjectStore(url, clock, telemetry) if url else None
        self.limiter = make_limiter(settings, pools, clock, telemetry)
        has_room = partial(has_room_to_store, self.limiter, settings.idempotency_storage_limit)
        codec = ResultCodec(objects, has_room)
        database, lease = pools.database, settings.idempotency_lease
        self.worker = Worker(database.backend, pools.claims, database.make_for_worker, lease)
        self.keys = KeyStore(pools, self.worker, codec, clock, telemetry, settings.idempotency_wait)
        # Each function deletes one small batch of expired data, and returns how much it deleted.
        self.reapers: list[Callable[[], Awaitable[int]]] = [
            self.keys.reap_claims,
            self.keys.reap_records,
            self.worker.reap,
            self.limiter.reap,
            *([objects.reap] if objects else []),
        ]
        self._upkeep_tasks: set[asyncio.Task[None]] = set()
        self._work_tasks: set[asyncio.Task[None]] = set()
        self._starting = asyncio.Lock()

    async def start(
        self,
        prepare: Callable[[Pools], Awaitable[Keyring]],
        set_up_tables: Callable[[Pools], Awaitable[object]],
        catalog: Catalog,
    ) -> None:
        """Prepare the database and start the background tasks. Later calls do nothing."""
        async with self._starting:
            if not self.is_ready:
                self.keyring = await prepare(self.pools)
                self.keys.set_up_tables = partial(set_up_tables, self.pools)
                self.operations = self._make_runner(catalog)
                if self.settings.rate_limit_enabled:
                    await self.limiter.start()
                self.spawn(self._keep_reaping())
                self.spawn(keep_reporting(self.keys))
                self.spawn(self.pools.keep_watching())
                self.reapers.append(self.operations.store.reap)
                self.is_ready = True

    def spawn(
        self, coroutine: Coroutine[Any, Any, None], *, is_work: bool = False
    ) -> asyncio.Task[None]:
        """Start a task that is cancelled when the runtime closes. It has no request's context.

        `is_work` marks the tasks that run operations. They are cancelled first, because while they
        clean up they rely on the upkeep task that notices when the database stops answering.
        """
        tasks = self._work_tasks if is_work else self._upkeep_tasks
        task = asyncio.create_task(coroutine, context=contextvars.Context())
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    async def stop_working(self) -> None:
        """Cancel the tasks that run operations, and leave the upkeep tasks running."""
        await _cancel(self._work_tasks)

    async def close(self) -> None:
        await self.stop_working()
        await _cancel(self._upkeep_tasks)
        # A store that hangs must not hold up the shutdown.
        with suppress(Exception):
            async with asyncio.timeout(3):
                await self.keys.close()
                if self.is_ready:
                    await self.operations.store.close()
                await self.limiter.close()
                await self.worker.close()
                await self.pools.close()

    def _make_runner(self, catalog: Catalog) -> Runner:
        store = OperationStore(
            self.pools,
            self.worker,
            self.keyring,
            self.errors,
            self.telemetry,
            self.clock,
            catalog.hooks,
        )
        return Runner(store, catalog.known, self.settings, partial(self.spawn, is_work=True))

    async def _keep_reaping(self) -> None:
        interval = min(_LONGEST_REAP_INTERVAL, max(self.settings.idempotency_ttl, 1))
        while True:
            # Workers that started together should not all reap together.
            await asyncio.sleep(interval * random.uniform(0.5, 1))
            for reap in self.reapers:
                try:
                    while await self.keys.with_tables(reap):
                        await asyncio.sleep(0.02)
                except Exception as error:
                    logger.warning("The reaper failed (%s); it will try again.", repr(error)[:200])


async def _cancel(tasks: set[asyncio.Task[None]]) -> None:
    """Cancel the tasks and wait for them to end. Each leaves the set as it ends."""
    deadline = time.monotonic() + _LONGEST_CLEAN_UP
    while tasks and time.monotonic() < deadline:
        for task in tasks:
            # Do not cancel a task twice, which would interrupt its clean-up. But keep checking:
            # a task whose `asyncio.timeout` has just fired also counts as cancelling, and goes on.
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks, timeout=0.01)
