"""`surefoot operations`, and the metrics that call for it."""

import asyncio

import pytest
from opentelemetry.sdk.metrics.export import Gauge

from surefoot import ApiError, OperationContext
from surefoot.testing import move_clock
from tests.cli.conftest import cli, mistake  # noqa: F401
from tests.core.test_telemetry import collector  # noqa: F401
from tests.operations.checkout import REFUNDED, Checkout, NewOrder
from tests.operations.conftest import UNKNOWN, ending, eventually, hurry, id_of, idle


@pytest.fixture(autouse=True)
def _operators_shell(database_url, monkeypatch):
    monkeypatch.setenv("APP_DATABASE_URL", database_url)


@pytest.fixture
def operations(request):
    return lambda *arguments: request.getfixturevalue("cli")("operations", *arguments).stdout


def leave_unknown(shop):
    def ship() -> int:
        shop.at("ship")
        return 1

    async def place(note: str, context: OperationContext) -> int:
        order = await context.step(shop.reserve, NewOrder(), undo=shop.release)
        parcel = await context.step(ship)
        await context.step(shop.confirm, order)
        return parcel

    shop.script("ship", "break")
    url = shop.run(place, "\x9b2J")
    assert ending(shop.client.outcome(url)) == UNKNOWN
    return url, url.rpartition("/")[2]


def test_list_and_show_tell_what_waits_and_why(checkout, operations):
    done = checkout.client.outcome(checkout.client.start("async"))["operationId"]
    _, id = leave_unknown(checkout)
    assert [line.split()[0] for line in operations("list").splitlines()] == [id, done]
    assert operations("list", "--status", "succeeded") == operations("list", "--name", "async")
    (line,) = operations("list", "--unknown").splitlines()
    assert line.startswith(id) and line.endswith("custom  FAILED, waits for an operator")
    shown = operations("show", id.lower())
    assert "reserve#1: done, tries 1" in shown
    assert "ship#1: unclear, tries 1" in shown
    assert "last error: ConnectionError: the line went dead" in shown
    assert "\x9b" not in shown
    assert "caller: ana, kind user\n" in shown
    assert "confirm#1: done, tries 1" in operations("show", done)


@pytest.mark.parametrize(("result", "parcel", "calls"), [((), 1, 2), (("--result", "7"), 7, 1)])
def test_resume_runs_the_step_again_or_accepts_it(checkout, operations, result, parcel, calls):
    url, id = leave_unknown(checkout)
    assert "Resumed" in operations("resume", id, *result)
    assert checkout.client.outcome(url)["result"] == parcel
    assert (checkout.times("ship"), checkout.books()[0]) == (calls, ["reserve", "confirm"])


def test_a_result_of_the_wrong_type_comes_back_to_the_operator(checkout, operations, request):
    url, id = leave_unknown(checkout)
    assert "not JSON" in request.getfixturevalue("mistake")(
        "operations", "resume", id, "--result=x"
    )
    operations("resume", id, "--result", '"seven"')
    assert ending(checkout.client.outcome(url)) == UNKNOWN
    assert "not of its type" in operations("show", id)
    assert "does not run again" in operations("resume", id)
    assert ending(checkout.client.outcome(url)) == UNKNOWN
    operations("resume", id, "--result", " 7.0")
    assert (checkout.client.outcome(url)["result"], checkout.times("ship")) == (7, 1)


def test_resume_goes_on_with_the_undoing(checkout, operations):
    checkout.script("confirm", "decline")
    checkout.script("refund", "decline")
    url = checkout.client.start("async")
    assert ending(checkout.client.outcome(url)) == UNKNOWN
    operations("resume", url)
    assert ending(checkout.client.outcome(url)) == ("FAILED", "DECLINED")
    assert checkout.books() == REFUNDED


@pytest.mark.parametrize("is_put_back", [False, True])
def test_an_undo_that_a_deploy_has_dropped_waits_for_an_operator(checkout, operations, is_put_back):
    refund = {"undo": checkout.refund}

    async def place(context: OperationContext) -> None:
        order = await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        await context.step(checkout.pay, order, **refund)
        await context.sleep("1h")
        await context.step(checkout.confirm, order)

    checkout.script("confirm", "decline")
    url = checkout.run(place)
    eventually(lambda: checkout.times("pay"))
    refund.clear()
    assert (ending(hurry(checkout, url, "20m")), checkout.books()) == (UNKNOWN, (["reserve"], 1, 0))
    assert "pay#1:undo is no longer in the code" in operations("show", url)
    refund.update({"undo": checkout.refund} if is_put_back else {})
    operations("resume", url, *(() if is_put_back else ("--result", "null")))
    assert ending(checkout.client.outcome(url)) == ("FAILED", "DECLINED")
    assert checkout.books() == (["reserve", "release"], 1, int(is_put_back))


def test_an_undo_that_was_begun_is_not_forgotten_when_its_deploy_is_rolled_back(checkout):
    undo, tries = {}, []

    async def refund(_charge: object, derived_key) -> None:
        tries.append(undo.pop("undo"))
        raise ConnectionError

    async def pay(derived_key) -> None:
        undo["undo"] = refund

    async def place(context: OperationContext) -> None:
        await context.step(pay, **undo)
        await context.sleep("1s")
        raise ApiError("CONFLICT")

    assert (ending(hurry(checkout, checkout.run(place), "400s")), tries) == (UNKNOWN, [refund])


def test_a_closed_operation_stays_failed_and_then_expires(checkout, operations, request):
    url, id = leave_unknown(checkout)
    assert operations("close", id) == "Closed.\n"
    assert operations("list", "--unknown") == ""
    refuse = request.getfixturevalue("mistake")
    assert "waits for no operator" in refuse("operations", "resume", id)
    assert "no such operation" in refuse("operations", "show", "typo")
    assert (ending(checkout.client.look(url)), checkout.books()[0]) == (UNKNOWN, ["reserve"])
    move_clock(checkout.surefoot, "7d")
    assert checkout.client.get(url).status_code == 404


def test_cancel_send_and_retry(checkout, operations, request):
    refuse = request.getfixturevalue("mistake")
    url = checkout.run(lambda context: context.wait_for_sync("paid", int, timeout="1h"))
    idle(checkout, url)
    assert "event:paid#1: waiting, since" in operations("show", url)
    assert "It is PENDING" in refuse("operations", "retry", url)
    assert operations("cancel", url) in ("Asked it to stop.\n", "It is CANCELLED.\n")
    assert idle(checkout, url)["status"] == "CANCELLED"
    assert "has ended" in refuse("operations", "send", url, "paid", "5")
    assert "already ended as CANCELLED" in refuse("operations", "cancel", url)

    again = operations("retry", url).strip()
    assert "not JSON" in refuse("operations", "send", again, "paid", "five")
    assert operations("send", again, "paid", "5").startswith("Sent")
    assert idle(checkout, f"/v1/operations/{again}")["result"] == 5
    assert ", taken: 5" in operations("show", again)


def test_cancel_refuses_an_operation_that_waits_for_an_operator(checkout, operations, request):
    _, id = leave_unknown(checkout)
    refusal = request.getfixturevalue("mistake")("operations", "cancel", id)
    assert "Nothing was cancelled" in refusal and "Resume it or close it" in refusal
    assert id in operations("list", "--unknown")


def leave_waiting(shop):
    url = shop.run(lambda context: context.wait_for_sync("paid", int, timeout="1h"))
    idle(shop, url)
    return url


def test_send_refuses_another_name_than_the_awaited_one(checkout, operations, request, monkeypatch):
    monkeypatch.setattr("surefoot.cli.operations._WATCH_SECONDS", 60)
    url = leave_waiting(checkout)
    refusal = request.getfixturevalue("mistake")("operations", "send", url, "payed", "5")
    assert "waits for the event 'paid', not 'payed'" in refusal
    shown = operations("show", url)
    assert "PENDING, paused until" in shown and "payed" not in shown
    assert "is kept until" in operations("send", url, "shipped", "--early")
    assert "has taken it" in operations("send", url, "paid", "5")
    assert idle(checkout, url)["result"] == 5


def test_send_and_the_error_say_that_a_payload_had_the_wrong_type(checkout, request, monkeypatch):
    monkeypatch.setattr("surefoot.cli.operations._WATCH_SECONDS", 60)
    url = leave_waiting(checkout)
    said = request.getfixturevalue("mistake")("operations", "send", url, "paid", '"five"')
    assert "does not fit its type: Input should be a valid integer" in said
    error = idle(checkout, url)["error"]
    assert error["code"] == "INTERNAL_ERROR"
    assert error["message"] == "The operation was sent an event of the wrong type."


def test_send_does_not_claim_that_an_event_was_taken(checkout, operations, monkeypatch):
    monkeypatch.setattr("surefoot.cli.operations._WATCH_SECONDS", 0)
    assert "Check with `operations show" in operations("send", leave_waiting(checkout), "paid", "5")


@pytest.mark.parametrize("takes", ["derived_key", "session"])
def test_a_hung_step_is_reported_and_close_frees_its_place(
    database_url, open_shop, operations, request, caplog, kind, takes
):
    metrics = request.getfixturevalue("collector")
    shop = open_shop(database_url, make=Checkout, operations_concurrency=1)
    point = "pay" if takes == "derived_key" else "hung"

    async def hang(session) -> None:
        await session.run_sync(lambda session: shop.write("written", session))
        await asyncio.to_thread(shop.at, "hung")

    def hang_sync(session) -> None:
        shop.write("written", session)
        shop.at("hung")

    async def place(context: OperationContext) -> None:
        await context.step(hang if kind == "async" else hang_sync)

    def hung():
        gauges = metrics.counts(Gauge).items()
        return [value for (name, *_), value in gauges if name == "surefoot.operations.hung"]

    shop.script(point, "hang")
    url = shop.client.start(kind) if point == "pay" else shop.run(place)
    try:
        eventually(lambda: shop.times(point))
        move_clock(shop.surefoot, "301s")
        eventually(lambda: hung() == [1])
        assert f"surefoot operations close {id_of(url)}" in caplog.text
        assert operations("close", url) == "Closed.\n"
        assert ending(shop.client.look(url)) == UNKNOWN
        assert shop.client.outcome(shop.client.start("async"))["status"] == "SUCCEEDED"
        eventually(lambda: hung() == [0])
    finally:
        shop.go()
    assert ending(idle(shop, url)) == UNKNOWN
    assert [row for row in shop.books()[0] if row != "reserve"] == ["confirm"]


def test_an_operator_may_accept_a_step_whose_arguments_have_changed(checkout, operations):
    amounts = iter([5])

    def pay(cents: int, derived_key) -> int:
        checkout.at("pay")
        return cents

    def place(context: OperationContext) -> int:
        paid = context.step_sync(pay, next(amounts, 6))
        context.sleep_sync("1s")
        return paid

    url = checkout.run(place)
    assert ending(idle(checkout, url, "1s")) == UNKNOWN
    assert "pay#1 has other arguments than in an earlier run" in operations("show", url)
    operations("resume", url)
    assert ending(idle(checkout, url)) == UNKNOWN
    operations("resume", url, "--result", "5")
    assert (idle(checkout, url)["result"], checkout.times("pay")) == (5, 1)


def test_metrics_show_the_backlog_and_what_needs_a_person(database_url, open_shop, request):
    metrics = request.getfixturevalue("collector")
    shop = open_shop(database_url, make=Checkout, idempotency_lease="1s", operations_concurrency=1)
    leave_unknown(shop)
    shop.script("before paying", "hang")
    for path in ("async", "async", "async", "async?after=1h"):
        shop.client.start(path)
    gauges = {}

    def gauge(name, operation):
        gauges.update(metrics.counts(Gauge))
        return gauges.get((f"surefoot.operations.{name}", ("operation", operation)), 0)

    eventually(lambda: gauge("backlog", "async") == 2 and gauge("backlog_age", "async") > 0)
    assert gauge("unknown", "custom") == 1
    assert metrics.counts()["surefoot.operations.unknown_outcomes", ("operation", "custom")] == 1
    shop.go()
