"""Which limits a route has, and what its responses say about them."""

from datetime import datetime

import http_sf
import pytest
from fastapi import Depends, FastAPI

from surefoot import ConfigurationError, policy
from surefoot.ratelimit.algorithms import FixedWindow
from tests.ratelimit.shop import HOUR

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


def limit_headers(response):
    return {name: value for name, value in response.headers.items() if "ratelimit" in name}


async def test_the_default_is_600_in_each_fixed_minute(start, midnight):
    shop = await start(rate_limit=None)
    shop.wait(20)
    headers = limit_headers(await shop.get("/status"))
    reset = headers.pop("x-ratelimit-reset")
    assert reset.endswith("T00:01:00Z")
    assert datetime.fromisoformat(reset).timestamp() == midnight + 60
    assert headers == {
        "x-ratelimit-limit": "600",
        "x-ratelimit-remaining": "599",
        "ratelimit-policy": '"default";q=600;w=60',
    }


async def test_the_policy_is_a_structured_list_of_distinct_names(start):
    shop = await start(rate_limit="1000/hour; 10/second; 20/second")
    field = (await shop.get("/search", "ana")).headers["ratelimit-policy"]
    assert http_sf.parse(field.encode(), tltype="list") == [
        ("default", {"q": 10, "w": 1}),
        ("default-2", {"q": 1000, "w": 3600}),
        ("route", {"q": 2, "w": 60}),
        ("route-2", {"q": 3, "w": 3600}),
    ]


async def test_a_refusal_has_the_envelope_and_the_headers(start):
    shop = await start()
    shop.wait(0.5)
    await shop.statuses(3, "/status")
    refused = await shop.get("/status")
    error = refused.json()["error"]
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "3600")
    assert (error["code"], error["category"]) == ("RATE_LIMIT_EXCEEDED", "RATE_LIMIT")
    assert error["retryable"] is True
    assert refused.headers["x-ratelimit-remaining"] == "0"


async def test_protection_only_refuses_with_a_problem_document(start):
    shop = await start(envelope=False)
    assert await shop.statuses(4, "/me", "wrong") == [401, 401, 401, 429]
    refused = await shop.get("/me", "ana")
    assert refused.headers["content-type"] == "application/problem+json"
    assert refused.json()["code"] == "RATE_LIMIT_EXCEEDED"
    assert len(limit_headers(refused)) == 4


@pytest.mark.parametrize(("query", "status"), [("404", 404), ("500", 500), ("x", 400)])
async def test_an_error_is_counted_once_and_says_so(start, query, status):
    shop = await start()
    failed = await shop.get(f"/fails?status={query}", "ana")
    assert (failed.status_code, len(limit_headers(failed))) == (status, 4)
    assert await shop.remaining("/me", "ana") == 1


async def test_the_headers_follow_the_limit_nearest_to_running_out(start):
    shop = await start(rate_limit="100/day")

    async def search():
        answer = await shop.get("/search", "ana")
        names = ("x-ratelimit-limit", "x-ratelimit-remaining", "retry-after")
        return [answer.headers.get(name) for name in names]

    assert [await search() for _ in range(3)] == [
        ["2", "1", None],
        ["2", "0", None],
        ["2", "0", "60"],
    ]
    shop.wait(60)
    assert [await search() for _ in range(2)] == [["3", "0", None], ["3", "0", "3540"]]


async def test_of_two_spent_limits_retry_after_names_the_later(start):
    shop = await start(rate_limit="1/minute")
    await shop.get("/report", "ana")
    assert (await shop.get("/report", "ana")).headers["retry-after"] == str(HOUR)


async def test_a_route_in_a_nested_router_has_the_routers_limit(start):
    assert await (await start()).statuses(3, "/outer/inner/deep") == [200, 200, 429]


async def test_a_route_added_after_start_up_is_limited(start):
    shop = await start()
    shop.app.add_api_route("/late", lambda: "ok")
    assert await shop.statuses(4, "/late") == [200, 200, 200, 429]


async def test_head_shares_the_count_of_get(start):
    shop = await start()
    await shop.get("/report", "ana")
    assert await shop.statuses(1, "/report", "ana", method="HEAD") == [429]


async def test_a_routes_limit_may_follow_the_callers_plan(start):
    shop = await start(rate_limit="4/hour")
    assert await shop.statuses(3, "/planned", "ana,org=free") == [200, 429, 429]
    assert await shop.statuses(3, "/planned", "ana,org=pro") == [200, 200, 429]
    assert await shop.statuses(5, "/planned", "bob") == [200, 200, 200, 200, 429]


async def test_the_services_limit_may_follow_the_caller(start):
    shop = await start(rate_limit=lambda caller: "1/hour" if caller is None else caller.org)
    assert await shop.statuses(2, "/status") == [200, 429]
    assert await shop.statuses(3, "/me", "ana,org=2/hour") == [200, 200, 429]
    assert limit_headers(await shop.get("/me", "unlimited")) == {}


async def test_an_exempt_route_is_not_counted(start):
    shop = await start()
    assert await shop.statuses(5, "/health") == [200] * 5
    assert limit_headers(await shop.get("/health")) == {}
    assert shop.counter_names() == []


async def test_the_setting_turns_every_limit_off(start, monkeypatch):
    monkeypatch.setenv("APP_RATE_LIMIT_ENABLED", "False")
    shop = await start()
    assert await shop.statuses(5, "/report", "ana") == [200] * 5
    assert all([await shop.surefoot.hit("ana", "sms", "1/day") for _ in range(2)])
    assert await shop.surefoot.usage("ana") == []


async def test_a_clock_that_is_set_back_does_not_prolong_a_refusal(start):
    shop = await start()
    shop.wait(HOUR)
    assert (await shop.statuses(4, "/status"))[-1] == 429
    shop.wait(-HOUR)
    assert await shop.statuses(1, "/status") == [200]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("rate_limit", "lots"),
        ("rate_limit", 600),
        ("rate_limit_algorithm", "leaky"),
        ("rate_limit_algorithm", FixedWindow),
        ("rate_limit_store", "memory://"),
        ("rate_limit_store", "redis://127.0.0.1:port"),
        ("rate_limit_on_outage", "maybe"),
        ("trusted_proxies", "*"),
    ],
)
async def test_a_bad_setting_stops_start_up_by_name(start, setting, value):
    with pytest.raises(ConfigurationError, match=f"APP_{setting.upper()} "):
        await start(**{setting: value})


async def test_an_async_function_cannot_choose_limits():
    async def choose(caller):
        return "1/hour"

    with pytest.raises(ConfigurationError, match="must not be async"):
        policy(limits=choose)


@pytest.mark.parametrize("under", ["host", "path"])
async def test_two_apps_with_the_same_route_count_it_apart(start, under):
    shop = await start(rate_limit="99/hour")
    for name in ("eu", "us"):
        inner = FastAPI(dependencies=[Depends(shop.app.state.user)])
        inner.get("/x", dependencies=[policy(limits="1/hour", concurrency=1)])(lambda: None)
        if under == "host":
            shop.app.host(f"{name}.test", inner)
        else:
            shop.surefoot.install(inner)
            shop.app.mount(f"/{name}", inner)
    statuses = [
        await shop.statuses(
            2, "/x" if under == "host" else f"/{name}/x", "ana", headers={"host": f"{name}.test"}
        )
        for name in ("eu", "us")
    ]
    assert statuses == [[200, 429]] * 2
    label = "GET /x at eu.test" if under == "host" else "GET /x at /eu"
    assert (await shop.used("ana"))[label] == 1
