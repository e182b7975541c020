"""What the clients ask for, and all that they were told about it."""

import json
import random
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tests.torture.provider import Trouble

ACCOUNTS = 200
OPENING_BALANCE = 1_000_000
CUSTOMERS = 20


class Kind(StrEnum):
    # Surefoot commits, so the promise is "exactly once".
    PLAIN = "plain"
    # Its response is above 8 KiB, so it goes to the object store.
    LARGE = "large"
    # The handler writes, then refuses without committing.
    DECLINED = "declined"
    # The promise is "once, and the answer follows".
    HANDLER_COMMITS = "handler commits"
    FAILS_AFTER_COMMIT = "fails after commit"
    # The same, on a session of the app's own.
    OWN_SESSION = "own session"
    # The route declares outside effects, so the promise is "never twice".
    LEASED = "leased"
    # The same, but it charges under the derived key before it commits, and may be run again.
    RERUN_SAFE = "rerun safe"
    # A worker makes the transfer later.
    OPERATION = "operation"
    # An order in steps, which moves no money between accounts.
    CHECKOUT = "checkout"


class Fate(StrEnum):
    """How a checkout is meant to end."""

    CONFIRMED = "confirmed"
    # The provider declines the charge.
    DECLINED = "declined"
    # The last step refuses, after the charge.
    UNCONFIRMED = "unconfirmed"
    # The same, and the provider declines the refund.
    UNREFUNDABLE = "unrefundable"
    # The client cancels it, if it has not ended within the request.
    CANCELLED = "cancelled"


class Flow(StrEnum):
    """What a checkout does between reserving and charging."""

    PLAIN = "plain"
    # It waits for a webhook, which the client sends.
    WEBHOOK = "webhook"
    # It packs its parcels in children.
    CHILDREN = "children"


PARCELS = ("pack 1", "pack 2", "pack 3")
_PERCENT = {
    Kind.PLAIN: 50,
    Kind.LARGE: 1,
    Kind.DECLINED: 2,
    Kind.HANDLER_COMMITS: 25,
    Kind.OWN_SESSION: 15,
    Kind.FAILS_AFTER_COMMIT: 2,
    Kind.LEASED: 3,
    Kind.RERUN_SAFE: 0.5,
    Kind.OPERATION: 1,
    Kind.CHECKOUT: 1,
}
_FATES = [Fate.CONFIRMED] * 3 + list(Fate)
_TROUBLES = [Trouble.NONE, Trouble.NONE, Trouble.HANGS, Trouble.FAILS]
_PATHS = {
    Kind.HANDLER_COMMITS: "/v1/payments",
    Kind.FAILS_AFTER_COMMIT: "/v1/payments",
    Kind.OWN_SESSION: "/v1/deposits",
    Kind.LEASED: "/v1/payouts",
    Kind.RERUN_SAFE: "/v1/charges",
    Kind.OPERATION: "/v1/settlements",
    Kind.CHECKOUT: "/v1/orders",
}


class Answer(NamedTuple):
    status: int
    body: bytes
    is_replay: bool = False
    retry_after: int = 0
    # In an upgrade: whether a server that still runs the old release gave it.
    is_from_release: bool = False

    @property
    def code(self) -> str | None:
        """The library's code for a failure; None for a success or a bare error."""
        if self.status < 400 or not self.body.startswith(b"{"):
            return None
        return json.loads(self.body).get("error", {}).get("code")

    @property
    def details(self) -> dict:
        return (json.loads(self.body)["error"].get("details") or {}) if self.code else {}

    @property
    def content(self):
        """All that must not differ between two answers: a failure's request id may."""
        body = json.loads(self.body) if self.code else None
        return self.status, json.dumps(body["error"]) if body else self.body

    @property
    def receipt(self) -> str | None:
        return (json.loads(self.body).get("data") or self.details).get("receipt")


@dataclass(slots=True, eq=False)
class Transfer:
    """`reference` is the idempotency key too."""

    reference: str
    kind: Kind
    payer: int
    payee: int
    amount: int
    pause: float = 0
    fate: Fate = Fate.CONFIRMED
    trouble: Trouble = Trouble.NONE
    flow: Flow = Flow.PLAIN
    # Every answer that did not say to try again.
    answers: list[Answer] = field(default_factory=list)
    was_retried: bool = False
    is_stuck: bool = False
    # What its operation's status URL said in the end.
    report: dict | None = None

    @classmethod
    def draw(cls, chance: random.Random, kind: Kind | None = None, pause: float = 0) -> "Transfer":
        is_drawn = kind is None
        kind = kind or chance.choices(list(_PERCENT), list(_PERCENT.values()))[0]
        payer, payee = chance.sample(range(ACCOUNTS), 2)
        reference = f"transfer-{chance.getrandbits(64):016x}"
        transfer = cls(reference, kind, payer, payee, chance.randint(1, 999), pause)
        if kind is Kind.CHECKOUT:
            transfer.fate, transfer.trouble = chance.choice(_FATES), chance.choice(_TROUBLES)
            transfer.flow = chance.choice(list(Flow)) if is_drawn else Flow.PLAIN
        return transfer

    def request(self, extra_header: str = "") -> bytes:
        names = ("reference", "kind", "payer", "payee", "amount", "pause", "fate", "trouble")
        body = json.dumps({name: getattr(self, name) for name in (*names, "flow")})
        return (
            f"POST {_PATHS.get(self.kind, '/v1/transfers')} HTTP/1.1\r\n{self._sender()}"
            f"Idempotency-Key: {self.reference}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n{extra_header}\r\n{body}"
        ).encode()

    def poll(self) -> bytes:
        return f"GET {self._status_url()} HTTP/1.1\r\n{self._sender()}\r\n".encode()

    def cancellation(self) -> bytes:
        return f"POST {self._status_url()}:cancel HTTP/1.1\r\n{self._sender()}\r\n".encode()

    def webhook(self) -> bytes:
        path = f"/v1/approvals/{self._status_url().rpartition('/')[2]}?reference={self.reference}"
        key = f"Idempotency-Key: {self.reference}\r\n"
        return f"POST {path} HTTP/1.1\r\n{self._sender()}{key}\r\n".encode()

    def _status_url(self) -> str:
        accepted = next(answer for answer in self.answers if answer.status == 202)
        return json.loads(accepted.body)["data"]["statusUrl"]

    def _sender(self) -> str:
        return f"Host: bank\r\nX-Customer: {self.payer % CUSTOMERS}\r\n"
