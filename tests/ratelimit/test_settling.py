"""Costs that a handler learns late, and the cost of a request that its key answers."""

import asyncio
from decimal import Decimal

import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, HTTPException
from fastapi.responses import StreamingResponse

from surefoot import RequestCost, policy
from surefoot.web.compat import KEEPS_ROUTERS
from tests.ratelimit.shop import HOUR

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]

TOKENS = policy(limits="1000/hour", shared="tokens", cost=100)


async def plain(cost: RequestCost, used: float):
    cost.settle(used)


def blocking(cost: RequestCost, used: float):
    cost.settle(used)


async def streaming(cost: RequestCost, used: float):
    def chunks():
        cost.settle(1)
        yield b"first"
        cost.settle(used)

    return StreamingResponse(chunks())


async def failing(cost: RequestCost, used: float):
    cost.settle(used)
    raise HTTPException(502)


async def in_background(cost: RequestCost, used: float, tasks: BackgroundTasks):
    tasks.add_task(cost.settle, used)


async def until_used(shop, tokens):
    async with asyncio.timeout(20):
        while (await shop.used("ana")).get("tokens") != tokens:
            await asyncio.sleep(0.01)


async def test_the_difference_is_spent_or_given_back_even_past_the_limit(shop):
    shop.add("/ask", TOKENS, handler=plain)
    await shop.get("/ask?used=29.2", "ana")
    assert await shop.used("ana") == {"default": 1, "tokens": 30}
    over = await shop.get("/ask?used=1234", "ana")
    assert (over.status_code, over.headers.get_list("x-ratelimit-remaining")) == (200, ["0"])
    assert await shop.used("ana") == {"default": 2, "tokens": 1264}
    assert await shop.statuses(1, "/ask?used=1", "ana") == [429]


@pytest.mark.parametrize("handler", [plain, blocking, streaming, failing])
async def test_another_worker_sees_the_cost_before_the_response_ends(start, handler):
    shop, other = await start(), await start()
    shop.add("/ask", TOKENS, handler=handler)
    app, seen = shop.app, []

    async def watching(scope, receive, send):
        async def look_then_send(message):
            if message["type"] == "http.response.body" and not message.get("more_body"):
                seen.append(await other.used("ana"))
            await send(message)

        await app(scope, receive, look_then_send)

    shop.app = watching
    await shop.get("/ask?used=250", "ana")
    assert seen == [{"default": 1, "tokens": 250}]


async def test_settling_is_exact_across_workers(start, store):
    workers = [await start(**store, rate_limit="1000/hour") for _ in range(2)]
    for worker in workers:
        worker.add("/ask", policy(limits="99999/month", shared="tokens", cost=20), handler=plain)
    await asyncio.gather(*(workers[n % 2].get(f"/ask?used={n}", "ana") for n in range(40)))
    assert await workers[0].used("ana") == {"default": 40, "tokens": sum(range(40))}


async def test_a_background_task_may_settle(start):
    shop = await start()
    shop.add("/ask", TOKENS, handler=in_background)
    await shop.get("/ask?used=7", "ana")
    await until_used(shop, 7)


async def test_a_stream_that_is_cut_off_settles_in_its_finally(start):
    has_begun = asyncio.Event()

    async def ask(cost: RequestCost):
        async def chunks():
            try:
                yield b"first"
                has_begun.set()
                await asyncio.Event().wait()
            finally:
                cost.settle(7)

        costs.append(cost)
        return StreamingResponse(chunks())

    shop, costs = await start(), []
    shop.add("/ask", TOKENS, handler=ask)
    request = asyncio.create_task(shop.get("/ask", "ana"))
    await has_begun.wait()
    request.cancel()
    await asyncio.wait([request])
    await until_used(shop, 7)
    # Python may finalize a generator only after its request is over.
    await asyncio.to_thread(costs[0].settle, Decimal(9))
    await until_used(shop, 9)


@pytest.mark.parametrize(("used", "in_next_window"), [(40, None), (130, 30)])
async def test_a_new_window_gets_an_increase_but_no_refund(start, used, in_next_window):
    async def ask(cost: RequestCost):
        shop.wait(HOUR)
        cost.settle(used)

    shop = await start()
    shop.add("/ask", TOKENS, handler=ask)
    await shop.get("/ask", "ana")
    assert (await shop.used("ana")).get("tokens") == in_next_window
    shop.wait(-HOUR)
    assert (await shop.used("ana"))["tokens"] == min(used, 100)


@pytest.mark.parametrize("limit", ["1000/hour", "1000/month"])
@pytest.mark.parametrize("counter", ["reset", "lost"])
async def test_a_refund_to_an_emptied_counter_gives_no_free_quota(roomy, limit, counter):
    async def ask(cost: RequestCost):
        if counter == "reset":
            await roomy.surefoot.reset_usage("ana")
        else:
            roomy.lose_counters()
        cost.settle(10)

    tokens = policy(limits=limit, shared="tokens", cost=900)
    roomy.add("/ask", tokens, handler=ask)
    roomy.add("/big", tokens)
    await roomy.get("/ask", "ana")
    assert await roomy.statuses(2, "/big", "ana") == [200, 429]
    assert (await roomy.used("ana"))["tokens"] == 900


async def test_a_refund_ends_a_refusal_at_once(start):
    async def ask(cost: RequestCost):
        during.extend([await shop.statuses(1, path, "ana") for path in ("/big", "/small")])
        cost.settle(0)

    shop, during = await start(rate_limit="99/hour"), []
    everything = policy(limits="1000/hour", shared="tokens", cost=1000)
    shop.add("/ask", everything, handler=ask)
    shop.add("/big", TOKENS)
    shop.add("/small", policy(limits="1000/hour", shared="tokens"))
    await shop.get("/ask", "ana")
    assert during == [[429], [429]]
    assert [await shop.remaining(path, "ana") for path in ("/big", "/small")] == [97, 96]


@pytest.mark.parametrize(
    ("policies", "used"),
    [
        ([], {"default": 9}),
        ([policy(limits="99/day")], {"default": 1, "GET /ask": 9}),
        ([policy(cost=2), policy(limits="99/day")], {"default": 9, "GET /ask": 9}),
        ([policy(cost=2), TOKENS], {"default": 2, "tokens": 9}),
        ([policy(rate_limited=False)], {}),
        (
            [policy(cost=2), policy(limits="99/day", cost=2, observe=True)],
            {"default": 9, "GET /ask (observed)": 9},
        ),
    ],
)
async def test_which_limits_are_settled(start, policies, used):
    shop = await start(rate_limit="99/hour")
    shop.add("/ask", *policies, handler=plain)
    assert await shop.statuses(1, "/ask?used=9", "ana") == [200]
    assert await shop.used("ana") == used


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), None, "12", True])
async def test_what_is_no_cost_is_refused_and_the_estimate_stands(start, caplog, cost):
    async def ask(spent: RequestCost):
        spent.settle(cost)

    shop = await start()
    shop.add("/ask", TOKENS, handler=ask)
    assert await shop.statuses(1, "/ask", "ana") == [500]
    assert f"settle() takes a number, 0 or more, and was given {cost!r}" in caplog.text
    assert (await shop.used("ana"))["tokens"] == 100


async def test_a_request_that_its_key_answers_costs_one(roomy):
    async def create(cost: RequestCost, item: str = ""):
        answers.append(await post())

    async def post(query=""):
        return await roomy.get(
            f"/big{query}", "ana", method="POST", headers={"idempotency-key": "k"}
        )

    answers, quota = [], policy(limits="1400/month", shared="tokens", cost=500)
    roomy.app.post("/big", dependencies=[Depends(roomy.app.state.user), quota])(create)
    answers += [await post(), await post(), await post("?item=other")]
    assert [answer.status_code for answer in answers] == [409, 200, 200, 422]
    assert answers[2].headers["idempotent-replayed"] == "true"
    assert answers[2].headers.get_list("x-ratelimit-remaining") == ["898"]
    assert await roomy.used("ana") == {"default": 4, "tokens": 503}


async def test_a_routers_limit_counts_requests_where_the_route_has_its_own(roomy):
    router = APIRouter(dependencies=[policy(limits="60/hour", shared="api")])
    tokens = policy(limits="1000/month", shared="tokens")
    router.get("/ask", dependencies=[Depends(roomy.app.state.user), tokens])(plain)
    roomy.app.include_router(router)
    await roomy.get("/ask?used=123", "ana")
    # An older FastAPI copies a router's dependencies onto its routes, which then seem their own.
    api = 1 if KEEPS_ROUTERS else 123
    assert await roomy.used("ana") == {"default": 1, "api": api, "tokens": 123}


async def test_a_cost_leaves_out_another_period_of_the_same_shared_name(roomy):
    monthly = policy(limits="100000/month", shared="plan", cost=2000)
    roomy.add("/ask", policy(limits="60/hour", shared="plan"), monthly)
    assert await roomy.statuses(2, "/ask", "ana") == [200, 200]


async def test_a_replay_costs_one_although_a_guard_settles(roomy):
    guards = [Depends(roomy.app.state.user), TOKENS, Depends(plain)]
    roomy.app.post("/ask", dependencies=guards)(lambda: None)
    for _ in range(2):
        await roomy.get("/ask?used=300", "ana", method="POST", headers={"idempotency-key": "k"})
    assert (await roomy.used("ana"))["tokens"] == 301
