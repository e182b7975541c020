"""Moving a service's clock, and running the operations that fall due on the way."""

import asyncio
import time
from contextlib import AbstractContextManager, ExitStack, suppress

from surefoot.app import Surefoot
from surefoot.core.quantities import Duration, parse_duration
from surefoot.operations.runner import Runner

# The seconds after which `run_until_idle` fails, if no operation has begun or ended.
_TIMEOUT = 60.0


def move_clock(surefoot: Surefoot, by: Duration) -> AbstractContextManager[object]:
    """Move time forward for a service's keys, rate limits, cursors and operations.

    The app's own clock, such as `datetime.now()`, does not move.

    Args:
        surefoot: The service whose clock to move.
        by: How far to move it, such as `"25h"`.

    Returns:
        A context manager that moves the clock back on exit. Without `with`, it stays moved.
    """
    service, undo = surefoot._service, ExitStack()
    undo.callback(setattr, service.clock, "skew_ms", service.clock.skew_ms)
    service.clock.skew_ms += round(parse_duration(by) * 1000)
    service.operations.hooks.nudge_runners()
    return undo


def run_until_idle(surefoot: Surefoot, advance: Duration = "0s") -> None:
    """Block until every operation that is due has ended or paused.

    Inside `with TestClient(app)` the operations run on the app's event loop, and otherwise on a
    private one.

    Args:
        surefoot: The service whose operations to run.
        advance: How far to move the clock in all, such as `"2h"`. The clock stops at the end of
            each pause and at each scheduled time, to let that work run, and it stays moved.

    Raises:
        AssertionError: If operations run for 60 seconds without any beginning or ending.
    """
    service = surefoot._service
    serving = [each.operations for each in service.runtimes() if each.operations.is_serving]
    runner = serving[0] if serving else service.blocking_runtime().operations
    # `get_running_loop` raises in a thread that has no loop, which is the usual case.
    with suppress(RuntimeError):
        if asyncio.get_running_loop() is runner.loop:
            raise TypeError("run_until_idle would block the app; use asyncio.to_thread to call it.")
    last_skew_ms = service.clock.skew_ms + round(parse_duration(advance) * 1000)
    if service.operations.known:
        asyncio.run_coroutine_threadsafe(_run(runner, last_skew_ms), runner.loop).result()
    service.clock.skew_ms = last_skew_ms


async def _run(runner: Runner, last_skew_ms: int) -> None:
    """Run all due work and jump to the next wake-up, until the clock's skew is `last_skew_ms`."""
    clock = runner.store.clock
    while True:
        idle_seconds = await _wait_until_idle(runner)
        if clock.skew_ms >= last_skew_ms:
            return
        clock.skew_ms = min(clock.skew_ms + int(idle_seconds * 1000) + 1, last_skew_ms)


async def _wait_until_idle(runner: Runner) -> float:
    """Wait until no operation is due or running, and return the seconds until the next is due."""
    deadline, running = time.monotonic() + _TIMEOUT, set(runner.running)
    while True:
        # The poll is a single statement, so it cannot miss an operation that is changing state.
        found = await runner.poll()
        if found.has_running:
            await runner.rescuer.rescue()
        is_busy = found.due or found.has_running or found.has_ended_children or runner.running
        if not is_busy and found.next_wake > 0 and not await runner.scheduler.fire_due():
            return min(found.next_wake, runner.scheduler.seconds_to_next())
        if running != set(runner.running):
            deadline, running = time.monotonic() + _TIMEOUT, set(runner.running)
        if time.monotonic() > deadline:
            raise AssertionError(f"An operation has been running for {_TIMEOUT:g} s. Does it hang?")
        if tasks := [each.task for each in runner.running.values()]:
            await asyncio.wait(tasks, timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(0.002)
