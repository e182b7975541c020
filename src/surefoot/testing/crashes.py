"""`assert_survives_crash`, which simulates a crash at each commit of a route or an operation."""

import asyncio
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count as numbers
from typing import Any, TypeVar

from ulid import ULID

from surefoot.app import Surefoot
from surefoot.core.errors import ApiError
from surefoot.operations.runner import Runner
from surefoot.operations.states import Accepted
from surefoot.operations.stops import TakenOver
from surefoot.operations.views import Operation
from surefoot.runtime import Runtime
from surefoot.service import Service
from surefoot.testing.clock import move_clock
from surefoot.testing.retries import check, require_blocking
from surefoot.testing.simulated_crash import SimulatedCrash

Response = TypeVar("Response")
Count = Callable[[], int | Mapping[str, int]]
Deliver = Callable[[Operation], object]

_TIMEOUT = 60.0
_PAGE = 20


def assert_survives_crash(
    surefoot: Surefoot,
    send: Callable[[str], Response],
    count: Count,
    *,
    deliver: Deliver | None = None,
) -> Response:
    """Check that a route or an operation does its work once, wherever a crash interrupts it.

    It first sends one request undisturbed. Then it simulates a crash just before and just after
    each commit in turn, each time under a new key. After each crash it sends the request again,
    and runs its operations to their end. `count()` must then have risen as much as it does without
    a crash. Where Surefoot reports the outcome as unknown, it may have risen less, but never more.

    The app must run in the test's own process, as it does inside `with TestClient(app)`.

    Args:
        surefoot: The service under test.
        send: A blocking function that makes the request with the given `Idempotency-Key`, and
            returns the response. It may instead start an operation, and return its `Accepted`.
        count: A function that says how often the work has been done, such as a number of rows.
            To watch several effects, it returns a count for each by name.
        deliver: A function that is called with each operation that waits for an event, to send
            that event as a webhook would. If no event is sent, the wait times out.

    Returns:
        The response to the undisturbed request.

    Raises:
        AssertionError: If a crash changes a count or the response's status.
    """
    with move_clock(surefoot, "0s"):
        baseline = _Trial(surefoot, send, count, deliver)
        baseline.run()
        check(any(baseline.effects.values()), "Without a crash, count() saw no work at all.")
        check(baseline.status < 500, f"Without a crash, the request got {baseline.status}.")
        for crash_point in numbers():
            trial = _Trial(surefoot, send, count, deliver)
            if (where := trial.run_with_crash(crash_point, baseline)) is None:
                break
            _compare(trial, baseline, f"After a crash {where} (crash point {crash_point + 1})")
    return baseline.response  # type: ignore[no-any-return]


class _Trial:
    """One request with a new key, together with its retry and the operations that it starts.

    Afterwards, `effects` says how much each of the test's counts has changed.
    """

    def __init__(
        self, surefoot: Surefoot, send: Callable[[str], Any], count: Count, deliver: Deliver | None
    ) -> None:
        if not (service := surefoot._service).runtimes():
            raise TypeError("The service is not running here; use `with TestClient(app)`.")
        self.response: Any = None
        self.effects: dict[str, int] = {}
        self._service = service
        self._api = surefoot.operations
        self._deliver = deliver
        key = str(uuid.uuid4())
        self._send: Callable[[], Any] = lambda: require_blocking(send(key))
        self._count = count
        self._before = self._counts()
        # Ids sort by the millisecond in which they were made, so this trial's operations are those
        # from `_first_id` on. The sleep puts earlier operations in an earlier millisecond.
        time.sleep(0.002)
        self._first_id = str(ULID.from_bytes((time.time_ns() // 1_000_000).to_bytes(6) + bytes(10)))

    @property
    def status(self) -> int:
        return int(getattr(self.response, "status_code", 202))

    @property
    def is_unknown(self) -> bool:
        said = b"IDEMPOTENT_OUTCOME_UNKNOWN" in getattr(self.response, "content", b"")
        return said or any(operation.is_unknown for operation in self._operations())

    def run(self) -> None:
        self.response = self._send()
        self._finish()

    def run_with_crash(self, crash_point: int, baseline: "_Trial") -> str | None:
        """Send the request, crash at a point, then retry the request and let its work finish.

        Return a description of the point, or None if the work ended before it got that far.
        """
        crash = SimulatedCrash(crash_point)
        pools = [runtime.pools for runtime in self._service.runtimes()]
        runners = {runner for each in pools for runner in each.runners()}
        own = [r for each in pools for r in (each.own, each.side, each.claims)]
        with crash.watching(runners, own), _stopping_operations_at_crash(self._service, crash):
            with suppress(Exception):
                self._send()
            self._wait(lambda: crash.has_happened or self._skip_waits_unless_crashed(crash))
            for runtime in self._service.runtimes() if crash.has_happened else ():
                # A crashed process would not keep trying to store its responses.
                _run_on(runtime, runtime.keys.stop_saving())
            self._wait(lambda: not any(each.worker.live for each in self._service.runtimes()))
        if not crash.has_happened:
            self._cancel_self_restarts()
            return None
        self._expire_leases()
        # If `send` starts an operation directly, it has no key to protect it. Then call it again
        # only if the first start did not commit.
        if not (isinstance(baseline.response, Accepted) and self._operations()):
            self.response = self._send()
        self._finish()
        return crash.points[-1]

    def _finish(self) -> None:
        self._wait(self._skip_waits)
        self._cancel_self_restarts()
        self.effects = {
            name: now - self._before.get(name, 0) for name, now in self._counts().items()
        }

    def _skip_waits(self) -> bool:
        """Return whether the operations are done. If all are paused, end the first pause.

        A pause is ended by delivering the event that it waits for, or else by moving the clock.
        """
        operations = self._operations()
        restarts = self._self_restarts(operations)
        unfinished = [e for e in operations if not e.status.is_final and e.id not in restarts]
        parents = {each.parent for each in unfinished}
        waiting = [each for each in unfinished if each.id not in parents]
        if not (waiting and all(each.wakes_at for each in waiting)):
            # A parent whose child needs an operator can get no further, so it counts as done.
            held = {each.parent for each in operations if each.is_unknown}
            return all(each.id in held for each in waiting)
        if self._deliver is not None:
            for operation in filter(None, map(self._api.get_sync, (each.id for each in waiting))):
                if any(s.kind == "event" and s.state == "waiting" for s in operation.steps):
                    self._deliver(operation)
        # Read the operations again, because a delivered event may have woken one.
        ids = {each.id for each in waiting}
        times = [each.wakes_at for each in self._operations() if each.id in ids]
        if all(times):
            clock = self._service.clock
            seconds = min(filter(None, times)).timestamp() - clock.now()
            clock.skew_ms += max(0, round(seconds * 1000) + 1)
            self._service.operations.hooks.nudge_runners()
        return False

    def _skip_waits_unless_crashed(self, crash: SimulatedCrash) -> bool:
        try:
            return self._skip_waits()
        except Exception:
            # The simulated crash may have made `deliver` fail.
            if not crash.has_happened:
                raise
            return True

    def _self_restarts(self, operations: list[Operation]) -> set[str]:
        """Return the ids of delayed operations that an operation of the same name has started.

        An operation that schedules its own next run would keep the trial from ever ending.
        """
        ended = {each.name for each in operations if each.status.is_final}
        delayed = (e for e in operations if e.wakes_at and e.name in ended and not e.parent)
        first = min((each.id for each in operations), default="")
        details = (self._api.get_sync(each.id) for each in delayed if each.id != first)
        return {each.id for each in details if each and not each.steps}

    def _cancel_self_restarts(self) -> None:
        """Cancel the delayed runs, which would otherwise add to a later trial's counts."""
        for id in self._self_restarts(self._operations()):
            with suppress(ApiError):
                self._api.cancel_sync(id)

    def _expire_leases(self) -> None:
        """Move the clock past the lease, so that the crashed work can be taken over."""
        service = self._service
        service.clock.skew_ms += round(service.settings.idempotency_lease * 1000) + 1000
        runtime = service.runtimes()[0]
        service.operations.hooks.nudge_runners()
        _run_on(runtime, runtime.operations.rescuer.rescue())

    def _wait(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while not is_over():
            check(
                time.monotonic() < deadline,
                "The work has not ended. Does this process run operations?",
            )
            time.sleep(0.01)

    def _operations(self) -> list[Operation]:
        """Return the operations that were started during this trial, except by a schedule."""
        found: list[Operation] = []
        while not found or found[-1].id >= self._first_id:
            before = found[-1].id if found else None
            found += (page := self._api.list_sync(before=before, limit=_PAGE, details=False))
            if len(page) < _PAGE:
                break
        known = self._service.operations.known
        return [
            each
            for each in found
            if each.id >= self._first_id
            and (each.caller or not getattr(known.get(each.name), "cron", None))
        ]

    def _counts(self) -> dict[str, int]:
        counted = self._count()
        return dict(counted) if isinstance(counted, Mapping) else {"count()": counted}


def _run_on(runtime: Runtime, work: Coroutine[Any, Any, None]) -> None:
    asyncio.run_coroutine_threadsafe(work, runtime.operations.loop).result(_TIMEOUT)


@contextmanager
def _stopping_operations_at_crash(service: Service, crash: SimulatedCrash) -> Iterator[None]:
    """Once the crash happens, stop the running operations and the requests that wait for them."""

    async def stop_operations(runner: Runner) -> None:
        while True:
            await asyncio.sleep(0.005)
            if crash.has_happened:
                runner.waiters.give_up()
                runner.drop_unused_tokens()
                for running in runner.running.values():
                    running.abandon(TakenOver())

    runners = [runtime.operations for runtime in service.runtimes()]
    watches = [
        asyncio.run_coroutine_threadsafe(stop_operations(each), each.loop) for each in runners
    ]
    try:
        yield
    finally:
        for watch in watches:
            watch.cancel()


def _compare(trial: _Trial, baseline: _Trial, when: str) -> None:
    """Check that a trial with a crash had the same effects and status as the one without."""
    is_unknown = trial.is_unknown
    for name, expected in baseline.effects.items():
        got = trial.effects.get(name, 0)
        check(
            got == expected or (is_unknown and abs(got) < abs(expected)),
            f"{when}, {name} changed by {got}; without a crash it changes by {expected}. Work "
            "outside the session must be declared: make it a step, or use outside_effects=True.",
        )
    check(
        is_unknown or trial.status == baseline.status or 202 in (trial.status, baseline.status),
        f"{when}, the retry got {trial.status}; without a crash the answer is {baseline.status}.",
    )
