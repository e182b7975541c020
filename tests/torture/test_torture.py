"""A short run of each set-up, and proof that the checker can fail."""

import json
import random

import pytest

from tests.torture.__main__ import main
from tests.torture.checker import Books, Violation, check
from tests.torture.deployment import SETUPS, Backends
from tests.torture.faults import FAULTS
from tests.torture.transfers import ACCOUNTS, OPENING_BALANCE, Answer, Kind, Transfer
from tests.torture.trial import run_trial

# To keep it short, the kinds of fault are shared out among the set-ups.
SHARES = {
    "async-sqlite": ["server-sigkill", "disk-full", "hang-up-in-request"],
    "sync-sqlite": ["worker-sigkill", "disk-full", "object-store-stopped"],
    "async-postgresql": ["server-sigterm", "postgresql-crash", "cut-after-commit"],
    "sync-postgresql": ["worker-sigstop", "connections-terminated", "redis-stopped"],
    "async-pgbouncer": ["worker-sigterm", "hang-up-in-response", "redis-frozen"],
    "sync-pgbouncer": ["server-sigstop", "cut-after-commit", "object-store-frozen"],
}


@pytest.fixture(scope="module")
def backends():
    with Backends() as backends:
        yield backends


def test_the_short_runs_cover_every_fault():
    assert {kind for kinds in SHARES.values() for kind in kinds} == set(FAULTS)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_each_write_happens_once_under_faults(backends, setup):
    kinds = SHARES[str(setup)]
    outcome = run_trial(setup, backends, seed=1, writes=100, faults=len(kinds), kinds=kinds)
    assert outcome.findings == []
    assert set(outcome.bitten) == set(kinds)


def test_a_record_committed_apart_from_its_write_is_reported_as_duplicates(capsys):
    arguments = "--setup apart-postgresql --kind cut-after-commit --faults 3 --writes 50 --seed 1"
    assert main(arguments.split()) == 1
    assert capsys.readouterr().out.count(f"apart-postgresql: {Violation.DUPLICATE}") >= 3


def paid(receipt):
    return Answer(201, json.dumps({"data": {"receipt": receipt}}).encode())


def refused(status, code):
    return Answer(status, json.dumps({"error": {"code": code}}).encode())


UNKNOWN = refused(409, "IDEMPOTENT_OUTCOME_UNKNOWN")


@pytest.mark.parametrize(
    ("kind", "answers", "receipts", "spoil", "violations"),
    [
        (Kind.PLAIN, [paid("a"), paid("a")], "a", None, []),
        (Kind.PLAIN, [paid("a")], "", None, [Violation.LOST]),
        (Kind.PLAIN, [paid("a")], "b", None, [Violation.LOST]),
        (Kind.PLAIN, [paid("a")], "ab", None, [Violation.DUPLICATE]),
        (Kind.PLAIN, [paid("a"), paid("b")], "a", None, [Violation.DIFFERING]),
        (Kind.PLAIN, [], "", None, [Violation.STUCK]),
        (Kind.PLAIN, [Answer(500, b"Internal Server Error")], "", None, [Violation.BAD_ANSWER]),
        (Kind.PLAIN, [refused(500, "INTERNAL_ERROR")], "", None, [Violation.BAD_ANSWER]),
        (Kind.PLAIN, [UNKNOWN], "a", None, [Violation.BAD_ANSWER]),
        (Kind.PLAIN, [paid("a")], "a", "balance", [Violation.BALANCE]),
        (Kind.DECLINED, [refused(409, "CONFLICT")], "a", None, [Violation.UNASKED]),
        (Kind.LEASED, [UNKNOWN], "a", None, []),
        (Kind.LEASED, [UNKNOWN], "ab", None, [Violation.DUPLICATE]),
        (Kind.OPERATION, [paid(None)._replace(status=202)], "", "running", [Violation.STUCK]),
        (Kind.OPERATION, [paid(None)._replace(status=202)], "a", None, [Violation.UNASKED]),
    ],
)
def test_the_checker_names_each_violation(kind, answers, receipts, spoil, violations):
    transfer = Transfer.draw(random.Random(1), kind)
    transfer.answers, transfer.report = answers, {}
    movement = (transfer.payer, transfer.payee, transfer.amount)
    balances = dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE)
    balances[transfer.payer] -= transfer.amount * len(receipts)
    balances[transfer.payee] += transfer.amount * len(receipts) + (spoil == "balance")
    rows = [(transfer.reference, receipt, *movement) for receipt in receipts]
    books = Books(rows, balances, ["RUNNING"] if spoil == "running" else [])
    assert [violation for violation, _ in check([transfer], books)] == violations
