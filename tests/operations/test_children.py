"""Child operations: `context.call` and `context.map`."""

from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from surefoot import ApiError, OperationContext
from surefoot.testing import move_clock
from tests.operations.checkout import DECLINED, RELEASED, Checkout, NewOrder, Order
from tests.operations.conftest import (
    CANCELLED,
    FAULT,
    SUCCEEDED,
    UNKNOWN,
    bearing,
    ending,
    eventually,
    id_of,
    idle,
    own_rows,
)


class Receipt(BaseModel):
    amount: Decimal = Field(serialization_alias="sum")
    caller: str


class Refused(ApiError):
    pass


def payout(shop):
    """A child that pauses for `number` seconds, so that children end out of order."""

    @shop.surefoot.operation("payout")
    async def pay_out(number: int, context: OperationContext) -> Receipt:
        await context.step(shop.pay, Order(id=number), undo=shop.refund)
        await context.sleep(f"{abs(number)}s")
        if number < 0:
            raise Refused(DECLINED, details={"number": number})
        return Receipt(amount=Decimal(number), caller=context.caller.id)

    return pay_out


def children_of(shop, url):
    return shop.surefoot.operations.list_sync(parent=id_of(url), limit=1000)


def test_a_child_starts_once_and_its_parent_gets_its_typed_result(checkout, flow):
    child, seen = payout(checkout), []

    async def parent(context) -> None:
        seen.append(await context.call(child, 3))
        await context.sleep("1s")

    assert ending(idle(checkout, checkout.run(flow(parent)), "1m")) == SUCCEEDED
    assert seen == [Receipt(amount=3, caller="ana")] * 2
    assert checkout.times("pay") == 1


def test_map_runs_its_children_side_by_side_and_keeps_their_order(database_url, open_shop, flow):
    shop = open_shop(database_url, make=Checkout, operations_concurrency=1)
    child = payout(shop)

    async def parent(context) -> list[int]:
        assert await context.map(child, []) == []
        return [int(each.amount) for each in await context.map(child, iter([300, 100, 200, 100]))]

    assert idle(shop, shop.run(flow(parent)), "301s")["result"] == [300, 100, 200, 100]
    assert shop.books() == ([], 4, 0)


def test_map_lets_all_children_end_and_then_raises_the_first_failure(checkout, flow):
    child = payout(checkout)

    async def parent(context) -> None:
        await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        try:
            await context.map(child, [3600, -2, -1])
        except Refused as error:
            raise ApiError("CONFLICT", details=error.details) from None

    url = checkout.run(flow(parent))
    assert idle(checkout, url, "10m")["status"] == "PENDING"
    assert idle(checkout, url, "1h")["error"]["details"] == {"number": -2}
    assert checkout.books() == (["reserve", "release"], 3, 2)


def test_return_exceptions_puts_each_error_in_its_place(checkout, flow):
    child = payout(checkout)

    async def parent(context) -> list[str]:
        results = await context.map(child, [-1, 1], return_exceptions=True)
        return [type(each).__name__ for each in results]

    assert idle(checkout, checkout.run(flow(parent)), "1m")["result"] == ["Refused", "Receipt"]


def test_a_childs_caller_can_read_it_but_cancels_it_through_its_parent(checkout, flow):
    child = payout(checkout)

    async def parent(context) -> None:
        await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        await context.map(child, [3600, 3600])

    url = checkout.run(flow(parent))
    idle(checkout, url)
    child_url = f"/v1/operations/{children_of(checkout, url)[0].id}"
    assert checkout.client.look(child_url)["status"] == "PENDING"
    assert checkout.client.get(child_url, headers=bearing("ben")).status_code == 404
    assert checkout.client.post(f"{child_url}:cancel").status_code == 409
    checkout.client.post(f"{url}:cancel")
    assert ending(idle(checkout, url)) == CANCELLED
    assert [each.status for each in children_of(checkout, url)] == ["CANCELLED"] * 2
    assert checkout.books() == (["reserve", "release"], 2, 2)


@pytest.mark.parametrize("cancellable", [True, False])
def test_cancelling_a_parent_stops_children_that_run_or_have_not_begun(
    database_url, open_shop, cancellable
):
    shop = open_shop(database_url, make=Checkout)

    @shop.surefoot.operation("child", concurrency=1, cancellable=cancellable)
    def child(_number: int) -> None:
        shop.at("child")

    shop.script("child", "hang")
    url = shop.run(lambda context: context.map_sync(child, range(5)))
    eventually(lambda: shop.times("child"))
    shop.client.post(f"{url}:cancel")
    if cancellable:
        shop.client.outcome(url)
    shop.go()
    assert ending(idle(shop, url)) == CANCELLED
    statuses = {each.status for each in children_of(shop, url)}
    assert (statuses, shop.times("child")) == (
        ({"CANCELLED"}, 1) if cancellable else ({"SUCCEEDED"}, 5)
    )


@pytest.mark.parametrize("action", ["resume", "close"])
def test_a_child_that_waits_for_an_operator_holds_its_parent(checkout, action):
    @checkout.surefoot.operation("child")
    def child(context: OperationContext) -> None:
        context.step_sync(checkout.at, "mail")

    checkout.script("mail", "break")
    url = checkout.run(lambda context: context.call_sync(child))
    assert idle(checkout, url, "30d")["status"] == "PENDING"
    (unknown,) = children_of(checkout, url)
    getattr(checkout.surefoot.operations, f"{action}_sync")(unknown.id)
    assert ending(idle(checkout, url)) == (SUCCEEDED if action == "resume" else UNKNOWN)


def test_a_child_is_kept_until_its_parent_has_read_it(database_url, open_shop):
    shop = open_shop(database_url, make=Checkout, idempotency_ttl="1s")
    child = payout(shop)
    url = shop.run(lambda context: len(context.map_sync(child, [1, 9 * 86400])))
    shop.run(lambda: None, name="expires")
    idle(shop, url, "8d")
    eventually(lambda: len(own_rows(shop, "operations")) == 3)
    assert idle(shop, url, "2d")["result"] == 2
    move_clock(shop.surefoot, "8d")
    eventually(lambda: not own_rows(shop, "operations"))


def test_inputs_in_another_order_get_nobodys_results(small):
    child, orders = payout(small), iter([[1, 2]])
    url = small.run(lambda context: context.map_sync(child, next(orders, [2, 1])))
    assert (ending(idle(small, url, "1m")), small.times("pay")) == (UNKNOWN, 2)


def test_children_may_have_children(checkout):
    @checkout.surefoot.operation("tree")
    async def tree(depth: int, context: OperationContext) -> int:
        return 1 + sum(await context.map(tree, [depth - 1] * 2 if depth else []))

    url = checkout.run(lambda context: context.call_sync(tree, 3))
    assert idle(checkout, url)["result"] == 15


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        (range(10_001), "at most 10,000 inputs"),
        ([1, "two"], "valid integer"),
        (None, "context.step"),
    ],
    ids=["too many", "invalid", "no operation"],
)
def test_a_bad_map_is_refused_before_any_child_starts(small, inputs, complaint, caplog):
    child = payout(small) if inputs else print

    def parent(context: OperationContext) -> None:
        context.step_sync(small.reserve, NewOrder(), undo=small.release)
        context.map_sync(child, inputs)

    assert (ending(idle(small, small.run(parent))), small.books()) == (FAULT, RELEASED)
    assert (len(own_rows(small, "operations")), complaint in caplog.text) == (1, True)


def test_a_parent_undoes_nothing_for_a_closed_child_until_it_is_resumed(checkout):
    @checkout.surefoot.operation("child")
    def child(context: OperationContext) -> None:
        context.step_sync(checkout.at, "mail")

    async def place(context) -> None:
        await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        await context.call(child)

    checkout.script("mail", "break")
    operations, url = checkout.surefoot.operations, checkout.run(place)
    idle(checkout, url)
    operations.close_sync(children_of(checkout, url)[0].id)
    assert (ending(idle(checkout, url)), checkout.times("release")) == (UNKNOWN, 0)
    operations.resume_sync(id_of(url))
    assert (ending(idle(checkout, url)), checkout.times("release")) == (UNKNOWN, 1)


def test_a_child_whose_result_cannot_be_passed_on_is_not_undone(small):
    @small.surefoot.operation("child")
    async def child(context: OperationContext) -> dict:
        await context.step(small.pay, Order(id=1), undo=small.refund)
        return {"amount": Decimal("1.50")}

    url = small.run(lambda context: context.call_sync(child))
    assert (idle(small, url)["status"], small.times("refund")) == ("PENDING", 0)
    assert len(small.surefoot.operations.list_sync(unknown=True)) == 1


class Payout(BaseModel):
    reference: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize(("kind", "input"), [(list[int], range(2)), (Payout, Payout())])
def test_an_input_that_cannot_be_recognised_later_starts_no_child(small, kind, input):
    @small.surefoot.operation("child")
    async def child(given: kind) -> None:
        pass

    url = small.run(lambda context: context.call_sync(child, input))
    assert (ending(idle(small, url)), children_of(small, url)) == (FAULT, [])


def assert_retry_is_refused(shop, url):
    with pytest.raises(ApiError, match="would start all its children again"):
        shop.surefoot.operations.retry_sync(id_of(url))


@pytest.mark.parametrize("depth", ["children", "grandchildren"])
def test_a_retry_does_not_repeat_descendants_that_succeeded(checkout, depth):
    child = payout(checkout)

    @checkout.surefoot.operation("team")
    def team(context: OperationContext) -> None:
        context.map_sync(child, [1, -2])

    def parent(context: OperationContext) -> None:
        context.map_sync(child, [1, -2]) if depth == "children" else context.call_sync(team)

    url = checkout.run(parent)
    idle(checkout, url, "1m")
    assert_retry_is_refused(checkout, url)
    assert (idle(checkout, url, "1m")["status"], checkout.books()) == ("FAILED", ([], 2, 1))


@pytest.mark.parametrize("first", ["parent", "child"])
def test_a_failed_child_can_be_retried_but_its_parent_cannot(checkout, first):
    child = payout(checkout)
    checkout.script("before paying", "decline")
    url = checkout.run(lambda context: context.call_sync(child, 1))
    idle(checkout, url)
    if first == "parent":
        assert_retry_is_refused(checkout, url)
    again = checkout.surefoot.operations.retry_sync(children_of(checkout, url)[0].id)
    assert ending(idle(checkout, again.status_url, "1m")) == SUCCEEDED
    assert_retry_is_refused(checkout, url)
    assert (idle(checkout, url, "1m")["status"], checkout.books()) == ("FAILED", ([], 1, 0))


def test_a_retry_does_not_repeat_a_child_that_has_expired(database_url, open_shop):
    shop = open_shop(database_url, make=Checkout, idempotency_ttl="1s")
    child = payout(shop)

    def parent(context: OperationContext) -> None:
        context.call_sync(child, 1)
        context.sleep_sync("8d")
        raise ApiError("CONFLICT")

    url = shop.run(parent)
    idle(shop, url, "9d")
    eventually(lambda: len(own_rows(shop, "operations")) == 1)
    assert_retry_is_refused(shop, url)
