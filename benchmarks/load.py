"""Measurements of a server under load."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks import checks, process, stored_keys, wrk
from benchmarks.apps.shop import USERS
from benchmarks.deployment import Deployment
from benchmarks.options import Figures, Options
from benchmarks.workloads import WRITE, Workload
from tests.support.server import Server

RATE, CPU = "per second", "CPU µs each"


@dataclass(frozen=True)
class Load:
    """Throughput, latency and CPU time, after a warm-up."""

    workload: Workload
    warm_up_seconds = 1

    def __call__(self, deployment: Deployment, options: Options) -> Figures:
        with self.prepared(deployment, deployment.server(), options) as server:
            self.run(deployment, server, self.warm_up_seconds)
            return self.run(deployment, server, self.round_seconds(options))

    def round_seconds(self, options: Options) -> int:
        return options.seconds

    @contextmanager
    def prepared(
        self, deployment: Deployment, server: Server, options: Options
    ) -> Iterator[Server]:
        with server:
            try:
                self.prepare(deployment, server, options)
                yield server
            except checks.CheckFailed as failure:
                raise checks.CheckFailed(f"{failure}\n{server.log[-2000:]}") from None

    def prepare(self, deployment: Deployment, server: Server, options: Options) -> None:
        workload = self.workload
        if workload.page_size:
            deployment.add_orders(per_user=2 * workload.page_size)
        checks.check_sample(server, deployment.contender, workload)
        if workload.status == 429:
            for user in range(len(USERS)):
                checks.send(server, workload, user=user)
        if workload.keys == "stored":

            def store(number: int) -> None:
                checks.send(server, workload, user=number % len(USERS), key=f"stored-{number}")

            with ThreadPoolExecutor(8) as threads:
                list(threads.map(store, range(wrk.STORED_KEYS)))
        process.wait_until_idle(server.pid)

    def run(self, deployment: Deployment, server: Server, seconds: int) -> Figures:
        rows_before, cpu_before = deployment.order_count(), process.cpu_seconds(server.pid)
        totals = wrk.run(server, self.workload, seconds)
        cpu = process.cpu_seconds(server.pid) - cpu_before
        process.wait_until_idle(server.pid)
        new_rows = deployment.order_count() - rows_before
        checks.check_run(deployment.contender, self.workload, totals, new_rows)
        return {
            RATE: totals.responses / totals.seconds,
            "p50 ms": totals.p50_ms,
            "p99 ms": totals.p99_ms,
            CPU: cpu / totals.responses * 1e6,
        }


class BodyLoad(Load):
    """Also the most memory that the bodies add to a server that has seen only small ones."""

    def prepare(self, deployment: Deployment, server: Server, options: Options) -> None:
        checks.check_sample(server, deployment.contender, WRITE)

    def __call__(self, deployment: Deployment, options: Options) -> Figures:
        with self.prepared(deployment, deployment.server(), options) as server:
            resting = process.memory_mib(server.pid)
            checks.check_sample(server, deployment.contender, self.workload)
            # The largest body takes a second or so, and a run needs whole answers.
            figures = self.run(deployment, server, max(options.seconds, 3))
            added = process.memory_mib(server.pid, peak=True) - resting
        return {**figures, "peak added MiB": added}


class FullTableLoad(Load):
    """The same load on a table that already holds `--keys` keys.

    The contender needs a TTL of 2 s. Its reaper then deletes keys as fast as the load adds them,
    as it does in a service that has run for a day.
    """

    warm_up_seconds = 4

    def prepare(self, deployment: Deployment, server: Server, options: Options) -> None:
        super().prepare(deployment, server, options)
        for user in range(len(USERS)):
            checks.send(server, self.workload, user=user, key="original")
        stored_keys.fill(deployment.engine, options.keys)

    def __call__(self, deployment: Deployment, options: Options) -> Figures:
        figures = super().__call__(deployment, options)
        left = stored_keys.count(deployment.engine) - options.keys
        checks.require(left >= 0, "the table was not full")
        checks.require(left < deployment.order_count(), "the reaper deleted nothing")
        return figures


class Soak(Load):
    """Resident memory along `--minutes` minutes of load."""

    def __call__(self, deployment: Deployment, options: Options) -> Figures:
        figures, sent, seconds = {}, 0.0, options.minutes * 60 // 10
        with self.prepared(deployment, deployment.server(), options) as server:
            for percent in range(10, 101, 10):
                sent += self.run(deployment, server, seconds)[RATE] * seconds
                if percent in (10, 30, 50, 70, 100):
                    figures[f"MiB at {percent}%"] = process.memory_mib(server.pid)
        growth = figures["MiB at 100%"] - figures["MiB at 10%"]
        return {**figures, "growth MiB": growth, "requests": sent}
