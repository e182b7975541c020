"""What a service keeps per event loop: connections, queues and background upkeep."""

import asyncio
import contextvars
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import cached_property
from typing import Any

from surefoot.core.errors import Registry
from surefoot.core.keyring import Keyring
from surefoot.core.logs import logger
from surefoot.core.telemetry import Telemetry
from surefoot.db.database import Database
from surefoot.db.engines import with_own_pool
from surefoot.db.leases import Leases
from surefoot.db.lobby import Lobby
from surefoot.db.runner import EngineRunner
from surefoot.db.watchdog import keep_ending_abandoned
from surefoot.idempotency import records
from surefoot.idempotency.codec import ResultCodec
from surefoot.idempotency.inflight import InFlightKeys
from surefoot.idempotency.lookups import Lookups
from surefoot.idempotency.objects import ObjectStore
from surefoot.ratelimit.counters import make_counters
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.meter import Meter

_LONGEST_REAP_INTERVAL = 60.0
_LONGEST_CLEAN_UP = 10.0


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
        # The apps that it has had a request or a start-up from.
        self.serves: set[object] = set()
        # The library's own work goes through the app's engine where there is one. Otherwise
        # asyncpg is the faster way to PostgreSQL, and one thread the faster way to SQLite.
        use_async = not blocking and (
            database.given_engine(is_async=True) is not None
            or not (database.on_sqlite or database.given_engine(is_async=False))
        )
        self.lane = self.session_lane(use_async)
        self.side_lane = database.make_side_lane(self.lane)
        self.lobby = Lobby(self.lane.writer) if self.lane.writer else None
        self.twins = InFlightKeys()
        self.lookups = Lookups(database.sqlite_reader if database.on_sqlite else self.side_lane)
        self.leases = Leases(self.side_lane, settings.idempotency_lease)
        objects = settings.object_store
        self.vault = ResultCodec(ObjectStore(objects, self.clock, telemetry) if objects else None)
        self.limiter = Limiter(
            Meter(make_counters(settings.rate_limit_store, self.side_lane), telemetry),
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
        self._work: set[asyncio.Task[None]] = set()
        self._operation_lanes: dict[bool, EngineRunner] = {}
        self._starting = asyncio.Lock()

    @cached_property
    def async_lane(self) -> EngineRunner:
        return self.database.make_lane(is_async=True)

    def session_lane(self, is_async: bool) -> EngineRunner:
        return self.async_lane if is_async else self.database.sync_lane

    def operation_lane(self, is_async: bool) -> EngineRunner:
        """Operations hold connections for long, so they take none from the pool of requests."""
        if is_async not in self._operation_lanes:
            self._operation_lanes[is_async] = _twin(self.session_lane(is_async))
        return self._operation_lanes[is_async]

    @cached_property
    def queue_lane(self) -> EngineRunner:
        """For single statements on the operations table, which must not wait behind their work."""
        return _twin(self.lane) if self.database.on_sqlite else self.side_lane

    async def start(self) -> None:
        async with self._starting:
            if not self.is_ready:
                self.keyring = await self.database.prepare(self.lane)
                if self.settings.rate_limit_enabled:
                    await self.limiter.meter.start()
                self.spawn(self.leases.keep_renewing())
                self.spawn(self._keep_reaping())
                if self.database.watchdog is not None:
                    self.spawn(self.database.watchdog.keep_watching())
                    self.spawn(keep_ending_abandoned(self.side_lane))
                self.is_ready = True

    def spawn(self, coroutine: Coroutine[Any, Any, None], *, is_work: bool = False) -> None:
        """Run something until the runtime closes, outside any request's context.

        Work stops before upkeep, as it needs its leases renewed to the last.
        """
        tasks = self._work if is_work else self._tasks
        task = asyncio.create_task(coroutine, context=contextvars.Context())
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    async def stop_working(self) -> None:
        await _cancel(self._work)

    async def reap_keys(self) -> int:
        names = await self.lane.transact(records.reap)
        if self.vault.objects is not None:
            await self.vault.objects.delete([name for name in names if name])
        return len(names)

    async def close(self) -> None:
        await self.stop_working()
        await _cancel(self._tasks)
        opened = [vars(self).get(name) for name in ("side_lane", "queue_lane", "async_lane")]
        lanes = {
            *opened,
            self.lookups.lane,
            *self._operation_lanes.values(),
            vars(self.database).get("sync_lane"),
        }
        # A store that hangs must not hold up the shutdown.
        with suppress(Exception):
            async with asyncio.timeout(3):
                await self.limiter.meter.close()
                for lane in filter(None, lanes):
                    given = self.database.given_engine(lane.is_async)
                    await lane.close(dispose=lane.engine is not given)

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


async def _cancel(tasks: set[asyncio.Task[None]]) -> None:
    deadline = time.monotonic() + _LONGEST_CLEAN_UP
    while tasks and time.monotonic() < deadline:
        for task in tasks:
            # A second cancellation would cut short the clean-up that the first began. A time-out
            # that has just fired looks like a first, and is then withdrawn: hence the rounds.
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks, timeout=0.01)


def _twin(lane: EngineRunner) -> EngineRunner:
    engine = with_own_pool(lane.engine)
    if options := lane.engine.get_execution_options():
        engine = engine.execution_options(**options)
    # An operation may idle, or run a long statement. Its lease is what bounds its locks.
    return EngineRunner(
        engine, lane.clock, writer=lane.writer, idle_limit=0, sessions=lane.sessions
    )
