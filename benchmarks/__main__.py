"""Run scenarios in interleaved rounds, each on a new server and database, and print Markdown."""

import argparse
import json
import os
import platform
import signal
import sys
from dataclasses import asdict
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

from benchmarks import report
from benchmarks.checks import CheckFailed
from benchmarks.deployment import Backends, deploy, start_backends
from benchmarks.options import Figures, Options
from benchmarks.scenarios import SCENARIOS, Scenario
from tests.support.services import MissingService

PACKAGES = ("surefoot", "fastapi", "uvicorn", "sqlalchemy", "asyncpg", "redis")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="To start one contender by hand: python -m benchmarks.serve --help",
    )
    add = parser.add_argument
    add("scenarios", nargs="*", help=f"names or globs (default: all) of {', '.join(SCENARIOS)}")
    add("--rounds", type=int, default=Options.rounds)
    add("--seconds", type=int, default=Options.seconds, help="of load in each round")
    add("--keys", type=int, default=Options.keys, help="in the table, for stored-keys")
    add("--requests", type=int, default=Options.requests, help="in all, for memory")
    add("--only", default="*", metavar="GLOB", help="measure only these contenders")
    add("--json", type=Path, metavar="FILE", help="save the figures of every round")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.seconds, arguments.keys, arguments.requests) < 1:
        parser.error("--rounds, --seconds, --keys and --requests must be at least 1")
    names = []
    for pattern in arguments.scenarios or ["*"]:
        if not (matches := [name for name in SCENARIOS if fnmatch(name, pattern)]):
            parser.error(f"no scenario matches {pattern!r}; choose from {', '.join(SCENARIOS)}")
        names += matches
    arguments.scenarios = list(dict.fromkeys(names))
    return arguments


def run_rounds(
    scenario: Scenario, only: str, backends: Backends, options: Options
) -> dict[str, list[Figures]]:
    entries = [entry for entry in scenario.entries() if fnmatch(entry[0].name, only)]
    results: dict[str, list[Figures]] = {contender.name: [] for contender, _ in entries}
    for number in range(1, 2 if scenario.single_round else options.rounds + 1):
        for contender, measure in entries:
            print(f"  round {number}: {contender.name}", file=sys.stderr)
            with deploy(contender, backends) as deployment:
                try:
                    results[contender.name].append(measure(deployment, options))
                except (CheckFailed, TimeoutError) as failure:
                    raise CheckFailed(f"{contender.name}: {failure}") from None
        # Rotated, so that nobody always goes first.
        entries = entries[1:] + entries[:1]
    return results


def main() -> int:
    arguments = parse_arguments()
    options = Options(arguments.rounds, arguments.seconds, arguments.keys, arguments.requests)
    saved = {
        "options": asdict(options),
        "machine": {"cores": os.cpu_count(), "platform": platform.platform()},
        "versions": {"python": platform.python_version()} | {p: version(p) for p in PACKAGES},
        "scenarios": {},
        "failed": {},
    }
    with start_backends() as backends:
        for name in arguments.scenarios:
            scenario = SCENARIOS[name]
            print(f"### {scenario.title} (`{name}`)\n", flush=True)
            try:
                if results := run_rounds(scenario, arguments.only, backends, options):
                    saved["scenarios"][name] = results
                    print(report.table(scenario, results), end="\n\n", flush=True)
            except CheckFailed as failure:
                saved["failed"][name] = str(failure)
                print(f"FAILED {failure}\n", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(saved, indent=2, ensure_ascii=False) + "\n")
    return 1 if saved["failed"] else 0


if __name__ == "__main__":
    # Unwind on SIGTERM too, or the servers would outlive us.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except MissingService as missing:
        sys.exit(str(missing))
