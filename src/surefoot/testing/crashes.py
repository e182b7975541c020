"""Proof that a route or an operation survives a crash at any commit or step."""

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
from surefoot.testing.cutting import Cutter
from surefoot.testing.retries import answered, check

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
        calm = _Trial(surefoot, send, count, deliver)
        calm.run()
        check(any(calm.effects.values()), "Without a crash, count() saw no work at all.")
        check(calm.ending < 500, f"Without a crash, the request got {calm.ending}.")
        for moment in numbers():
            trial = _Trial(surefoot, send, count, deliver)
            if (cut := trial.run_and_cut(moment, calm)) is None:
                break
            _compare(trial, calm, f"After a crash {cut} (cut {moment + 1})")
    return calm.response  # type: ignore[no-any-return]


class _Trial:
    """One request under a key of its own, and all that follows from it."""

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
        self._send: Callable[[], Any] = lambda: answered(send(key))
        self._count = count
        self._before = self._counts()
        # Ids sort by the millisecond in which they were made.
        time.sleep(0.002)
        self._first_id = str(ULID.from_bytes((time.time_ns() // 1_000_000).to_bytes(6) + bytes(10)))

    @property
    def ending(self) -> int:
        return int(getattr(self.response, "status_code", 202))

    @property
    def is_unknown(self) -> bool:
        said = b"IDEMPOTENT_OUTCOME_UNKNOWN" in getattr(self.response, "content", b"")
        return said or any(operation.is_unknown for operation in self._operations())

    def run(self) -> None:
        self.response = self._send()
        self._finish()

    def run_and_cut(self, moment: int, calm: "_Trial") -> str | None:
        """Say where it was cut off. None means that it has no such moment."""
        cutter, pools = Cutter(moment), [runtime.pools for runtime in self._service.runtimes()]
        runners = {runner for each in pools for runner in each.runners()}
        own = [r for each in pools for r in (each.own, each.side, each.claims)]
        with cutter.watching(runners, own), _ending_runs_at_crash(self._service, cutter):
            with suppress(Exception):
                self._send()
            self._wait(lambda: cutter.has_crashed or self._hurry_until(cutter))
            for runtime in self._service.runtimes() if cutter.has_crashed else ():
                # A process that has crashed does not go on trying to store its answers.
                _run_on(runtime, runtime.keys.stop_saving())
            self._wait(lambda: not any(each.worker.live for each in self._service.runtimes()))
        if not cutter.has_crashed:
            self._cancel_repeats()
            return None
        self._let_leases_lapse()
        # Outside a request there is no key, so a start that has committed is not repeated.
        if not (isinstance(calm.response, Accepted) and self._operations()):
            self.response = self._send()
        self._finish()
        return cutter.moments[-1]

    def _finish(self) -> None:
        self._wait(self._hurry)
        self._cancel_repeats()
        self.effects = {
            name: now - self._before.get(name, 0) for name, now in self._counts().items()
        }

    def _hurry(self) -> bool:
        """Send an event or move the clock, if all wait for that. Return whether all have ended."""
        operations = self._operations()
        repeats = self._repeats(operations)
        unfinished = [e for e in operations if not e.status.is_final and e.id not in repeats]
        parents = {each.parent for each in unfinished}
        waiting = [each for each in unfinished if each.id not in parents]
        if not (waiting and all(each.wakes_at for each in waiting)):
            # A parent that waits for an operator's child waits with it.
            held = {each.parent for each in operations if each.is_unknown}
            return all(each.id in held for each in waiting)
        if self._deliver is not None:
            for operation in filter(None, map(self._api.get_sync, (each.id for each in waiting))):
                if any(s.kind == "event" and s.state == "waiting" for s in operation.steps):
                    self._deliver(operation)
        # An event may have woken one by now.
        ids = {each.id for each in waiting}
        times = [each.wakes_at for each in self._operations() if each.id in ids]
        if all(times):
            clock = self._service.clock
            seconds = min(filter(None, times)).timestamp() - clock.now()
            clock.skew_ms += max(0, round(seconds * 1000) + 1)
            self._service.operations.hooks.nudge_runners()
        return False

    def _hurry_until(self, cutter: Cutter) -> bool:
        try:
            return self._hurry()
        except Exception:
            # The crash may have cut off `deliver`.
            if not cutter.has_crashed:
                raise
            return True

    def _repeats(self, operations: list[Operation]) -> set[str]:
        """Return the delayed starts by which an operation repeats itself, which would never end."""
        ended = {each.name for each in operations if each.status.is_final}
        delayed = (e for e in operations if e.wakes_at and e.name in ended and not e.parent)
        first = min((each.id for each in operations), default="")
        details = (self._api.get_sync(each.id) for each in delayed if each.id != first)
        return {each.id for each in details if each and not each.steps}

    def _cancel_repeats(self) -> None:
        """They would fall due in a later trial, and add to its count."""
        for id in self._repeats(self._operations()):
            with suppress(ApiError):
                self._api.cancel_sync(id)

    def _let_leases_lapse(self) -> None:
        service = self._service
        service.clock.skew_ms += round(service.settings.idempotency_lease * 1000) + 1000
        runtime = service.runtimes()[0]
        service.operations.hooks.nudge_runners()
        _run_on(runtime, runtime.operations.rescuer.rescue())

    def _wait(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while not is_over():
            check(time.monotonic() < deadline, "The work has not ended. Is a runner on here?")
            time.sleep(0.01)

    def _operations(self) -> list[Operation]:
        """Return those that have been started in this trial, other than by a schedule."""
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
def _ending_runs_at_crash(service: Service, cutter: Cutter) -> Iterator[None]:
    """A process that has crashed runs no operation, and no request of it goes on waiting."""

    async def end_runs(runner: Runner) -> None:
        while True:
            await asyncio.sleep(0.005)
            if cutter.has_crashed:
                runner.waiters.give_up()
                runner.drop_unused_tokens()
                for running in runner.running.values():
                    running.abandon(TakenOver())

    runners = [runtime.operations for runtime in service.runtimes()]
    watches = [asyncio.run_coroutine_threadsafe(end_runs(each), each.loop) for each in runners]
    try:
        yield
    finally:
        for watch in watches:
            watch.cancel()


def _compare(trial: _Trial, calm: _Trial, when: str) -> None:
    is_unknown = trial.is_unknown
    for name, expected in calm.effects.items():
        got = trial.effects.get(name, 0)
        check(
            got == expected or (is_unknown and abs(got) < abs(expected)),
            f"{when}, {name} changed by {got}; without a crash it changes by {expected}. Work "
            "outside the session must be declared: make it a step, or use outside_effects=True.",
        )
    check(
        is_unknown or trial.ending == calm.ending or 202 in (trial.ending, calm.ending),
        f"{when}, the retry got {trial.ending}; without a crash the answer is {calm.ending}.",
    )
