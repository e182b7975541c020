"""Costs, limits that routes share, and limits that only observe."""

import asyncio

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from surefoot import ApiError, ConfigurationError, policy
from surefoot.check.routes import find_routes, tabulate
from surefoot.web.installed_app import installed_on
from tests.ratelimit.test_routes import limit_headers

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


async def test_a_cost_is_spent_of_every_limit_or_of_none(start, store, algorithm):
    shop = await start(**store, rate_limit="10/hour", rate_limit_algorithm=algorithm)
    shop.add("/big", policy(cost=4), policy(limits="9/hour"))
    burst = await asyncio.gather(*(shop.get("/big", "ana") for _ in range(6)))
    assert sorted(answer.status_code for answer in burst) == [200] * 2 + [429] * 4
    assert (await shop.get("/big", "ana")).headers["x-ratelimit-remaining"] in ("1", "2")
    assert await shop.statuses(3, "/me", "ana") == [200, 200, 429]


async def test_a_cost_beside_limits_is_spent_of_those_limits_alone(shop):
    shop.add("/big", policy(limits="5000/day", cost=2000))
    assert await shop.statuses(3, "/big", "ana") == [200, 200, 429]
    assert await shop.used("ana") == {"default": 2, "GET /big": 4000}


async def test_limits_of_one_period_count_apart_where_their_costs_differ(roomy):
    roomy.add("/big", policy(limits="2/day"), policy(limits="900/day", cost=300), policy(cost=1))
    answers = [await roomy.get("/big", "ana") for _ in range(3)]
    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert (
        answers[0]
        .headers["ratelimit-policy"]
        .endswith('"route";q=900;w=86400, "route-2";q=2;w=86400')
    )
    assert await roomy.used("ana") == {"default": 2, "GET /big": 600, "GET /big #2": 2}
    assert len(await roomy.surefoot.reset_usage("ana", name="GET /big")) == 2


async def test_routes_spend_their_own_costs_of_a_limit_that_they_share(start):
    shop, credits = await start(), {"limits": "100/day", "shared": "credits"}
    shop.add("/big", policy(**credits), policy(**credits, cost=30))
    shop.add("/small", policy(**credits))
    assert [(await shop.get(path, "ana")).status_code for path in ("/big", "/small")] == [200] * 2
    assert await shop.used("ana") == {"default": 2, "credits": 31}


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_cost_may_be_a_function_of_the_request(start, is_async):
    def pages(request):
        return int(request.path_params["pages"])

    async def later(request):
        return pages(request)

    shop = await start(rate_limit="10/hour")
    shop.add("/print/{pages}", policy(cost=later if is_async else pages))
    assert [await shop.remaining(f"/print/{n}", "ana") for n in (3, 0, -5)] == [7, 6, 5]
    unreadable = await shop.get("/print/many", "ana")
    assert (unreadable.status_code, unreadable.headers["x-ratelimit-remaining"]) == (400, "4")
    assert shop.calls["/print/{pages}"] == 3


@pytest.mark.parametrize("cost", [4, 10**30])
async def test_a_cost_that_no_window_could_admit_is_a_400(shop, cost):
    shop.add("/big", policy(cost=lambda request: cost))
    refused = await shop.get("/big", "ana")
    assert (refused.status_code, shop.calls["/big"]) == (400, 0)
    assert "3/3600s can ever admit" in refused.json()["error"]["message"]
    assert await shop.remaining("/me", "ana") == 2


async def test_a_failed_authentication_costs_one(start):
    shop = await start()
    shop.add("/big", policy(cost=100))
    assert await shop.statuses(4, "/big", "wrong") == [401, 401, 401, 429]


async def test_plain_python_spends_a_cost_in_the_same_way(shop):
    hits = [await shop.surefoot.hit("ana", "sms", "5/day", cost=cost) for cost in (3, 3, 2)]
    assert [(hit.allowed, hit.remaining) for hit in hits] == [(True, 2), (False, 2), (True, 0)]
    with pytest.raises(ApiError, match=r"VALIDATION_FAILED.*can ever admit"):
        await shop.surefoot.hit("ana", "sms", "5/day", cost=6)
    with pytest.raises(ValueError, match="1 or more"):
        await shop.surefoot.hit("ana", "sms", "5/day", cost=-1)


@pytest.mark.parametrize("token", ["ana", None])
async def test_routes_share_a_named_limit(roomy, token):
    for path, name in {"/a": "search", "/b": " Search", "/c": "other"}.items():
        roomy.add(path, policy(limits="2/hour", shared=name), signed_in=bool(token))
    answers = [await roomy.get(path, token) for path in ("/a", "/b", "/a", "/b", "/c")]
    assert [answer.status_code for answer in answers] == [200, 200, 429, 429, 200]
    assert answers[0].headers["ratelimit-policy"] == '"default";q=1000;w=3600, "search";q=2;w=3600'
    assert await roomy.statuses(1, "/a", token and "bob", peer="198.51.100.1") == [200]


async def test_a_limit_that_observes_reports_and_never_refuses(roomy, warnings):
    roomy.add("/trial", policy(limits="4/hour"), policy(limits="1/hour", observe=True))
    assert await roomy.statuses(5, "/trial", "ana") == [200] * 4 + [429]
    assert ["1/3600s, which only observes" in each for each in warnings()] == [True, False]
    assert "q=1;" not in (await roomy.get("/trial", "bob")).headers["ratelimit-policy"]
    used = {usage.name: usage.used for usage in await roomy.surefoot.usage("ana")}
    assert used == {"default": 4, "GET /trial": 4, "GET /trial (observed)": 1}


async def test_a_setting_makes_every_limit_observe(start, warnings):
    shop = await start(rate_limit_observe=True)
    shop.add("/strict", policy(limits="1/hour", failures_only=True), policy(cost=9))
    assert await shop.statuses(5, "/me", "wrong") == [401] * 5
    assert await shop.statuses(5, "/me", "ana") == [200] * 5
    assert await shop.statuses(2, "/strict?status=403", "bob") == [403] * 2
    assert all([await shop.surefoot.hit("ana", "sms", "1/day") for _ in range(2)])
    assert limit_headers(await shop.get("/me", "ana")) == {}
    assert warnings() and all("only observes" in warning for warning in warnings())


@pytest.mark.parametrize(
    "options",
    [
        {"cost": 0},
        {"cost": 1.5},
        {"concurrency": 0},
        {"shared": "search"},
        {"observe": True},
        {"failures_only": True, "concurrency": 1},
        {"shared": 'a"b', "limits": "1/s"},
        {"shared": "default", "limits": "1/s"},
    ],
)
async def test_an_option_that_cannot_work_is_refused_by_name(options):
    with pytest.raises(ConfigurationError, match=rf"policy\({next(iter(options))}="):
        policy(**options)


async def test_the_document_names_the_errors_of_quotas_and_costs(start):
    shop = await start()
    shop.add("/paid", policy(limits="9/month", cost=2), handler=lambda: None, signed_in=False)
    paths = shop.app.openapi()["paths"]
    paid, plain = (paths[path]["get"]["x-error-codes"] for path in ("/paid", "/status"))
    assert paid["429"] == ["QUOTA_EXCEEDED", "RATE_LIMIT_EXCEEDED"]
    assert paid["400"] == ["VALIDATION_FAILED"]
    assert (plain["429"], plain.get("400")) == (["RATE_LIMIT_EXCEEDED"], None)


async def test_checks_table_shows_every_kind_of_limit(start):
    shop = await start()
    paid = policy(limits="9/month", concurrency=2, shared="paid", cost=2)
    shop.add("/paid", paid, policy(limits="5/m", failures_only=True, observe=True))
    await shop.get("/health")
    table = tabulate(list(find_routes(installed_on(shop.app))))
    assert (
        "3/1h, 9/month + 2 at once (shared as paid, cost 2), 5/1m (failures only, observed)"
        in table
    )


async def test_the_metrics_tell_refusals_from_what_was_only_observed(start, monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr("opentelemetry.metrics.get_meter", MeterProvider([reader]).get_meter)
    shop = await start()
    shop.add("/trial", policy(limits="1/hour", observe=True))
    assert await shop.statuses(4, "/trial", "ana") == [200, 200, 200, 429]
    [[scope]] = [each.scope_metrics for each in reader.get_metrics_data().resource_metrics]
    counts = {
        (metric.name, point.attributes["route"]): point.value
        for metric in scope.metrics
        if "ratelimit" in metric.name
        for point in metric.data.data_points
    }
    assert counts == {
        ("surefoot.ratelimit.observed", "/trial"): 2,
        ("surefoot.ratelimit.refusals", "/trial"): 1,
    }


async def test_an_impossible_cost_does_not_give_away_a_right_guess_in_a_burst(start):
    shop = await start()
    shop.add("/big", policy(cost=100))
    answers = await asyncio.gather(*(shop.get("/big", t) for t in ["wrong"] * 10 + ["ana"]))
    assert answers[-1].status_code == 429


async def test_a_cost_function_may_read_the_body_that_the_handler_gets(start):
    async def items(request):
        return len(await request.json())

    async def create(batch: list[int]):
        return batch

    shop = await start(rate_limit="10/hour")
    shop.app.post("/batch", dependencies=[policy(cost=items)])(create)
    answer = await shop.get("/batch", method="POST", json=[1, 2, 3])
    assert (answer.json()["data"], answer.headers["x-ratelimit-remaining"]) == ([1, 2, 3], "7")


async def test_the_document_names_a_quota_of_the_whole_service(start):
    operation = (await start(rate_limit="9/month")).app.openapi()["paths"]["/status"]["get"]
    assert "QUOTA_EXCEEDED" in operation["x-error-codes"]["429"]


@pytest.mark.parametrize(
    ("error", "status"), [(AttributeError(), 400), (ApiError("FORBIDDEN"), 403), (OSError(), 500)]
)
async def test_a_request_that_upsets_the_cost_function_is_counted(start, error, status):
    def cost(request):
        raise error

    shop = await start()
    shop.add("/priced", policy(cost=cost))
    assert await shop.statuses(4, "/priced", "ana") == [status] * 3 + [429]
