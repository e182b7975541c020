"""Proof that a route or an operation survives a crash at any commit or step."""

import asyncio
import time
import uuid
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from itertools import count as numbers
from typing import Any, TypeVar

from surefoot.app import Surefoot
from surefoot.operations.operators import Summary, list_newest
from surefoot.operations.states import Accepted, OperationStatus
from surefoot.runtime import Runtime
from surefoot.service import Service
from surefoot.testing.clock import move_clock
from surefoot.testing.cutting import Cutter
from surefoot.testing.retries import answered, check

Response = TypeVar("Response")
Count = Callable[[], int | Mapping[str, int]]

_TIMEOUT = 60.0
_MOST_OPERATIONS = 200


def assert_survives_crash(
    surefoot: Surefoot, send: Callable[[str], Response], count: Count
) -> Response:
    """Cut the work off just before and just after each commit in turn, and count its effects.

    After each cut the request is sent again, and its operations are run to their end. `count()`
    must then have risen as it does without a crash; it may give several counts by name. Where
    Surefoot says that the outcome is unknown, they may have risen less, but never more.

    The app must run in this process, as in `with TestClient(app)`. `send` may also start an
    operation itself, and return its `Accepted`. Returns the response that no crash disturbed.
    """
    with move_clock(surefoot, "0s"):
        calm = _Trial(surefoot._service, send, count)
        calm.run()
        check(any(calm.effects.values()), "Without a crash, count() saw no work at all.")
        check(calm.ending < 500, f"Without a crash, the request got {calm.ending}.")
        for moment in numbers():
            trial = _Trial(surefoot._service, send, count)
            if (cut := trial.run_and_cut(moment, calm)) is None:
                break
            _compare(trial, calm, f"After a crash {cut} (cut {moment + 1})")
    return calm.response  # type: ignore[no-any-return]


class _Trial:
    """One request under a key of its own, and all that follows from it."""

    def __init__(self, service: Service, send: Callable[[str], Any], count: Count) -> None:
        if not service.runtimes():
            raise TypeError("The service is not running here; use `with TestClient(app)`.")
        self.response: Any = None
        self.effects: dict[str, int] = {}
        self._service = service
        key = str(uuid.uuid4())
        self._send: Callable[[], Any] = lambda: answered(send(key))
        self._count = count
        self._before = self._counts()
        self._earlier = {summary.id for summary in self._newest()}

    @property
    def ending(self) -> int:
        return int(getattr(self.response, "status_code", 202))

    @property
    def is_unknown(self) -> bool:
        said = b"IDEMPOTENT_OUTCOME_UNKNOWN" in getattr(self.response, "content", b"")
        return said or any(summary.is_unknown for summary in self._operations())

    def run(self) -> None:
        self.response = self._send()
        self._finish()

    def run_and_cut(self, moment: int, calm: "_Trial") -> str | None:
        """Say where it was cut off. None means that it has no such moment."""
        cutter, pools = Cutter(moment), [runtime.pools for runtime in self._service.runtimes()]
        runners = {runner for each in pools for runner in each.runners()}
        with cutter.watching(
            runners, [r for each in pools for r in (each.own, each.side, each.claims)]
        ):
            with suppress(Exception):
                self._send()
            self._wait(lambda: cutter.has_crashed or self._hurry())
            for runtime in self._service.runtimes() if cutter.has_crashed else ():
                # A process that has crashed does not go on trying to store its answers.
                _run_on(runtime, runtime.keys.stop_saving())
            self._wait(
                lambda: not any(e.leases.held or e.worker.live for e in self._service.runtimes())
            )
        if not cutter.has_crashed:
            return None
        self._let_leases_lapse()
        # Outside a request there is no key, so a start that has committed is not repeated.
        if not (isinstance(calm.response, Accepted) and self._operations()):
            self.response = self._send()
        self._finish()
        return cutter.moments[-1]

    def _finish(self) -> None:
        self._wait(self._hurry)
        self.effects = {
            name: now - self._before.get(name, 0) for name, now in self._counts().items()
        }

    def _hurry(self) -> bool:
        """Move the clock through a pause. True means that every operation has ended."""
        waking = [s.wake_at for s in self._operations() if not OperationStatus(s.status).is_final]
        if waking and all(waking):
            clock = self._service.clock
            clock.skew_ms += max(0, min(filter(None, waking)) - round(clock.now() * 1000))
        return not waking

    def _let_leases_lapse(self) -> None:
        service = self._service
        service.clock.skew_ms += round(service.settings.idempotency_lease * 1000) + 1000
        runtime = service.runtimes()[0]
        _run_on(runtime, runtime.operations.rescue())

    def _wait(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while not is_over():
            check(time.monotonic() < deadline, "The work has not ended. Is a runner on here?")
            time.sleep(0.01)

    def _operations(self) -> list[Summary]:
        return [summary for summary in self._newest() if summary.id not in self._earlier]

    def _newest(self) -> list[Summary]:
        transact = self._service.database.sync_runner.transact_here
        return transact(list_newest, "", "", False, _MOST_OPERATIONS)

    def _counts(self) -> dict[str, int]:
        counted = self._count()
        return dict(counted) if isinstance(counted, Mapping) else {"count()": counted}


def _run_on(runtime: Runtime, work: Coroutine[Any, Any, None]) -> None:
    asyncio.run_coroutine_threadsafe(work, runtime.operations.loop).result(_TIMEOUT)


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
