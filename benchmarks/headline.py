"""The headline table: Surefoot against the fastest peer for each kind of work, from one run."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from benchmarks import report
from benchmarks.checks import blaming
from benchmarks.contenders import (
    ABSURD,
    BARE,
    BARE_SQLITE,
    CHECKOUT_BARE,
    DBOS,
    PEERS_POSTGRES,
    PEERS_REDIS,
    PEERS_SQLITE,
    PEERS_SQLITE_SLOWAPI,
    STEPS,
    SUREFOOT,
    SUREFOOT_COMMITS,
    SUREFOOT_SQLITE,
    SUREFOOT_SQLITE_COMMITS,
    Contender,
)
from benchmarks.deployment import Backends, deploy
from benchmarks.load import CPU, RATE, Load
from benchmarks.options import Figures, Options
from benchmarks.steps import CheckoutLoad
from benchmarks.workloads import CHECKOUT, GET, REPLAY, SYNC_WRITE, WRITE

# The machine's speed drifts, so many short rounds compare better than a few long ones.
OPTIONS = Options(rounds=4, seconds=2)


@dataclass(frozen=True)
class Row:
    """Surefoot against the fastest peer of one kind. The target is our rate over the peer's."""

    title: str
    peer: Contender
    target: float | None = None


@dataclass(frozen=True)
class Work:
    """One load, and the rows that are read from its rounds."""

    load: Load
    rows: Sequence[Row]
    bare: Contender
    # By the words that tell one from another in a row's title.
    subjects: Mapping[str, Contender]
    bare_load: Load | None = None
    most_rounds: int | None = None

    def entries(self) -> list[tuple[Contender, Load]]:
        peers = [row.peer for row in self.rows]
        others = (*peers, *self.subjects.values())
        return [(self.bare, self.bare_load or self.load), *((each, self.load) for each in others)]


def _writes(load: Load, title: str, postgres: float, redis: float | None = None) -> Work:
    rows = [
        Row(f"{title}; peer's keys in PostgreSQL", PEERS_POSTGRES, postgres),
        Row(f"{title}; peer's keys in Redis", PEERS_REDIS, redis),
    ]
    return Work(
        load, rows, BARE, {"Surefoot commits": SUREFOOT_COMMITS, "handler commits": SUREFOOT}
    )


WORK = {
    "write": _writes(Load(WRITE), "keyed write", postgres=1.35, redis=1.05),
    "sync": _writes(Load(SYNC_WRITE), "`def` handler", postgres=1.25),
    "single": _writes(Load(replace(WRITE, connections=1)), "one at a time", postgres=1.05),
    # Bare FastAPI cannot replay. Its nearest work is to authenticate and answer from memory.
    "replay": Work(
        Load(REPLAY),
        [Row("replay (bare: a GET)", PEERS_REDIS, 1.1)],
        BARE,
        {"": SUREFOOT},
        bare_load=Load(GET),
    ),
    "get": Work(Load(GET), [Row("GET", PEERS_REDIS, 1.35)], BARE, {"": SUREFOOT}),
    "write-sqlite": Work(
        Load(WRITE),
        [
            Row("SQLite; peer with slowapi", PEERS_SQLITE_SLOWAPI, 1.3),
            Row("SQLite; peer with throttled-py", PEERS_SQLITE),
        ],
        BARE_SQLITE,
        {"Surefoot commits": SUREFOOT_SQLITE_COMMITS, "handler commits": SUREFOOT_SQLITE},
    ),
    # DBOS is faster in its `def` style than in its async one, as the scenario `steps` shows.
    "steps": Work(
        CheckoutLoad(CHECKOUT),
        [Row("checkout; DBOS", DBOS.with_def(), 3.5), Row("checkout; Absurd", ABSURD)],
        CHECKOUT_BARE,
        {"": STEPS},
        # A round of checkouts is several times as long as the others.
        most_rounds=3,
    ),
}

HEADER = report.header(
    [
        *("Work", "Bare /s", "Peer", "Peer /s", "Surefoot /s"),
        *("Times the peer", "Range", "Target"),
        *("Peer adds µs", "Surefoot adds µs", "Peer adds CPU µs", "Surefoot adds CPU µs"),
    ]
)


def run_rounds(work: Work, backends: Backends, options: Options) -> dict[str, list[Figures]]:
    """Start and warm every contender's server once, then load one at a time, in turns."""
    with ExitStack() as stack:
        # Deploying empties Redis, so every contender is deployed before any of them stores a key.
        deployed = [(stack.enter_context(deploy(c, backends)), load) for c, load in work.entries()]
        running = []
        for deployment, load in deployed:
            with blaming(deployment.contender):
                server = stack.enter_context(deployment.server())
                load.prepare(deployment, server, options)
                load.run(deployment, server, load.warm_up_seconds)
            running.append((deployment, server, load))
        results = {deployment.contender.name: [] for deployment, _ in deployed}
        for number in range(min(options.rounds, work.most_rounds or options.rounds)):
            for deployment, server, load in running:
                contender = deployment.contender
                print(f"  round {number + 1}: {contender.name}", file=sys.stderr)
                with blaming(contender, server):
                    figures = load.run(deployment, server, load.round_seconds(options))
                results[contender.name].append(figures)
            # Rotate the order, so that no contender always goes first.
            running = running[1:] + running[:1]
    return results


def lines(work: Work, results: report.Rounds) -> Iterator[str]:
    """The work's lines of the table. Each figure is worked out from the medians of the rounds."""
    middle = {name: report.medians(rounds) for name, rounds in results.items()}
    bare = middle[work.bare.name]
    for row in work.rows:
        peer = middle[row.peer.name]
        for label, subject in work.subjects.items():
            ours = middle[subject.name]
            ratio = ours[RATE] / peer[RATE]
            rounds = zip(results[subject.name], results[row.peer.name], strict=True)
            ratios = [our_round[RATE] / their_round[RATE] for our_round, their_round in rounds]
            yield report.row(
                [
                    f"{row.title}; {label}" if label else row.title,
                    f"{bare[RATE]:,.0f}",
                    row.peer.name,
                    *(f"{each[RATE]:,.0f}" for each in (peer, ours)),
                    f"{ratio:.2f}",
                    f"{min(ratios):.2f} to {max(ratios):.2f}",
                    _verdict(ratio, row.target),
                    *(f"{1e6 / each[RATE] - 1e6 / bare[RATE]:,.0f}" for each in (peer, ours)),
                    *(f"{each[CPU] - bare[CPU]:,.0f}" for each in (peer, ours)),
                ]
            )


def _verdict(ratio: float, target: float | None) -> str:
    if target is None:
        return ""
    return f"{target:.2f} {'met' if ratio >= target else 'missed'}"
