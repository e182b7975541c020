"""What a service keeps per event loop: connections, queues and background upkeep."""

import asyncio
import contextvars
import random
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import cached_property
from typing import Any

from surefoot.errors import Registry
from surefoot.idempotency.twins import Twins
from surefoot.idempotency.vault import Vault
from surefoot.keyring import Keyring
from surefoot.logs import logger
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.meter import Meter
from surefoot.storage import records
from surefoot.storage.counters import DatabaseCounters, RedisCounters
from surefoot.storage.database import Database
from surefoot.storage.lane import Lane
from surefoot.storage.leases import Leases
from surefoot.storage.objects import ObjectStore
from surefoot.telemetry import Telemetry

_LONGEST_REAP_INTERVAL = 60.0


class Runtime:
    keyring: Keyring

    def __init__(
        self, database: Database, errors: Registry, telemetry: Telemetry, *, blocking: bool
    ) -> None:
        """`blocking` marks the private loop that serves callers who have none."""
        self.database, self.errors, self.telemetry = database, errors, telemetry
        self.settings = settings = database.settings
        self.clock = database.clock
        self.is_ready = False
        # The library's own work goes through the app's engine where there is one. Otherwise
        # asyncpg is the faster way to PostgreSQL, and one thread the faster way to SQLite.
        use_async = not blocking and (
            database.given_engine(is_async=True) is not None
            or not (database.on_sqlite or database.given_engine(is_async=False))
        )
        self.lane = self.session_lane(use_async)
        self.side_lane = database.make_side_lane(self.lane)
        self.twins = Twins()
        self.leases = Leases(self.side_lane, settings.idempotency_lease)
        objects = settings.object_store
        self.vault = Vault(ObjectStore(objects, self.clock, telemetry) if objects else None)
        redis = settings.rate_limit_store
        self.limiter = Limiter(
            Meter(RedisCounters(redis) if redis else DatabaseCounters(self.side_lane), telemetry),
            settings.rate_limit_algorithm,
            self.clock,
            telemetry,
            refuse_in_outage=settings.rate_limit_on_outage == "refuse",
        )
        # Each deletes one small batch and says how many; the reaper calls it until none is left.
        self.reapers: list[Callable[[], Awaitable[int]]] = [
            self.reap_keys,
            self.leases.reap,
            self.limiter.meter.store.reap,
            *([self.vault.objects.reap] if self.vault.objects else []),
        ]
        self._tasks: set[asyncio.Task[None]] = set()
        self._starting = asyncio.Lock()

    @cached_property
    def async_lane(self) -> Lane:
        return self.database.make_lane(is_async=True)

    def session_lane(self, is_async: bool) -> Lane:
        return self.async_lane if is_async else self.database.sync_lane

    async def start(self) -> None:
        async with self._starting:
            if not self.is_ready:
                self.keyring = await self.database.prepare(self.lane)
                self.spawn(self.leases.keep_renewing())
                self.spawn(self._keep_reaping())
                self.is_ready = True

    def spawn(self, upkeep: Coroutine[Any, Any, None]) -> None:
        """Run something until the runtime closes, outside any request's context."""
        task = asyncio.create_task(upkeep, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def reap_keys(self) -> int:
        names = await self.lane.transact(records.reap)
        if self.vault.objects is not None:
            await self.vault.objects.delete([name for name in names if name])
        return len(names)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        lanes = [self.side_lane, vars(self).get("async_lane"), vars(self.database).get("sync_lane")]
        # A store that hangs must not hold up the shutdown.
        with suppress(Exception):
            async with asyncio.timeout(3):
                for lane in lanes:
                    if lane and lane.engine is not self.database.given_engine(lane.is_async):
                        await lane.close()
                await self.limiter.meter.close()

    async def _keep_reaping(self) -> None:
        interval = min(_LONGEST_REAP_INTERVAL, max(self.settings.idempotency_ttl, 1))
        while True:
            # Workers that started together should not all reap together.
            await asyncio.sleep(interval * random.uniform(0.5, 1))
            for reap in self.reapers:
                try:
                    while await reap():
                        await asyncio.sleep(0.02)
                except Exception as error:
                    logger.warning("The reaper failed (%s); it will try again.", repr(error)[:200])
