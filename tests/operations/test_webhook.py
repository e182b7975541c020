"""The sample's invoice that is paid later, on a real server."""

import json
import os
import time

import pytest

from surefoot import Surefoot
from surefoot.sample.webhooks import sign
from surefoot.testing import move_clock
from tests.operations.conftest import ending, eventually
from tests.sample.test_operations import SECRET, connect
from tests.support.server import Server

CHARGE = "01JB8Z5N3XKQ4W7R2M9T6V1C0D"


@pytest.fixture
def server(database_url, stack):
    env = {"APP_DATABASE_URL": database_url, "WORKLOGS_JWT_SECRET": SECRET}
    env["PROVIDER_WEBHOOK_SECRET"] = "shared"
    return stack.enter_context(Server(f"{__name__}:make_app", factory=True, env=env))


def test_an_invoice_is_paid_by_a_signed_webhook_or_is_voided(server, database_url, stack):
    client, surefoot = stack.enter_context(connect(server, "ana")), Surefoot(database_url)
    stack.callback(surefoot.close)

    def ask():
        accepted = client.post("/v1/invoices", json={"cents": 5, "card": "later"}).json()["data"]
        eventually(lambda: surefoot.operations.get_sync(accepted["operationId"]).wakes_at)
        return accepted["operationId"], accepted["statusUrl"]

    def deliver(id, charge=CHARGE, secret="shared", age=0):
        body, now = json.dumps({"reference": id, "charge": charge}), str(int(time.time()) - age)
        headers = {"Webhook-Timestamp": now, "Webhook-Signature": sign(secret, now, body.encode())}
        headers |= {"Content-Type": "application/json", "Authorization": ""}
        return client.post("/v1/webhooks", content=body, headers=headers).status_code

    id, url = ask()
    assert [deliver(id, secret="guess"), deliver(id, secret=""), deliver(id, age=600)] == [403] * 3
    assert client.look(url)["status"] == "PENDING"
    assert deliver(id) == 204
    paid = client.outcome(url)["result"]
    assert (paid["status"], paid["charge"], deliver(id)) == ("PAID", CHARGE, 204)

    id, url = ask()
    (unpaid, *_) = surefoot.operations.get_sync(id).steps
    assert client.get(f"/v1/invoices/{unpaid.result}").json()["data"]["status"] == "OPEN"
    server.stop()
    server.env["SAMPLE_SKEW"] = "16m"
    server.start()
    assert ending(client.outcome(url)) == ("FAILED", "NOT_PAID")
    assert client.get(f"/v1/invoices/{unpaid.result}").json()["data"]["status"] == "VOID"
    assert "refunded" not in server.log
    late = CHARGE.replace("0D", "0E")
    assert deliver(id, late) == 204
    eventually(lambda: f"refunded {late}" in server.log)

    # Neither an unknown reference nor the id of another kind of operation names an invoice.
    (refund,) = surefoot.operations.list_sync(name="invoices.refundLatePayment")
    for reference, charge in [(CHARGE, late.replace("0E", "0F")), (refund.id, CHARGE[:-1] + "G")]:
        assert deliver(reference, charge) == 204
        assert len(surefoot.operations.list_sync(name=refund.name)) == 1
        assert f"The charge {charge} is for no known invoice" in server.log


def make_app():
    """The sample, with its clock moved on."""
    from surefoot.sample.app import app, surefoot

    move_clock(surefoot, os.environ.get("SAMPLE_SKEW", "0s"))
    return app
