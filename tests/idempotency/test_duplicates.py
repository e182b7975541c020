"""Duplicates that arrive while the first request still runs."""

import asyncio
import time

import pytest
from fastapi import Depends, HTTPException
from sqlalchemy import create_engine, select
from sqlalchemy.ext.asyncio import create_async_engine

from tests.idempotency.conftest import anywhere, on_postgresql
from tests.idempotency.shop import Gate, Order, code, create, replayed, until, write
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio


async def waiting(shop, count):
    """Until so many requests with a key have reached this worker."""
    runtime = await runtime_of(shop.app)
    await until(lambda: len(runtime.worker.live) >= count)


async def test_a_duplicate_of_a_slow_request_waits_and_is_told_to_poll(shop):
    gate = Gate()
    shop.route(lambda session: gate.stop() or create(session))
    first = shop.start()
    await gate.reached()
    started = time.monotonic()
    duplicate = await shop.post()
    assert time.monotonic() - started >= 0.19
    assert code(duplicate) == (409, "IDEMPOTENT_IN_FLIGHT")
    assert "sending the same request again" in duplicate.text
    gate.open()
    assert (await first).content == (await shop.post()).content
    assert shop.titles() == ["a"]


@pytest.mark.parametrize("first_fails", [False, True], ids=["replays", "runs"])
async def test_a_waiting_duplicate_follows_the_first_here_or_elsewhere(open_shop, first_fails):
    shops, gate = [await open_shop(idempotency_wait="30s") for _ in range(2)], Gate()

    def work(session):
        gate.stop()
        if first_fails and gate.arrivals == 1:
            raise HTTPException(402)
        return create(session)

    for shop in shops:
        shop.route(work)
        await runtime_of(shop.app)
    first = shops[0].start()
    await gate.reached()
    duplicates = [shop.start() for shop in shops]
    await waiting(shops[0], 2), await waiting(shops[1], 1)
    gate.open()
    answers = await asyncio.gather(*duplicates)
    assert (await first).status_code == (402 if first_fails else 201)
    assert [answer.status_code for answer in answers] == [201, 201]
    assert sorted(map(replayed, answers)) == [not first_fails, True]
    assert shops[0].titles() == ["a"]


@on_postgresql
async def test_200_waiting_duplicates_hold_up_no_other_key(open_shop):
    shop, gate = await open_shop(idempotency_wait="60s", database_pool_size=2), Gate()
    shop.route(lambda session: gate.stop() or create(session))
    requests = [shop.start() for _ in range(201)]
    await waiting(shop, 201), await gate.reached()
    assert (await shop.post("other")).status_code == 201
    assert not any(request.done() for request in requests)
    gate.open()
    assert len({answer.content for answer in await asyncio.gather(*requests)}) == 1
    assert len(shop.titles()) == 2


async def test_more_requests_than_connections_and_threads_all_finish(open_shop):
    shop = await open_shop(database_pool_size=2)
    reads = Depends(shop.using_session(lambda session: session.scalar(select(Order.id))))
    shop.route(create, reads)

    async def keep_trying(key):
        # A loaded machine may exhaust the patience of some; a deadlock would exhaust everyone's.
        for _ in range(3):
            if (answer := await shop.post(key)).status_code != 503:
                break
        return answer.status_code

    assert set(await asyncio.gather(*(keep_trying(str(n)) for n in range(45)))) == {201}
    assert len(shop.titles()) == 45


@anywhere
async def test_a_write_that_cannot_get_its_turn_is_a_503_that_uses_up_no_key(shop):
    gate = Gate()
    shop.route(lambda session: write(session, "a") or gate.stop() or session.commit())
    slow = shop.start("slow")
    await gate.reached()
    assert code(await shop.post()) == (503, "DEPENDENCY_UNAVAILABLE")
    gate.open()
    await slow
    assert ((await shop.post()).status_code, len(shop.titles())) == (201, 2)


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("reference", [None, "r"], ids=["", "unique value"])
async def test_a_snapshot_older_than_the_claim_still_replays(
    open_shop, url, is_async, level, reference
):
    make, driver = (create_async_engine, "asyncpg") if is_async else (create_engine, "psycopg")
    engine = make(url.replace("://", f"+{driver}://")).execution_options(isolation_level=level)
    gate, quick = Gate(), await open_shop()

    def take_snapshot(session):
        assert session.connection().exec_driver_sql("SHOW transaction_isolation").scalar() == (
            level.lower()
        )
        session.scalar(select(Order.id))
        gate.stop()

    slow = await open_shop(engine)
    slow.route(
        lambda session: create(session, "loser", reference=reference),
        Depends(slow.using_session(take_snapshot)),
    )
    quick.route(lambda session: create(session, "winner", reference=reference))
    request = slow.start()
    await gate.reached()
    winner = await quick.post()
    gate.open()
    assert (await request).content == winner.content
    assert slow.titles() == ["winner"]
    await engine.dispose() if is_async else engine.dispose()
