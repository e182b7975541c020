"""Retry keyed transfers against real servers while faults strike, then check the books."""

import argparse
import math
import multiprocessing
import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from tests.releases.source import why_release_cannot_run
from tests.torture.checker import Violation
from tests.torture.deployment import BROKEN, SETUPS, UPGRADES
from tests.torture.faults import FAULTS
from tests.torture.trial import Outcome, run_trials

_BY_NAME = {str(setup): setup for setup in (*SETUPS, *UPGRADES, BROKEN)}


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    setups = [_BY_NAME[name] for name in options.setup] or SETUPS
    if set(setups) & set(UPGRADES) and (reason := why_release_cannot_run()):
        sys.exit(f"An upgrade cannot be tried: {reason}.")
    print(f"seed {options.seed}", flush=True)
    started, jobs = time.monotonic(), min(options.jobs, len(setups))
    run = partial(
        run_trials,
        seed=options.seed,
        writes=math.ceil(options.writes / len(setups)),
        faults=math.ceil(options.faults / len(setups)),
        kinds=options.kind,
        logs=options.logs,
    )
    # Side by side, one set-up has the cores while another waits out a fault.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as processes:
        shares = processes.map(run, [setups[job::jobs] for job in range(jobs)])
        outcomes = sorted(chain(*shares), key=lambda outcome: setups.index(outcome.setup))
    print(f"\n{table(outcomes)}\n\n{time.monotonic() - started:.0f} s in all.")
    complaints = [line for outcome in outcomes for line in _complaints(outcome)]
    complaints += [
        f"{kind} never struck"
        for kind in options.kind
        if not any(outcome.bitten[kind] for outcome in outcomes)
    ]
    print(*complaints or ["No violation, and every fault bit."], sep="\n")
    return 1 if complaints else 0


def table(outcomes: list[Outcome]) -> str:
    """In Markdown, with a column for each set-up."""
    kinds = [kind for kind in FAULTS if any(outcome.bitten[kind] for outcome in outcomes)]
    columns = [_column(outcome, kinds) for outcome in outcomes]
    head = ["", *(str(outcome.setup) for outcome in outcomes), "all"]
    rows = [head]
    for name in max(columns, key=len):
        figures = [column.get(name, 0) for column in columns]
        rows.append([name, *(f"{figure:,}" for figure in (*figures, sum(figures)))])
    widths = [max(3, *map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        "| " + " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) + " |"
        for name, *cells in rows
    )


def _column(outcome: Outcome, kinds: list[str]) -> dict[str, int]:
    found = Counter(violation for violation, _ in outcome.findings)
    return {
        **outcome.figures,
        "faults that bit": outcome.bitten.total(),
        **{f"  {kind}": outcome.bitten[kind] for kind in kinds},
        "faults that missed, not counted": outcome.missed.total(),
        "violations": found.total(),
        **{f"  {violation}": found[violation] for violation in Violation},
    }


def _complaints(outcome: Outcome) -> list[str]:
    lines = [f"{violation}: {detail}" for violation, detail in outcome.findings[:20]]
    lines += [f"{kind} did not bite" for kind in outcome.toothless]
    return [f"{outcome.setup}: {line}" for line in lines]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=__doc__)
    add, several = parser.add_argument, {"action": "extend", "nargs": "+", "default": []}
    add("--seed", type=int, default=secrets.randbelow(10**6), help="default: a random one")
    add("--writes", type=_positive, default=100_000, help="the least, in all (%(default)s)")
    add("--faults", type=int, default=300, help="in all (%(default)s)")
    add(
        "--setup",
        **several,
        choices=_BY_NAME,
        help=f"{BROKEN} must fail; upgrades run only if named",
    )
    add("--kind", **several, choices=FAULTS, help="only these faults")
    add("--jobs", type=_positive, default=3, help="set-ups at a time (%(default)s)")
    add("--logs", type=Path, help="a folder to keep the servers' and workers' logs in")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    sys.exit(main())
