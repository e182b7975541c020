"""Handlers that end in unusual ways: no write is lost in silence, and none is kept by accident."""

import pytest
from fastapi import BackgroundTasks, Depends, HTTPException
from fastapi.responses import JSONResponse
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError
from starlette.concurrency import run_in_threadpool

from surefoot import ApiError, policy
from tests.idempotency.conftest import anywhere, direct, either_way, without_pooler
from tests.idempotency.shop import Order, code, create, fail, replayed, write

pytestmark = pytest.mark.anyio

blocking = pytest.mark.parametrize("is_async", [False], indirect=True)
committed_for = policy(commit_on_success=True)


@without_pooler
@either_way
@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("option", [False, True])
async def test_a_session_that_is_closed_on_its_changes_is_no_success(
    shop, key, flushes, option, caplog
):
    def work(session):
        with session:
            session.add(Order(title="a"))
            if flushes:
                session.flush()

    shop.route(work, policy(commit_on_success=option))
    assert (code(await shop.post(key)), shop.titles()) == ((500, "INTERNAL_ERROR"), [])
    assert "was closed" in caplog.text


@anywhere
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_session_that_is_reset_on_its_changes_is_no_success(shop, method):
    shop.route(lambda s: [s.add(Order(title="a")), s.reset()], committed_for, methods=[method])
    assert code(await shop.post(method=method)) == (500, "INTERNAL_ERROR")


@without_pooler
async def test_a_session_may_be_closed_once_it_has_committed(shop):
    def work(session):
        with session:
            return create(session)

    shop.route(work, committed_for)
    assert ((await shop.post()).status_code, shop.titles()) == (201, ["a"])


@anywhere
async def test_a_function_that_closes_its_session_on_its_changes_may_run_again(shop):
    terms = {"principal": "p", "use_case": "u", "key": "k", "payload": None}
    closes = [False, True]

    async def run(_payload, session) -> None:
        session.add(Order(title="a"))
        if closes.pop():
            await session.close()

    with pytest.raises(ApiError, match="INTERNAL_ERROR"):
        await shop.surefoot.run_once(run, **terms, commit_on_success=True)
    await shop.surefoot.run_once(run, **terms, commit_on_success=True)
    assert shop.titles() == ["a"]


@without_pooler
@either_way
@pytest.mark.parametrize("option", [False, True])
async def test_an_exception_drops_the_work_whatever_status_answers_it(shop, key, option):
    shop.app.add_exception_handler(LookupError, lambda *_: JSONResponse({"ok": False}))
    shop.route(lambda s: [write(s, "half"), fail(LookupError)], policy(commit_on_success=option))
    assert [(await shop.post(key)).status_code for _ in range(2)] == [200] * 2
    assert (shop.titles(), shop.runs) == ([], 1 if key else 2)


@without_pooler
@pytest.mark.parametrize("outside_effects", [False, True])
@pytest.mark.parametrize("status", [204, 303])
async def test_a_success_that_is_raised_over_changes_is_refused(shop, outside_effects, status):
    options = policy(commit_on_success=True, outside_effects=outside_effects)
    shop.route(lambda session: [write(session, "a"), fail(HTTPException(status))], options)
    statuses = [(await shop.post()).status_code for _ in range(2)]
    assert (statuses, shop.titles()) == ([500, 500], [])


@without_pooler
@pytest.mark.parametrize("leased", [False, True])
async def test_a_redirect_that_is_raised_after_a_commit_is_replayed(shop, leased):
    def work(session):
        create(session)
        raise HTTPException(303, headers={"Location": "/orders/1"})

    (shop.leased_route if leased else shop.route)(work)
    first, retry = await shop.post(), await shop.post()
    assert (first.status_code, retry.status_code, replayed(retry)) == (303, 303, True)
    assert shop.titles() == ["a"]


@anywhere
async def test_an_exception_that_the_app_s_caller_is_handling_drops_nothing(shop):
    shop.route(lambda session: write(session, "a"), committed_for)

    async def forward(_request, _error):
        return JSONResponse((await shop.post()).status_code)

    shop.app.add_exception_handler(LookupError, forward)
    shop.app.get("/old")(lambda: [][0])
    assert ((await shop.client.get("/old")).json()["data"], shop.titles()) == (201, ["a"])


@anywhere
@either_way
async def test_a_background_task_cannot_commit_what_a_failure_has_left(shop, key):
    async def refuse(tasks: BackgroundTasks, session=Depends(shop.session)):
        session.add(Order(title="refused"))
        tasks.add_task(session.run_sync, create, "audit")
        return JSONResponse({}, 402)

    shop.add(refuse, committed_for)
    assert ((await shop.post(key)).status_code, shop.titles()) == (402, ["audit"])


@without_pooler
@either_way
@pytest.mark.parametrize("wrote_before", [False, True])
async def test_only_changes_outside_an_undone_savepoint_need_a_commit(shop, key, wrote_before):
    def work(session):
        if wrote_before:
            write(session, "forgotten")
        with pytest.raises(IntegrityError), session.begin_nested():
            for _ in range(2):
                write(session, "a", reference="taken")

    shop.route(work)
    assert ((await shop.post(key)).status_code, shop.titles()) == (500 if wrote_before else 201, [])


@direct
@either_way
async def test_an_error_that_is_swallowed_while_reading_rows_is_no_success(shop, key):
    def work(session):
        write(session, "a")
        rows = text("SELECT 1 / (300 - n) FROM generate_series(1, 500) AS n")
        with pytest.raises(Exception, match="division by zero"):
            list(session.execute(rows.execution_options(yield_per=10)))

    shop.route(work, committed_for)
    assert ((await shop.post(key)).status_code, shop.titles()) == (500, [])


@direct
async def test_a_write_without_a_key_may_take_a_role_that_knows_nothing_of_the_library(shop):
    def work(session):
        session.execute(text("SET LOCAL ROLE pg_monitor"))
        return create(session)

    shop.query("GRANT ALL ON orders, orders_id_seq TO pg_monitor")
    shop.route(work)
    assert ((await shop.post(None)).status_code, shop.titles()) == (201, ["a"])


@without_pooler
@blocking
async def test_a_blocking_session_that_is_committed_for_writes_in_threads_only(shop, caplog):
    async def on_the_loop(session=Depends(shop.session)):
        write(session, "on the loop")

    async def in_a_thread(session=Depends(shop.session)):
        session.get(Order, 1)
        await run_in_threadpool(write, session, "in a thread")

    def afterwards(tasks: BackgroundTasks, session=Depends(shop.session)):
        async def audit():
            create(session, "afterwards")

        tasks.add_task(audit)

    shop.add(afterwards, committed_for, path="/later")
    shop.add(on_the_loop, committed_for)
    shop.add(in_a_thread, committed_for, path="/threaded")
    answers = [await shop.post(path=path) for path in ("/orders", "/threaded", "/later")]
    assert [each.status_code for each in answers] == [500, 201, 201]
    assert shop.titles() == ["in a thread", "afterwards"]
    assert "Make the function `def`" in caplog.text
