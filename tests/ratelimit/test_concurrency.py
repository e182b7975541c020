"""How many requests a caller may have running."""

import asyncio

import pytest
from fastapi import BackgroundTasks, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from surefoot import policy

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


class Slow:
    """Handlers that run until they are let go."""

    def __init__(self):
        self.entered, self.may_end = asyncio.Queue(), asyncio.Event()

    async def handle(self, wait: bool = False):
        if wait:
            self.entered.put_nowait(None)
            await self.may_end.wait()

    async def stream(self, wait: bool = False):
        async def chunks():
            yield b"first"
            await self.handle(wait)

        return StreamingResponse(chunks())

    async def task(self, tasks: BackgroundTasks, wait: bool = False):
        tasks.add_task(self.handle, wait)

    async def task_of_response(self, wait: bool = False):
        return Response(background=BackgroundTask(self.handle, wait))

    async def begin(self, shop, path):
        request = asyncio.create_task(shop.get(f"{path}?wait=1", "ana"))
        await asyncio.wait_for(self.entered.get(), 20)
        return request


async def test_of_a_burst_only_so_many_run_and_the_rest_spend_nothing(roomy, warnings):
    slow = Slow()
    roomy.add("/export", policy(concurrency=2), handler=slow.handle)
    burst = [asyncio.create_task(roomy.get("/export?wait=1", "ana")) for _ in range(10)]
    for _, answer in zip(range(8), asyncio.as_completed(burst), strict=False):
        refused = await answer
        assert refused.json()["error"]["code"] == "RATE_LIMIT_EXCEEDED"
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert await roomy.statuses(1, "/export", "bob") == [200]
    slow.may_end.set()
    assert sum(answer.status_code == 200 for answer in await asyncio.gather(*burst)) == 2
    assert await roomy.remaining("/export", "ana") == 997
    assert ["2 at once" in warning for warning in warnings()] == [True]


async def test_a_slot_is_free_by_the_time_that_any_answer_arrives(roomy):
    roomy.add("/one", policy(concurrency=1, limits="3/hour"))
    statuses = [
        (await roomy.get(f"/one?status={s}", "ana")).status_code for s in (500, "x", 200, 200)
    ]
    assert statuses == [500, 400, 200, 429]
    assert await roomy.surefoot.reset_usage("ana")
    assert await roomy.statuses(1, "/one", "ana") == [200]


@pytest.mark.parametrize("kind", ["handle", "stream", "task", "task_of_response"])
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_slot_is_held_to_the_end_however_that_comes(start, kind, is_cancelled):
    shop, slow = await start(rate_limit="99/hour"), Slow()
    shop.add("/one", policy(concurrency=1), handler=getattr(slow, kind))
    request = await slow.begin(shop, "/one")
    assert await shop.statuses(1, "/one", "ana") == [429]
    request.cancel() if is_cancelled else slow.may_end.set()
    await asyncio.wait([request])
    assert await shop.statuses(2, "/one", "ana") == [200, 200]


async def test_a_cancellation_at_any_moment_loses_no_slot_and_makes_none(start):
    shop, slow = await start(rate_limit="999/hour"), Slow()
    shop.add("/one", policy(concurrency=1), handler=slow.handle)
    for turns in range(60):
        request = asyncio.create_task(shop.get("/one", "ana"))
        for _ in range(turns):
            await asyncio.sleep(0 if turns % 2 else 0.00005)
        request.cancel()
        await asyncio.wait([request])
    request = await slow.begin(shop, "/one")
    assert await shop.statuses(1, "/one", "ana") == [429]
    slow.may_end.set()
    await request


async def test_routes_share_slots_by_name_and_a_cap_may_only_observe(start, warnings):
    shop, slow = await start(rate_limit="99/hour"), Slow()
    for path in ("/csv", "/pdf"):
        shop.add(path, policy(concurrency=1, shared="exports"), handler=slow.handle)
    shop.add("/trial", policy(concurrency=1, observe=True), handler=slow.handle)
    running = [await slow.begin(shop, path) for path in ("/csv", "/trial")]
    assert await shop.statuses(1, "/pdf", "ana") == [429]
    assert await shop.statuses(1, "/trial", "ana") == [200]
    assert ["only observes" in warning for warning in warnings()] == [False, True]
    slow.may_end.set()
    await asyncio.gather(*running)


async def test_a_request_waits_for_a_slot_whose_holder_has_answered(start, monkeypatch):
    """The holder's worker is still closing up when the client's next request reaches another."""
    monkeypatch.setattr("surefoot.ratelimit.slots._PAUSES", (0.01,) * 2000)
    slow, workers = Slow(), [await start(rate_limit="99/hour") for _ in range(2)]
    for worker in workers:
        worker.add("/one", policy(concurrency=1), handler=slow.task)
    first = await slow.begin(workers[0], "/one")
    second = asyncio.create_task(workers[1].get("/one", "ana"))
    assert not (await asyncio.wait([second], timeout=0.1))[0]
    slow.may_end.set()
    assert [answer.status_code for answer in await asyncio.gather(first, second)] == [200, 200]


async def test_one_timer_renews_every_slot_of_a_worker(start, monkeypatch):
    shop, slow = await start(rate_limit="99/hour", idempotency_lease="3s"), Slow()
    shop.add("/five", policy(concurrency=5), handler=slow.handle)
    loop, timers = asyncio.get_running_loop(), []
    call_later = loop.call_later

    def noting(delay, callback, *args, **options):
        if "Slot" in getattr(callback, "__qualname__", ""):
            # The test fires the timer itself.
            return timers.append(callback) or call_later(3600, print)
        return call_later(delay, callback, *args, **options)

    monkeypatch.setattr(loop, "call_later", noting)
    running = [await slow.begin(shop, "/five") for _ in range(5)]
    for _ in range(8):
        shop.wait(0.5)
        (renew,), timers[:] = timers, []
        renew()
    assert await shop.statuses(1, "/five", "ana") == [429]
    slow.may_end.set()
    await asyncio.gather(*running)
    timers.pop()()
    assert timers == []
