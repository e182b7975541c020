"""What holds on every store, with every algorithm."""

import asyncio
import logging
import re
import secrets
from collections import Counter

import pytest
from blockbuster import blockbuster_ctx
from redis import Redis

from tests.ratelimit.conftest import PUBLIC
from tests.ratelimit.shop import DAY, HOUR
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio


async def test_a_burst_admits_exactly_the_limit_and_retry_after_is_enough(shop):
    burst = await asyncio.gather(*(shop.get("/me", "ana") for _ in range(20)))
    admitted = [r.headers["x-ratelimit-remaining"] for r in burst if r.status_code == 200]
    assert sorted(admitted) == ["0", "1", "2"]
    assert shop.calls["handler"] == 3
    (wait,) = {int(r.headers["retry-after"]) for r in burst if r.status_code == 429}
    shop.wait(wait - 2)
    assert await shop.statuses(1, "/me", "ana") == [429]
    shop.wait(2)
    assert await shop.statuses(4, "/me", "ana") == [200, 200, 200, 429]


async def test_requests_across_a_windows_edge_are_all_counted(shop, algorithm):
    shop.wait(HOUR - 0.001)
    assert await shop.statuses(2, "/me", "ana") == [200, 200]
    shop.wait(0.001)
    room = {"fixed-window": 3, "sliding-window": 1}[algorithm]
    assert await shop.statuses(room + 1, "/me", "ana") == [200] * room + [429]


async def test_a_request_that_one_limit_refuses_uses_up_no_other(shop):
    assert await shop.statuses(4, "/report", "ana") == [200, 429, 429, 429]
    assert await shop.statuses(3, "/me", "ana") == [200, 200, 429]


async def test_refused_requests_in_flight_do_not_crowd_out_another_route(shop):
    paths = ["/report"] * 10 + ["/me"]
    answers = await asyncio.gather(*(shop.get(path, "ana") for path in paths))
    assert Counter(answer.status_code for answer in answers[:-1]) == {200: 1, 429: 9}
    assert answers[-1].status_code == 200
    assert await shop.statuses(2, "/me", "ana") == [200, 429]


async def test_a_refusal_that_has_ended_does_not_return_with_a_crowd_on_another_route(shop):
    assert await shop.statuses(4, "/me", "ana") == [200, 200, 200, 429]
    shop.wait(2 * HOUR)
    paths = ["/report"] * 10 + ["/me"]
    answers = await asyncio.gather(*(shop.get(path, "ana") for path in paths))
    assert answers[-1].status_code == 200


@pytest.mark.parametrize("refused_before", [False, True])
async def test_refused_requests_in_flight_do_not_lengthen_the_wait(shop, refused_before):
    """Together they overrun the hour's limit, of which only two have been used."""
    assert await shop.statuses(2, "/search", "ana") == [200, 200]
    if refused_before:
        assert await shop.statuses(1, "/search", "ana") == [429]
    shop.wait(2)
    burst = await asyncio.gather(*(shop.get("/search", "ana") for _ in range(6)))
    assert {(r.status_code, r.headers["x-ratelimit-limit"]) for r in burst} == {(429, "2")}
    assert max(int(r.headers["retry-after"]) for r in burst) < 70


async def test_a_429_leaves_its_key_unused_and_a_replay_is_counted(shop):
    first, replay = await shop.order("a"), await shop.order("a")
    assert replay.headers["idempotent-replayed"] == "true"
    assert first.headers.get_list("x-ratelimit-remaining") == ["2"]
    assert replay.headers.get_list("x-ratelimit-remaining") == ["1"]
    await shop.get("/me", "ana")
    assert (await shop.order("a")).status_code == 429
    refused = await shop.order("b")
    assert (refused.status_code, shop.calls["handler"]) == (429, 2)
    shop.wait(refused.headers["retry-after"])
    retry = await shop.order("b")
    assert (retry.status_code, shop.calls["handler"]) == (201, 3)
    assert "idempotent-replayed" not in retry.headers


async def test_nothing_that_a_client_sent_reaches_the_log_or_the_counters(shop, caplog, warnings):
    planted = secrets.token_hex(8)
    for token in (f"{planted},tenant={planted}", f"wrong{planted}"):
        sent = {"method": "POST", "json": {planted: planted}, "headers": {"x-note": planted}}
        assert (await shop.statuses(5, f"/orders?q={planted}", token, **sent))[-1] == 429
    assert (await shop.statuses(5, f"/items/{planted}"))[-1] == 429
    assert (await shop.statuses(5, f"/{planted}"))[-1] == 429
    assert len(warnings()) == 4
    names = shop.counter_names()
    assert len(names) >= 4
    written = str([names, caplog.text, [vars(record) for record in caplog.records]])
    assert planted not in written
    assert PUBLIC not in written


async def test_one_warning_per_caller_and_window(shop, caplog, warnings):
    for _ in range(3):
        await shop.statuses(4, "/me", "ana")
        shop.wait(5)
    (warning,) = warnings()
    assert re.search(r"\b[0-9a-f]{32}\b.* 3/3600s on /me\b.*surefoot runbook", warning)
    assert [r.levelno for r in caplog.records if r.getMessage() == warning] == [logging.WARNING]
    await shop.statuses(4, "/me", "bob")
    shop.wait(DAY)
    await shop.statuses(4, "/me", "ana")
    assert [each == warning for each in warnings()] == [True, False, True]


async def test_old_counters_are_removed_and_live_ones_stay(shop, store):
    for host in range(20):
        await shop.get("/status", peer=f"198.51.100.{host}")
    flood = set(shop.counter_names())
    assert len(flood) >= 20
    if "rate_limit_store" in store:
        with Redis.from_url(store["rate_limit_store"]) as client:
            assert all(HOUR < client.ttl(name) <= 2 * HOUR + 1 for name in flood)
        return
    shop.wait(3 * HOUR)
    await shop.get("/me", "ana")
    for reap in (await runtime_of(shop.app)).reapers:
        while await reap():
            pass
    assert flood.isdisjoint(shop.counter_names())
    assert await shop.remaining("/me", "ana") == 1


async def test_plain_python_shares_one_count_between_async_and_blocking_code(shop):
    surefoot, name = shop.surefoot, "sms {x} ' \x00 ü"
    try:
        first = await surefoot.hit("ana", name, "2/minute")
        second = await asyncio.to_thread(surefoot.hit_sync, "ana", name, "2/minute")
        third = await surefoot.hit("ana", name, "2/minute")
    finally:
        await asyncio.to_thread(surefoot.close)
    assert [(bool(s), s.remaining) for s in (first, second, third)] == [(1, 1), (1, 0), (0, 0)]
    assert await surefoot.hit("bob", name, "2/minute")
    assert await surefoot.hit("ana", "email", "2/minute")
    shop.wait(third.retry_after)
    assert await surefoot.hit("ana", name, "2/minute")


async def test_counting_never_blocks_the_event_loop(shop):
    await shop.get("/health")
    with blockbuster_ctx("surefoot"):
        assert await shop.statuses(4, "/me", "ana") == [200, 200, 200, 429]
        assert await shop.statuses(4, "/me", "wrong") == [401, 401, 401, 429]


async def test_a_users_own_algorithm_works_on_every_store(start, store, patient):
    class CarryOver:
        """What one window leaves unused, the next may spend."""

        def slots(self, limit, now):
            return [int(now // limit.window), int(now // limit.window) - 1]

        def judge(self, limit, now, counts):
            spare = max(limit.requests - counts[1], 0)
            return limit.requests + spare - counts[0], now - now % limit.window + limit.window

    shop = await start(**store, rate_limit_algorithm=CarryOver())
    await shop.statuses(2, "/me", "ana")
    shop.wait(HOUR)
    assert await shop.statuses(5, "/me", "ana") == [200, 200, 200, 200, 429]
