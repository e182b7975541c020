"""Two ways of doing one piece of work, and how they are timed against each other."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from sqlalchemy import text

from benchmarks.checks import require
from benchmarks.deployment import Deployment

# A sample does the work once, and returns the seconds that it took.
Sample = Callable[[], float]
FEWEST_TURNS = 3


@dataclass(frozen=True)
class Pair:
    feature: str
    size: str
    style: str
    plain: Sample
    ours: Sample
    # The table that each sample adds rows to, and how many it adds.
    adds: tuple[str, int] = ("orders", 0)


def timed(work: Callable[[], object]) -> Sample:
    def sample() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return sample


def document(lines: int) -> dict[str, object]:
    return {"lines": [{"title": f"Item {number}", "quantity": number} for number in range(lines)]}


def compare(pair: Pair, deployment: Deployment, seconds: float) -> tuple[float, float]:
    """The median seconds of the plain way and of ours. They take turns, so noise hits both."""
    table, rows_each = pair.adds

    def count_rows() -> int:
        with deployment.engine.connect() as connection:
            return connection.scalar(text(f"SELECT count(*) FROM {table}"))

    before, turns, deadline = count_rows(), [], time.monotonic() + seconds
    while len(turns) <= FEWEST_TURNS or time.monotonic() < deadline:
        turns.append((pair.plain(), pair.ours()))
    rows, calls = count_rows() - before, 2 * len(turns)
    require(rows == rows_each * calls, f"{rows} new rows for {calls} calls")
    # The first quarter of the turns is the warm-up.
    plain, ours = zip(*turns[len(turns) // 4 :], strict=True)
    return median(plain), median(ours)
