"""Ordinary Python around steps, which must not charge twice or lose a value unnoticed."""

import asyncio
import time

import pytest
from pydantic import BaseModel, Field, SecretStr

from surefoot import ApiError, OperationContext
from tests.operations.checkout import NewOrder, Order
from tests.operations.conftest import ending, hurry

UNKNOWN = ("FAILED", "IDEMPOTENT_OUTCOME_UNKNOWN")


@pytest.mark.parametrize(
    "later", [["bo", "al"], ["fee", "al", "bo"]], ids=["reordered", "one added"]
)
def test_calls_that_change_places_pay_nobody_twice(checkout, kind, later):
    """As in a loop over a set, whose order differs from process to process, or after a deploy."""
    paid, orders = {}, iter([["al", "bo"]])

    def pay(seller: str, derived_key) -> None:
        checkout.at("pay")
        paid.setdefault(derived_key, seller)

    async def pay_all(context: OperationContext) -> None:
        for seller in next(orders, later):
            await context.step(pay, seller)

    def pay_all_sync(context: OperationContext) -> None:
        for seller in next(orders, later):
            context.step_sync(pay, seller)

    checkout.script("pay", "pass", "429")
    paid_out = checkout.run(pay_all if kind == "async" else pay_all_sync)
    end = ending(hurry(checkout, paid_out, "2h"))
    assert (end, list(paid.values())) == (UNKNOWN, ["al"])


def test_a_step_that_the_function_gave_up_on_is_not_forgotten(checkout):
    charges = {}

    async def pay(provider: str, derived_key) -> str:
        await asyncio.sleep(0.5 if provider == "slow" else 0)
        return charges.setdefault(derived_key, provider)

    async def place(context: OperationContext) -> str:
        try:
            return await asyncio.wait_for(context.step(pay, "slow"), 0.2)
        except TimeoutError:
            return await context.step(pay, "backup")

    outcome = checkout.client.outcome(checkout.run(place))
    assert (outcome["result"], list(charges.values())) == ("slow", ["slow"])


class WithSecret(BaseModel):
    token: SecretStr


class WithExcluded(BaseModel):
    token: str = Field("", exclude=True)


@pytest.mark.parametrize("model", [WithSecret, WithExcluded])
def test_a_result_that_json_would_change_is_never_passed_on_changed(checkout, model):
    seen = []

    def authorize(derived_key) -> model:
        return model(token="auth_1")

    def place(context: OperationContext) -> None:
        seen.append(context.step_sync(authorize))

    hurry(checkout, checkout.run(place), "12h")
    assert seen in ([], [model(token="auth_1")])


def test_what_a_step_does_to_its_argument_is_the_same_after_a_pause(checkout):
    seen = []

    def discount(order: Order, session) -> None:
        order.item = "cheap tea"

    def pay(order: Order, derived_key) -> None:
        seen.append(order.item)
        checkout.at("pay")

    def place(context: OperationContext) -> None:
        order = context.step_sync(checkout.reserve, NewOrder())
        context.step_sync(discount, order)
        context.step_sync(pay, order)

    checkout.script("pay", "break")
    hurry(checkout, checkout.run(place))
    assert len(set(seen)) == 1, seen


def test_a_refusal_in_a_task_group_keeps_its_code(checkout):
    async def place(context: OperationContext) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(context.step(checkout.reserve, NewOrder(), undo=checkout.release))
            group.create_task(context.step(checkout.pay, Order(id=1), undo=checkout.refund))
            group.create_task(context.step(checkout.pay, Order(id=2), undo=checkout.refund))

    checkout.script("before paying", "decline")
    assert ending(hurry(checkout, checkout.run(place))) == ("FAILED", "DECLINED")
    rows, charges, refunds = checkout.books()
    assert (rows, charges) == (["reserve", "release"], refunds)


@pytest.mark.parametrize("length", [4, 8])
def test_gathered_branches_are_undone_although_an_undo_pauses(checkout, length):
    async def place(context: OperationContext) -> None:
        async def buy():
            for id in range(length):
                paying = context.step(checkout.pay, Order(id=id), undo=checkout.refund)
                await asyncio.gather(paying)

        async def screen():
            for _ in range(length):
                await context.step(checkout.at, "screen", rerun_safe=True)

        await asyncio.gather(buy(), screen())

    checkout.script("screen", *["pass"] * (length - 1), "decline")
    checkout.script("refund", "503")
    assert ending(hurry(checkout, checkout.run(place), "20m")) == ("FAILED", "DECLINED")
    _, charges, refunds = checkout.books()
    assert charges == refunds > 0


def test_a_retry_joins_the_wait_and_does_not_begin_it_anew(checkout):
    checkout.script("pay", "hang")
    send = lambda **more: checkout.client.post(  # noqa: E731
        "/v1/starts/async?wait=2s", json={}, headers={"Idempotency-Key": "a", **more}
    )
    send(Prefer="wait=1")
    began = time.monotonic()
    status, took = send().status_code, time.monotonic() - began
    checkout.go()
    assert (status, took < 1.7) == (202, True)


def test_a_step_may_fail_in_a_task_group_or_be_cancelled_from_within(checkout):
    async def refuse():
        raise ApiError("FORBIDDEN")

    async def in_group(session) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    async def cancelled(session) -> None:
        (waiting := asyncio.Future()).cancel()
        await waiting

    async def place(context: OperationContext) -> list[str]:
        codes = []
        for step in (in_group, cancelled):
            try:
                await context.step(step)
            except ApiError as error:
                codes.append(error.code)
        return codes

    outcome = checkout.client.outcome(checkout.run(place))
    assert outcome["result"] == ["FORBIDDEN", "INTERNAL_ERROR"]
