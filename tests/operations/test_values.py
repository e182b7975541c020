"""What steps take, return and raise must be the same in every run, or be refused by name."""

import asyncio
import tracemalloc
from contextvars import ContextVar
from datetime import UTC, datetime
from decimal import Decimal
from functools import wraps
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
from fastapi import HTTPException
from fastapi.responses import JSONResponse
from pydantic import AfterValidator, BaseModel, SecretStr
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import ApiError, OperationContext
from tests.operations.checkout import DECLINED, RELEASED, NewOrder, Order
from tests.operations.conftest import FAULT, SUCCEEDED, UNKNOWN, ending, idle, own_rows

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2026, 3, 28, 12, tzinfo=BERLIN)


class Booking(BaseModel):
    times: list[datetime]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Decimal("1.10"), "changes on its way through JSON"),
        ((1, 2), "changes on its way through JSON"),
        (SecretStr("hunter2"), "changes on its way through JSON"),
        (object(), "cannot be stored"),
    ],
    ids=["decimal", "tuple", "secret", "object"],
)
def test_an_untyped_result_that_would_come_back_changed_is_an_error(
    small, flow, value, cause, caplog
):
    def write(session):
        small.write("row", session)
        return value

    async def place(context) -> None:
        await context.step(write)

    assert (ending(idle(small, small.run(flow(place)))), small.books()[0]) == (FAULT, [])
    assert f"The result of step write#1 {cause}" in caplog.text


def test_a_step_that_has_acted_and_cannot_store_its_result_is_not_repeated(checkout, flow):
    def pay(derived_key):
        checkout.at("pay")
        return Decimal(1)

    async def place(context) -> None:
        await context.step(pay)

    url = checkout.run(flow(place))
    assert (ending(idle(checkout, url, "1h")), checkout.times("pay")) == (UNKNOWN, 1)


def test_an_undo_may_return_anything(small, flow):
    async def place(context) -> None:
        await context.step(small.reserve, NewOrder(), undo=lambda _order: object())
        raise ApiError(DECLINED)

    assert ending(idle(small, small.run(flow(place)))) == ("FAILED", "DECLINED")


def test_a_time_whose_zone_would_be_lost_is_refused(checkout, flow, caplog):
    def book(session) -> Booking:
        return Booking(times=[NOON])

    async def place(context) -> None:
        await context.step(book)

    assert ending(idle(checkout, checkout.run(flow(place)))) == FAULT
    assert "holds a time in Europe/Berlin" in caplog.text

    def remind(booking: Booking) -> None: ...

    with pytest.raises(TypeError, match="holds a time in Europe/Berlin"):
        checkout.run(remind, Booking(times=[NOON]), name="remind")
    assert len(own_rows(checkout, "operations")) == 1


def test_a_time_in_utc_or_whose_type_restores_its_zone_is_stored(small):
    local = Annotated[datetime, AfterValidator(lambda time: time.astimezone(BERLIN))]

    def both(session) -> tuple[datetime, local]:
        return NOON.astimezone(UTC), NOON

    def place(context: OperationContext) -> str:
        times = context.step_sync(both)
        context.sleep_sync("1s")
        return str(times[1].tzinfo)

    assert idle(small, small.run(place), "1s")["result"] == "Europe/Berlin"


class Unfinished(BaseModel):
    line: "Missing"  # noqa: F821


@pytest.mark.parametrize("returns", ["Missing", list["Missing"], Unfinished, list[Unfinished]])  # noqa: F821
def test_a_return_type_that_cannot_be_resolved_is_refused_before_the_step_acts(
    small, flow, returns, caplog
):
    def pay(derived_key) -> returns:
        small.at("pay")

    async def place(context) -> None:
        await context.step(pay)

    assert (ending(idle(small, small.run(flow(place)))), small.times("pay")) == (FAULT, 0)
    assert "cannot be resolved" in caplog.text
    assert "Missing" in caplog.text


def test_a_forward_reference_that_can_be_resolved_is(small):
    def pay(derived_key) -> list["Order"]:
        return [Order(id=1)]

    assert idle(small, small.run(lambda context: context.step_sync(pay)[0].id))["result"] == 1


class CardDeclined(ApiError):
    def __init__(self, reason, *, card):
        super().__init__(DECLINED, details={"card": card})
        self.reason = reason


class NoFunds(Exception):
    def __init__(self, reason, *, card):
        super().__init__(reason)
        self.reason, self.code = reason, 51


@pytest.mark.parametrize("raised", [CardDeclined, NoFunds])
def test_a_failed_step_raises_its_own_class_also_after_a_resumption(checkout, flow, raised):
    caught = []

    @checkout.app.exception_handler(NoFunds)
    def answer(_request, error):
        return JSONResponse({"detail": error.reason}, 402)

    def pay(derived_key) -> None:
        checkout.at("pay")
        raise raised("no funds", card="visa")

    async def place(context) -> None:
        await context.step(checkout.reserve, NewOrder(), undo=checkout.release)
        try:
            await context.step(pay)
        except raised as error:
            caught.append((error.reason, isinstance(error, ApiError)))
            await context.sleep("1h")
            raise

    outcome = idle(checkout, checkout.run(flow(place)), "1h")
    assert ending(outcome) == (
        "FAILED",
        "DECLINED" if raised is CardDeclined else "PAYMENT_REQUIRED",
    )
    assert (caught, checkout.times("pay")) == ([("no funds", True)] * 2, 1)
    assert checkout.books() == RELEASED


def test_an_http_exception_is_caught_as_itself(small, flow):
    def find(session) -> None:
        raise HTTPException(404, "No such shelf.")

    async def place(context) -> list:
        try:
            await context.step(find)
        except HTTPException as error:
            return [error.status_code, error.detail, error.code]

    result = idle(small, small.run(flow(place)))["result"]
    assert result == [404, "No such shelf.", "RESOURCE_NOT_FOUND"]


@pytest.mark.parametrize("handled", [ConnectionError, Exception])
def test_a_handler_for_a_5xx_or_for_everything_makes_no_refusal(small, handled):
    status = 502 if handled is ConnectionError else 400
    small.app.add_exception_handler(handled, lambda *_: JSONResponse({}, status))
    small.script("pay", "break")
    assert ending(idle(small, small.client.start("async"), "1m")) == SUCCEEDED


def logged(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


async def is_async(session) -> bool:
    await session.flush()
    return isinstance(session, AsyncSession)


class IsAsync:
    async def __call__(self, session) -> bool:
        return await is_async(session)


@pytest.mark.parametrize("step", [logged(is_async), IsAsync()], ids=["decorator", "object"])
def test_an_async_step_gets_an_async_session_however_it_is_wrapped(checkout, flow, step):
    async def place(context) -> bool:
        return await context.step(step)

    assert idle(checkout, checkout.run(flow(place)))["result"] is True


def test_an_undo_sees_the_context_variables_that_the_function_set(checkout, flow):
    tenant, user, seen = ContextVar("tenant"), ContextVar("user"), []

    def release(_order: Order, session) -> None:
        seen.append((tenant.get(), user.get()))

    async def place(context) -> None:
        for name in ("north", "south"):
            tenant.set(name)
            await context.step(checkout.reserve, NewOrder(), undo=release)
        user.set("ana")
        raise ApiError(DECLINED)

    idle(checkout, checkout.run(flow(place)))
    assert seen == [("south", "ana"), ("north", "ana")]


@pytest.mark.parametrize("order", ["sleep sleep", "sleep step", "step sleep"])
def test_a_pause_beside_another_call_is_an_error_that_says_what_to_write(checkout, order, caplog):
    async def place(context: OperationContext) -> None:
        calls = {"sleep": lambda: context.sleep("1h"), "step": lambda: context.step(is_async)}
        await asyncio.gather(*(calls[name]() for name in order.split()))

    assert ending(idle(checkout, checkout.run(place))) == FAULT
    assert "context.map" in caplog.text


def test_a_resumption_holds_one_large_result_at_a_time(checkout, flow):
    size, peaks = 2_000_000, []

    def fetch(number: int, derived_key) -> str:
        return str(number % 10) * size

    async def export(context) -> int:
        total = 0
        for number in range(20):
            total += (await context.step(fetch, number)).count(str(number % 10))
        await context.sleep("1h")
        peaks.append(tracemalloc.get_traced_memory()[1])
        return total

    url = checkout.run(flow(export))
    idle(checkout, url)
    tracemalloc.start()
    try:
        assert idle(checkout, url, "1h")["result"] == 20 * size
    finally:
        tracemalloc.stop()
    # One result passes through a few buffers on its way from the database.
    assert peaks[0] < 8 * size
