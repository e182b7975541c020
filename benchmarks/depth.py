"""How the cost of a cursor page grows with its depth, and that of a batch with its length."""

import json
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from statistics import median

from sqlalchemy import Engine, func, insert, select

from benchmarks.apps.ledger import SORTS, Base, Entry
from benchmarks.checks import require
from benchmarks.deployment import Deployment
from benchmarks.options import Figures, Options
from tests.support.services import HOST

SIZE = 100
# This many rows at each end of the table hold the last page of every sort.
EDGE = 2000
FIRST_BOOKING = datetime(2020, 1, 1, tzinfo=UTC)

Request = tuple[str, bytes | None]


def measure(rows: int, deployment: Deployment, options: Options) -> Figures:
    """One request at a time, alternating between the two that are compared."""
    engine = deployment.engine
    Base.metadata.create_all(engine)
    _add(engine, [*range(EDGE), *range(rows - EDGE, rows)])
    sorts = [f"{name},{direction}" for name in SORTS for direction in ("asc", "desc")]
    seconds = options.seconds / (len(sorts) + 1)
    with deployment.server() as server:
        # The last cursors are found while the table is short. They stay last once it is filled.
        with closing(HTTPConnection(HOST, server.port, timeout=60)) as connection:
            ends = {sort: _first_and_last(connection, sort) for sort in sorts}
        for start in range(EDGE, rows - EDGE, 50_000):
            _add(engine, range(start, min(start + 50_000, rows - EDGE)))
        with engine.begin() as database:
            database.exec_driver_sql("ANALYZE entries")
        require(_count(engine) == rows, "the table is not full")

        with closing(HTTPConnection(HOST, server.port, timeout=60)) as connection:
            for sort, (_, last) in ends.items():
                page = json.loads(_send(connection, last))
                is_last = page["meta"]["cursor"]["next"] is None
                require(is_last and len(page["data"]) == SIZE, f"{sort} is not at its last page")
            pages = {sort: _time(connection, pair, seconds)[0] for sort, pair in ends.items()}
            (small, large), turns = _time(connection, [_batch(100), _batch(1000)], seconds)
    require(_count(engine) == rows + turns * 1100, "a batch was not written")
    ratios = {f"{sort} %": 100 * last / first for sort, (first, last) in pages.items()}
    return {
        "last page, % of first (worst sort)": max(ratios.values()),
        **ratios,
        "first page ms": median(first for first, _ in pages.values()),
        "batch of 100 ms": small,
        "batch of 1,000 ms": large,
        "1,000 / 100": large / small,
    }


def _add(engine: Engine, numbers: Iterable[int]) -> None:
    entries = [
        {
            "id": f"{number:026}",
            "owner": 0,
            "title": f"Entry {number:07}",
            "amount": number // 50 if number % 10 else None,
            "rank": number,
            "booked": FIRST_BOOKING + timedelta(seconds=number // 3),
        }
        for number in numbers
    ]
    with engine.begin() as connection:
        connection.execute(insert(Entry), entries)


def _count(engine: Engine) -> int:
    with engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(Entry))


def _first_and_last(connection: HTTPConnection, sort: str) -> list[Request]:
    first = last = (f"/v1/entries:listByCursor?size={SIZE}&sort={sort}", None)
    while cursor := json.loads(_send(connection, last))["meta"]["cursor"]["next"]:
        last = (f"{first[0]}&cursor={cursor}", None)
    return [first, last]


def _batch(length: int) -> Request:
    requests = [{"title": f"Entry {n}", "amount": n, "rank": n} for n in range(length)]
    return "/v1/entries:batchCreate", json.dumps({"requests": requests}).encode()


def _send(connection: HTTPConnection, request: Request) -> bytes:
    path, body = request
    headers = {"Authorization": "Bearer token-0"}
    if body:
        headers |= {"Content-Type": "application/json", "Idempotency-Key": str(uuid.uuid4())}
    connection.request("POST" if body else "GET", path, body, headers)
    response = connection.getresponse()
    answer = response.read()
    require(response.status < 300, f"{path} got {response.status} {answer[:300]!r}")
    return answer


def _time(
    connection: HTTPConnection, requests: Sequence[Request], seconds: float
) -> tuple[list[float], int]:
    """The median milliseconds of each request, and how many times each was sent."""
    times: list[list[float]] = [[] for _ in requests]
    deadline = time.monotonic() + seconds
    while len(times[0]) < 9 or time.monotonic() < deadline:
        for request, taken in zip(requests, times, strict=True):
            started = time.perf_counter()
            _send(connection, request)
            taken.append((time.perf_counter() - started) * 1000)
    return [median(taken) for taken in times], len(times[0])
