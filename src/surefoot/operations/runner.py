"""Finding work: operations that are due, and operations whose worker has died.

The table is polled. A notification would not cross PgBouncer or reach another SQLite process,
and the poll is one look at indexes that hold only what waits.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from sqlalchemy.exc import DBAPIError, IntegrityError

from surefoot.core.logs import logger
from surefoot.db.faults import error_state
from surefoot.db.leases import new_owner
from surefoot.operations import queue, table
from surefoot.operations.calls import raise_if_cancelling
from surefoot.operations.definitions import Definition
from surefoot.operations.job import MOST_RUNS, Job
from surefoot.operations.store import OperationStore
from surefoot.operations.threads import Submit, in_thread

_POLL_INTERVAL = 0.05
# Operations tried this often run one at a time, so that one which kills its process does not
# use up the runs of its neighbours.
_SUSPECT = 2
# Those that a request waits for take no slot. Past this many, they queue.
_MOST_AWAITED = 500
# A broker has no notion of turns, so only this many of one name wait there.
_MOST_OFFERED = 32
_MAY_NOT_TERMINATE = "42501"

Send = Callable[[str], None]
Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Running(NamedTuple):
    job: Job
    task: asyncio.Task[None]


class Runner:
    """Runs operations in one event loop, or hands their ids to a broker."""

    def __init__(
        self, store: OperationStore, known: Mapping[str, Definition], slots: int, spawn: Spawn
    ) -> None:
        self.store = store
        self.loop = asyncio.get_running_loop()
        self.running: dict[str, Running] = {}
        self._known = known
        self._slots = slots
        self._spawn = spawn
        self._send: Send | None = None
        self._serving: asyncio.Task[None] | None = None
        # The runs so far of each operation that has a slot.
        self._in_slots: dict[str, int] = {}
        # Each name's last caller, with the name that was served longest ago first.
        self._turns: dict[str, str] = {}
        self._nudge = asyncio.Event()
        self._unevictable: set[str] = set()

    def serve(self, get_send: Callable[[], Send | None]) -> None:
        """Begin, once there is an operation to run. `get_send` gives the broker, if any."""
        self._send = get_send()
        self._serving = self._serving or self._spawn(self._serve(get_send))

    @property
    def can_begin_at_once(self) -> bool:
        is_serving = self._serving is not None and not self._serving.done()
        return is_serving and self._send is None and len(self.running) < _MOST_AWAITED

    def begin(self, claimed: table.Claimed) -> None:
        job = Job(self.store, self._known[claimed.name], claimed)
        self.running[claimed.id] = Running(job, self._spawn(self._run(job)))

    def look_now(self) -> None:
        self._nudge.set()

    async def claim_for_broker(self, id: str, submit: Submit) -> Job | None:
        name = await self.store.run(table.name_if_pending, id)
        if name and name in self._known and (claimed := await self._claim(id, name)):
            return Job(self.store, self._known[name], claimed, submit)
        return None

    async def rescue(self) -> None:
        leases = self.store.leases
        for id, name, worker in await self.store.run(queue.lapsed):
            if not (worker in leases.held or await leases.is_alive(worker, 0)):
                await self._take_from_dead(id, name, worker)

    async def _serve(self, get_send: Callable[[], Send | None]) -> None:
        while not self._known:
            await asyncio.sleep(1)
        self._send = get_send()
        interval = min(self.store.leases.duration_ms / 4000, 5)
        self._spawn(_repeat(self.rescue, lambda: asyncio.sleep(interval)))
        self._spawn(_repeat(self._measure, lambda: asyncio.sleep(2 * interval)))
        await _repeat(self._take_due, self._pause)

    async def _pause(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_INTERVAL):
                await self._nudge.wait()
        self._nudge.clear()

    async def _take_due(self) -> None:
        turns = self._turns
        if len(turns) < len(self._known):
            turns.update(dict.fromkeys(self._known.keys() - turns.keys(), ""))
        found = await self.store.run(queue.look, dict(turns), self._most_runs())
        order = list(turns)
        for due in sorted(found, key=lambda due: (not due.is_awaited, order.index(due.name))):
            if await (self._offer(due, self._send) if self._send else self._start(due)):
                del turns[due.name]
                turns[due.name] = due.caller
                self.look_now()

    async def _start(self, due: queue.Due) -> bool:
        takes_slot = not (due.is_awaited and due.runs < _SUSPECT and self.can_begin_at_once)
        if due.id in self.running or (
            takes_slot and (len(self._in_slots) >= self._slots or due.runs > self._most_runs())
        ):
            return False
        if (claimed := await self._claim(due.id, due.name)) is None:
            return False
        if takes_slot:
            self._in_slots[due.id] = due.runs
        self.begin(claimed)
        return True

    async def _claim(self, id: str, name: str) -> table.Claimed | None:
        store, slot = self.store, None
        if limit := self._known[name].concurrency:
            taken = await store.run(queue.taken_slots, name)
            if (slot := next(n for n in count() if n not in taken)) >= limit:
                return None
        # Of two workers that have picked one slot, its UNIQUE index refuses the second.
        with suppress(IntegrityError):
            return await store.run(table.claim, id, new_owner(), store.leases.duration_ms, slot)
        return None

    async def _run(self, job: Job) -> None:
        try:
            await job.run()
        except Exception as error:
            logger.warning("An operation's state could not be stored (%s).", type(error).__name__)
        finally:
            id, definition = job.claimed.id, self._known[job.claimed.name]
            self.running.pop(id, None)
            if self._in_slots.pop(id, None) is not None or definition.concurrency:
                self.look_now()

    async def _offer(self, due: queue.Due, send: Send) -> bool:
        store = self.store
        offered = await store.run(queue.count_offered, due.name)
        if offered >= _MOST_OFFERED and not due.is_awaited:
            return False
        limit = self._known[due.name].concurrency
        if limit and offered + len(await store.run(queue.taken_slots, due.name)) >= limit:
            return False
        if is_ours := await store.run(queue.offer, due.id, store.leases.duration_ms):
            await asyncio.wrap_future(in_thread(lambda: send(due.id)))
        return is_ours

    def _most_runs(self) -> int:
        has_suspect = any(runs >= _SUSPECT for runs in self._in_slots.values())
        return _SUSPECT - 1 if has_suspect else 2 * MOST_RUNS

    async def _take_from_dead(self, id: str, name: str, worker: str) -> None:
        try:
            # First, as a frozen worker may hold the operation's own row.
            await self.store.run(table.evict, worker)
        except DBAPIError as error:
            if error_state(error) != _MAY_NOT_TERMINATE:
                raise
            if worker not in self._unevictable:
                self._unevictable.add(worker)
                logger.error(_CANNOT_EVICT, name, id)
            return
        logger.warning("Operation %s [%s] is taken from a worker that is gone.", name, id)
        await self.store.run(table.release, id, worker)

    async def _measure(self) -> None:
        measure = self.store.telemetry.measure
        for name, backlog in (await self.store.run(queue.backlog, list(self._known))).items():
            measure("operations.backlog", backlog.due, operation=name)
            measure("operations.backlog_age", backlog.oldest_ms / 1000, operation=name)
            measure("operations.unknown", backlog.unknown, operation=name)


_CANNOT_EVICT = (
    "Operation %s [%s] is held by a frozen worker whose connection this role may not end. Run "
    "`GRANT pg_signal_backend` to this role, or connect all workers as one that is no superuser."
)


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
