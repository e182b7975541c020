"""The record commits with the first write, however the app makes that commit."""

import asyncio
from contextlib import suppress

import pytest
from fastapi import Depends, HTTPException, Request
from sqlalchemy import event, func, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from surefoot import policy
from tests.idempotency.conftest import anywhere, direct, either_way, without_pooler
from tests.idempotency.shop import (
    Gate,
    Order,
    code,
    create,
    engine_for,
    fail,
    giving,
    pause,
    replayed,
    sessions_of,
    write,
)
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio

INSERT = "INSERT INTO orders (title) VALUES ('a')"
DATABASE_ONLY = policy(outside_effects=False)
blocking = pytest.mark.parametrize("is_async", [False], indirect=True)


def on_driver(session, method, *args):
    result = getattr(session.connection().connection.driver_connection, method)(*args)
    return await_only(result) if hasattr(result, "__await__") else result


def commit_in_text(session):
    session.execute(text(INSERT))
    session.execute(text("COMMIT"))


def commit_in_one_string(session):
    is_sqlite = session.get_bind().name == "sqlite"
    on_driver(
        session, *(("executescript", INSERT) if is_sqlite else ("execute", f"{INSERT}; COMMIT"))
    )


def commit_on_the_pooled_connection(session):
    write(session, "a")
    session.connection().connection.commit()


def autocommit(session):
    session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})
    write(session, "a")


@without_pooler
@pytest.mark.parametrize("whose", ["library", "app"])
@pytest.mark.parametrize(
    "commit", [commit_in_text, commit_in_one_string, commit_on_the_pooled_connection, autocommit]
)
async def test_a_commit_that_goes_round_sqlalchemy_counts(open_shop, url, is_async, whose, commit):
    shop = await open_shop(engine := engine_for(url, is_async))
    own = giving(sessions_of(engine)) if whose == "app" else None

    def work(session):
        if commit is not autocommit:
            session.scalar(select(Order.id))
        commit(session)
        raise HTTPException(409)

    shop.route(work, DATABASE_ONLY, session=own)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@without_pooler
@pytest.mark.parametrize("how", ["in text", "on another engine"])
async def test_such_a_commit_marks_the_claim_before_the_handler_goes_on(open_shop, url, how):
    shop, other, gate = await open_shop(), await open_shop(), Gate()

    def work(session):
        if how == "in text":
            commit_in_text(session)
        else:
            with Session(engine_for(url, False)) as elsewhere:
                create(elsewhere)
        gate.stop()

    shop.route(work), other.route(work)
    request = shop.start()
    await gate.reached()
    other.advance(600)
    retry = await other.post()
    gate.open()
    assert code(retry) == (409, "IDEMPOTENT_OUTCOME_UNKNOWN")
    assert retry.json()["error"]["details"] == {"committed": True}
    assert ((await request).status_code, shop.titles()) == (201, ["a"])


@pytest.fixture
def writing_function(shop):
    shop.query(f"CREATE FUNCTION add_order() RETURNS void LANGUAGE sql AS $$ {INSERT} $$")
    shop.query(f"CREATE PROCEDURE place_order() LANGUAGE sql AS $$ {INSERT} $$")
    yield lambda session: session.execute(select(func.add_order()))
    shop.query("DROP ROUTINE add_order, place_order")


@direct
@either_way
async def test_a_write_that_looks_like_a_read_is_not_dropped_under_a_success(
    shop, key, writing_function
):
    calls = {"select": writing_function, "call": lambda s: s.execute(text("CALL place_order()"))}
    endings = {
        "forgets": lambda _: None,
        "closes": lambda session: session.close(),
        "redirects": lambda _: fail(HTTPException(303)),
    }
    for call in calls:
        for ending in endings:
            work = lambda s, c=calls[call], e=endings[ending]: [c(s), e(s)][1]  # noqa: E731
            shop.route(work, path=f"/{call}/{ending}")
            assert (await shop.post(key, path=f"/{call}/{ending}")).status_code == 500
    shop.route(lambda s: create(s) and s.scalar(select(Order.id).with_for_update()))
    assert ((await shop.post(key)).status_code, shop.titles()) == (201, ["a"])


@direct
async def test_such_a_write_carries_the_record_from_a_second_session(shop, writing_function):
    def work(_):
        with shop.surefoot.open_sync_session() as second:
            writing_function(second)
            second.commit()
        raise HTTPException(409)

    shop.route(work)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@without_pooler
async def test_a_second_session_of_the_library_may_write_beside_the_handlers(shop):
    async def handler(session=Depends(shop.surefoot.session)):
        await session.scalar(select(Order.id))
        async with shop.surefoot.open_session() as second:
            await second.run_sync(create)
        raise HTTPException(409)

    shop.add(handler)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@without_pooler
@pytest.mark.parametrize("whose", ["library", "app"])
async def test_a_stalled_owners_commit_is_refused_and_leaves_nothing_in_the_pool(
    open_shop, url, is_async, whose
):
    engine = engine_for(url, is_async, poolclass=None, pool_size=2, pool_use_lifo=True)
    slow, quick, gate = await open_shop(engine), await open_shop(), Gate()
    own = giving(sessions_of(engine)) if whose == "app" else None
    slow.route(lambda s: gate.stop() or create(s, f"slow {slow.runs}"), DATABASE_ONLY, session=own)
    quick.route(lambda session: create(session, "quick"))
    request = slow.start()
    await gate.reached()
    quick.advance(600)
    winner = await quick.post()
    gate.open()
    assert (replayed(await request), (await request).content) == (True, winner.content)
    assert (await slow.post("next")).status_code == 201
    assert quick.titles() == ["quick", "slow 2"]
    await engine.dispose() if is_async else engine.dispose()


@without_pooler
async def test_after_a_commit_that_failed_the_next_one_carries_the_record(shop):
    def work(session):
        with suppress(DBAPIError):
            create(session, "lost", parent=-1)
        session.rollback()
        create(session)
        return len(shop.records())

    shop.route(work)
    assert ((await shop.post()).json()["data"], shop.titles()) == (1, ["a"])


@without_pooler
@blocking
async def test_a_commit_on_a_thread_without_the_context_carries_the_record(shop):
    async def handler(session=Depends(shop.session)):
        await asyncio.get_running_loop().run_in_executor(None, create, session)
        return len(shop.records())

    shop.add(handler)
    assert (await shop.post()).json()["data"] == 1


@without_pooler
@blocking
async def test_a_commit_by_middleware_carries_the_record(open_shop, url):
    shop, seen = await open_shop(engine := engine_for(url, False)), []

    @shop.app.middleware("http")
    async def own_session(request, call_next):
        with Session(engine) as request.state.db:
            response = await call_next(request)
            request.state.db.commit()
            seen.append([row.status for row in shop.records()])
        return response

    def handler(request: Request):
        request.state.db.add(Order(title="a"))

    shop.add(handler, DATABASE_ONLY)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert (seen, shop.titles()) == ([[None], [201]], ["a"])


@anywhere
async def test_a_task_that_outlives_its_request_is_no_part_of_the_record(shop):
    go, tasks = asyncio.Event(), []

    async def later():
        await go.wait()
        async with shop.surefoot.open_session() as session:
            await session.run_sync(create)

    async def handler():
        tasks.append(asyncio.create_task(later()))
        raise HTTPException(402)

    shop.add(handler)
    await shop.post()
    go.set()
    await asyncio.gather(*tasks)
    assert (shop.titles(), shop.records()) == (["a"], [])


@without_pooler
@pytest.mark.parametrize("flushes", [False, True])
async def test_the_answer_waits_for_a_dependency_that_has_more_to_commit(
    open_shop, url, is_async, flushes
):
    shop, seen = await open_shop(engine := engine_for(url, is_async)), []

    def finish(session):
        seen.extend(row.status for row in shop.records())
        session.commit()

    async def async_db():
        async with sessions_of(engine)() as session:
            yield session
            await session.run_sync(finish)

    def db():
        with sessions_of(engine)() as session:
            yield session
            finish(session)

    def work(session):
        create(session)
        session.add(Order(title="b"))
        flushes and session.flush()

    shop.route(work, session=async_db if is_async else db)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert (seen, shop.titles()) == ([None], ["a", "b"])


@without_pooler
@pytest.mark.parametrize("commits", [False, True])
async def test_with_nothing_left_to_commit_the_answer_precedes_the_first_byte(
    open_shop, url, is_async, commits
):
    shop, seen = await open_shop(engine := engine_for(url, is_async)), []

    async def app(scope, receive, send):
        async def look_and_send(message):
            seen.append([row.status for row in shop.records()])
            await send(message)

        await shop.app(scope, receive, look_and_send)

    def work(session):
        return [commits and create(session), session.scalar(select(Order.id))]

    shop.route(work, session=giving(sessions_of(engine)))
    shop.client._transport.app = app
    await shop.post()
    assert seen[0] == [201]


@direct
@blocking
async def test_a_process_that_freezes_after_the_record_holds_up_no_retry(open_shop, url):
    shop = await open_shop(engine := engine_for(url, False), database_idle_timeout="100ms")
    freezes = [0.5]
    shop.route(create, DATABASE_ONLY, session=giving(sessions_of(engine)))
    await runtime_of(shop.app)
    event.listen(engine, "commit", lambda _: freezes and pause(freezes.pop()))
    assert code(await shop.post()) == (503, "DEPENDENCY_UNAVAILABLE")
    assert shop.titles() == []


@direct
async def test_a_role_without_the_grants_is_told_them(shop, caplog):
    def work(session):
        session.execute(text("SET LOCAL ROLE pg_monitor"))
        return create(session)

    shop.query("GRANT ALL ON orders, orders_id_seq TO pg_monitor")
    shop.route(work)
    assert ((await shop.post()).status_code, shop.titles()) == (500, [])
    assert "GRANT EXECUTE ON FUNCTION surefoot.record_key" in caplog.text


@direct
@blocking
async def test_a_two_phase_commit_is_refused_by_name(open_shop, url, caplog):
    shop = await open_shop(engine := engine_for(url, False))
    shop.route(session=giving(sessions_of(engine, twophase=True)))
    assert ((await shop.post()).status_code, shop.titles()) == (500, [])
    assert "two-phase commit" in caplog.text


@without_pooler
async def test_the_reaper_leaves_only_claims_that_still_count(shop):
    shop.route()
    shop.route(lambda _: fail(asyncio.CancelledError()), policy(outside_effects=True), path="/dies")
    await shop.post()
    await asyncio.wait([shop.start(path="/dies")])
    keys = (await runtime_of(shop.app)).keys
    assert await keys.reap_claims() == 0
    shop.advance(61)
    assert (await keys.reap_claims(), replayed(await shop.post())) == (1, True)
    assert code(await shop.post(path="/dies")) == (409, "IDEMPOTENT_OUTCOME_UNKNOWN")
    shop.advance(2 * 24 * 3600)
    assert (await keys.reap_claims(), await shop.claims()) == (1, [])
