"""How often a step is tried, and what follows when its tries run out."""

import time
from email.utils import formatdate

import httpx
import pytest

from surefoot import ApiError, Retry
from surefoot.testing import move_clock
from tests.operations.checkout import DECLINED, NewOrder
from tests.operations.conftest import FAULT, SUCCEEDED, UNKNOWN, ending, id_of, idle


def unreliable(shop, takes):
    def keyed(derived_key) -> None:
        shop.at("try")

    def writing(session) -> None:
        shop.write("try", session)

    return {"key": keyed, "session": writing, "nothing": lambda: shop.at("try")}[takes]


def run_step(shop, flow, takes, *script, **options):
    async def place(context) -> str:
        try:
            await context.step(unreliable(shop, takes), name="try", **options)
        except ApiError as error:
            return error.code
        return "done"

    shop.script("try", *script)
    return shop.run(flow(place))


@pytest.mark.parametrize("options", [{"outside_effects": True}, {"rerun_safe": False}])
def test_a_step_with_a_key_may_still_be_declared_never_twice(checkout, flow, options):
    url = run_step(checkout, flow, "key", "break", **options)
    assert (ending(idle(checkout, url, "1h")), checkout.times("try")) == (UNKNOWN, 1)


def test_outside_effects_that_are_safe_to_rerun_are_tried_again(small, flow):
    url = run_step(small, flow, "session", "break", outside_effects=True, rerun_safe=True)
    assert (idle(small, url, "1m")["result"], small.books()[0]) == ("done", ["try"])


@pytest.mark.parametrize(
    ("takes", "options", "then", "result"),
    [
        ("key", {}, "unknown", None),
        ("key", {}, "fail", "DEPENDENCY_UNAVAILABLE"),
        ("nothing", {"rerun_safe": True}, "unknown", "DEPENDENCY_UNAVAILABLE"),
        ("nothing", {"rerun_safe": True, "undo": lambda _: None}, "unknown", None),
        ("session", {"undo": lambda _: None}, "unknown", "DEPENDENCY_UNAVAILABLE"),
    ],
)
def test_when_the_tries_run_out_a_step_is_unknown_or_raises_its_last_error(
    small, flow, takes, options, then, result
):
    retry = Retry(attempts=3, then=then)
    outcome = idle(
        small, run_step(small, flow, takes, "break", "break", "503", retry=retry, **options), "1h"
    )
    assert (ending(outcome), outcome.get("result")) == (SUCCEEDED if result else UNKNOWN, result)
    assert (small.times("try"), small.books()[0]) == (3, [])


def test_tries_that_were_all_clearly_refused_need_no_operator(checkout, flow):
    url = run_step(checkout, flow, "key", "429", "429", retry=Retry(attempts=2))
    assert idle(checkout, url, "2h")["result"] == "RATE_LIMIT_EXCEEDED"


def test_retry_lets_a_writing_step_try_again_after_any_error_but_a_refusal(checkout, flow):
    url = run_step(checkout, flow, "session", "break", "503", "decline", retry=Retry())
    assert (idle(checkout, url, "1h")["result"], checkout.times("try")) == (DECLINED.code, 3)


def test_retry_never_repeats_a_step_that_is_never_twice(small, flow):
    url = run_step(small, flow, "nothing", "break", retry=Retry(attempts=5))
    assert (ending(idle(small, url, "1h")), small.times("try")) == (UNKNOWN, 1)


def test_pauses_double_up_to_the_longest_and_end_within_the_limit(small):
    retry = Retry(pause="1m", max_pause="4m", within="30m", then="fail")
    url = run_step(small, lambda function: function, "key", *["break"] * 20, retry=retry)
    assert idle(small, url, "1h")["result"] == "INTERNAL_ERROR"
    (step,) = small.surefoot.operations.get_sync(id_of(url)).steps
    minutes = [(at - step.began_at).total_seconds() / 60 for at, _ in step.errors]
    pauses = [later - earlier for earlier, later in zip(minutes, minutes[1:])]  # noqa: B905, RUF007
    assert pauses == pytest.approx([1, 2, *[4] * (len(pauses) - 2)], rel=0.3)
    assert (max(pauses) < 4.1, 25 < minutes[-1] <= 30.1) == (True, True)


@pytest.mark.parametrize(("late", "end", "tries"), [("4h", SUCCEEDED, 2), ("7h", UNKNOWN, 1)])
def test_no_try_begins_after_a_provider_may_have_forgotten_the_key(
    checkout, flow, late, end, tries
):
    url = run_step(checkout, flow, "key", "break", retry=Retry(pause="1h"))
    idle(checkout, url)
    move_clock(checkout.surefoot, late)
    assert (ending(idle(checkout, url)), checkout.times("try")) == (end, tries)


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_the_retry_after_of_an_errors_response_sets_the_least_pause(checkout, flow, form):
    value = "120" if form == "seconds" else formatdate(time.time() + 120, usegmt=True)
    request = httpx.Request("POST", "https://pay.example")
    responses = [httpx.Response(200, request=request)]
    responses.append(httpx.Response(429, headers={"Retry-After": value}, request=request))

    def pay(derived_key) -> None:
        responses.pop().raise_for_status()

    async def place(context) -> None:
        await context.step(pay)

    url = checkout.run(flow(place))
    assert idle(checkout, url, "80s")["status"] == "PENDING"
    assert ending(idle(checkout, url, "41s")) == SUCCEEDED


def test_an_error_that_is_not_caught_undoes_the_earlier_steps(small, flow):
    async def place(context) -> None:
        await context.step(small.reserve, NewOrder(), undo=small.release)
        await context.step(unreliable(small, "key"), retry=Retry(attempts=1, then="fail"))

    small.script("try", "break")
    assert ending(idle(small, small.run(flow(place)))) == FAULT
    assert small.books()[0] == ["reserve", "release"]


@pytest.mark.parametrize(
    "wrong", [{"attempts": 0}, {"attempts": "3"}, {"within": "soon"}, {"pause": 1}, {"then": "go"}]
)
def test_a_wrong_retry_is_refused_by_name(wrong):
    with pytest.raises(ValueError, match=f"Retry's {next(iter(wrong))}"):
        Retry(**wrong)
