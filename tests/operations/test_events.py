"""Events: sent with the sender's rows, taken once and in order, or timed out."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Annotated

import pytest
from fastapi import Depends
from pydantic import BaseModel, Field, SecretStr, ValidationError
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Caller, OperationContext
from surefoot.testing import run_until_idle
from tests.operations.checkout import RELEASED, NewOrder
from tests.operations.conftest import (
    CANCELLED,
    FAULT,
    UNKNOWN,
    ending,
    eventually,
    id_of,
    idle,
    own_rows,
)
from tests.operations.shop import Note


class Payment(BaseModel):
    amount: Decimal = Field(alias="sum")


def send(shop, url, name="paid", payload=None):
    with shop.surefoot.open_sync_session() as session:
        return shop.surefoot.operations.send_sync(session, id_of(url), name, payload)


async def await_payment(context) -> str:
    try:
        return str((await context.wait_for("paid", Payment, timeout="1h")).amount)
    except TimeoutError:
        return "timed out"


@pytest.mark.parametrize("payload", [Payment(sum="1.10"), {"sum": Decimal("1.10")}])
def test_an_event_wakes_its_operation_with_a_typed_payload(checkout, flow, payload):
    url = checkout.run(flow(await_payment))
    assert idle(checkout, url, "59m")["status"] == "PENDING"
    assert send(checkout, url, "other") is True
    assert idle(checkout, url)["status"] == "PENDING"
    assert send(checkout, url, payload=payload) is True
    assert checkout.client.outcome(url)["result"] == "1.10"
    assert send(checkout, url, payload=payload) is False


@pytest.mark.parametrize("id", ["01JB8Z5N3XKQ4W7R2M9T6V1C0D", "", "no\0id"])
def test_sending_to_no_operation_is_false(checkout, id):
    assert (send(checkout, id), own_rows(checkout, "operation_events")) == (False, [])


def test_early_events_are_kept_and_each_is_taken_once_in_order(checkout, flow):
    async def collect(context) -> list[int]:
        taken = []
        for name in ("a", "b", "a", "a"):
            taken.append(await context.wait_for(name, int, timeout="1d"))
            await context.sleep("1s")
        return taken

    operation = checkout.surefoot.operation("collect")(flow(collect))
    with checkout.surefoot.open_sync_session() as session:
        url = operation.start_sync(session, caller=Caller("ana"), after="1h").status_url
    for name, number in [("b", 1), ("a", 2), ("a", 3)]:
        send(checkout, url, name, number)
    idle(checkout, url)
    assert checkout.surefoot.operations.get_sync(id_of(url)).steps == []
    assert idle(checkout, url, "2h")["status"] == "PENDING"
    send(checkout, url, "a", 4)
    assert idle(checkout, url, "2s")["result"] == [2, 1, 3, 4]


def test_a_time_out_stays_one_and_a_late_event_is_reported(checkout, flow, caplog):
    async def place(context) -> str:
        result = await await_payment(context)
        await context.sleep("1d")
        return result

    url = checkout.run(flow(place))
    idle(checkout, url, "1h")
    assert send(checkout, url, payload={"sum": 1}) is True
    assert idle(checkout, url, "1d")["result"] == "timed out"
    assert "has ended without taking 1 of its events" in caplog.text
    (event,) = checkout.surefoot.operations.get_sync(id_of(url)).events
    assert (event.name, event.payload, event.is_taken) == ("paid", {"sum": 1}, False)


def test_an_event_that_does_not_fit_raises_and_is_used_up(checkout, flow):
    async def place(context) -> str:
        with pytest.raises(ValidationError):
            await context.wait_for("paid", Payment, timeout="1h")
        return await await_payment(context)

    url = checkout.run(flow(place))
    send(checkout, url, payload={"sum": "lots"})
    assert idle(checkout, url)["status"] == "PENDING"
    send(checkout, url, payload={"sum": 2})
    assert idle(checkout, url)["result"] == "2"


@pytest.mark.parametrize("end", ["cancel", "time out"])
def test_a_wait_that_is_cancelled_or_times_out_uncaught_undoes_the_steps(checkout, flow, end):
    async def place(context) -> None:
        await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        await context.wait_for("paid", timeout="1h")

    url = checkout.run(flow(place))
    idle(checkout, url)
    if end == "cancel":
        checkout.client.post(f"{url}:cancel")
    outcome = idle(checkout, url, "0s" if end == "cancel" else "1h")
    assert (ending(outcome), checkout.books()) == (
        CANCELLED if end == "cancel" else FAULT,
        RELEASED,
    )


def test_an_event_commits_with_its_requests_rows_and_once_for_a_key(checkout):
    @checkout.app.post("/v1/hooks/{id}")
    async def hook(
        id: str, fails: bool, session: Annotated[AsyncSession, Depends(checkout.surefoot.session)]
    ) -> bool:
        session.add(Note(text="hook"))
        is_sent = await checkout.surefoot.operations.send(session, id, "paid", {"sum": 3})
        assert not fails
        return is_sent

    def post(fails, key):
        path = f"/v1/hooks/{id_of(url)}?fails={fails}"
        return checkout.client.post(path, headers={"Idempotency-Key": key})

    url = checkout.run(await_payment)
    assert post(True, "a").status_code == 500
    assert (idle(checkout, url)["status"], checkout.books()[0]) == ("PENDING", [])
    assert [post(False, "b").json()["data"] for _ in range(2)] == [True, True]
    assert (idle(checkout, url)["result"], checkout.books()[0]) == ("3", ["hook"])
    assert len(own_rows(checkout, "operation_events")) == 1
    assert "paid" not in str(own_rows(checkout, "operation_events"))


def test_a_step_may_send_an_event_to_another_operation(checkout):
    waiting = checkout.run(await_payment)

    async def tell(id: str, session) -> bool:
        return await checkout.surefoot.operations.send(session, id, "paid", {"sum": 4})

    async def place(context: OperationContext) -> bool:
        return await context.step(tell, id_of(waiting))

    assert idle(checkout, checkout.run(place, name="teller"))["result"] is True
    assert checkout.client.look(waiting)["result"] == "4"


def test_an_event_that_comes_while_the_operation_runs_is_not_slept_through(checkout):
    async def place(context: OperationContext) -> str:
        await context.step(checkout.at, "work")
        return await await_payment(context)

    checkout.script("work", "hang")
    url = checkout.run(place)
    eventually(lambda: checkout.times("work"))
    send(checkout, url, payload={"sum": 5})
    checkout.go()
    assert idle(checkout, url)["result"] == "5"


@pytest.mark.parametrize(
    ("name", "payload", "complaint"),
    [
        ("paid", "x" * 256 * 1024, "the most allowed is 256 KiB"),
        ("paid", {"token": SecretStr("hunter2")}, "SecretStr"),
        ("", None, "needs a name"),
    ],
    ids=["large", "secret", "nameless"],
)
def test_a_bad_event_is_refused_before_anything_is_stored(small, name, payload, complaint):
    url = small.run(await_payment)
    with pytest.raises((ValueError, TypeError), match=complaint):
        send(small, url, name, payload)
    assert own_rows(small, "operation_events") == []


def test_a_wait_must_have_a_time_out(small, caplog):
    url = small.run(lambda context: context.wait_for_sync("paid"))
    assert (ending(idle(small, url)), "'timeout'" in caplog.text) == (FAULT, True)


@pytest.mark.parametrize("races", [40, pytest.param(1000, marks=pytest.mark.long)])
def test_of_an_event_and_its_time_out_exactly_one_wins(checkout, races, caplog):
    surefoot, waits_since, seen = checkout.surefoot, {}, {}

    @surefoot.operation("race")
    async def race(context: OperationContext) -> str:
        waits_since.setdefault(context.id, time.monotonic())
        try:
            winner = await context.wait_for("paid", str, timeout="60ms")
        except TimeoutError:
            winner = "time-out"
        seen.setdefault(context.id, set()).add(winner)
        await context.sleep("1ms")
        return winner

    def run(seed):
        with surefoot.open_sync_session() as session:
            url = race.start_sync(session, caller=Caller("ana")).status_url
        while id_of(url) not in waits_since:
            time.sleep(0.002)
        # Most are sent around the time-out, and one in ten only after the operation has seen it.
        time.sleep(random.Random(seed).uniform(0, 0.12) if seed % 10 != 1 else 0)
        while seed % 10 == 0 and id_of(url) not in seen:
            time.sleep(0.002)
        return id_of(url), send(checkout, url, payload="event")

    with ThreadPoolExecutor(6) as threads:
        sent = dict(threads.map(run, range(races)))
    run_until_idle(surefoot, "1s")
    operations = surefoot.operations.list_sync(limit=races)
    assert {operation.result for operation in operations} == {"event", "time-out"}
    for operation in operations:
        has_won = operation.result == "event"
        assert seen[operation.id] == {operation.result}
        assert [event.is_taken for event in operation.events] == [has_won][: sent[operation.id]]
        is_reported = f"[{operation.id}] has ended without taking" in caplog.text
        assert sent[operation.id] == (has_won or is_reported)
        assert not (has_won and is_reported)


def test_an_event_that_no_longer_fits_after_a_deploy_undoes_nothing(checkout):
    class Stricter(Payment):
        currency: str

    kinds = [Payment]

    async def place(context) -> None:
        await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        await context.wait_for("paid", kinds[-1], timeout="1h")
        await context.sleep("1m")

    url = checkout.run(place)
    send(checkout, url, payload={"sum": 2})
    idle(checkout, url)
    kinds.append(Stricter)
    assert (ending(idle(checkout, url, "1h")), checkout.times("release")) == (UNKNOWN, 0)
