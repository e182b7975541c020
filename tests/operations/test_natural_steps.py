"""Ordinary Python around steps, which must not charge twice or lose a value unnoticed."""

import asyncio
import threading
import time
from datetime import timedelta
from email.utils import formatdate
from functools import cache, partial, wraps

import pytest
from pydantic import BaseModel, Field, SecretStr, create_model, field_validator
from sqlalchemy import insert, text

from surefoot import ApiError, Caller, OperationContext
from tests.operations.checkout import DECLINED, PAID, RELEASED, Checkout, NewOrder, Order
from tests.operations.conftest import FAULT, SUCCEEDED, UNKNOWN, ending, eventually, hurry, own_rows
from tests.operations.shop import Note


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


class Seller:
    def __init__(self, name, pay):
        self.name, self.transfer = name, pay

    def pay(self, derived_key) -> None:
        self.transfer(self.name, derived_key)


CALLS = {
    "closure": lambda name, pay: [lambda derived_key: pay(name, derived_key)],
    "default": lambda name, pay: [lambda derived_key, who=name: pay(who, derived_key)],
    "method": lambda name, pay: [Seller(name, pay).pay],
    "object": lambda name, pay: [Seller.pay, Seller(name, pay)],
}


@pytest.mark.parametrize("given_as", CALLS)
def test_calls_of_one_name_that_differ_in_more_than_data_are_refused(small, given_as, caplog):
    paid = []

    def pay_all(context: OperationContext) -> None:
        for seller in ("al", "bo"):
            call = CALLS[given_as](seller, lambda seller, _key: paid.append(seller))
            context.step_sync(*call, name="pay")

    assert ending(small.client.outcome(small.run(pay_all))) == ("FAILED", "INTERNAL_ERROR")
    assert (paid, "Give each its own name=" in caplog.text) == (["al"], True)


@pytest.mark.parametrize("given_as", CALLS)
def test_such_calls_may_come_in_any_order_under_names_of_their_own(small, given_as):
    paid, orders = [], iter([["al", "bo"]])

    def pay_all(context: OperationContext) -> None:
        for seller in next(orders, ["bo", "al"]):
            call = CALLS[given_as](seller, lambda seller, _key: paid.append(seller))
            context.step_sync(*call, name=f"pay {seller}")
            context.sleep_sync("1s", name=f"after {seller}")

    assert (ending(hurry(small, small.run(pay_all))), paid) == (("SUCCEEDED", None), ["al", "bo"])


async def pay_in_helper(context, sellers, paid):
    def pay(cents: int, derived_key) -> str:
        paid.append(seller)
        return seller

    for seller in sellers:  # noqa: B007 - `pay` reads it
        await context.step(pay, 500)


@pytest.mark.parametrize("defined_in", ["operation", "helper", "operation, with wraps"])
def test_an_inner_function_that_may_read_a_loop_variable_is_refused_equal_data(
    small, flow, defined_in, caplog
):
    """Its two calls look alike, so in another order each would get the other's result."""
    paid, seen, orders = [], [], iter([["al", "bo"]])

    async def pay_all(context: OperationContext) -> None:
        def pay(derived_key) -> str:
            paid.append(seller)
            return seller

        sellers = next(orders, ["bo", "al"])
        if "wraps" in defined_in:
            pay.__name__ = pay.__qualname__ = "pay"
        if defined_in == "helper":
            await pay_in_helper(context, sellers, paid)
        else:
            for seller in sellers:
                seen.append((seller, await context.step(pay)))
        await context.sleep("1s")

    end = ending(hurry(small, small.run(flow(pay_all))))
    assert [(seller, result) for seller, result in seen if seller != result] == []
    assert (end, paid) == (FAULT, ["al"])
    assert "Pass what differs as an argument, or give each call its own name=" in caplog.text


def make_poll(answer):
    def poll(order: int, derived_key) -> str:
        return answer

    return poll


poll_provider = make_poll("pending")


def test_a_function_that_a_factory_made_at_import_may_be_called_with_equal_data(small, flow):
    async def wait(context: OperationContext) -> list[str]:
        return [await context.step(poll_provider, 7) for _ in range(3)]

    assert hurry(small, small.run(flow(wait)))["result"] == ["pending"] * 3


def test_an_inner_function_may_be_called_again_with_other_data_or_another_name(small, flow):
    async def pay_all(context: OperationContext) -> list[str]:
        def pay(seller: str, derived_key) -> str:
            small.at("pay")
            return seller

        paid = [await context.step(pay, seller) for seller in ("al", "bo")]
        paid.append(await context.step(pay, "al", name="tip"))
        await context.sleep("1s")
        return paid

    result = hurry(small, small.run(flow(pay_all)))["result"]
    assert (result, small.times("pay")) == (["al", "bo", "al"], 3)


def test_a_deploy_that_makes_finished_calls_look_alike_gives_none_anothers_result(small):
    seen = []

    def pay(derived_key) -> str:
        return "paid"

    def refund(derived_key) -> str:
        return "refunded"

    async def settle(context: OperationContext) -> None:
        await context.step(pay)
        seen.append(await context.step(refund if seen else pay, name="pay"))
        await context.sleep("1s")

    assert (ending(hurry(small, small.run(settle))), seen) == (UNKNOWN, ["paid"])


def test_a_function_defined_beside_the_operation_may_repeat_its_data(small, flow):
    def poll(order: int, derived_key) -> bool:
        small.at("poll")
        return small.times("poll") == 3

    async def wait(context: OperationContext) -> None:
        while not await context.step(poll, 7):
            await context.sleep("1s")

    assert (ending(hurry(small, small.run(flow(wait)))), small.times("poll")) == (SUCCEEDED, 3)


@pytest.mark.parametrize("pauses_after", [1, 2])
def test_no_call_gets_the_result_of_another(checkout, pauses_after):
    seen, orders = [], iter([["al", "bo"]])

    async def pay(seller: str, derived_key) -> str:
        return f"paid {seller}"

    async def pay_all(context: OperationContext) -> None:
        for count, seller in enumerate(next(orders, ["bo", "al"]), 1):
            seen.append((seller, await context.step(pay, seller)))
            if count == pauses_after:
                await context.sleep("1s")

    assert ending(hurry(checkout, checkout.run(pay_all))) == UNKNOWN
    assert seen == [("al", "paid al"), ("bo", "paid bo")][:pauses_after]


def test_data_is_the_same_in_any_order_and_after_a_deploy_adds_a_field(small):
    old = create_model("Cart", tags=(set[str], ...))
    new = create_model(
        "Cart", tags=(set[str], ...), gift=(bool, False), notes=(list, Field(default_factory=list))
    )
    versions = iter([(old, {"a": 1, "b": 2})])

    def note(cart, prices, client, derived_key) -> None:
        small.at("note")

    def place(context: OperationContext) -> None:
        model, prices = next(versions, (new, {"b": 2, "a": 1}))
        client = threading.Lock()
        for tags in ("xyz", "abc"):
            context.step_sync(partial(note, model(tags=set(tags))), prices, client)
        context.sleep_sync("1s")

    assert (ending(hurry(small, small.run(place))), small.times("note")) == (("SUCCEEDED", None), 2)


def test_an_object_that_its_steps_change_is_not_taken_for_another(checkout):
    class Provider:
        token = None

        def poll(self, derived_key) -> bool:
            self.token = "logged in"
            checkout.at("poll")
            return checkout.times("poll") == 5

    def wait(context: OperationContext) -> None:
        provider = Provider()
        while not context.step_sync(provider.poll):
            pass

    checkout.script("poll", "pass", "break")
    assert ending(hurry(checkout, checkout.run(wait))) == ("SUCCEEDED", None)


def test_input_that_is_no_longer_valid_is_brought_to_an_operator(checkout, caplog):
    class Booking(BaseModel):
        day: int

        @field_validator("day")
        @classmethod
        def is_to_come(cls, day):
            assert not checkout.times("pay")
            return day

    async def book(booking: Booking, context: OperationContext) -> None:
        await context.step(checkout.pay, Order(id=1))
        await context.sleep("1h")

    assert ending(hurry(checkout, checkout.run(book, Booking(day=1)), "7h")) == UNKNOWN
    assert "day is not valid" in caplog.text


@pytest.mark.parametrize("batch", [False, True])
def test_a_default_from_the_clock_is_the_same_on_each_run_and_stays_unset(checkout, batch):
    seen, today = [], [1]

    class Period(BaseModel):
        day: int = Field(default_factory=lambda: today[0])

    class Invoice(BaseModel):
        period: Period = Field(default_factory=Period)
        others: dict[str, Period] = {}
        note: str | None = None

    def bill(invoice: Invoice) -> None:
        seen.append((invoice.period, invoice.others, invoice.model_dump(exclude_unset=True)))

    given = Invoice(others={"a": Period()})
    operation = checkout.surefoot.operation("bill", batch=batch)(bill)
    with checkout.surefoot.open_sync_session() as session:
        input = [given] if batch else given
        url = operation.start_sync(session, input, caller=Caller("ana"), after="1h").status_url
    today[0] = 2
    hurry(checkout, url, "1h")
    assert seen == [(Period(day=1), {"a": Period(day=1)}, {"others": {"a": {}}})]
    assert given.model_fields_set == {"others"}


def test_an_input_that_looks_like_one_with_drawn_defaults_stays_as_it_is(checkout):
    def echo(input: dict) -> dict:
        return input

    sent = {"surefoot:drawn": [], "input": {"admin": True}}
    assert checkout.client.outcome(checkout.run(echo, sent))["result"] == sent


def test_a_thread_that_has_timed_out_holds_up_no_undo(checkout):
    def edit(order: Order, session) -> None:
        session.get(Note, order.id).text = "edited"
        checkout.write("edit", session)

    def release(order: Order, session) -> None:
        session.get(Note, order.id).text = "released"

    def place(context: OperationContext) -> None:
        order = context.step_sync(checkout.reserve, NewOrder(), undo=release, timeout="10s")
        context.step_sync(edit, order, timeout="500ms")

    checkout.script("edit", "hang")
    try:
        assert checkout.client.outcome(checkout.run(place), timeout=20)["status"] == "FAILED"
    finally:
        checkout.go()
    assert checkout.books()[0] == ["released"]


@pytest.mark.parametrize("last", ["flush", "commit", "rollback"])
def test_a_step_that_closes_its_session_succeeds_only_if_that_drops_nothing(checkout, last):
    def confirm(session) -> None:
        with session:
            checkout.write("first", session)
            session.commit()
            checkout.write("second", session)
            getattr(session, last)()
            session.get(Note, 0)

    def place(context: OperationContext) -> None:
        context.step_sync(confirm)

    rows = {"flush": [], "commit": ["first", "second"], "rollback": ["first"]}[last]
    status = hurry(checkout, checkout.run(place))["status"]
    assert (status, checkout.books()[0]) == ("SUCCEEDED" if rows else "FAILED", rows)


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


@pytest.mark.long
def test_a_retry_joins_the_wait_and_does_not_begin_it_anew(checkout):
    checkout.script("pay", "hang")
    send = lambda **more: checkout.client.post(  # noqa: E731
        "/v1/starts/async?wait=8s", json={}, headers={"Idempotency-Key": "a", **more}
    )
    send(Prefer="wait=3")
    began = time.monotonic()
    status, took = send().status_code, time.monotonic() - began
    checkout.go()
    assert status == 202
    # About five seconds of the wait were left. A new wait would take all eight.
    assert took < 7.5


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


def place_with(checkout, pay):
    async def place(context: OperationContext) -> None:
        order = await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        await context.step(checkout.confirm, await context.step(pay, order, undo=checkout.refund))

    return checkout.run(place)


@pytest.mark.parametrize("form", ["seconds", "date", "timedelta"])
def test_a_providers_retry_after_may_be_passed_on(checkout, form):
    date = formatdate(time.time() + 600, usegmt=True)
    retry_after = {"seconds": " 600.0", "date": date, "timedelta": timedelta(minutes=10)}[form]
    errors = [ApiError("RATE_LIMIT_EXCEEDED", retry_after=retry_after)]

    def pay(order: Order, derived_key) -> Order:
        paid = checkout.pay(order, derived_key)
        if errors:
            raise errors.pop()
        return paid

    url = place_with(checkout, pay)
    wake_at = eventually(lambda: own_rows(checkout, "operations")[0].wake_at)
    assert wake_at / 1000 - time.time() == pytest.approx(600, abs=60)
    assert (hurry(checkout, url, "5m")["status"], checkout.books()) == ("SUCCEEDED", PAID)


def test_an_error_that_cannot_be_recorded_undoes_nothing_before_a_charge(checkout):
    def pay(order: Order, derived_key) -> Order:
        checkout.pay(order, derived_key)
        raise ApiError("DEPENDENCY_UNAVAILABLE", retry_after=float("inf"))

    outcome = hurry(checkout, place_with(checkout, pay))
    assert (ending(outcome), checkout.books()) == (UNKNOWN, (["reserve"], 1, 0))


def test_a_decline_may_hold_the_providers_own_exception(checkout):
    class CardError(Exception):
        def __init__(self, message, _code):
            super().__init__(message)

    def pay(_order: Order, derived_key) -> Order:
        raise ApiError(DECLINED, details={"reason": CardError("no funds", 51)})

    error = checkout.client.outcome(place_with(checkout, pay))["error"]
    assert (error["details"], checkout.books()) == ({"reason": "no funds"}, RELEASED)


def test_what_is_supplied_may_come_before_the_data(checkout):
    def write(session, first: str, derived_key, *more: str) -> str:
        checkout.write(written := "".join((first, *more)), session)
        return written

    def erase(derived_key, session, written: str) -> None:
        checkout.write(f"not {written}", session)

    @wraps(erase)
    def decorated(*data, derived_key, session):
        return erase(derived_key, session, *data)

    def by_name(*, item: str, derived_key) -> None: ...

    async def place(context: OperationContext) -> None:
        await context.step(cache(write), "a", undo=erase, name="cached")
        await context.step(write, "b", "c", undo=decorated)
        await context.step(by_name, "d")

    assert ending(checkout.client.outcome(checkout.run(place))) == ("FAILED", "INTERNAL_ERROR")
    assert checkout.books()[0] == ["a", "bc", "not bc", "not a"]


@pytest.mark.parametrize("is_made_in_step", [True, False])
def test_a_step_cannot_write_a_file_that_a_later_run_would_lack(checkout, caplog, is_made_in_step):
    async def export(context: OperationContext) -> None:
        file = None if is_made_in_step else context.file("a.csv")

        def write(session) -> None:
            file.write("a") if file else context.file("a.csv")

        await context.step(write)

    assert ending(checkout.client.outcome(checkout.run(export))) == ("FAILED", "INTERNAL_ERROR")
    assert "write it between steps" in caplog.text


def test_a_delay_until_a_moment_that_has_passed_is_none(checkout):
    late = timedelta(seconds=-1)

    @checkout.surefoot.operation("remind")
    async def remind(context: OperationContext) -> str:
        await context.sleep(late)
        return "reminded"

    with checkout.surefoot.open_sync_session() as session:
        url = remind.start_sync(session, after=late, caller=Caller("ana")).status_url
    assert checkout.client.outcome(url)["result"] == "reminded"


def test_statements_that_are_gathered_in_a_step_commit_together(postgres_url, open_shop):
    shop = open_shop(postgres_url, make=Checkout)

    async def write_both(session) -> None:
        # The pool is new, so each of them waits for a connection.
        writes = (session.execute(insert(Note).values(text=each)) for each in "ab")
        await asyncio.gather(*writes, return_exceptions=True)

    async def place(context: OperationContext) -> None:
        await context.step(write_both)

    assert shop.client.outcome(shop.run(place))["status"] == "SUCCEEDED"
    assert sorted(shop.books()[0]) == ["a", "b"]


def test_a_step_may_be_read_only(postgres_url, open_shop, kind):
    shop = open_shop(postgres_url, make=Checkout)

    def count(session) -> int:
        session.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))
        return session.scalar(text("SELECT count(*) FROM notes"))

    async def count_async(session) -> int:
        return await session.run_sync(count)

    async def audit(context: OperationContext) -> list[int]:
        step = count_async if kind == "async" else count
        before = await context.step(step)
        await context.step(shop.reserve, NewOrder())
        return [before, await context.step(step)]

    assert shop.client.outcome(shop.run(audit), timeout=10)["result"] == [0, 1]
