"""Compares what the clients were told with what the database holds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from tests.faults.support import execute
from tests.torture.provider import Entry, read_ledger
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

_ORDER_EVENTS = "SELECT action, reference FROM order_events"


class Violation(StrEnum):
    LOST = "acknowledged write missing"
    DUPLICATE = "key took effect twice"
    UNASKED = "refused or unasked write kept"
    DIFFERING = "answers to one key differ"
    BALANCE = "balance wrong"
    HALF_DONE = "order half done"
    STUCK = "key or operation stuck"
    BAD_ANSWER = "500 or other wrong answer"
    NO_RECOVERY = "no recovery from a fault"
    DAMAGE = "process died or file damaged"


class Books(NamedTuple):
    """The database and the provider's ledger, once all is quiet."""

    # Reference, receipt, payer, payee and amount.
    rows: list[tuple]
    balances: dict[int, int]
    # The status of every operation, acknowledged or not.
    operations: list[str]
    # The provider's charges and refunds, and the rows of the checkouts' other steps.
    ledger: list[Entry]

    @classmethod
    def read(cls, url: str, provider_port: int) -> "Books":
        own = "surefoot_" if url.startswith("sqlite") else "surefoot."
        return cls(
            execute(url, "SELECT * FROM transfers"),
            dict(execute(url, "SELECT id, balance FROM accounts")),
            [status for (status,) in execute(url, f"SELECT status FROM {own}operations")],
            [*read_ledger(provider_port), *map(Entry._make, execute(url, _ORDER_EVENTS))],
        )


Finding = tuple[Violation, str]

UNKNOWN = "IDEMPOTENT_OUTCOME_UNKNOWN"
_EXPECTED = {Kind.DECLINED: 409, Kind.FAILS_AFTER_COMMIT: 403, Kind.OPERATION: 202}
_HANDLER_COMMITS = (
    Kind.HANDLER_COMMITS,
    Kind.FAILS_AFTER_COMMIT,
    Kind.OWN_SESSION,
    Kind.LEASED,
    Kind.RERUN_SAFE,
)

_PAID = {"reserve", "charge", "confirm"}
_RELEASED = {"reserve", "release"}
_REFUNDED = {"reserve", "charge", "refund", "release"}
_BETWEEN = {Flow.PLAIN: set(), Flow.WEBHOOK: {"approve"}, Flow.CHILDREN: set(PARCELS)}
# For each fate, the codes that a checkout may end with, and what must then have been done.
_ENDINGS = {
    Fate.CONFIRMED: {None: [_PAID]},
    Fate.DECLINED: {"CONFLICT": [_RELEASED]},
    Fate.UNCONFIRMED: {"FORBIDDEN": [_REFUNDED]},
    # The stock stays reserved, as nothing is undone after an undo that fails.
    Fate.UNREFUNDABLE: {UNKNOWN: [{"reserve", "charge"}]},
    Fate.CANCELLED: {None: [_PAID], "OPERATION_CANCELLED": [set(), _RELEASED, _REFUNDED]},
}


def check(transfers: list[Transfer], books: Books) -> Iterator[Finding]:
    receipts, balances = defaultdict(list), dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE)
    for reference, receipt, payer, payee, amount in books.rows:
        receipts[reference].append(receipt)
        balances[payer] -= amount
        balances[payee] += amount
    # Every account, which implies their sum and also catches half a transaction.
    for account, balance in balances.items():
        if books.balances.get(account) != balance:
            yield Violation.BALANCE, f"account {account} has {books.balances.get(account)}"
    actions = defaultdict(list)
    for action, reference in books.ledger:
        actions[reference].append(action)
    for transfer in transfers:
        kept, done = receipts.pop(transfer.reference, []), actions.pop(transfer.reference, [])
        for violation, detail in _check_one(transfer, kept, done):
            yield violation, f"{transfer.reference} ({transfer.kind}): {detail}"
    for reference in (*receipts, *actions):
        yield Violation.UNASKED, f"nobody sent {reference}"
    started = sum(transfer.kind in (Kind.OPERATION, Kind.CHECKOUT) for transfer in transfers)
    started += len(PARCELS) * sum(transfer.flow is Flow.CHILDREN for transfer in transfers)
    if len(books.operations) > started:
        yield Violation.DUPLICATE, f"{len(books.operations)} operations for {started} keys"
    for status, count in Counter(books.operations).items():
        if status in ("PENDING", "RUNNING"):
            yield Violation.STUCK, f"{count} operations are {status}"


def _check_one(transfer: Transfer, kept: list[str], done: list[str]) -> Iterator[Finding]:
    """`kept` holds the receipts of its rows, and `done` its actions in the ledger."""
    if len(kept) > 1:
        yield Violation.DUPLICATE, f"{len(kept)} rows"
    if len(done) > len(set(done)):
        yield Violation.DUPLICATE, ", ".join(sorted(done))
    if transfer.is_stuck or not transfer.answers:
        yield Violation.STUCK, "no final answer"
    elif transfer.kind is Kind.CHECKOUT:
        yield from _check_checkout(transfer, set(done))
    else:
        yield from _check_transfer(transfer, kept, done)


def _check_checkout(checkout: Transfer, done: set[str]) -> Iterator[Finding]:
    told, report = [a for a in checkout.answers if a.status != 202], checkout.report or {}
    # The operation's status URL must agree with what the request itself was told.
    codes = {answer.code or (None if answer.status == 201 else answer.status) for answer in told}
    if report.get("status") in ("SUCCEEDED", "FAILED", "CANCELLED"):
        codes.add(report.get("error", {}).get("code"))
    if not codes:
        yield Violation.STUCK, "it never ended"
    elif len(codes) > 1 or len({answer.content for answer in told}) > 1:
        yield Violation.DIFFERING, f"{codes}: {[answer.body[:200] for answer in told]}"
    elif (code := codes.pop()) not in _ENDINGS[checkout.fate]:
        yield Violation.BAD_ANSWER, f"{code or 'a success'}, and not {checkout.fate}"
    elif done - _BETWEEN[checkout.flow] not in _ENDINGS[checkout.fate][code] or (
        # Only a cancellation may come before the webhook or the children.
        (code != "OPERATION_CANCELLED" or "charge" in done) and not _BETWEEN[checkout.flow] <= done
    ):
        yield Violation.HALF_DONE, f"{code or 'a success'} after {sorted(done)}"


def _check_transfer(transfer: Transfer, kept: list[str], done: list[str]) -> Iterator[Finding]:
    if transfer.kind is Kind.RERUN_SAFE and not done:
        yield Violation.LOST, "it was never charged"
    if not kept and any(_says_committed(transfer, answer) for answer in transfer.answers):
        yield Violation.LOST, "it is said to be committed, and has no row"
    told = [answer for answer in transfer.answers if not _is_fair_doubt(transfer, answer)]
    if wrong := [answer for answer in told if not _is_expected(transfer, answer)]:
        yield Violation.BAD_ANSWER, f"{wrong[0].status} {wrong[0].body[:300]!r}"
    elif len({answer.content for answer in told}) > 1:
        yield Violation.DIFFERING, repr([answer.body[:100] for answer in told])
    elif told:
        yield from _check_effect(transfer, told[0], kept)


def _says_committed(transfer: Transfer, answer: Answer) -> bool:
    """Whether it says that the rows are committed, but that the handler's answer is not stored."""
    # Unless the route has outside effects, a database's failure is stored only after a commit.
    if answer.code == "DEPENDENCY_UNAVAILABLE":
        return transfer.kind is not Kind.LEASED
    return answer.code == UNKNOWN and answer.details.get("committed") is True


def _is_fair_doubt(transfer: Transfer, answer: Answer) -> bool:
    """Whether the route's promise allows this answer in place of the handler's own."""
    # With outside effects, these are honest whether the write was kept or not.
    if transfer.kind is Kind.LEASED and answer.code in (UNKNOWN, "DEPENDENCY_UNAVAILABLE"):
        return True
    return transfer.kind in _HANDLER_COMMITS and _says_committed(transfer, answer)


def _is_expected(transfer: Transfer, answer: Answer) -> bool:
    has_own_code = answer.status < 400 or answer.code in ("CONFLICT", "FORBIDDEN")
    return has_own_code and answer.status == _EXPECTED.get(transfer.kind, 201)


def _check_effect(transfer: Transfer, answer: Answer, kept: list[str]) -> Iterator[Finding]:
    receipt = answer.receipt
    if transfer.kind is Kind.OPERATION:
        if transfer.report is None:
            yield Violation.LOST, "its operation cannot be read"
            return
        receipt = transfer.report.get("result", {}).get("receipt")
    if receipt is None and kept:
        yield Violation.UNASKED, "it failed, and has a row"
    elif receipt is not None and receipt not in kept:
        yield Violation.LOST, f"receipt {receipt} has no row"
