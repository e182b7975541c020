"""Finding work: operations that are due, and operations whose worker has died.

The table is polled. A notification would not cross PgBouncer or reach another SQLite process,
and the poll is one look at an index that holds only what waits.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from surefoot.core.errors import ApiError
from surefoot.core.logs import logger
from surefoot.operations import table as operations
from surefoot.operations.calls import in_thread, raise_if_cancelling
from surefoot.operations.definitions import Operation
from surefoot.operations.job import MOST_ATTEMPTS, Job
from surefoot.operations.sealing import Seal
from surefoot.operations.table import Lapsed

if TYPE_CHECKING:
    from surefoot.runtime import Runtime

_POLL_INTERVAL = 0.05
# Operations tried this often run one at a time, so that one which kills its process does not
# use up the attempts of its neighbours.
_SUSPECT = 2

Send = Callable[..., None]


class Runner:
    def __init__(self, runtime: "Runtime", known: Mapping[str, Operation]) -> None:
        self._runtime, self._known = runtime, known
        # The attempts that each had when it was picked.
        self._running: dict[str, int] = {}
        self._slot_freed = asyncio.Event()

    async def keep_running(self) -> None:
        await _repeat(self._start_due, self._pause)

    async def keep_offering(self, send: Send) -> None:
        """Hand ids to a broker, instead of running them here."""
        await _repeat(lambda: self._offer_due(send), self._pause)

    async def keep_rescuing(self) -> None:
        interval = min(self._runtime.settings.idempotency_lease / 4, 5)
        await _repeat(self._rescue, lambda: asyncio.sleep(interval))

    async def _pause(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_INTERVAL):
                await self._slot_freed.wait()
        self._slot_freed.clear()

    async def _start_due(self) -> None:
        runtime, running = self._runtime, self._running
        slots = runtime.settings.operations_concurrency
        if len(running) >= slots:
            return
        # Those that are being claimed still show as due, hence more than the free slots.
        for id, attempts in (await self._due(slots)).items():
            if id not in running and len(running) < slots and attempts <= self._most_attempts():
                running[id] = attempts
                runtime.spawn(self._run(id), is_work=True)

    async def _run(self, id: str) -> None:
        try:
            await Job(self._runtime, self._known, id).run()
        except Exception as error:
            logger.warning("An operation's state could not be stored (%s).", type(error).__name__)
            await asyncio.sleep(1)
        finally:
            del self._running[id]
            self._slot_freed.set()

    async def _offer_due(self, send: Send) -> None:
        runtime = self._runtime
        # Looking first keeps an idle service from writing.
        while await self._due(1):
            names, wait = list(self._known), runtime.leases.duration_ms
            ids = await runtime.pools.own.transact(operations.offer, names, wait)
            if not ids:
                return
            await asyncio.wrap_future(in_thread(send, ids=ids))

    async def _due(self, most: int) -> dict[str, int]:
        transact = self._runtime.pools.own.transact
        return await transact(operations.next_due, list(self._known), most, self._most_attempts())

    def _most_attempts(self) -> int:
        has_suspect = any(attempts >= _SUSPECT for attempts in self._running.values())
        return _SUSPECT - 1 if has_suspect else MOST_ATTEMPTS

    async def _rescue(self) -> None:
        runtime = self._runtime
        for lapsed in await runtime.pools.own.transact(operations.lapsed):
            if not (
                lapsed.worker in runtime.leases.held
                or await runtime.leases.is_alive(lapsed.worker, 0)
            ):
                await self._take_from_dead(lapsed)

    async def _take_from_dead(self, lapsed: Lapsed) -> None:
        runtime, transact = self._runtime, self._runtime.pools.own.transact
        id, name, worker, attempts = lapsed
        # First, as a frozen worker may hold the operation's own row.
        await transact(operations.evict, worker)
        if attempts >= MOST_ATTEMPTS:
            failure = runtime.errors.resolve(ApiError("INTERNAL_ERROR"))
            outcome = Seal(runtime.keyring, id).close_error(failure)
            if await transact(operations.finish, id, worker, "FAILED", outcome):
                logger.error("Operation %s [%s] lost its worker %d times.", name, id, attempts)
                runtime.telemetry.count("operations.finished", operation=name, status="FAILED")
                return
        logger.warning("Operation %s [%s] is taken from a worker that is gone.", name, id)
        await transact(operations.release, id, worker, True)


async def _repeat(
    step: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]
) -> None:
    """Go on through an outage, with one warning for it."""
    is_failing = False
    while True:
        try:
            await step()
            is_failing = False
        except Exception as error:
            raise_if_cancelling()
            if not is_failing:
                logger.warning("Operations are held up (%s).", type(error).__name__)
            is_failing = True
            await asyncio.sleep(1)
        raise_if_cancelling()
        await pause()
