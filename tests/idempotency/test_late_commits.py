"""Commits and failures that come after the handler, or from beside it."""

import asyncio
import inspect

import pytest
from fastapi import BackgroundTasks, Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from sqlalchemy import func, insert, literal_column, select, text, update

from surefoot import policy
from tests.idempotency.conftest import direct
from tests.idempotency.shop import Order, User, create, engine_for, giving, sessions_of, until

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("is_async", [True], indirect=True, ids=[""]),
]

REPLAYED = "idempotent-replayed"


@pytest.fixture
async def shop(open_shop, url):
    engine = engine_for(url, True)
    shop = await open_shop(engine, idempotency_lease="1s")
    shop.maker = sessions_of(engine)
    yield shop
    await engine.dispose()


def committing(maker):
    async def get_db():
        async with maker() as session:
            yield session
            await session.commit()

    return get_db


def run_once(shop, function):
    return shop.surefoot.run_once(function, principal="p", use_case="u", key="e", payload=None)


async def test_a_commit_after_a_middleware_gave_up_carries_the_record(shop):
    has_given_up = asyncio.Event()

    @shop.app.middleware("http")
    async def give_up(request, call_next):
        if has_given_up.is_set():
            return await call_next(request)
        handling = asyncio.ensure_future(call_next(request))
        await until(lambda: shop.runs)
        handling.cancel()
        asyncio.get_running_loop().call_later(0.2, has_given_up.set)
        return JSONResponse({}, 504)

    @shop.app.post("/orders", dependencies=[policy(outside_effects=False)])
    async def handle(_: User, session=Depends(committing(shop.maker))):
        shop.runs += 1
        await has_given_up.wait()
        session.add(Order(title="a"))

    assert (await shop.post()).status_code == 504
    retry = await shop.post()
    assert (retry.status_code, retry.headers.get(REPLAYED), shop.titles()) == (200, "true", ["a"])


async def test_a_middleware_that_commits_after_a_refusal_keeps_the_key(shop):
    def commit_last(app):
        async def call(scope, receive, send):
            async with shop.maker() as scope["session"]:
                await app(scope, receive, send)
                await scope["session"].commit()

        return call

    shop.app.add_middleware(commit_last)

    @shop.app.post("/orders")
    async def handle(_: User, request: Request):
        request.scope["session"].add(Order(title="a"))
        raise HTTPException(429)

    await shop.post()
    assert (await shop.post()).json()["error"]["retryable"] is False
    assert shop.titles() == ["a"]


async def test_a_read_after_the_commit_does_not_hold_the_answer_back(shop):
    @shop.app.post("/orders")
    async def handle(_: User, tasks: BackgroundTasks, session=Depends(giving(shop.maker))):
        session.add(Order(title="a"))
        await session.commit()
        tasks.add_task(lambda: 1 / 0)
        return await session.scalar(select(func.count(Order.id)))

    assert [(await shop.post()).json()["data"] for _ in range(2)] == [1, 1]


async def test_a_dependency_that_fails_after_the_commit_leaves_the_answer(shop):
    async def audit():
        yield
        async with shop.maker() as session:
            await session.execute(text("INSERT INTO missing VALUES (1)"))

    shop.route(create, Depends(audit))
    first, second = await shop.post(), await shop.post()
    assert (second.status_code, second.headers[REPLAYED]) == (first.status_code, "true")


async def test_another_dependency_does_not_excuse_a_forgotten_commit(shop):
    async def client():
        yield object()

    @shop.app.post("/orders", dependencies=[Depends(client)])
    async def handle(_: User, session=Depends(shop.session)):
        session.add(Order(title="a"))
        await session.commit()
        session.add(Order(title="b"))

    assert (await shop.post()).status_code == 500


@pytest.mark.skipif("scope" not in inspect.signature(Depends).parameters, reason="an old FastAPI")
async def test_a_commit_that_fails_before_the_response_is_no_refusal(shop):
    @shop.app.post("/orders")
    async def handle(_: User, session=Depends(committing(shop.maker), scope="function")):
        shop.runs += 1
        session.add_all([Order(title="a", reference="r"), Order(title="b", reference="r")])

    assert [(await shop.post()).status_code for _ in range(2)] == [409, 409]
    assert shop.runs == 1


async def test_a_write_that_changes_no_row_has_its_answer_stored(shop, caplog):
    @shop.app.post("/orders")
    async def handle(_: User, session=Depends(committing(shop.maker))):
        await session.execute(update(Order).values(title="a"))

    await shop.post()
    assert (await shop.post()).headers[REPLAYED] == "true"
    assert "could not be recorded" not in caplog.text


@direct
async def test_a_function_in_a_literal_column_may_write(shop):
    shop.query(
        "CREATE OR REPLACE FUNCTION write() RETURNS int LANGUAGE sql "
        "AS $$ INSERT INTO orders (title) VALUES ('a') RETURNING id $$"
    )
    shop.route(lambda session: session.scalar(select(literal_column("write()"))))
    assert (await shop.post()).status_code == 500


async def test_a_commit_of_the_handlers_session_in_run_once_counts_for_both_keys(shop):
    @shop.app.post("/orders")
    async def handle(_: User, session=Depends(giving(shop.maker))):
        session.add(Order(title="a"))
        await run_once(shop, lambda _: session.commit())
        raise HTTPException(409)

    await shop.post()
    assert (await shop.post()).headers[REPLAYED] == "true"


@direct
async def test_run_once_stores_no_success_for_rows_that_its_caller_may_drop(shop):
    async with shop.maker() as session:

        async def write(_):
            await session.execute(insert(Order).values(title="a"))

        with pytest.raises(RuntimeError, match="left changes uncommitted"):
            await run_once(shop, write)


async def test_a_task_of_a_cancelled_request_is_on_its_own_after_a_lease(shop):
    tasks, may_write = [], asyncio.Event()

    async def write():
        await may_write.wait()
        async with shop.maker() as session:
            session.add(Order(title="later"))
            await session.commit()

    @shop.app.post("/orders")
    async def handle(_: User, session=Depends(shop.session)):
        if not tasks:
            tasks.append(asyncio.create_task(write()))
            await asyncio.Event().wait()

    request = shop.start()
    await until(lambda: tasks)
    request.cancel()
    await asyncio.wait([request])
    await asyncio.sleep(1.1)
    assert (await shop.post()).status_code == 200
    may_write.set()
    await tasks[0]
    assert shop.titles() == ["later"]
