"""Handlers that have sessions of their own, and workers that stall past their lease."""

import asyncio

import pytest
from fastapi import BackgroundTasks, Depends, HTTPException
from fastapi.responses import JSONResponse
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from surefoot import ApiError, policy
from tests.idempotency.conftest import anywhere, without_pooler
from tests.idempotency.shop import Gate, Order, code, create, fail, replayed

pytestmark = pytest.mark.anyio

UNKNOWN = (409, "IDEMPOTENT_OUTCOME_UNKNOWN")


async def test_a_success_is_stored_and_a_refusal_frees_the_key(shop):
    refusals = [HTTPException(402), ApiError("DEPENDENCY_UNAVAILABLE", nothing_happened=True)]
    shop.leased_route(lambda session: fail(refusals.pop(0)) if refusals else create(session))
    answers = [await shop.post() for _ in range(4)]
    assert [answer.status_code for answer in answers] == [402, 503, 201, 201]
    assert (replayed(answers[3]), shop.titles()) == (True, ["a"])


async def test_a_fault_is_replayed_until_the_key_expires(shop, caplog):
    shop.leased_route(lambda session: create(session) and fail(RuntimeError()))
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert "surefoot keys release --force" in caplog.text
    assert code(await shop.post(json="other")) == (422, "IDEMPOTENT_REQUEST_MISMATCH")
    assert shop.titles() == ["a"]
    shop.advance(24 * 3600 + 1)
    assert (replayed(await shop.post()), shop.titles()) == (False, ["a", "a"])


@without_pooler
@pytest.mark.parametrize("has_committed", [False, True])
async def test_work_that_outlasts_its_key_is_not_run_beside_itself(open_shop, has_committed):
    shop, other, gate = await open_shop(), await open_shop(), Gate()

    def work(session):
        if has_committed:
            create(session)
        gate.stop()

    for each in (shop, other):
        each.route(work, policy(outside_effects=True, ttl="1s"))
    first = shop.start()
    await gate.reached()
    other.advance(2)
    duplicate = await other.post()
    gate.open()
    assert (await first).status_code == 201
    assert (code(duplicate), other.runs) == ((409, "IDEMPOTENT_IN_FLIGHT"), 0)


@without_pooler
async def test_a_route_that_is_safe_to_rerun_runs_again(shop):
    shop.leased_route(lambda s: 1 / (shop.runs - 1) and create(s), policy(rerun_safe=True))
    assert [(await shop.post()).status_code for _ in range(3)] == [500, 201, 201]
    assert shop.titles() == ["a"]


@without_pooler
async def test_a_refusal_after_a_commit_on_the_apps_own_engine_is_stored(open_shop, url):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    shop = await open_shop(engine)

    def work(_):
        with Session(engine) as own:
            create(own)
        raise HTTPException(402)

    shop.leased_route(work)
    first, retry = await shop.post(), await shop.post()
    assert (first.status_code, retry.status_code, replayed(retry)) == (402, 402, True)
    assert shop.titles() == ["a"]
    engine.dispose()


@anywhere
async def test_a_commit_is_noticed_after_a_nested_run_once(shop):
    async def notify(payload):
        pass

    async def handler():
        await shop.surefoot.run_once(notify, principal="p", use_case="u", key="k", payload=1)
        async with shop.surefoot.open_session() as session:
            await session.run_sync(create)
        raise HTTPException(402)

    shop.add(handler)
    await shop.post(), await shop.post()
    assert shop.titles() == ["a"]


@without_pooler
async def test_a_lease_is_renewed_while_the_handler_runs(open_shop):
    owner, other, gate = await open_shop(idempotency_lease="1s"), await open_shop(), Gate()
    for shop in owner, other:
        shop.leased_route(lambda session: gate.stop() or create(session), policy(rerun_safe=True))
    request = owner.start()
    await gate.reached()
    # The first lease is over for `other`, and only a renewal made from now on is not.
    owner.advance(3600), other.advance(1800)
    renewed = "SELECT 1 FROM {own}workers WHERE renewed_at > {now} AND live <> ''"
    while not await other.claims(renewed):
        await asyncio.sleep(0.02)
    assert code(await other.post()) == (409, "IDEMPOTENT_IN_FLIGHT")
    gate.open()
    assert ((await request).status_code, owner.titles()) == (201, ["a"])


@pytest.mark.parametrize("rerun_safe", [True, False], ids=["successor", "no successor"])
async def test_an_owner_that_stalls_past_its_lease_is_fenced(open_shop, rerun_safe):
    owner, other, gate = await open_shop(), await open_shop(), Gate()
    owner.leased_route(lambda _: gate.stop() or "late")
    other.leased_route(lambda _: "successor", policy(rerun_safe=rerun_safe))
    request = owner.start()
    await gate.reached()
    other.advance(600)
    assert (await other.post()).status_code == (201 if rerun_safe else 409)
    gate.open()
    answers = [await request, await owner.post(), await other.post()]
    assert {a.json()["data"] for a in answers} == {"successor" if rerun_safe else "late"}


@without_pooler
@pytest.mark.parametrize("as_guard", [False, True], ids=["parameter", "guard"])
async def test_a_dependency_that_commits_after_the_response_precedes_the_record(shop, as_guard):
    states = []

    def own_session():
        with Session(shop.surefoot.engine) as session:
            sessions.append(session)
            yield session
            states.append(shop.records())
            session.commit()

    def handler():
        sessions[-1].add(Order(title="a", parent=-1 if len(sessions) == 1 else None))

    def with_parameter(_=Depends(own_session)):
        handler()

    sessions = []
    shop.add(handler, Depends(own_session)) if as_guard else shop.add(with_parameter)
    await shop.post("fails late")
    retry = await shop.post("fails late")
    assert (code(retry), replayed(retry)) == ((409, "CONFLICT"), True)
    shop.query("DELETE FROM {own}idempotency_keys")
    states.clear()
    await shop.post()
    assert states == [[]]
    assert (replayed(await shop.post()), shop.titles()) == (True, ["a"])


@without_pooler
async def test_a_refusal_that_a_dependency_then_commits_is_stored(shop):
    def own_session():
        with Session(shop.surefoot.engine) as session, session.begin():
            yield session

    def handler(session=Depends(own_session)):
        session.add(Order(title="declined"))
        session.flush()
        return JSONResponse({"detail": "declined"}, 402)

    shop.add(handler)
    assert [(await shop.post()).status_code for _ in range(2)] == [402, 402]
    assert shop.titles() == ["declined"]


@anywhere
async def test_a_failing_background_task_does_not_withdraw_the_result(shop):
    async def handler(tasks: BackgroundTasks):
        tasks.add_task(fail, RuntimeError())

    shop.add(handler)
    await shop.post()
    assert replayed(await shop.post())


@without_pooler
async def test_a_cancelled_handler_is_never_run_again(shop):
    gate = Gate()
    shop.leased_route(lambda session: create(session) and gate.stop())
    await gate.cancel(shop.start())
    shop.advance(600)
    assert (code(await shop.post()), shop.titles()) == (UNKNOWN, ["a"])
