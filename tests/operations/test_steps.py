"""Steps within one process: results, retries, undoing, cancelling, sleeping and deploys."""

import asyncio
import time
from decimal import Decimal

import pytest
from sqlalchemy import text

from surefoot import ApiError, OperationContext, Retry
from surefoot.testing import move_clock
from tests.operations.checkout import PAID, REFUNDED, RELEASED, Checkout, NewOrder, Order
from tests.operations.conftest import CANCELLED, SUCCEEDED, UNKNOWN, ending, eventually, hurry, idle
from tests.operations.shop import Note

_FAIL_AT_COMMIT = """DO $$ BEGIN
    CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE serialization_failure; END';
    CREATE TABLE doomed (id int);
    CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON doomed INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION fail();
    INSERT INTO doomed VALUES (1);
END $$"""


def paused(shop, url, point, times=1):
    eventually(lambda: shop.times(point) == times and shop.client.look(url)["status"] == "PENDING")


def test_each_step_runs_once_and_the_last_result_is_the_operations(checkout, kind):
    outcome = checkout.client.outcome(checkout.client.start(kind, item="jam"))
    assert (outcome["status"], outcome["result"]["item"]) == ("SUCCEEDED", "jam")
    assert checkout.books() == PAID
    assert [checkout.times(step) for step in ("reserve", "pay", "confirm")] == [1, 1, 1]


def test_an_unclear_answer_is_tried_again_under_the_same_key(checkout, kind):
    checkout.script("pay", "503", "break")
    assert ending(hurry(checkout, checkout.client.start(kind))) == SUCCEEDED
    assert checkout.books() == PAID
    assert [checkout.times(step) for step in ("reserve", "pay", "confirm")] == [1, 3, 1]


def test_the_first_pause_is_about_a_second(small):
    small.script("pay", "503")
    began = time.monotonic()
    assert ending(small.client.outcome(small.client.start("async"))) == SUCCEEDED
    assert time.monotonic() - began > 0.7


def test_a_retry_after_is_honoured(small):
    small.script("before paying", "429")
    url = small.client.start("async")
    paused(small, url, "before paying")
    move_clock(small.surefoot, "59m")
    small.client.outcome(small.run(lambda: None))
    assert small.books() == (["reserve"], 0, 0)
    move_clock(small.surefoot, "1m")
    assert ending(small.client.outcome(url)) == SUCCEEDED


def test_a_refusal_undoes_the_finished_steps_last_first(checkout, kind):
    checkout.script("confirm", "decline")
    checkout.script("refund", "hang")
    url = checkout.client.start(kind)
    eventually(lambda: checkout.times("refund"))
    assert (checkout.client.look(url)["status"], checkout.times("release")) == ("RUNNING", 0)
    checkout.go()
    assert ending(checkout.client.outcome(url)) == ("FAILED", "DECLINED")
    assert checkout.books() == REFUNDED


@pytest.mark.parametrize(
    ("point", "action", "code", "books"),
    [
        ("before paying", "decline", "DECLINED", RELEASED),
        ("before paying", "401", "UNAUTHENTICATED", RELEASED),
        ("reserved", "break", "INTERNAL_ERROR", RELEASED),
        ("paid", "break", "INTERNAL_ERROR", REFUNDED),
        ("confirm", "break", "INTERNAL_ERROR", REFUNDED),
        ("confirm", "503", "DEPENDENCY_UNAVAILABLE", REFUNDED),
        ("reserve", "decline", "DECLINED", ([], 0, 0)),
    ],
)
def test_any_failure_undoes_what_was_done_and_no_more(small, kind, point, action, code, books):
    small.script(point, action)
    assert ending(small.client.outcome(small.client.start(kind))) == ("FAILED", code)
    assert small.books() == books


def test_an_undo_is_tried_again_like_any_step(checkout):
    checkout.script("confirm", "decline")
    checkout.script("refund", "break")
    assert ending(hurry(checkout, checkout.client.start("async"))) == ("FAILED", "DECLINED")
    assert (checkout.books(), checkout.times("confirm")) == (REFUNDED, 1)


def test_an_undo_that_fails_undoes_nothing_further(checkout, caplog):
    checkout.script("confirm", "decline")
    checkout.script("refund", "decline")
    url = checkout.client.start("async")
    assert ending(checkout.client.outcome(url)) == UNKNOWN
    assert checkout.books()[0] == ["reserve"]
    eventually(lambda: f"surefoot operations show {url.rpartition('/')[2]}" in caplog.text)
    move_clock(checkout.surefoot, "30d")
    assert ending(checkout.client.look(url)) == UNKNOWN


def test_after_an_unclear_try_a_401_or_429_settles_nothing(small):
    small.script("pay", "break")
    small.script("before paying", "pass", "401", "429")
    assert ending(hurry(small, small.client.start("async"), "30m")) == SUCCEEDED
    assert (small.books(), small.times("before paying")) == (PAID, 4)


def test_no_try_is_made_after_5_hours(small):
    small.script("pay", "break")
    small.script("before paying", "pass", "429")
    url = small.client.start("async")
    paused(small, url, "before paying", 2)
    move_clock(small.surefoot, "5h")
    assert ending(small.client.outcome(url)) == UNKNOWN
    assert (small.books(), small.times("before paying")) == ((["reserve"], 1, 0), 2)


@pytest.mark.parametrize(
    ("rerun_safe", "end", "mails"), [(False, UNKNOWN, 1), (True, SUCCEEDED, 2)]
)
def test_a_step_without_a_key_is_repeated_only_if_that_is_safe(small, rerun_safe, end, mails):
    async def send(context: OperationContext) -> None:
        await context.step(small.at, "mail", rerun_safe=rerun_safe)

    small.script("mail", "break")
    assert (ending(hurry(small, small.run(send))), small.times("mail")) == (end, mails)


def test_a_step_with_a_session_and_a_key_rolls_each_failed_try_back(checkout):
    def pay_and_note(session, derived_key) -> None:
        checkout.write(derived_key, session)
        checkout.at("pay")

    def place(context: OperationContext) -> None:
        context.step_sync(pay_and_note)
        context.step_sync(pay_and_note)

    checkout.script("pay", "break")
    assert ending(hurry(checkout, checkout.run(place))) == SUCCEEDED
    first, second = checkout.books()[0]
    assert (checkout.times(first), checkout.times(second)) == (2, 1)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_commit_that_is_refused_fails_its_own_step(checkout, is_last):
    def orphan(session) -> None:
        session.add(Note(text="orphan", parent=99))

    async def place(new: NewOrder, context: OperationContext) -> str:
        order = await context.step(checkout.reserve, new)
        try:
            await context.step(orphan)
        except ApiError as error:
            return error.code
        if not is_last:
            await context.step(checkout.pay, order)
        return "kept"

    assert checkout.client.outcome(checkout.run(place, {}))["result"] == "CONFLICT"
    assert checkout.books() == (["reserve"], 0, 0)


def test_a_passing_database_error_runs_a_writing_step_again(postgres_url, open_shop):
    shop = open_shop(postgres_url, make=Checkout)

    def unlucky(session) -> None:
        shop.write("row", session)
        if shop.times("row") < 6:
            session.execute(text("DO $$ BEGIN RAISE serialization_failure; END $$"))

    url = shop.run(lambda context: context.step_sync(unlucky))
    assert (ending(hurry(shop, url)), shop.books()[0]) == (SUCCEEDED, ["row"])


def test_a_steps_rows_are_committed_when_it_returns(checkout, flow):
    async def place(context) -> list[str]:
        await context.step(checkout.reserve, NewOrder())
        return checkout.books()[0]

    assert checkout.client.outcome(checkout.run(flow(place)))["result"] == ["reserve"]


@pytest.mark.parametrize("step", ["pay", "pay_async"])
def test_a_try_that_times_out_is_unclear(small, step):
    async def place(context: OperationContext) -> None:
        await context.step(getattr(small, step), Order(id=1), timeout="300ms")

    small.script("pay", "hang")
    assert ending(small.client.outcome(small.run(place))) == SUCCEEDED
    small.go()
    assert (small.times("pay"), small.books()) == (2, ([], 1, 0))


def test_steps_that_are_gathered_are_all_recorded_and_undone(small):
    async def place(context: OperationContext) -> None:
        async def pay_twice():
            await context.step(small.pay, Order(id=1), undo=small.refund)
            await asyncio.sleep(0.1)
            await context.step(small.pay, Order(id=2), undo=small.refund)

        await asyncio.gather(pay_twice(), context.step(small.confirm, Order(id=1)))

    small.script("confirm", "decline")
    assert ending(small.client.outcome(small.run(place))) == ("FAILED", "DECLINED")
    assert small.books() == ([], 1, 1)


def test_a_cancellation_waits_for_the_charge_and_then_refunds_it(checkout, kind):
    checkout.script("pay", "hang")
    url = checkout.client.start(kind)
    eventually(lambda: checkout.times("pay"))
    assert checkout.client.post(f"{url}:cancel").json()["data"]["status"] == "RUNNING"
    checkout.go()
    assert ending(checkout.client.outcome(url)) == CANCELLED
    assert (checkout.books(), checkout.times("confirm")) == (REFUNDED, 0)


@pytest.mark.parametrize("is_heard_first", [False, True])
def test_a_cancellation_undoes_no_step_whose_commit_failed(postgres_url, open_shop, is_heard_first):
    shop = open_shop(postgres_url, make=Checkout)

    def lose(session) -> Order:
        order = Order(id=shop.write("lost", session))
        session.execute(text(_FAIL_AT_COMMIT))
        return order

    async def place(context: OperationContext) -> None:
        order = await context.step(shop.reserve, NewOrder(), undo=shop.release)
        await context.step(lose, undo=shop.release)
        await context.step(shop.pay, order)

    shop.script("lost", "hang")
    url = shop.run(place)
    eventually(lambda: shop.times("lost"))
    shop.client.post(f"{url}:cancel")
    time.sleep(0.5 * is_heard_first)
    shop.go()
    assert (ending(shop.client.outcome(url)), shop.books()) == (CANCELLED, RELEASED)


def test_a_cancellation_in_a_pause_first_settles_the_unclear_try(checkout):
    checkout.script("pay", "break")
    checkout.script("before paying", "pass", "429")
    url = checkout.client.start("async")
    paused(checkout, url, "before paying", 2)
    checkout.client.post(f"{url}:cancel")
    assert ending(hurry(checkout, url, "30m")) == CANCELLED
    assert checkout.books() == REFUNDED


def test_a_cancellation_after_a_clear_refusal_charges_nothing(checkout):
    checkout.script("before paying", "429")
    url = checkout.client.start("async")
    paused(checkout, url, "before paying")
    checkout.client.post(f"{url}:cancel")
    assert (ending(checkout.client.outcome(url)), checkout.books()) == (CANCELLED, RELEASED)


def test_a_plain_operation_that_has_read_its_key_is_not_interrupted(shop, kind):
    url = shop.client.start(kind, gate="go", reads_key=True, writes=False)
    eventually(shop.calls)
    shop.client.post(f"{url}:cancel")
    time.sleep(0.5)
    shop.open("go")
    assert ending(shop.client.outcome(url)) == SUCCEEDED


def test_one_that_is_not_cancellable_refuses(small):
    small.script("work", "hang")
    url = small.run(lambda: small.at("work"), cancellable=False)
    assert small.client.post(f"{url}:cancel").status_code == 409
    small.go()
    assert ending(small.client.outcome(url)) == SUCCEEDED
    assert small.client.post(f"{url}:cancel").status_code == 200


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_sleep_is_durable_and_holds_no_slot(database_url, open_shop, kind, is_cancelled):
    shop = open_shop(database_url, make=Checkout, operations_concurrency=1)

    async def nap(context: OperationContext) -> None:
        order = await context.step(shop.reserve, NewOrder(), undo=shop.release)
        await context.sleep("1h")
        await context.step(shop.confirm, order)

    def nap_sync(context: OperationContext) -> None:
        order = context.step_sync(shop.reserve, NewOrder(), undo=shop.release)
        context.sleep_sync("1h")
        context.step_sync(shop.confirm, order)

    url = shop.run(nap if kind == "async" else nap_sync)
    paused(shop, url, "reserve")
    move_clock(shop.surefoot, "59m")
    shop.client.outcome(shop.run(lambda: None, name="other"))
    assert shop.books()[0] == ["reserve"]
    shop.client.post(f"{url}:cancel") if is_cancelled else move_clock(shop.surefoot, "1m")
    assert ending(shop.client.outcome(url)) == (CANCELLED if is_cancelled else SUCCEEDED)
    assert shop.books()[0] == ["reserve", "release" if is_cancelled else "confirm"]


def test_after_delays_the_start(checkout):
    later, never = (checkout.client.start("async?after=1h") for _ in range(2))
    checkout.client.outcome(checkout.run(lambda: None))
    assert ending(checkout.client.post(f"{never}:cancel").json()["data"]) == CANCELLED
    assert checkout.times("reserve") == 0
    move_clock(checkout.surefoot, "1h")
    assert (ending(checkout.client.outcome(later)), checkout.books()) == (SUCCEEDED, PAID)


def test_a_shutdown_lets_the_step_under_way_be_recorded(sqlite_url, open_shop):
    async def mail() -> None:
        old.at("mail")
        await asyncio.sleep(0.3)

    async def send(context: OperationContext) -> None:
        await context.step(mail)
        await context.step(old.at, "next")

    old = open_shop(sqlite_url, serve=False, make=Checkout, operations_grace="20s")
    url = old.run(send)
    with old.client:
        eventually(lambda: old.times("mail"))
    with old.client:
        assert ending(old.client.outcome(url)) == SUCCEEDED
    assert (old.times("mail"), old.times("next")) == (1, 1)


class Screened(Checkout):
    """The next release, with a step before the others."""

    async def place(self, new: NewOrder, context: OperationContext) -> Order:
        await context.step(self.at, "screen", rerun_safe=True)
        return await super().place(new, context)


@pytest.mark.parametrize(
    ("twist", "end", "books"),
    [
        (None, SUCCEEDED, PAID),
        ("cancel", CANCELLED, REFUNDED),
        # The finished steps are never met again, so nothing can be settled or undone.
        ("decline", UNKNOWN, (["reserve"], 1, 0)),
    ],
)
def test_a_deploy_may_add_a_step_to_operations_in_flight(
    database_url, open_shop, twist, end, books
):
    old = open_shop(database_url, serve=False, make=Checkout)
    old.script("screen", twist or "pass")
    old.script("pay", "break", "429")
    with old.client:
        url = old.client.start("async")
        paused(old, url, "pay", 2)
    new = open_shop(database_url, make=Screened)
    if twist == "cancel":
        new.client.post(f"{url}:cancel")
    assert (ending(hurry(new, url, "20m")), new.books()) == (end, books)
    assert (new.times("reserve"), new.times("screen")) == (1, 1)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda session, context: context.step_sync(str), "takes no `session` of its own"),
        (lambda context: context.step_sync(lambda: 1), "pass name="),
        (lambda context: context.step_sync(paused, retries=3), "no argument named retries"),
        (lambda context: context.step_sync(ending, {}, undo=lambda: 1), "An undo takes one"),
    ],
)
def test_a_mistake_is_named_before_the_step_runs(small, function, complaint, caplog):
    assert ending(small.client.outcome(small.run(function))) == ("FAILED", "INTERNAL_ERROR")
    assert complaint in caplog.text


@pytest.mark.parametrize(
    "code", ["CONFLICT", "DEPENDENCY_UNAVAILABLE"], ids=["refused", "given up"]
)
def test_a_caught_error_has_the_same_details_in_every_run(checkout, flow, code):
    seen = []

    def pay(session) -> None:
        raise ApiError(code, details={"short": Decimal("5"), "limits": {1: (2, 3)}})

    async def place(context) -> None:
        try:
            await context.step(pay, retry=Retry(attempts=1))
        except ApiError as error:
            seen.append(error.details)
        await context.sleep("1m")

    assert ending(idle(checkout, checkout.run(flow(place)), "2m")) == SUCCEEDED
    assert seen == [{"short": "5", "limits": {"1": [2, 3]}}] * 2
