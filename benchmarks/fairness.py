"""What callers get while one of them floods the service, and while all of them overload it."""

import asyncio
import math
import random
import resource
import time
from collections.abc import Sequence
from contextlib import closing

import uvloop

from benchmarks import checks, process
from benchmarks.apps.shop import USERS
from benchmarks.deployment import Deployment
from benchmarks.load import Load
from benchmarks.options import Figures, Options
from benchmarks.traffic import NO_ANSWER, Outcome, Traffic
from benchmarks.workloads import SLOW_WRITE, SLOWER_WRITE, WRITE
from tests.support.server import Server

FLOODER, FLOOD = 0, 200
THE_TEN, THEIR_RATE = range(1, 11), 100
# The flood's first second, when all of it arrives at once, counts for errors and for the slowest.
ONSET = 1
OVERLOAD = 10


def measure_flood(deployment: Deployment, options: Options) -> Figures:
    """Ten callers' writes, first on a quiet service and then beside one caller's slow ones."""
    _allow_many_connections()
    load, seconds = Load(WRITE), 4 * options.seconds
    with load.prepared(deployment, deployment.server(), options) as server:
        load.run(deployment, server, load.warm_up_seconds)
        before = deployment.order_count()
        quiet, beside, flood = uvloop.run(_quiet_then_flooded(server, seconds))
        _check_rows(deployment, server, before, [*quiet, *beside, *flood])
        checks.require(len(_succeeded(quiet)) == len(quiet), "the quiet service gave errors")
        checks.require(_succeeded(flood), "none of the flood's writes succeeded")
    settled = min(each.sent for each in beside) + ONSET
    quiet_p99, p99 = _p99_ms(quiet), _p99_ms([each for each in beside if each.sent > settled])
    return {
        "p99 over quiet": p99 / quiet_p99,
        "quiet p99 ms": quiet_p99,
        "flooded p99 ms": p99,
        "slowest ms": max(each.ended - each.sent for each in beside) * 1000,
        "errors": len(beside) - len(_succeeded(beside)),
        "requests": len(beside),
        "flood's successes": len(_succeeded(flood)),
    }


def measure_overload(deployment: Deployment, options: Options) -> Figures:
    """Slow writes from all users, at ten times the best rate that the same server has shown."""
    _allow_many_connections()
    load, seconds = Load(SLOW_WRITE), 5 * options.seconds
    with load.prepared(deployment, deployment.server(), options) as server:
        load.run(deployment, server, load.warm_up_seconds)
        peak = load.run(deployment, server, options.seconds)["per second"]
        before, resting = deployment.order_count(), process.memory_mib(server.pid)
        cpu_before = process.cpu_seconds(server.pid)
        outcomes, memory = uvloop.run(_overloaded(server, OVERLOAD * peak, seconds))
        cpu = process.cpu_seconds(server.pid) - cpu_before
        _check_rows(deployment, server, before, outcomes)
        wrong = {each.status for each in outcomes} - {201, 503, NO_ANSWER}
        checks.require(not wrong, f"some answers were {wrong}")
    start = min(each.sent for each in outcomes)
    end = start + seconds
    offered = sum(each.sent < end for each in outcomes) / seconds
    checks.require(offered > 0.9 * OVERLOAD * peak, f"only {offered:.0f} a second were sent")
    goodput = sum(each.ended < end for each in _succeeded(outcomes)) / seconds
    return {
        "% of peak": goodput / peak * 100,
        "peak per second": peak,
        "sent per second": offered,
        "successes per second": goodput,
        "unanswered": sum(each.status == NO_ANSWER for each in outcomes),
        "CPU %": cpu / (max(each.ended for each in outcomes) - start) * 100,
        "MiB before": resting,
        "MiB half-way": memory[0],
        "MiB at the end": memory[1],
    }


async def _quiet_then_flooded(server: Server, seconds: int) -> list[list[Outcome]]:
    quiet, beside = Traffic(server, WRITE), Traffic(server, WRITE)
    flood = Traffic(server, SLOWER_WRITE)
    with closing(quiet), closing(beside), closing(flood):
        await quiet.arrive(THE_TEN, THEIR_RATE, seconds)
        end, chance = time.perf_counter() + ONSET + seconds, random.Random(0)

        async def keep_writing() -> None:
            while time.perf_counter() < end:
                if (await flood.send(FLOODER)).status != 201:
                    # As `Retry-After: 1` asks, with a client's usual jitter.
                    await asyncio.sleep(1 + chance.random())

        await asyncio.gather(
            beside.arrive(THE_TEN, THEIR_RATE, ONSET + seconds),
            *(keep_writing() for _ in range(FLOOD)),
        )
    return [quiet.outcomes, beside.outcomes, flood.outcomes]


async def _overloaded(
    server: Server, per_second: float, seconds: int
) -> tuple[list[Outcome], list[float]]:
    async def memory_after(delay: float) -> float:
        await asyncio.sleep(delay)
        return process.memory_mib(server.pid)

    with closing(Traffic(server, SLOW_WRITE)) as traffic:
        _, *memory = await asyncio.gather(
            traffic.arrive(range(len(USERS)), per_second, seconds),
            memory_after(seconds / 2),
            memory_after(seconds),
        )
    return traffic.outcomes, memory


def _allow_many_connections() -> None:
    """Every waiting request has one. The server inherits the limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _succeeded(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [each for each in outcomes if each.status == 201]


def _p99_ms(outcomes: Sequence[Outcome]) -> float:
    times = sorted(each.ended - each.sent for each in outcomes)
    return times[math.ceil(len(times) * 0.99) - 1] * 1000


def _check_rows(
    deployment: Deployment, server: Server, before: int, outcomes: Sequence[Outcome]
) -> None:
    """A success wrote one row and a refusal none. One that was given up on may have done either."""
    process.wait_until_idle(server.pid)
    rows, succeeded = deployment.order_count() - before, _succeeded(outcomes)
    unanswered = sum(each.status == NO_ANSWER for each in outcomes)
    checks.require(
        len(succeeded) <= rows <= len(succeeded) + unanswered,
        f"{rows} new rows for {len(succeeded)} successes and {unanswered} unanswered",
    )
    uncounted = sum(not each.is_counted for each in succeeded)
    checks.require(not uncounted, f"{uncounted} of {len(succeeded)} successes were not counted")
