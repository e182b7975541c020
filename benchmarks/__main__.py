"""Run scenarios in interleaved rounds, and print their figures as Markdown."""

import argparse
import json
import os
import platform
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

from benchmarks import headline, report
from benchmarks.checks import CheckFailed, blaming
from benchmarks.deployment import Backends, deploy, start_backends
from benchmarks.options import Figures, Options
from benchmarks.scenarios import SCENARIOS, Scenario
from tests.support.services import MissingService

PACKAGES = ("surefoot", "fastapi", "uvicorn", "sqlalchemy", "asyncpg", "redis")
HEADLINE = {f"headline-{name}": work for name, work in headline.WORK.items()}
# A group stands for several names, and has its own defaults for the options.
GROUPS = {"headline": (list(HEADLINE), headline.OPTIONS)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="To start one contender by hand: python -m benchmarks.serve --help",
    )
    known = [*HEADLINE, *SCENARIOS]
    choices = ", ".join([*GROUPS, *known])
    add = parser.add_argument
    add("scenarios", nargs="*", help=f"names or globs (default: all) of {choices}")
    add("--rounds", type=int)
    add("--seconds", type=int, help="of load in each round")
    add("--keys", type=int, help="in the table, for stored-keys")
    add("--minutes", type=int, help="of load, for memory")
    add("--only", default="*", metavar="GLOB", help="these contenders only; not for headline")
    add("--json", type=Path, metavar="FILE", help="save the figures of every round")
    arguments = parser.parse_args()
    given = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    given = {name: value for name, value in given.items() if value is not None}
    if too_small := [name for name, value in given.items() if value < 1]:
        parser.error(f"--{too_small[0]} must be at least 1")
    arguments.plan = {}
    for pattern in arguments.scenarios or ["*"]:
        names, defaults = GROUPS.get(pattern, ([n for n in known if fnmatch(n, pattern)], None))
        if not names:
            parser.error(f"no scenario matches {pattern!r}; choose from {choices}")
        for name in names:
            usual = headline.OPTIONS if name in HEADLINE else Options()
            arguments.plan[name] = replace(defaults or usual, **given)
    return arguments


def run_rounds(
    scenario: Scenario, only: str, backends: Backends, options: Options
) -> dict[str, list[Figures]]:
    """Measure each contender in turn, on a new server and database in every round."""
    entries = [entry for entry in scenario.entries() if fnmatch(entry[0].name, only)]
    results: dict[str, list[Figures]] = {contender.name: [] for contender, _ in entries}
    for number in range(1, 2 if scenario.single_round else options.rounds + 1):
        for contender, measure in entries:
            print(f"  round {number}: {contender.name}", file=sys.stderr)
            with deploy(contender, backends) as deployment, blaming(contender):
                results[contender.name].append(measure(deployment, options))
        # Rotate the order, so that no contender always goes first.
        entries = entries[1:] + entries[:1]
    return results


class Run:
    """Prints each table as soon as it is measured, and keeps every round's figures."""

    def __init__(self, arguments: argparse.Namespace, backends: Backends) -> None:
        self.arguments, self.backends = arguments, backends
        self.results: dict[str, report.Rounds] = {}
        self.failed: dict[str, str] = {}

    def print_headline(self, plan: dict[str, Options]) -> None:
        # The table is printed whole at the end, so that no progress line can split it.
        lines = [headline.HEADER]
        for name, options in plan.items():
            with self._recording(name):
                self.results[name] = headline.run_rounds(HEADLINE[name], self.backends, options)
                lines += headline.lines(HEADLINE[name], self.results[name])
        print("### Against the fastest peers (`headline`)\n", *lines, "", sep="\n", flush=True)

    def print_scenario(self, name: str, options: Options) -> None:
        scenario = SCENARIOS[name]
        with self._recording(name):
            if results := run_rounds(scenario, self.arguments.only, self.backends, options):
                self.results[name] = results
                table = report.table(scenario, results)
                print(f"### {scenario.title} (`{name}`)\n\n{table}\n", flush=True)

    @contextmanager
    def _recording(self, name: str) -> Iterator[None]:
        """Report a check that fails and let the run go on. Save the figures so far."""
        print(name, file=sys.stderr)
        started = time.monotonic()
        try:
            yield
        except CheckFailed as failure:
            self.failed[name] = str(failure)
            print(f"FAILED `{name}`: {failure}\n", flush=True)
        print(f"  {name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
        if self.arguments.json:
            self._save(self.arguments.json)

    def _save(self, path: Path) -> None:
        saved = {
            "options": {name: asdict(options) for name, options in self.arguments.plan.items()},
            "machine": {"cores": os.cpu_count(), "platform": platform.platform()},
            "versions": {"python": platform.python_version()} | {p: version(p) for p in PACKAGES},
            "scenarios": self.results,
            "failed": self.failed,
        }
        path.write_text(json.dumps(saved, indent=2, ensure_ascii=False) + "\n")


def main() -> int:
    arguments = parse_arguments()
    with start_backends() as backends:
        run = Run(arguments, backends)
        if plan := {name: each for name, each in arguments.plan.items() if name in HEADLINE}:
            run.print_headline(plan)
        for name, options in arguments.plan.items():
            if name in SCENARIOS:
                run.print_scenario(name, options)
    return 1 if run.failed else 0


if __name__ == "__main__":
    # Unwind on SIGTERM too, or the servers would outlive this process.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except MissingService as missing:
        sys.exit(str(missing))
