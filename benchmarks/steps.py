"""Operations in steps: a checkout under load, long operations, events, children and waiters."""

import json
import time
import uuid
from dataclasses import dataclass, replace
from statistics import median

from sqlalchemy import Engine, func, select, text

from benchmarks import checks
from benchmarks.apps.shop import Receipt
from benchmarks.deployment import Deployment
from benchmarks.load import Load
from benchmarks.options import Figures, Options
from benchmarks.workloads import WRITE
from tests.support.server import Server
from tests.support.services import wait_until

BACKLOG = 2000


class CheckoutLoad(Load):
    # A second is too few checkouts to open every connection and prepare its statements.
    warm_up_seconds = 2

    def round_seconds(self, options: Options) -> int:
        # wrk does not count the requests that are in flight when it stops. In a short round they
        # would be a large share of the slowest contender's work.
        return max(options.seconds, 8)

    def prepare(self, deployment: Deployment, server: Server, options: Options) -> None:
        # By their bodies, as DBOS does not mark a replay.
        first, stranger, retry = (
            checks.send(server, self.workload, user=user, key="sample").body for user in (0, 1, 0)
        )
        checks.require(stranger != first, "one user got another's result")
        is_bare = deployment.contender.app == "checkout"
        checks.require(is_bare or retry == first, "a retry was not replayed")

    def run(self, deployment: Deployment, server: Server, seconds: int) -> Figures:
        figures = super().run(deployment, server, seconds)

        def is_settled() -> bool:
            with deployment.engine.connect() as connection:
                counts = connection.execute(select(func.count(), func.max(Receipt.charge))).one()
            return set(counts) == {deployment.order_count()}

        wait_until(is_settled, 10, "not every order has one charge and one receipt")
        return figures


@dataclass(frozen=True)
class LoadAmongSleepers(CheckoutLoad):
    """Also the rate of queued operations, since one that a request waits for skips the queue."""

    sleepers: int

    def __call__(self, deployment: Deployment, options: Options) -> Figures:
        engine = deployment.engine
        with self.prepared(deployment, deployment.server(), options) as server:
            if self.sleepers:
                _post(server, "/v1/sleepers", 202)
                wait_until(lambda: _count_sleepers(engine), 10, "the operation did not sleep")
                _copy_sleeper(engine, self.sleepers - 1)
            self.run(deployment, server, self.warm_up_seconds)
            figures = self.run(deployment, server, options.seconds)
            _work_off_backlog(deployment, server, BACKLOG // 4)
            queued = _work_off_backlog(deployment, server, BACKLOG)
            asleep = _count_sleepers(engine)
            checks.require(asleep == self.sleepers, f"{asleep} operations were asleep")
        return {**figures, "queued per second": queued}


def measure_length(deployment: Deployment, options: Options) -> Figures:
    """The time of an operation of 1,000 steps and of one of 100. Each step writes a row."""
    times: dict[int, list[float]] = {100: [], 1000: []}
    with deployment.server() as server:
        _post(server, "/v1/chains?steps=100")
        for steps in (100, 100, 1000, 100, 100) * 2:
            before, started = deployment.order_count(), time.perf_counter()
            _post(server, f"/v1/chains?steps={steps}")
            times[steps].append((time.perf_counter() - started) * 1000)
            rows = deployment.order_count() - before
            checks.require(rows == steps, f"{rows} rows for {steps} steps")
    short, long = median(times[100]), median(times[1000])
    return {"1,000 over 100": long / short, "100 steps ms": short, "1,000 steps ms": long}


def measure_event(deployment: Deployment, options: Options) -> Figures:
    """The time from sending an event to the waiting operation's next step, in one process."""
    with deployment.server() as server:
        answers = [json.loads(_post(server, "/v1/events")) for _ in range(45)][5:]
    times = sorted(each["data"] if isinstance(each, dict) else each for each in answers)
    return {"median ms": median(times), "slowest ms": times[-1]}


def measure_map(
    deployment: Deployment, options: Options, sizes: tuple[int, ...] = (1000,)
) -> Figures:
    """The time of a parent and its children, each of which writes a row."""
    seconds = {}
    with deployment.server() as server:
        for children in (100, *sizes):
            before, started = deployment.order_count(), time.perf_counter()
            _post(server, f"/v1/maps?children={children}")
            seconds[children] = time.perf_counter() - started
            rows = deployment.order_count() - before
            checks.require(rows == children, f"{rows} rows for {children} children")
    if 10_000 in sizes:
        return {"10,000 over 1,000": seconds[10_000] / seconds[1000], "10,000 s": seconds[10_000]}
    return {"children per second": 1000 / seconds[1000]}


def _post(server: Server, path: str, status: int = 201) -> bytes:
    return checks.send(server, replace(WRITE, path=path, status=status), key=str(uuid.uuid4())).body


def _work_off_backlog(deployment: Deployment, server: Server, size: int) -> float:
    """Operations a second, from the commit that queues them all to the last one's row."""
    expected = deployment.order_count() + size
    _post(server, f"/v1/backlogs?operations={size}")
    started = time.perf_counter()
    with deployment.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        count = text("SELECT count(*) FROM orders")
        wait_until(lambda: connection.scalar(count) >= expected, 60, "the backlog was not done")
    seconds = time.perf_counter() - started
    checks.require(deployment.order_count() == expected, "not one row for each operation")
    return size / seconds


def _prefix(engine: Engine) -> str:
    return "surefoot_" if engine.name == "sqlite" else "surefoot."


def _count_sleepers(engine: Engine) -> int:
    query = f"SELECT count(*) FROM {_prefix(engine)}operations WHERE wake_at IS NOT NULL"
    with engine.connect() as connection:
        return connection.scalar(text(query))


def _copy_sleeper(engine: Engine, copies: int) -> None:
    """Copy its row and its journal, as starting so many would take minutes."""
    prefix = _prefix(engine)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        id = connection.scalar(text(f"SELECT id FROM {prefix}operations WHERE wake_at > 0"))
        for table, key in (("operations", "id"), ("operation_steps", "operation")):
            columns = connection.execute(text(f"SELECT * FROM {prefix}{table} LIMIT 0")).keys()
            changed = {key: f"{key} || i", "wake_at": "wake_at + i"}
            copy = f"""
                INSERT INTO {prefix}{table}
                WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < :copies)
                SELECT {", ".join(changed.get(name, name) for name in columns)}
                FROM n, {prefix}{table} WHERE {key} = :id
            """
            connection.execute(text(copy), {"copies": copies, "id": id})
            # Or the round would pay for the filling.
            if engine.name == "postgresql":
                connection.execute(text(f"VACUUM ANALYZE {prefix}{table}"))
        if engine.name == "postgresql":
            connection.execute(text("CHECKPOINT"))
