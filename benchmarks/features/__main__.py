"""Time each feature beside the plain way of doing the same work, and print a Markdown table."""

import argparse
import itertools
import signal
import sys

from benchmarks import report
from benchmarks.checks import CheckFailed
from benchmarks.contenders import Contender
from benchmarks.deployment import deploy, start_backends
from benchmarks.features import commands, messages, routes
from benchmarks.features.pairs import compare
from tests.support.services import MissingService

DATABASES = ("postgresql", "sqlite")
HEADINGS = ("Feature", "Size", "Style", "Database", "Plain ms", "Surefoot ms", "Adds ms", "Times")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="time only the features whose names have one of these words")
    add("--database", choices=DATABASES, action="append")
    add("--seconds", type=float, default=1, help="for each row (default: 1)")
    arguments = parser.parse_args()
    rows = 0
    print(report.header(HEADINGS))
    with start_backends() as backends:
        for database in arguments.database or DATABASES:
            contender = Contender("surefoot", "features", database, {"BENCH_COMMIT": "surefoot"})
            with deploy(contender, backends) as deployment:
                groups = [group.pairs(deployment) for group in (routes, messages, commands)]
                try:
                    for pair in itertools.chain(*groups):
                        if any(word in pair.feature for word in arguments.words or [""]):
                            plain, ours = compare(pair, deployment, arguments.seconds)
                            figures = (
                                plain * 1000,
                                ours * 1000,
                                (ours - plain) * 1000,
                                ours / plain,
                            )
                            names = (pair.feature, pair.size, pair.style, database)
                            print(report.row([*names, *(f"{x:,.2f}" for x in figures)]), flush=True)
                            rows += 1
                finally:
                    # A group that is left half-way still has its servers running.
                    for group in groups:
                        group.close()
    if not rows:
        parser.error("no feature's name has any of those words")


if __name__ == "__main__":
    # Unwind on SIGTERM too, or the servers would outlive this process.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (CheckFailed, MissingService) as failure:
        sys.exit(str(failure))
