"""The library's session is a plain one, and the app's own engine stays as the app made it."""

import asyncio
import time
from contextlib import nullcontext

import pytest
from fastapi import BackgroundTasks, Depends, HTTPException, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from sqlalchemy import Connection, Engine, event, select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot import ApiError, Caller, ConfigurationError, OperationContext, policy
from tests.idempotency.conftest import anywhere, direct, either_way, without_pooler
from tests.idempotency.shop import (
    Order,
    User,
    code,
    create,
    engine_for,
    fail,
    giving,
    replayed,
    sessions_of,
    write,
)
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio

only_async = pytest.mark.parametrize("is_async", [True], indirect=True)
TERMS = {"principal": "p", "use_case": "u", "key": "k", "payload": None}


@without_pooler
@either_way
async def test_it_has_nothing_before_its_first_statement(shop, key):
    def work(session):
        engine = session.bind
        facts = [session.in_transaction(), engine.pool.checkedout()]
        return [*facts, type(engine) is Engine, type(session.connection()) is Connection]

    shop.route(work)
    assert (await shop.post(key)).json()["data"] == [False, 0, True, True]


@pytest.mark.parametrize("url", ["postgresql", "pgbouncer"], indirect=True)
async def test_a_keyed_handler_may_begin_with_set_transaction(shop):
    def work(session):
        session.connection()
        session.execute(text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
        return [session.scalar(text("SHOW transaction_isolation")), create(session)][0]

    shop.route(work)
    assert [(await shop.post()).json()["data"] for _ in range(2)] == ["serializable"] * 2
    assert shop.titles() == ["a"]


@without_pooler
@pytest.mark.parametrize(
    "statement", ["WITH t AS (SELECT 'a') INSERT INTO orders (title) SELECT * FROM t", "savepoint"]
)
async def test_a_first_write_of_any_kind_is_rolled_back(shop, statement):
    def work(session):
        with session.begin_nested() if statement == "savepoint" else nullcontext():
            write(session, "a") if statement == "savepoint" else session.execute(text(statement))
        raise HTTPException(402)

    shop.route(work)
    assert ((await shop.post(None)).status_code, shop.titles()) == (402, [])


async def copy_and_fail(session):
    pooled = await (await session.connection()).get_raw_connection()
    await pooled.driver_connection.copy_records_to_table(
        "orders", records=[("copied",)], columns=["title"]
    )
    raise ApiError("CONFLICT")


@direct
@only_async
async def test_a_copy_as_the_first_statement_is_rolled_back(shop):
    @shop.surefoot.operation("copies")
    async def plain(session) -> None:
        await copy_and_fail(session)

    @shop.surefoot.operation("copies.in.a.step")
    async def in_steps(context: OperationContext) -> None:
        await context.step(copy_and_fail)

    async def handler(how: str, session=Depends(shop.session)):
        if how == "request":
            await copy_and_fail(session)
        return await {"operation": plain, "step": in_steps}[how].start(session, wait="20s")

    shop.add(handler)
    for how in "request", "operation", "step":
        assert code(await shop.post(None, params={"how": how})) == (409, "CONFLICT")
    assert shop.titles() == []


@without_pooler
@only_async
async def test_a_start_commits_with_the_function_or_script_around_it(open_shop):
    shop = await open_shop(operations_runner=False)
    operation = shop.surefoot.operation("noop")(lambda: None)

    def started():
        return len(shop.query("SELECT 1 FROM {own}operations WHERE name LIKE '%noop'"))

    async def work(fails, session):
        session.add(Order(title="a"))
        await operation.start(session)
        assert not fails

    await runtime_of(shop.app)
    shop.query("DELETE FROM {own}operations")
    with pytest.raises(AssertionError):
        await shop.surefoot.run_once(work, **TERMS | {"payload": True})
    async with shop.surefoot.open_session() as session:
        await work(False, session)
    assert (shop.titles(), started()) == ([], 0)
    await shop.surefoot.run_once(work, **TERMS)
    async with shop.surefoot.open_session() as session:
        await operation.start(session)
    assert (shop.titles(), started()) == (["a"], 2)
    shop.query("DELETE FROM {own}operations")


@without_pooler
@either_way
@pytest.mark.parametrize("ends_well", [True, False])
async def test_what_a_stream_writes_is_committed_if_it_ends_well(shop, key, ends_well):
    async def handler(session=Depends(shop.session)):
        async def async_chunks():
            yield "x"
            await session.run_sync(write, "a")
            assert ends_well

        def chunks():
            yield "x"
            write(session, "a")
            assert ends_well

        return StreamingResponse(async_chunks() if shop.is_async else chunks())

    shop.add(handler, policy(commit_on_success=True))
    await shop.post(key)
    assert shop.titles() == ["a"] * ends_well
    if key:
        assert code(await shop.post(key)) == (409, "IDEMPOTENT_RESULT_UNAVAILABLE")


@without_pooler
@pytest.mark.parametrize("on_same_engine", [True, False])
async def test_a_test_may_override_the_session(open_shop, url, is_async, on_same_engine):
    engine = engine_for(url, is_async)
    shop = await open_shop(engine if on_same_engine else url, commit_on_success=True)
    shop.route(lambda session: session.add(Order(title="a")))
    shop.route(lambda s: write(s, "lost") or fail(HTTPException(402)), path="/refused")
    shop.app.dependency_overrides[shop.session] = giving(sessions_of(engine))
    assert [replayed(await shop.post(key)) for key in ("k", "k", None)] == [False, True, False]
    assert [replayed(await shop.post(path="/refused")) for _ in range(2)] == [False, False]
    assert shop.titles() == ["a", "a"]


@direct
@pytest.mark.parametrize("is_async", [False], indirect=True)
async def test_a_test_may_roll_everything_back_in_an_outer_transaction(open_shop, url, caplog):
    shop = await open_shop(engine := engine_for(url, False), commit_on_success=True)
    shop.route(lambda session: session.add(Order(title="a")))
    shop.route(lambda s: create(s, "b") and fail(HTTPException(402)), path="/refused")
    with engine.connect() as connection, connection.begin() as outer:
        session = Session(connection, join_transaction_mode="create_savepoint")
        shop.app.dependency_overrides[shop.session] = lambda: session
        for path in "/orders", "/refused":
            assert [replayed(await shop.post(path=path)) for _ in range(2)] == [False, True]
        assert session.scalars(select(Order.title).order_by(Order.id)).all() == ["a", "b"]
        assert "uncommitted changes" not in caplog.text
        session.close()
        outer.rollback()
    assert shop.titles() == []


@direct
@pytest.mark.parametrize("is_async", [False], indirect=True)
async def test_rows_in_a_tests_outer_transaction_are_not_taken_for_a_forgotten_commit(
    open_shop, url
):
    shop = await open_shop(engine := engine_for(url, False))
    shop.route(lambda session: create(session) and session.scalar(text("SELECT 1")))
    shop.route(lambda session: session.scalar(text("SELECT count(*) FROM orders")), methods=["GET"])
    shop.route(lambda session: write(session, "b"), path="/forgets")
    with engine.connect() as connection, connection.begin() as outer:
        session = Session(connection, join_transaction_mode="create_savepoint")
        shop.app.dependency_overrides[shop.session] = lambda: session
        assert (await shop.post(None)).status_code == 201
        assert (await shop.post(None, method="GET")).json()["data"] == 1
        assert (await shop.post(None, path="/forgets")).status_code == 500
        session.close()
        outer.rollback()


def set_path(connection, _record):
    cursor = connection.cursor()
    cursor.execute("SET search_path = north, public")
    connection.commit()


@direct
@pytest.mark.parametrize("how", ["listener", "connect_args"])
async def test_a_session_of_the_other_kind_connects_as_the_engine_does_or_is_refused(
    open_shop, url, is_async, how
):
    def engine_of(is_async):
        if how == "listener":
            engine = engine_for(url, is_async)
            event.listen(getattr(engine, "sync_engine", engine), "connect", set_path)
            return engine
        path = {"server_settings": {"search_path": "north,public"}}
        arguments = path if is_async else {"options": "-c search_path=north,public"}
        return engine_for(url, is_async, connect_args=arguments)

    def path(session):
        return session.scalar(text("SHOW search_path"))

    refusing = await open_shop(engine_of(not is_async))
    with pytest.raises(ConfigurationError, match=r"set_path|its search_path"):
        (await runtime_of(refusing.app)).pools.open_scope(is_async)
    factory = {
        "session_factory" if is_async else "sync_session_factory": sessions_of(engine_of(is_async))
    }
    for shop, expected in [
        (await open_shop(engine_of(not is_async), **factory), "north"),
        (await open_shop(engine_for(url, not is_async)), '"$user"'),
    ]:
        shop.route(path)
        assert (await shop.post(None)).json()["data"].startswith(expected)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_the_apps_sqlite_engine_gets_no_pragma_but_wal(open_shop, url, is_async):
    shop = await open_shop(engine_for(url, is_async))
    pragmas = ("foreign_keys", "journal_mode")
    shop.route(lambda session: [session.scalar(text(f"PRAGMA {name}")) for name in pragmas])
    assert (await shop.post()).json()["data"] == [0, "wal"]


@direct
@either_way
async def test_a_request_is_served_after_the_server_has_closed_idle_connections(open_shop, key):
    shop = await open_shop(rate_limit_enabled=True)
    shop.route()
    await shop.post("opens the connections")
    shop.query("""SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()""")
    shop.surefoot.engine.dispose() if shop.is_async else None
    await asyncio.sleep(0.05)
    assert ((await shop.post(key)).status_code, shop.titles()) == (201, ["a", "a"])


@without_pooler
@pytest.mark.parametrize("check", ["request", "scheme", "own session", "annotated session"])
async def test_an_access_check_is_asked_before_a_replay_and_keeps_nothing(
    open_shop, url, is_async, check
):
    shop, allowed = await open_shop(engine := engine_for(url, is_async)), [True]
    get_db = giving(sessions_of(engine))

    def require():
        if not allowed:
            raise HTTPException(403)

    async def from_request(request: Request):
        require()

    async def from_scheme(token=Depends(HTTPBearer())):
        require()

    async def new_session() -> AsyncSession | Session:
        return sessions_of(engine)()

    def member(provider):
        async def member(team_id: int, user: User, db=Depends(provider)):
            await db.run_sync(create, "seen") if is_async else create(db, "seen")
            require()

        return member

    new_session.__annotations__["return"] = AsyncSession if is_async else Session
    checks = {"request": from_request, "scheme": from_scheme}
    checks |= {"own session": member(get_db), "annotated session": member(new_session)}

    async def handler(_=Depends(checks[check])):
        return time.monotonic()

    shop.add(handler, path="/teams/{team_id}")
    assert [replayed(await shop.post(path="/teams/1")) for _ in range(2)] == [False, True]
    allowed.clear()
    assert code(await shop.post(path="/teams/1")) == (403, "FORBIDDEN")
    assert shop.titles() == ["seen"] * ("session" in check)


@anywhere
async def test_a_key_without_a_token_is_a_401_where_the_handler_requires_one(open_shop):
    async def optional(token=Depends(HTTPBearer(auto_error=False))):
        return token and Caller(token.credentials)

    shop = await open_shop(authenticate=optional)

    async def required(token=Depends(HTTPBearer())):
        return token

    shop.app.post("/orders", dependencies=[Depends(optional)])(lambda _=Depends(required): None)
    shop.app.post("/open", dependencies=[Depends(optional)])(lambda: None)
    assert code(await shop.post(token=None)) == (401, "UNAUTHENTICATED")
    assert code(await shop.post(token=None, path="/open")) == (400, "IDEMPOTENCY_SCOPE_MISSING")


@direct
@only_async
async def test_a_busy_event_loop_delays_a_get_by_few_turns(open_shop):
    """Each turn of a busy loop takes long, so the count of turns is what a request pays."""
    shop, turns = await open_shop(rate_limit_enabled=True), []

    async def keep_busy():
        while True:
            turns.append(time.sleep(0.004))
            await asyncio.sleep(0)

    async def read():
        return 1

    shop.add(read, methods=["GET"])
    await shop.post(method="GET")
    busy, counts = asyncio.create_task(keep_busy()), []
    for _ in range(20):
        turns.clear()
        await shop.post(method="GET")
        counts.append(len(turns))
    busy.cancel()
    # It is 6 with the newest libraries, and 7 with the oldest.
    assert min(counts) <= 7


async def test_a_get_that_changes_rows_and_does_not_commit_is_no_success(shop, caplog):
    shop.route(lambda session: write(session, "a"), methods=["GET"])
    assert code(await shop.post(None, method="GET")) == (500, "INTERNAL_ERROR")
    assert "never called commit()" in caplog.text


@only_async
async def test_a_get_may_leave_its_commit_to_a_background_task(shop):
    async def handler(tasks: BackgroundTasks, session=Depends(shop.session)):
        await session.run_sync(write, "a")
        tasks.add_task(session.commit)

    shop.add(handler, methods=["GET"])
    assert ((await shop.post(None, method="GET")).is_success, shop.titles()) == (True, ["a"])


async def test_a_get_may_change_a_loaded_object_just_to_show_it(shop):
    def work(session):
        order = session.get(Order, create(session)["id"])
        session.execute(text("SELECT 1"))
        order.title = "hidden"
        return order.title

    shop.route(work, methods=["GET"])
    assert (await shop.post(None, method="GET")).json()["data"] == "hidden"
    assert shop.titles() == ["a"]


@only_async
@either_way
@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("place", ["background task", "stream", "yield dependency"])
async def test_changes_that_are_dropped_after_the_response_are_logged(
    shop, key, place, commits, caplog
):
    async def later(session):
        await session.run_sync(write, "b")
        if commits:
            await session.commit()

    async def stream(session):
        yield "x"
        await later(session)

    async def wrapped(session=Depends(shop.session)):
        yield session
        if place == "yield dependency":
            await later(session)

    async def handler(tasks: BackgroundTasks, session=Depends(wrapped)):
        await session.run_sync(create)
        if place == "background task":
            tasks.add_task(later, session)
        return StreamingResponse(stream(session)) if place == "stream" else None

    shop.add(handler)
    assert (await shop.post(key)).is_success
    assert shop.titles() == ["a", "b"][: 1 + commits]
    assert ("ended with uncommitted changes" in caplog.text) is not commits
