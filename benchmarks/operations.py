"""How soon an idle worker starts an operation, and its rate with an empty and a full table.

python -m benchmarks.operations [--starts N] [--operations N] [--finished N]
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

from sqlalchemy import text
from sqlalchemy.orm import Session

from benchmarks import checks
from surefoot import Surefoot
from tests.support.server import Server
from tests.support.services import PgBouncer, Postgres, wait_until


def stamp(number: int, session: Session) -> None:
    row = {"number": number, "at": time.time()}
    session.execute(text("INSERT INTO stamps VALUES (:number, :at)"), row)


# What the worker process loads.
surefoot = Surefoot()
surefoot.operation("stamp")(stamp)


class Worker(Server):
    def __init__(self, url: str) -> None:
        command = [sys.executable, "-m", "surefoot", "worker", "benchmarks.operations:surefoot"]
        super().__init__(command=command, env={"APP_DATABASE_URL": url})

    def _ready(self) -> bool:
        return "Running operations" in self._log_since_start()


class Bench:
    """Starts operations in this process, for a worker in another."""

    def __init__(self, url: str) -> None:
        self.url, self.surefoot = url, Surefoot(url)
        self._stamp = self.surefoot.operation("stamp")(stamp)
        self._execute("CREATE TABLE stamps (number integer, at double precision)")

    def delays(self, count: int) -> list[float]:
        """Milliseconds from each commit to its function's first line."""
        committed = []
        with Worker(self.url):
            for number in range(count + 1):
                self._start(number)
                committed.append(time.time())
                time.sleep(random.uniform(0.1, 0.2))
            started = self._stamps(count + 1)
        # The first also opens the worker's connections.
        return [(s - c) * 1000 for s, c in zip(started, committed, strict=True)][1:]

    def rate(self, count: int) -> float:
        """Operations a second, working off a backlog."""
        for number in range(count):
            self._start(number)
        with Worker(self.url):
            started = self._stamps(count)
        return (count - 1) / (max(started) - min(started))

    def fill(self, count: int) -> None:
        on_sqlite = self.url.startswith("sqlite")
        table = "surefoot_operations" if on_sqlite else "surefoot.operations"
        self._execute(f"""
            INSERT INTO {table} (
                id, name, tenant, principal, status, outcome, created_at, expires_at
            )
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
            SELECT 'finished-' || i, name, tenant, principal, status, outcome, created_at,
                expires_at
            FROM n, (SELECT * FROM {table} WHERE status = 'SUCCEEDED' LIMIT 1) AS original
        """)

    def _start(self, number: int) -> None:
        with self.surefoot.open_sync_session() as session:
            self._stamp.start_sync(session, number)

    def _stamps(self, count: int) -> list[float]:
        def is_done() -> bool:
            time.sleep(0.2)
            return self._execute("SELECT count(*) FROM stamps")[0][0] >= count

        wait_until(is_done, 600, "the worker did not finish")
        rows = sorted(self._execute("DELETE FROM stamps RETURNING number, at"))
        checks.require([row[0] for row in rows] == list(range(count)), "not one row each")
        return [row[1] for row in rows]

    def _execute(self, statement: str) -> list[tuple]:
        with self.surefoot.engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=100, help="timed on an idle worker")
    parser.add_argument("--operations", type=int, default=2000, help="in each backlog")
    parser.add_argument("--finished", type=int, default=100_000, help="rows in the full table")
    options = parser.parse_args()
    print("| database | finished rows | start ms, median | start ms, slowest | per second |")
    print("|---|---|---|---|---|")
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        urls = {
            "SQLite": f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/app.db",
            "PostgreSQL": postgres.create_database(),
            "PgBouncer": stack.enter_context(PgBouncer(postgres)).create_database(),
        }
        for name, url in urls.items():
            bench = Bench(url)
            stack.callback(bench.surefoot.close)
            for finished in (0, options.finished):
                if finished:
                    bench.fill(finished)
                delays, rate = bench.delays(options.starts), bench.rate(options.operations)
                figures = f"{statistics.median(delays):.0f} | {max(delays):.0f} | {rate:.0f}"
                print(f"| {name} | {finished:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
