"""Finding work and running it: operations that are due, and operations whose worker has died.

The table is polled, because a notification would not cross PgBouncer or reach another SQLite
process. A poll is one statement, and an idle runner polls seldom. Work that is started in this
process does not wait for the next poll.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from sqlalchemy.exc import IntegrityError

from surefoot.core.logs import logger
from surefoot.core.settings import Settings
from surefoot.db.tracking import TrackedTransaction
from surefoot.operations import children, queue, table
from surefoot.operations.calls import Submit, in_thread, raise_if_cancelling
from surefoot.operations.definitions import Definition
from surefoot.operations.job import MOST_RUNS, Job
from surefoot.operations.rescue import Rescuer
from surefoot.operations.schedules import Scheduler
from surefoot.operations.store import OperationStore
from surefoot.operations.waiting import Spawn, Waiters
from surefoot.operations.watching import WATCH_INTERVAL, Running, find_hung, watch

# The shortest and the longest time between two polls, in seconds.
_BUSY_INTERVAL, _IDLE_INTERVAL = 0.05, 0.75
# An operation that has crashed its worker twice is a suspect. A runner runs one suspect at a time,
# so that another crash does not use up the last runs of the innocent ones.
_SUSPECT_RUNS = 2
# An operation normally takes one of the worker's APP_OPERATIONS_CONCURRENCY slots. An operation
# that a request waits for needs none, until this many operations are running.
_MOST_AWAITED = 500
# The most operations of one caller that one poll claims.
_MOST_CLAIMED = 32
# A broker does not let callers take turns, so only this many operations of one name wait there.
_MOST_OFFERED = 32

# Hands an operation's id to a broker, such as Celery's.
Send = Callable[[str], None]


class Runner:
    """Runs operations in one event loop, or hands their ids to a broker."""

    def __init__(
        self,
        store: OperationStore,
        known: Mapping[str, Definition],
        settings: Settings,
        spawn: Spawn,
    ) -> None:
        self.store = store
        self.known = known
        self.loop = asyncio.get_running_loop()
        # The runs by their token, and not by id: an operation that has paused may be claimed again
        # before the task of its last run has ended.
        self.running: dict[str, Running] = {}
        self._running_ids: Counter[str] = Counter()
        self.waiters = Waiters(store, self._running_ids, spawn)
        self.scheduler = Scheduler(store, known)
        self.rescuer = Rescuer(store)
        self._settings = settings
        self._spawn = spawn
        self._send: Send | None = None
        self._serving: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._is_draining = False
        self._polling = asyncio.Lock()
        self._nudged = asyncio.Event()
        # The caller who was served last for each name, with the longest-waiting name first.
        self._last_served: dict[str, str] = {}
        self._next_wake_of_parents = 0.0
        self._connections: dict[bool, asyncio.Semaphore] = {}
        self._hung: Counter[str] = Counter()
        # The tokens from `reserve` whose runs have not begun, each with the starting transaction.
        self._reserved: dict[str, TrackedTransaction] = {}
        self._has_started = False
        # Whether the last poll saw a running operation, whose worker may die.
        self._saw_running = True

    @property
    def is_serving(self) -> bool:
        return self._serving is not None and not self._serving.done() and not self._is_draining

    @property
    def can_begin_at_once(self) -> bool:
        """Whether an operation that a request waits for may skip the queue and run here."""
        return (
            self.is_serving
            and self._has_started
            and not self._send
            and len(self.running) < _MOST_AWAITED
        )

    def serve(self, get_send: Callable[[], Send | None]) -> None:
        """Poll from now on. `get_send` returns the broker, if there is one."""
        self._send = get_send()
        self._serving = self._serving or self._spawn(self._serve(get_send))

    def nudge(self) -> None:
        """Poll now. Any thread may call this."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._nudged.set)

    def reserve(self, transaction: TrackedTransaction) -> str:
        """Return a token with which the transaction can insert an operation as already claimed.

        Call `begin_reserved` once the transaction has committed.
        """
        self._reserved[token := self.store.worker.hold()] = transaction
        return token

    def begin_reserved(self, claimed: table.Claimed) -> None:
        if self._reserved.pop(claimed.worker, None) is not None:
            self.begin(claimed)

    def begin(
        self, claimed: table.Claimed, *, has_slot: bool = False, submit: Submit = in_thread
    ) -> Running:
        """Begin a run of a claimed operation, in a task of its own."""
        # The operations' pool has one connection for each slot. Other runs use the requests' pool.
        shared = None if has_slot else self._shared_connections
        job = Job(self.store, self.known[claimed.name], claimed, shared, submit)
        job.control.is_draining = self._is_draining
        running = self.running[claimed.worker] = Running(job, self._spawn(job.run()), has_slot)
        running.task.add_done_callback(lambda _: self._after_run(running))
        self._running_ids[claimed.id] += 1
        if self._watcher is None or self._watcher.done():
            self._watcher = self._spawn(self._watch())
        return running

    async def begin_for_broker(self, id: str, submit: Submit) -> Running | None:
        """Claim and begin the operation that a broker has delivered, if it is still queued."""
        name = await self.store.run(table.name_if_pending, id)
        if name and name in self.known:
            for claimed in await self._claim([queue.Due(id, name, "", 0)]):
                return self.begin(claimed, has_slot=True, submit=submit)
        return None

    async def drain(self) -> None:
        """Begin no more work or steps, and give what is running the grace period to finish."""
        self._is_draining = True
        for running in self.running.values():
            running.job.control.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.operations_grace), self._polling:
                while self.running:
                    await asyncio.wait([running.task for running in self.running.values()])

    async def poll(self) -> queue.Found:
        """Look for work once, and begin what there is room for."""
        store, last_served = self.store, self._last_served
        self.drop_unused_tokens()
        async with self._polling:
            await self.scheduler.fire_due()
            if len(last_served) < len(self.known):
                last_served.update(dict.fromkeys(self.known.keys() - last_served.keys(), ""))
            found = await store.run(queue.poll, dict(last_served), self._most_runs())
            self._saw_running = found.has_running
            # While a map has children to run, waking parents after each child would slow it.
            is_time = not found.due or self.loop.time() >= self._next_wake_of_parents
            if found.has_ended_children and is_time:
                self._next_wake_of_parents = self.loop.time() + 2 * _BUSY_INTERVAL
                if await store.run(children.wake_parents):
                    self._nudged.set()
            order = list(last_served)
            due = sorted(found.due, key=lambda due: (not due.is_awaited, order.index(due.name)))
            if due and not self._is_draining:
                taking = self._offer(due, self._send) if self._send else self._start(due)
                for taken in await taking:
                    del last_served[taken.name]
                    last_served[taken.name] = taken.caller
                    self._nudged.set()
            return found

    def drop_unused_tokens(self) -> None:
        """Drop the reserved tokens whose transaction has been rolled back."""
        for token, transaction in list(self._reserved.items()):
            if transaction.is_over and not (transaction.is_committing or transaction.has_committed):
                del self._reserved[token]
                self.store.worker.drop(token)

    # Polling

    async def _serve(self, get_send: Callable[[], Send | None]) -> None:
        self.store.hooks.nudges.add(self.nudge)
        try:
            while not self.known:
                self._nudged.clear()
                await self._nudged.wait()
            self._send = get_send()
            await self._keep_polling()
        finally:
            self.store.hooks.nudges.discard(self.nudge)

    async def _keep_polling(self) -> None:
        interval, worker = _BUSY_INTERVAL, self.store.worker
        # The worker takes its lock now, so that others can see its death from its first run on.
        worker.drop(worker.hold())
        await worker.wait_until_started()
        self._has_started = True

        async def rescue() -> None:
            if self._saw_running:
                await self.rescuer.rescue()

        async def poll_and_pause() -> None:
            nonlocal interval
            self._nudged.clear()
            found = await self.poll()
            is_busy = found.due or found.has_ended_children or self._nudged.is_set()
            interval = _BUSY_INTERVAL if is_busy else min(interval * 1.5, _IDLE_INTERVAL)
            await self._sleep_unless_nudged(
                min(interval, found.next_wake, self.scheduler.seconds_to_next())
            )

        self._spawn(_repeat(rescue, worker.renewal_interval))
        self._spawn(_repeat(self._measure, min(worker.lease_ms / 2000, 15)))
        await _repeat(poll_and_pause, 0, self._sleep_unless_nudged)

    async def _sleep_unless_nudged(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._nudged.wait()

    async def _start(self, due: list[queue.Due]) -> list[queue.Due]:
        """Claim and begin as many of the due operations as there is room for, and return those."""
        free = self._settings.operations_concurrency - len(self._in_slots())
        room = _MOST_AWAITED - len(self.running) if self.can_begin_at_once else 0
        awaited = [each for each in due if each.is_awaited and each.runs < _SUSPECT_RUNS][
            : max(room, 0)
        ]
        queued = [each for each in due if each not in awaited]
        if free > 1 and len(queued) == 1 and self._last_served[queued[0].name] == queued[0].caller:
            # No other caller has work that is due, so this caller may fill all the free slots.
            most = min(free, _MOST_CLAIMED)
            more = await self.store.run(
                queue.due_of_same_caller, queued[0], most, self._most_runs()
            )
            queued = [each for each in more if each.id not in {other.id for other in awaited}]
        suspects = [each for each in queued if each.runs >= _SUSPECT_RUNS]
        postponed = suspects[1:] if self._most_runs() >= _SUSPECT_RUNS else suspects
        queued = [each for each in queued if each not in postponed]
        begun = []
        for claimed in await self._claim(awaited) if awaited else ():
            begun += [each for each in awaited if each.id == claimed.id]
            self.begin(claimed)
        while queued and free > 0:
            first, queued = queued[:free], queued[free:]
            for claimed in await self._claim(first):
                begun += [each for each in first if each.id == claimed.id]
                self.begin(claimed, has_slot=True)
                free -= 1
        return begun

    async def _claim(self, due: list[queue.Due]) -> list[table.Claimed]:
        """Claim those of the operations that are still queued and within their name's limit."""
        store, worker = self.store, self.store.worker
        claims, claimed = [table.Claim(each.id, worker.hold(), None) for each in due], []
        # Operations with no `concurrency` are grouped under the empty name, and share a statement.
        names = [each.name if self.known[each.name].concurrency else "" for each in due]
        try:
            await worker.wait_until_started()
            for name in dict.fromkeys(names):
                group = [
                    claim for claim, limited in zip(claims, names, strict=True) if limited == name
                ]
                if name:
                    taken = await store.run(queue.taken_slots, name)
                    free = (n for n in range(self.known[name].concurrency or 0) if n not in taken)
                    group = [each._replace(slot=n) for each, n in zip(group, free, strict=False)]
                # If two workers have picked the same slot, its UNIQUE index refuses the second.
                with suppress(IntegrityError):
                    claimed += await store.run(table.claim, group) if group else []
        except BaseException:
            # Drop every token. If a claim has committed all the same, the rescuer then queues its
            # operation again.
            claimed = []
            raise
        finally:
            for token in {claim.worker for claim in claims} - {each.worker for each in claimed}:
                worker.drop(token)
        return claimed

    async def _offer(self, due: list[queue.Due], send: Send) -> list[queue.Due]:
        """Send due operations to the broker, and return those that were sent."""
        store, sent = self.store, []
        for each in due:
            offered = await store.run(queue.count_offered, each.name)
            if offered >= _MOST_OFFERED and not each.is_awaited:
                continue
            limit = self.known[each.name].concurrency
            if limit and offered + len(await store.run(queue.taken_slots, each.name)) >= limit:
                continue
            if await store.run(queue.offer, each.id, store.worker.lease_ms):
                await asyncio.wrap_future(in_thread(partial(send, each.id)))
                sent.append(each)
        return sent

    def _in_slots(self) -> list[table.Claimed]:
        return [running.job.claimed for running in self.running.values() if running.has_slot]

    def _most_runs(self) -> int:
        """Return the highest crash count that may be claimed. It is low while a suspect runs."""
        has_suspect = any(claimed.runs > _SUSPECT_RUNS for claimed in self._in_slots())
        return _SUSPECT_RUNS - 1 if has_suspect else 2 * MOST_RUNS

    def _shared_connections(self, is_async: bool) -> asyncio.Semaphore:
        """Return the semaphore that keeps operations to three quarters of the requests' pool."""
        if is_async not in self._connections:
            capacity = self.store.pools.for_requests(is_async).slots.capacity
            self._connections[is_async] = asyncio.Semaphore(max(1, capacity * 3 // 4))
        return self._connections[is_async]

    # Runs

    def _after_run(self, running: Running) -> None:
        job, id = running.job, running.job.claimed.id
        if not running.task.cancelled() and (error := running.task.exception()):
            logger.warning("An operation's state could not be stored (%s).", type(error).__name__)
        was_full = len(self.running) >= _MOST_AWAITED
        del self.running[job.claimed.worker]
        # If the run could not record its end, this lets any worker take the operation over.
        self.store.worker.drop(job.claimed.worker)
        self._running_ids[id] -= 1
        if not self._running_ids[id]:
            del self._running_ids[id]
        if job.outcome is not None:
            self.waiters.announce(id, job.outcome)
        frees_room = running.has_slot or job.definition.concurrency or was_full
        if frees_room or job.outcome is None or job.claimed.parent:
            self._nudged.set()

    async def _watch(self) -> None:
        while self.running or self._hung:
            earlier = set(self.running)
            await asyncio.sleep(WATCH_INTERVAL)
            hung = find_hung(self.running.values(), self.store.clock.now())
            for name in {*hung, *self._hung} if hung != self._hung else ():
                self.store.telemetry.measure("operations.hung", hung[name], operation=name)
            self._hung = hung
            # Skip the runs that began during the sleep, as most runs end within one interval. An
            # error here only delays a signal.
            if lasting := [run for token, run in self.running.items() if token in earlier]:
                with suppress(Exception):
                    await watch(self.store, lasting)
            raise_if_cancelling()

    async def _measure(self) -> None:
        measure = self.store.telemetry.measure
        for name, backlog in (await self.store.run(queue.backlog, list(self.known))).items():
            measure("operations.backlog", backlog.due, operation=name)
            measure("operations.backlog_age", backlog.age, operation=name)
            measure("operations.unknown", backlog.unknown, operation=name)


async def _repeat(
    step: Callable[[], Awaitable[None]],
    pause: float,
    rest: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> None:
    """Repeat a step until the task is cancelled, with one warning for each outage."""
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
            await rest(1)
        raise_if_cancelling()
        await asyncio.sleep(pause)
