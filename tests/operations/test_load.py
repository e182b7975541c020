"""Overload only delays, and workers without work are nearly silent."""

import asyncio
import os
import re
import threading
import time
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest
from sqlalchemy import text

from surefoot import OperationContext, Retry
from surefoot.testing import move_clock
from tests.faults.relay import Link, Relay
from tests.operations.checkout import PAID, Checkout, NewOrder, Order
from tests.operations.conftest import SUCCEEDED, UNKNOWN, bearing, ending, eventually, id_of, idle
from tests.support.server import Server
from tests.support.services import HOST

# It must be more than the 1,000 requests that may wait. At 5,000, each burst takes minutes.
BURST = int(os.environ.get("SUREFOOT_TEST_BURST", "1200"))


class Distant(Link):
    def from_client(self, data):
        time.sleep(0.02)
        super().from_client(data)


async def check_out(port, number, wait):
    """Send one checkout until it is taken. A bare socket leaves the cores to the server."""
    request = (
        f"POST /v1/checkouts?wait={wait} HTTP/1.1\r\nHost: shop\r\nConnection: close\r\n"
        f"Authorization: Bearer {number % 50}\r\nIdempotency-Key: {number}\r\n\r\n"
    )
    while True:
        reader, writer = await asyncio.open_connection(HOST, port)
        writer.write(request.encode())
        response = await reader.read()
        writer.close()
        if (status := int(response[9:12])) not in (409, 503):
            return status
        await asyncio.sleep(int(re.search(rb"retry-after: (\d+)", response)[1]))


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("any_url", "checkouts", "wait", "is_distant"),
    [
        ("postgres", BURST, "30s", False),
        ("postgres", BURST, "", False),
        ("postgres", 1200, "30s", True),
        ("sqlite", BURST, "30s", False),
        ("sqlite", BURST, "", False),
    ],
    indirect=["any_url"],
)
def test_a_burst_of_checkouts_ends_by_itself_while_reads_are_served(
    any_url, checkouts, wait, is_distant, open_shop, stack
):
    shop = open_shop(any_url, serve=False)
    url = stack.enter_context(Relay(any_url, Distant)).url if is_distant else any_url
    options = {"env": {"APP_DATABASE_URL": url}, "args": ["--backlog", "8192"]}
    server = stack.enter_context(Server("tests.operations.burst:app", **options))
    probes, is_over, slowest = Counter(), threading.Event(), [0.0]

    def probe():
        with httpx.Client(
            base_url=server.url, headers=bearing("bo"), timeout=60, trust_env=False
        ) as client:
            while not is_over.wait(0.2):
                for path in ("/v1/ready", "/v1/notes"):
                    response = client.get(path)
                    probes[path, response.status_code] += 1
                    slowest.append(response.elapsed.total_seconds())

    async def burst():
        return await asyncio.gather(*(check_out(server.port, n, wait) for n in range(checkouts)))

    def is_done():
        time.sleep(1)
        api = shop.surefoot.operations
        return not any(
            api.list_sync(status=s, limit=1, details=False) for s in ("PENDING", "RUNNING")
        )

    (prober := threading.Thread(target=probe)).start()
    began = time.monotonic()
    try:
        statuses = Counter(asyncio.run(burst()))
        eventually(is_done, timeout=400)
    finally:
        is_over.set()
        prober.join()
    print(f"{time.monotonic() - began:.0f} s, {statuses}, {probes}, slowest {max(slowest):.1f} s")
    assert set(statuses) <= {201, 202}
    assert shop.surefoot.operations.list_sync(status="FAILED") == []
    assert Counter(shop.notes()) == {"reserve": checkouts, "confirm": checkouts}
    assert set(probes) == {("/v1/ready", 200), ("/v1/notes", 200)}


@pytest.mark.parametrize("options", [{"retry": Retry(attempts=1)}, {"outside_effects": True}])
def test_waiting_for_a_connection_is_no_try(database_url, open_shop, options):
    shop, is_taken = open_shop(database_url, make=Checkout, database_pool_size=1), threading.Event()

    async def place(_new: NewOrder, context: OperationContext) -> Order:
        await context.step(asyncio.to_thread, is_taken.wait, name="wait")
        return await context.step(shop.reserve, NewOrder(), **options)

    shop.operations["place"] = shop.surefoot.operation("place")(place)
    # The step's session is a blocking one, from the pool of requests, whose time-out is made short.
    shop.surefoot._service.database.sync_runner.acquire_timeout = 0.05
    url = shop.client.post(
        "/v1/starts/place?wait=30s", json={}, headers={"Prefer": "wait=0"}
    ).headers["Location"]
    with shop.surefoot.open_sync_session() as session:
        session.execute(text("SELECT 1"))
        is_taken.set()
        time.sleep(0.5)
    assert (ending(idle(shop, url, "1m")), shop.books()[0]) == (SUCCEEDED, ["reserve"])


def test_waiting_for_a_session_that_the_step_opens_itself_is_no_try(database_url, open_shop):
    shop, keys = open_shop(database_url, make=Checkout, database_pool_size=1), []
    is_taken = threading.Event()

    def look_up(derived_key: str) -> None:
        is_taken.wait()
        keys.append(derived_key)
        with shop.surefoot.open_sync_session() as session:
            session.execute(text("SELECT 1"))

    shop.surefoot._service.database.sync_runner.acquire_timeout = 0.05
    url = shop.run(lambda context: context.step_sync(look_up, retry=Retry(attempts=1)))
    with shop.surefoot.open_sync_session() as session:
        session.execute(text("SELECT 1"))
        is_taken.set()
        time.sleep(0.5)
    assert ending(idle(shop, url, "1m")) == SUCCEEDED
    assert len(keys) > 1 and len(set(keys)) == 1


def test_the_answer_of_a_step_outlasts_an_outage(postgres_url, open_shop, stack):
    relay = stack.enter_context(Relay(postgres_url))
    shop = open_shop(relay.url, make=Checkout)
    shop.script("mail", "hang")
    url = shop.run(lambda context: context.step_sync(shop.at, "mail"))
    eventually(lambda: shop.times("mail"))
    relay.is_refusing = True
    relay.cut()
    shop.go()
    time.sleep(1)
    relay.is_refusing = False
    eventually(lambda: shop.client.get(url).json().get("data", {}).get("status") == "SUCCEEDED")
    assert shop.times("mail") == 1


@pytest.mark.parametrize(("later", "end", "calls"), [("4h", SUCCEEDED, 2), ("2d", UNKNOWN, 1)])
def test_a_plain_operation_does_not_use_its_key_again_after_five_hours(
    database_url, open_shop, kind, later, end, calls
):
    first = open_shop(database_url, serve=False, operations_grace="0s")
    with first.client:
        url = first.client.start(kind, gate="go", reads_key=True, writes=False)
        eventually(first.calls)
    first.open("go")
    second = open_shop(database_url, serve=False)
    move_clock(second.surefoot, later)
    with second.client:
        assert (ending(idle(second, url)), len(second.calls())) == (end, calls)
        if end == UNKNOWN:
            second.surefoot.operations.resume_sync(id_of(url))
            assert ending(idle(second, url)) == SUCCEEDED


@pytest.mark.long
def test_four_idle_workers_send_at_most_eight_statements_a_second(postgres_url, open_shop):
    sent = []

    class Counted(Link):
        def from_server(self, data):
            # Every answer ends with the server saying that it is ready for the next statement.
            sent.extend([None] * data.count(b"Z\0\0\0\5"))
            super().from_server(data)

    with ExitStack() as stack:
        url = stack.enter_context(Relay(postgres_url, Counted)).url
        shops = [open_shop(url, serve=False, make=Checkout) for _ in range(4)]
        for shop in shops:
            stack.enter_context(shop.client)
            shop.client.outcome(shop.client.start("async"))
        time.sleep(4)
        before = len(sent)
        time.sleep(10)
        print(f"{(len(sent) - before) / 10} a second")
        assert len(sent) - before <= 80


def test_a_start_in_the_same_process_does_not_wait_for_a_poll(checkout, monkeypatch):
    monkeypatch.setattr("surefoot.operations.runner._BUSY_INTERVAL", 3600)
    monkeypatch.setattr("surefoot.operations.runner._IDLE_INTERVAL", 3600)
    checkout.client.outcome(checkout.run(lambda: None))
    time.sleep(0.2)
    assert ending(checkout.client.outcome(checkout.client.start("async"), timeout=20)) == SUCCEEDED
    assert checkout.books() == PAID
