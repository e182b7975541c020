"""A cancellation is raised once in the function, at the same place in every run."""

import asyncio
import time

import pytest

from surefoot import OperationContext
from tests.operations.checkout import RELEASED, NewOrder, Order
from tests.operations.conftest import CANCELLED, SUCCEEDED, ending, eventually, idle


def note(text: str, write, session) -> None:
    write(text, session)


def test_steps_in_a_finally_run_before_the_undos_but_not_on_a_pause(checkout, flow):
    async def place(context) -> None:
        await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        try:
            await context.sleep("1d")
            await context.step(note, "shipped", checkout.write)
        finally:
            await context.step(note, "unlocked", checkout.write)
            await context.sleep("1m")
            await context.step(note, "told", checkout.write)

    url = checkout.run(flow(place))
    assert (idle(checkout, url, "1h")["status"], checkout.books()[0]) == ("PENDING", ["reserve"])
    checkout.client.post(f"{url}:cancel")
    assert idle(checkout, url)["status"] == "PENDING"
    assert ending(idle(checkout, url, "1m")) == CANCELLED
    assert checkout.books()[0] == ["reserve", "unlocked", "told", "release"]


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_function_that_catches_errors_is_cancelled_all_the_same(small, flow, caught):
    async def place(context) -> str:
        await context.step(small.reserve, NewOrder(), undo=small.release)
        try:
            await context.sleep("1d")
        except caught:
            return "caught"

    url = small.run(flow(place))
    idle(small, url)
    small.client.post(f"{url}:cancel")
    assert (ending(idle(small, url)), small.books()) == (CANCELLED, RELEASED)


@pytest.mark.parametrize("grouped", [False, True])
def test_steps_that_were_gathered_are_cancelled_together(checkout, grouped):
    pay, write = checkout.pay, checkout.write

    async def place(context: OperationContext) -> None:
        steps = [context.step(pay, Order(id=id), undo=checkout.refund) for id in range(4)]
        try:
            if not grouped:
                await asyncio.gather(*steps)
            async with asyncio.TaskGroup() as group:
                for step in steps:
                    group.create_task(step)
        finally:
            await context.step(note, "unlocked", write)

    checkout.script("pay", "hang")
    url = checkout.run(place)
    eventually(lambda: checkout.times("pay"))
    checkout.client.post(f"{url}:cancel")
    checkout.go()
    assert (ending(idle(checkout, url)), checkout.books()) == (CANCELLED, (["unlocked"], 1, 1))


def test_check_cancelled_raises_between_steps_and_again_after_a_resumption(checkout):
    write = checkout.write

    def place(context: OperationContext) -> None:
        context.step_sync(checkout.reserve, NewOrder(), undo=checkout.release)
        try:
            while not (checkout.directory / "never").exists():
                context.check_cancelled()
                time.sleep(0.01)
        finally:
            context.step_sync(note, "unlocked", write)
            context.sleep_sync("1m")

    url = checkout.run(place)
    eventually(lambda: checkout.books()[0])
    checkout.client.post(f"{url}:cancel")
    assert ending(idle(checkout, url, "1m")) == CANCELLED
    assert checkout.books()[0] == ["reserve", "unlocked", "release"]


def test_a_cancellation_during_the_last_step_comes_too_late(checkout, flow):
    async def place(context) -> None:
        await context.step(checkout.pay, Order(id=1), undo=checkout.refund)

    checkout.script("pay", "hang")
    url = checkout.run(flow(place))
    eventually(lambda: checkout.times("pay"))
    checkout.client.post(f"{url}:cancel")
    checkout.go()
    assert (ending(idle(checkout, url)), checkout.books()) == (SUCCEEDED, ([], 1, 0))
