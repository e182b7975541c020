"""SIGKILL inside and between the steps of one order, each time in a new process."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from surefoot import Caller
from tests.operations.checkout import PAID, REFUNDED, Checkout, add_family
from tests.operations.conftest import bearing, ending, eventually
from tests.operations.dying import WRITES
from tests.support.server import PROJECT_ROOT, Server

ON_THE_WAY = ["reserve", "reserved", "before paying", "pay", "paid", "confirm", "confirmed"]
ON_THE_WAY_BACK = ["refund", "release"]


@pytest.mark.parametrize(
    ("any_url", "kind", "retries", "points"),
    [
        ("postgres", "async", True, ON_THE_WAY),
        ("sqlite", "sync", False, ON_THE_WAY),
        ("pgbouncer", "sync", True, ON_THE_WAY_BACK),
        ("sqlite", "async", False, ON_THE_WAY_BACK),
    ],
    indirect=["any_url"],
)
def test_an_order_ends_with_one_charge_and_each_row_once(
    any_url, kind, retries, points, open_shop, tmp_path, stack
):
    front = open_shop(any_url, make=Checkout, operations_runner=False)
    is_undone = points is ON_THE_WAY_BACK
    front.script("confirm", "decline" if is_undone else "pass")
    for point in points:
        front.script(point, "die")
    env = {"APP_DATABASE_URL": any_url, "APP_IDEMPOTENCY_LEASE": "1s", "SHOP_DIRECTORY": tmp_path}
    env = {name: str(value) for name, value in env.items()}
    server = stack.enter_context(
        Server("tests.operations.checkout:make_app", env=env, factory=True)
    )
    request = {"json": {}, "headers": {**bearing("ana"), "Idempotency-Key": "k"}}
    path = f"/v1/starts/{kind}?wait=30s"

    for point in points:
        if retries or point == points[0]:
            with pytest.raises(httpx.TransportError):
                httpx.post(server.url + path, timeout=60, **request)
        eventually(lambda: not server.running)
        assert (tmp_path / f"script-{point}").read_text() == ""
        # It may reach the next point, and die, before it has said that it is ready.
        with suppress(RuntimeError):
            server.start()

    headers = request["headers"] | {"Prefer": "respond-async"}
    eventually(lambda: front.books() == (REFUNDED if is_undone else PAID))
    outcome = front.client.outcome(
        front.client.post(path, json={}, headers=headers).headers["Location"]
    )
    assert ending(outcome) == (("FAILED", "DECLINED") if is_undone else ("SUCCEEDED", None))
    assert front.client.post(path, **request).status_code == (402 if is_undone else 201)
    assert front.books() == (REFUNDED if is_undone else PAID)


@pytest.mark.parametrize("any_url", ["sqlite", "postgres"], indirect=True)
def test_a_kill_around_each_commit_of_events_children_and_schedules(any_url, open_shop, tmp_path):
    front = open_shop(any_url, make=Checkout, operations_runner=False)
    parent, api = add_family(front.surefoot, front), front.surefoot.operations
    with front.surefoot.open_sync_session() as session:
        id = parent.start_sync(session, caller=Caller("ana")).operation_id
    env = os.environ | {"APP_DATABASE_URL": any_url, "SHOP_DIRECTORY": str(tmp_path)}
    command = [sys.executable, "-m", "tests.operations.dying", id]
    kills = subprocess.check_output(command, env=env, cwd=PROJECT_ROOT, text=True).splitlines()
    operation = api.get_sync(id)
    assert (operation.status, operation.result) == ("SUCCEEDED", 2), operation.unknown_reason
    rows, *paid = front.books()
    assert (sorted(rows), paid) == (["confirm"] * 2 + ["reserve"] * 2, [2, 0])
    assert [event.is_taken for event in operation.events] == [True]
    assert len(operation.children) == 2
    times = [each.input for each in api.list_sync(name="tick")]
    assert len(times) == len(set(times)) == 1
    assert kills == [f"{when} {point}" for point in WRITES for when in ("before", "after")]


def test_a_charge_that_a_kill_has_cut_off_is_settled_before_a_cancellation(
    sqlite_url, open_shop, tmp_path
):
    front = open_shop(sqlite_url, make=Checkout, operations_runner=False)
    front.script("pay", "hang")
    env = {"APP_DATABASE_URL": sqlite_url, "APP_IDEMPOTENCY_LEASE": "1s"}
    env["SHOP_DIRECTORY"] = str(tmp_path)
    url = front.client.start("async")
    with Server("tests.operations.checkout:make_app", env=env, factory=True) as server:
        eventually(lambda: front.times("pay"))
        server.kill()
    assert front.client.post(f"{url}:cancel").json()["data"]["status"] == "RUNNING"
    open_shop(sqlite_url, make=Checkout, idempotency_lease="1s")
    assert ending(front.client.outcome(url)) == ("CANCELLED", "OPERATION_CANCELLED")
    assert front.books() == REFUNDED
