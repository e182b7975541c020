"""`assert_survives_crash`: what it lets pass, and what it catches."""

import pytest
from fastapi import Depends

from surefoot import Caller, DerivedKey, OperationContext, policy
from surefoot.testing import assert_survives_crash, assert_survives_race, assert_survives_retry
from tests.operations.checkout import Checkout, NewOrder, Order


def sending(shop, path):
    return lambda key: shop.client.post(path, json={}, headers={"Idempotency-Key": key})


def counting(shop):
    def count():
        rows, charges, refunds = shop.books()
        return {"rows": len(rows), "charges": charges, "refunds": refunds}

    return count


@pytest.mark.parametrize("path", ["async?wait=30s", "sync"])
def test_an_order_in_steps_passes_and_is_really_cut_off(checkout, path):
    send = sending(checkout, f"/v1/starts/{path}")
    assert assert_survives_crash(checkout.surefoot, send, counting(checkout)).status_code < 300
    _, orders, _ = checkout.books()
    assert orders >= 9
    assert all(checkout.times(step) > orders for step in ("reserve", "pay", "confirm"))


def test_an_operation_that_sleeps_and_is_undone_passes(small):
    @small.surefoot.operation("regret")
    def regret(context: OperationContext) -> None:
        order = context.step_sync(small.reserve, NewOrder(), undo=small.release)
        context.step_sync(small.pay, order, undo=small.refund)
        context.sleep_sync("2d")
        raise LookupError

    def start(_key):
        with small.surefoot.open_sync_session() as session:
            return regret.start_sync(session, caller=Caller("ana"))

    assert_survives_crash(small.surefoot, start, counting(small))
    rows, charges, refunds = small.books()
    assert rows.count("release") == charges == refunds > 10


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_handler_that_calls_a_provider_must_declare_it(checkout, is_declared):
    session = Depends(checkout.surefoot.sync_session)

    @checkout.app.post("/v1/charges", dependencies=[policy(outside_effects=is_declared)])
    def charge(session=session) -> None:
        checkout.at("charge")
        checkout.write("order", session)
        session.commit()

    proof = sending(checkout, "/v1/charges"), lambda: checkout.times("charge")
    assert_survives_retry(*proof)
    assert_survives_race(*proof)
    if is_declared:
        assert assert_survives_crash(checkout.surefoot, *proof).status_code == 200
    else:
        with pytest.raises(AssertionError, match=r"before a session's commit.*changed by 2"):
            assert_survives_crash(checkout.surefoot, *proof)


def test_a_handler_that_passes_the_derived_key_on_passes(small):
    @small.app.post("/v1/charges", dependencies=[policy(key="required", rerun_safe=True)])
    def charge(key: DerivedKey) -> None:
        small.pay(Order(id=1), key)

    assert_survives_crash(small.surefoot, sending(small, "/v1/charges"), counting(small))
    assert small.times("pay") > small.books()[1]


@pytest.mark.parametrize("point", ["reserve", "paid"], ids=["in a writing step", "between steps"])
def test_an_undeclared_effect_of_an_operation_fails(small, point):
    send = sending(small, "/v1/starts/async?wait=30s")
    with pytest.raises(AssertionError, match="changed by 2"):
        assert_survives_crash(small.surefoot, send, lambda: small.times(point))


def test_a_count_that_sees_nothing_or_an_app_that_is_not_running_fails(
    small, sqlite_url, open_shop
):
    with pytest.raises(AssertionError, match="no work at all"):
        assert_survives_crash(small.surefoot, sending(small, "/v1/starts/async"), lambda: 0)
    stopped = open_shop(sqlite_url, serve=False, make=Checkout)
    with pytest.raises(TypeError, match="with TestClient"):
        assert_survives_crash(stopped.surefoot, print, int)


def test_an_operation_that_starts_itself_again_later_passes(checkout, flow):
    def bill(session) -> None:
        checkout.write("bill", session)
        monthly.start_sync(session, after="30d")

    async def renew(context) -> None:
        await context.step(bill)

    monthly = checkout.surefoot.operation("monthly")(flow(renew))

    def start(_key):
        with checkout.surefoot.open_sync_session() as session:
            return monthly.start_sync(session, caller=Caller("ana"))

    assert_survives_crash(checkout.surefoot, start, counting(checkout))
    assert checkout.times("bill") > len(checkout.books()[0]) > 3


def test_an_effect_after_an_event_or_a_child_is_found(small):
    child = small.surefoot.operation("child")(lambda: small.at("child"))

    @small.surefoot.operation("parent")
    def parent(context: OperationContext) -> None:
        context.wait_for_sync("go", timeout="1h")
        context.call_sync(child)

    def start(_key):
        with small.surefoot.open_sync_session() as session:
            return parent.start_sync(session)

    def deliver(operation):
        with small.surefoot.open_sync_session() as session:
            small.surefoot.operations.send_sync(session, operation.id, "go")

    with pytest.raises(AssertionError, match="changed by 2"):
        assert_survives_crash(small.surefoot, start, lambda: small.times("child"), deliver=deliver)
