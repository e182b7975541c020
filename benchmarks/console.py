"""How much slower each page of the console is with 1,000,000 operations than with 1,000.

Run it as `python -m benchmarks.console`.
"""

import argparse
import logging
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import httpx
from sqlalchemy import text

from benchmarks.checks import require
from surefoot import Caller, OperationContext, Surefoot
from surefoot.operations.table import NEVER, RETENTION_MS
from surefoot.testing import run_until_idle
from tests.support.server import Server
from tests.support.services import Postgres, wait_until

REAL = 60
# The other rows are written directly, and are older than the real ones. One in ten waits for a
# worker and one in a hundred has failed. The rest have succeeded, evenly over the last 7 days.
_FILL = f"""
    WITH RECURSIVE numbers (n) AS (
        SELECT CAST(1 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < :count
    ), times AS (SELECT n, :since + n * :step AS ended FROM numbers)
    INSERT INTO {{own}}operations
        (id, name, tenant, principal, status, due_at, created_at, expires_at)
    SELECT '000000000000000000' || CAST(10000000 + n AS text), '*kind' || CAST(n % 7 AS text), '',
        'caller' || CAST(n % 1000 AS text),
        CASE WHEN n % 10 = 0 THEN 'PENDING' WHEN n % 100 = 1 THEN 'FAILED' ELSE 'SUCCEEDED' END,
        CASE WHEN n % 10 = 0 THEN ended END, ended,
        CASE WHEN n % 10 = 0 THEN {NEVER} ELSE ended + {RETENTION_MS} END
    FROM times
"""
PAGES = [
    "/",
    "/operations",
    "/operations?before=00000000000000000010000500",
    "/operations?name=kind3",
    "/operations?name=absent",
    "/operations?status=failed",
    "/operations?status=pending",
    "/operations?status=running",
    "/operations?status=unknown",
    "/operations?caller=ana",
    "/operations?name=kind3&status=failed",
    "/operations?name=kind3&status=cancelled",
    "/operations?name=pay&status=pending",
    "/operations?name=kind3&status=unknown",
    "/operations?name=kind3&status=succeeded&caller=ana",
    "/operations?name=kind3&caller=ana",
    "/operations/{id}",
    "/operations/{id}/resume",
    "/keys",
    "/limits?caller=ana",
]


def fill(url: str, count: int) -> str:
    """Store `count` operations, and return the id of one that waits for an operator."""
    surefoot = Surefoot(url)

    async def charge(number: int) -> None:
        if number < 3:
            raise TimeoutError

    @surefoot.operation("pay")
    async def pay(number: int, context: OperationContext) -> None:
        await context.step(charge, number)

    with surefoot.open_sync_session() as session:
        started = [pay.start_sync(session, n, caller=Caller("ana")) for n in range(REAL)]
        session.commit()
    run_until_idle(surefoot)
    # An hour's margin keeps the oldest rows from expiring during the run.
    span = RETENTION_MS - 3_600_000
    values = {"count": count - REAL, "since": int(time.time() * 1000) - span, "step": span // count}
    own = "surefoot_" if surefoot.engine.name == "sqlite" else "surefoot."
    with surefoot.engine.begin() as connection:
        connection.execute(text(_FILL.format(own=own)), values)
        stored = connection.scalar(text(f"SELECT count(*) FROM {own}operations"))
    require(stored == count, "the table is not full")
    if own == "surefoot.":
        with surefoot.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as direct:
            direct.exec_driver_sql("VACUUM ANALYZE surefoot.operations")
    surefoot.close()
    surefoot.engine.dispose()
    return started[0].operation_id


@contextmanager
def console(url: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "surefoot", "console", "--port", "{port}", "--database", url]
    with Server(command=command) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        client.get(wait_until(lambda: re.search(r"http\S+", server.log), 60, "No URL")[0])
        client.get("/operations")
        yield client


def milliseconds(client: httpx.Client, path: str) -> float:
    started = time.perf_counter()
    response = client.get(path)
    taken = (time.perf_counter() - started) * 1000
    require(response.status_code == 200, f"{path} got {response.status_code}")
    return taken


def compare(urls: list[str], count: int, turns: int) -> None:
    """Print the median time of each page. The two consoles take turns, so noise hits both."""
    ids = [fill(url, size) for url, size in zip(urls, (1000, count), strict=True)]
    print(f"| Page | 1,000, ms | {count:,}, ms | Ratio |\n|---|---:|---:|---:|")
    with console(urls[0]) as few, console(urls[1]) as many:
        for page, repeats in [("/", 1), *((page, turns) for page in PAGES)]:
            requests = [(few, page.format(id=ids[0])), (many, page.format(id=ids[1]))]
            times = [[milliseconds(*each) for each in requests] for _ in range(repeats)]
            small, large = map(median, zip(*times, strict=True))
            note = ", its first view in a process" if repeats == 1 else ""
            print(
                f"| `{page}`{note} | {small:.1f} | {large:.1f} | {large / small:.2f} |", flush=True
            )


def main() -> None:
    # Three operations are left waiting on purpose.
    logging.disable(logging.ERROR)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], action="append")
    parser.add_argument("--operations", type=int, default=1_000_000)
    arguments = parser.parse_args()
    for database in arguments.database or ["sqlite", "postgresql"]:
        print(f"\n### {database}\n")
        with ExitStack() as stack:
            if database == "sqlite":
                directory = stack.enter_context(tempfile.TemporaryDirectory())
                urls = [f"sqlite:///{directory}/{name}.db" for name in ("few", "many")]
            else:
                postgres = stack.enter_context(Postgres(fsync=False))
                urls = [postgres.create_database() for _ in range(2)]
            compare(urls, arguments.operations, turns=21)


if __name__ == "__main__":
    main()
