"""One set-up, from its first transfer to the checker's verdict."""

import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import uvloop

from tests.faults.support import execute
from tests.torture.checker import UNKNOWN, Books, Finding, Violation, check
from tests.torture.clients import STUCK, Clients
from tests.torture.deployment import UPGRADES, Backends, Deployment, Setup
from tests.torture.faults import FAULTS, Faults, kinds_for
from tests.torture.transfers import PARCELS, Kind, Transfer
from tests.torture.upgrade import Upgrade

CLIENTS = 12
# A fault can miss, say if the request in hand was just being answered. It is then tried again.
_MOST_TRIES = 8
_AUDITED = 0.02
_WRITING = """
    SELECT pid FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND datname = current_database()
"""


@dataclass
class Outcome:
    setup: Setup
    figures: dict[str, int] = field(default_factory=dict)
    bitten: Counter[str] = field(default_factory=Counter)
    missed: Counter[str] = field(default_factory=Counter)
    # The faults that missed on every try.
    toothless: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def run_trials(setups: list[Setup], **terms) -> list[Outcome]:
    with Backends() as backends:
        return [run_trial(setup, backends, **terms) for setup in setups]


def run_trial(
    setup: Setup,
    backends: Backends,
    *,
    seed: int,
    writes: int,
    faults: int,
    kinds: Sequence[str] = (),
    logs: Path | None = None,
) -> Outcome:
    """`writes` is the least: the clients go on until the last fault is over."""
    print(f"running {setup}", file=sys.stderr, flush=True)
    outcome = Outcome(setup)
    chance = random.Random(f"{seed} {setup}")
    kinds = [kind for kind in kinds_for(setup.database) if kind in kinds or not kinds]
    moments = sorted(chance.randrange(writes) for _ in range(faults))
    order = list(islice(_rounds(kinds, chance), faults))
    if setup in UPGRADES:
        # Once the database is migrated, only an upgraded server takes keys, so one comes first.
        first = next(kind for kind in order if kind.startswith("server"))
        order.insert(0, order.pop(order.index(first)))
    schedule = list(zip(moments, order, strict=False))
    with ExitStack() as stack:
        deployment = (Upgrade if setup in UPGRADES else Deployment)(setup, backends, stack)
        if logs is not None:
            stack.callback(_save_logs, deployment, logs / str(setup))
        ports = [server.port for server in deployment.servers]
        # The old release promises less for an app's own sessions.
        left_out = (Kind.CHECKOUT, Kind.OWN_SESSION) if setup in UPGRADES else ()
        clients = Clients(ports, f"{seed} {setup}", left_out=left_out)
        injector = Faults(deployment, clients, chance)
        uvloop.run(_drive(deployment, clients, injector, schedule, writes, chance, outcome))
        outcome.findings += [*injector.findings, *_inspect(deployment)]
        books = Books.read(deployment.url, deployment.provider.port)
    outcome.findings += check(clients.transfers, books)
    outcome.figures = _figures(clients.transfers, books)
    if setup in UPGRADES:
        outcome.figures |= _crossings(clients.transfers, books)
    return outcome


def _figures(transfers: list[Transfer], books: Books) -> dict[str, int]:
    answers = [transfer.answers for transfer in transfers]
    unknown = Counter(
        transfer.kind
        for transfer in transfers
        if any(answer.code == UNKNOWN for answer in transfer.answers)
    )
    reports = [
        each.report["status"] for each in transfers if each.kind is Kind.OPERATION and each.report
    ]
    actions = Counter(entry.action for entry in books.ledger)
    return {
        "keyed writes": len(answers),
        "  rows in the database": len(books.rows),
        "  retried": sum(transfer.was_retried for transfer in transfers),
        "  replayed": sum(any(answer.is_replay for answer in told) for told in answers),
        "  committed, answer lost": unknown.total() - unknown[Kind.LEASED] - unknown[Kind.CHECKOUT],
        "  outside effects, outcome unknown": unknown[Kind.LEASED],
        "  operations succeeded": reports.count("SUCCEEDED"),
        "  operations failed": reports.count("FAILED"),
        "  checkouts paid and confirmed": actions["confirm"],
        "  checkouts approved by a webhook": actions["approve"],
        "  parcels packed by children": sum(actions[parcel] for parcel in PARCELS),
        "  checkouts released": actions["release"],
        "  checkouts refunded as well": actions["refund"],
        "  checkouts left to an operator": unknown[Kind.CHECKOUT],
    }


def _crossings(transfers: list[Transfer], books: Books) -> dict[str, int]:
    """How much work went from one version to the other, which shows that both served."""
    ran_on_release = {reference: receipt.startswith("old") for reference, receipt, *_ in books.rows}
    replays, operations = Counter(), 0
    for transfer in transfers:
        if (is_old := ran_on_release.get(transfer.reference)) is None:
            continue
        crossed = [answer for answer in transfer.answers if answer.is_from_release != is_old]
        if transfer.kind is Kind.OPERATION:
            operations += any(not answer.is_replay for answer in crossed)
        else:
            replays[is_old] += any(answer.is_replay for answer in crossed)
    return {
        "  run by the release, replayed by this code": replays[True],
        "  operations started and run by different versions": operations,
    }


def _rounds(kinds: list[str], chance: random.Random) -> Iterator[str]:
    """Every kind has its turn before any has a second."""
    while kinds:
        yield from chance.sample(kinds, len(kinds))


async def _drive(deployment, clients, injector, schedule, writes, chance, outcome) -> None:
    async def inject():
        for number, (moment, kind) in enumerate(schedule):
            while clients.finished <= moment and not is_stuck():
                await asyncio.sleep(0.01)
            for _ in range(_MOST_TRIES):
                if is_stuck():
                    return
                if await FAULTS[kind](injector):
                    outcome.bitten[kind] += 1
                    break
                outcome.missed[kind] += 1
            else:
                outcome.toothless.append(kind)
            if number == 0:
                await asyncio.to_thread(deployment.after_first_fault)

    def is_stuck():
        return clients.given_up > 0

    def has_enough():
        return is_stuck() or (injecting.done() and len(clients.transfers) >= writes)

    try:
        async with asyncio.TaskGroup() as tasks:
            injecting = tasks.create_task(inject())
            for _ in range(CLIENTS):
                tasks.create_task(clients.keep_paying(has_enough))
        await _audit(clients, chance)
    finally:
        clients.close()


async def _audit(clients: Clients, chance: random.Random) -> None:
    """Repeat every request that met trouble or is unusual, and a sample of the rest."""
    deadline, queue = time.monotonic() + STUCK, iter(clients.transfers)

    async def work():
        for transfer in queue:
            if clients.given_up:
                return
            # Before the repeat, which gets a checkout's own answer once it has ended.
            if any(answer.status == 202 for answer in transfer.answers):
                await clients.follow(transfer, deadline)
            if (
                transfer.was_retried
                or transfer.kind not in (Kind.PLAIN, Kind.HANDLER_COMMITS, Kind.OWN_SESSION)
                or chance.random() < _AUDITED
            ):
                await clients.finish(transfer)

    await asyncio.gather(*(work() for _ in range(CLIENTS)))


def _inspect(deployment: Deployment) -> Iterator[Finding]:
    for process in deployment.processes:
        if not process.running:
            yield Violation.DAMAGE, f"exit status {process.exit_code}: {process.log[-300:]}"
    if deployment.on_sqlite:
        if (verdict := execute(deployment.url, "PRAGMA integrity_check")) != [("ok",)]:
            yield Violation.DAMAGE, str(verdict)
        return
    # An attempt whose client gave up may still be running.
    deadline = time.monotonic() + STUCK
    while held := execute(deployment.url, _WRITING):
        if time.monotonic() > deadline:
            yield Violation.STUCK, f"{len(held)} transactions still hold locks"
            return
        time.sleep(0.1)


def _save_logs(deployment: Deployment, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, process in enumerate(deployment.processes):
        (folder / f"{type(process).__name__.lower()}-{number}.log").write_text(process.log)
