"""A short run of each set-up, and proof that the checker can fail."""

import json
import random

import pytest

from tests.torture.__main__ import main
from tests.torture.checker import Books, Violation, check
from tests.torture.deployment import SETUPS, Backends
from tests.torture.faults import FAULTS
from tests.torture.provider import Entry
from tests.torture.transfers import (
    ACCOUNTS,
    OPENING_BALANCE,
    PARCELS,
    Answer,
    Fate,
    Flow,
    Kind,
    Transfer,
)
from tests.torture.trial import run_trial

# To keep it short, the kinds of fault are shared out among the set-ups.
SHARES = {
    "async-sqlite": ["server-sigkill", "disk-full", "hang-up-in-request", "worker-killed-in-step"],
    "sync-sqlite": ["worker-sigkill", "server-killed-after-commit", "object-store-stopped"],
    "async-postgresql": ["server-sigterm", "postgresql-crash", "postgresql-read-only"],
    "sync-postgresql": ["worker-sigstop", "connections-terminated", "worker-killed-in-step"],
    "async-pgbouncer": ["worker-sigterm", "hang-up-in-response", "redis-frozen", "redis-stopped"],
    "sync-pgbouncer": [
        "server-sigstop",
        "cut-after-commit",
        "object-store-frozen",
        "redis-failover",
    ],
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


def refused(status, code, **details):
    return Answer(status, json.dumps({"error": {"code": code, "details": details}}).encode())


UNKNOWN = refused(409, "IDEMPOTENT_OUTCOME_UNKNOWN")
COMMITTED = refused(409, "IDEMPOTENT_OUTCOME_UNKNOWN", committed=True)
NO_RESULT = refused(409, "IDEMPOTENT_RESULT_UNAVAILABLE")
UNAVAILABLE = refused(503, "DEPENDENCY_UNAVAILABLE")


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
        (Kind.PLAIN, [COMMITTED], "a", None, [Violation.BAD_ANSWER]),
        (Kind.HANDLER_COMMITS, [COMMITTED, paid("a")], "a", None, []),
        (Kind.HANDLER_COMMITS, [COMMITTED], "", None, [Violation.LOST]),
        (Kind.HANDLER_COMMITS, [COMMITTED], "ab", None, [Violation.DUPLICATE]),
        (Kind.HANDLER_COMMITS, [UNKNOWN], "a", None, [Violation.BAD_ANSWER]),
        (Kind.HANDLER_COMMITS, [UNAVAILABLE], "a", None, []),
        (Kind.HANDLER_COMMITS, [UNAVAILABLE], "", None, [Violation.LOST]),
        (Kind.PLAIN, [UNAVAILABLE], "a", None, [Violation.BAD_ANSWER]),
        (Kind.OWN_SESSION, [UNKNOWN], "", None, [Violation.BAD_ANSWER]),
        (Kind.HANDLER_COMMITS, [NO_RESULT], "a", None, [Violation.BAD_ANSWER]),
        (Kind.RERUN_SAFE, [COMMITTED], "a", None, []),
        (Kind.RERUN_SAFE, [UNKNOWN], "a", None, [Violation.BAD_ANSWER]),
        (Kind.RERUN_SAFE, [paid("a")], "a", "charged twice", [Violation.DUPLICATE]),
        (Kind.RERUN_SAFE, [paid("a")], "a", "not charged", [Violation.LOST]),
        (Kind.LEASED, [UNAVAILABLE, UNKNOWN], "", None, []),
        (Kind.LEASED, [COMMITTED], "", None, [Violation.LOST]),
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
    charges = {"charged twice": 2, "not charged": 0}.get(spoil, kind is Kind.RERUN_SAFE)
    ledger = [Entry("charge", transfer.reference)] * charges
    books = Books(rows, balances, ["RUNNING"] if spoil == "running" else [], ledger)
    assert [violation for violation, _ in check([transfer], books)] == violations


ACCEPTED = paid(None)._replace(status=202)
DECLINED = refused(409, "CONFLICT")
UNCONFIRMED = refused(403, "FORBIDDEN")


@pytest.mark.parametrize(
    ("fate", "answers", "actions", "violation"),
    [
        (Fate.CONFIRMED, [ACCEPTED, paid("a")], "reserve charge confirm", None),
        (Fate.CONFIRMED, [paid("a")], "reserve charge charge confirm", Violation.DUPLICATE),
        (Fate.CONFIRMED, [paid("a")], "reserve reserve charge confirm", Violation.DUPLICATE),
        (Fate.CONFIRMED, [paid("a")], "reserve confirm", Violation.HALF_DONE),
        (Fate.CONFIRMED, [paid("a")], "reserve charge", Violation.HALF_DONE),
        (Fate.CONFIRMED, [paid("a")], "reserve charge confirm refund", Violation.HALF_DONE),
        (Fate.CONFIRMED, [paid("a"), paid("b")], "reserve charge confirm", Violation.DIFFERING),
        (Fate.CONFIRMED, [ACCEPTED], "reserve charge", Violation.STUCK),
        (Fate.CONFIRMED, [UNKNOWN], "reserve charge", Violation.BAD_ANSWER),
        (Fate.CONFIRMED, [Answer(500, b"")], "reserve charge confirm", Violation.BAD_ANSWER),
        (Fate.DECLINED, [DECLINED], "reserve release", None),
        (Fate.DECLINED, [DECLINED], "reserve", Violation.HALF_DONE),
        (Fate.UNCONFIRMED, [UNCONFIRMED], "reserve charge refund release", None),
        (Fate.UNCONFIRMED, [UNCONFIRMED], "reserve charge release", Violation.HALF_DONE),
        (Fate.UNCONFIRMED, [UNCONFIRMED], "reserve charge refund", Violation.HALF_DONE),
        (
            Fate.UNCONFIRMED,
            [UNCONFIRMED],
            "reserve charge refund refund release",
            Violation.DUPLICATE,
        ),
        (Fate.UNREFUNDABLE, [UNKNOWN], "reserve charge", None),
        (Fate.UNREFUNDABLE, [UNKNOWN], "reserve charge charge", Violation.DUPLICATE),
        (Fate.UNREFUNDABLE, [UNKNOWN], "reserve charge release", Violation.HALF_DONE),
        (Fate.UNREFUNDABLE, [UNCONFIRMED], "reserve charge", Violation.BAD_ANSWER),
        (Fate.CANCELLED, [ACCEPTED], "", None),
        (Fate.CANCELLED, [ACCEPTED, paid("a")], "reserve charge confirm", Violation.DIFFERING),
        (Fate.CANCELLED, [ACCEPTED], "reserve charge release", Violation.HALF_DONE),
    ],
)
def test_the_checker_names_each_violation_of_a_checkout(fate, answers, actions, violation):
    checkout = Transfer.draw(random.Random(1), Kind.CHECKOUT)
    checkout.fate, checkout.answers = fate, answers
    if fate is Fate.CANCELLED:
        checkout.report = {"status": "CANCELLED", "error": {"code": "OPERATION_CANCELLED"}}
    ledger = [Entry(action, checkout.reference) for action in actions.split()]
    books = Books([], dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE), [], ledger)
    assert [found for found, _ in check([checkout], books)] == ([violation] if violation else [])


@pytest.mark.parametrize(
    ("flow", "between", "violation"),
    [
        (Flow.WEBHOOK, ["approve"], None),
        (Flow.WEBHOOK, [], Violation.HALF_DONE),
        (Flow.CHILDREN, [*PARCELS], None),
        (Flow.CHILDREN, [*PARCELS[1:]], Violation.HALF_DONE),
        (Flow.CHILDREN, [*PARCELS, PARCELS[0]], Violation.DUPLICATE),
    ],
)
def test_the_checker_notices_a_missing_webhook_or_child(flow, between, violation):
    checkout = Transfer.draw(random.Random(1), Kind.CHECKOUT)
    checkout.fate, checkout.flow, checkout.answers = Fate.CONFIRMED, flow, [Answer(201, b"{}")]
    ledger = [
        Entry(each, checkout.reference) for each in ("reserve", *between, "charge", "confirm")
    ]
    books = Books([], dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE), [], ledger)
    assert [found for found, _ in check([checkout], books)] == ([violation] if violation else [])
