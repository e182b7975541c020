"""The library's session: its writes and the key's record commit together, or neither does."""

import asyncio
import gc
import threading
from contextlib import suppress

import anyio
import pytest
import sqlalchemy
import sqlmodel
from blockbuster import blockbuster_ctx
from fastapi import BackgroundTasks, Depends, HTTPException
from sqlalchemy import (
    NullPool,
    StaticPool,
    create_engine,
    event,
    func,
    make_url,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from sqlmodel.ext.asyncio.session import AsyncSession as SqlModelAsyncSession

from surefoot import ApiError, ConfigurationError, Surefoot, policy
from tests.idempotency.conftest import anywhere, on_postgresql, without_pooler
from tests.idempotency.shop import Gate, Order, code, create, fail, replayed, until, write
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio


def leaves_work_uncommitted(session):
    create(session, "kept")
    write(session, "lost")


def rolls_back_between_commits(session):
    for title in "ab":
        write(session, "lost")
        session.rollback()
        create(session, title)


def uses_begin_blocks(session):
    with session.begin():
        write(session, "a")
    with suppress(KeyError), session.begin():
        write(session, "lost")
        raise KeyError
    with session.begin():
        write(session, "b")


def uses_savepoints(session):
    create(session, "a", reference="r")
    with suppress(IntegrityError), session.begin_nested():
        write(session, "lost", reference="r")
    with session.begin_nested():
        write(session, "b")
    session.commit()
    with session.begin_nested():
        write(session, "lost")
    session.rollback()


def closes_the_session(session):
    create(session, "a")
    session.close()
    create(session, "b")
    session.close()


def recovers_from_a_conflict(session):
    create(session, "a", reference="r")
    try:
        create(session, "lost", reference="r")
    except IntegrityError:
        session.rollback()
    create(session, "b")


def commits_after_a_failed_statement(session):
    create(session, "kept", reference="r")
    with suppress(IntegrityError):
        write(session, "lost", reference="r")
    session.commit()


SCRIPTS = {
    rolls_back_between_commits: ["a", "b"],
    uses_begin_blocks: ["a", "b"],
    uses_savepoints: ["a", "b"],
    closes_the_session: ["a", "b"],
    recovers_from_a_conflict: ["a", "b"],
    commits_after_a_failed_statement: ["kept"],
}


async def test_only_what_the_handler_commits_is_kept_as_in_plain_sqlalchemy(shop):
    for script, kept in SCRIPTS.items():
        path = f"/{script.__name__}"
        shop.route(script, path=path, methods=["POST", "PUT"])
        for method, key, times in ("PUT", None, 1), ("POST", None, 1), ("POST", "k", 2):
            answers = [await shop.post(key, path=path, method=method) for _ in range(times)]
            assert {answer.status_code for answer in answers} == {201}, (path, method, key)
            assert shop.titles() == kept, (path, method, key)
            shop.query("DELETE FROM orders")


def fails_while_fetching(session):
    query = text("SELECT 1 / (500 - n) FROM generate_series(1, 1000) AS n")
    session.execute(query, execution_options={"yield_per": 10}).all()


def fails_on_the_driver(session):
    session.connection().connection.cursor().execute("SELECT 1 / 0")


@on_postgresql
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("fail", [fails_while_fetching, fails_on_the_driver])
async def test_a_swallowed_database_error_never_undoes_an_acknowledged_commit(shop, key, fail):
    def work(session):
        create(session)
        with suppress(Exception):
            fail(session)
        session.commit()

    shop.route(work)
    assert ((await shop.post(key)).status_code, shop.titles()) == (201, ["a"])


def confine_to_tenant(session):
    session.execute(text("SET LOCAL app.region = 'north'"))
    session.execute(select(func.set_config("app.tenant", "100% ana's", True)))


def confinement(session):
    names = ("app.region", "app.tenant")
    return [session.scalar(select(func.current_setting(name, True))) for name in names]


@on_postgresql
async def test_what_a_guard_set_holds_after_a_claim_has_committed(shop):
    guard = Depends(shop.using_session(confine_to_tenant))
    shop.route(confinement, guard, policy(outside_effects=True))
    shop.route(confinement, policy(outside_effects=True), path="/unguarded")
    assert (await shop.post()).json()["data"] == ["north", "100% ana's"]
    assert not any((await shop.post(path="/unguarded")).json()["data"])


@on_postgresql
async def test_what_a_guard_set_holds_after_waiting_for_a_duplicate(open_shop):
    shop, gate = await open_shop(idempotency_wait="5s"), Gate()

    def work(session):
        gate.stop()
        if shop.runs == 1:
            raise HTTPException(404)
        return confinement(session)

    shop.route(work, Depends(shop.using_session(confine_to_tenant)))
    first = shop.start()
    await gate.reached()
    second = shop.start()
    worker = (await runtime_of(shop.app)).worker
    await until(lambda: len(worker.live) == 2)
    gate.open()
    assert (await first).status_code == 404
    assert (await second).json()["data"] == ["north", "100% ana's"]


async def test_a_failure_after_a_commit_keeps_the_work_and_is_stored_as_final(shop):
    failures = [RuntimeError(), HTTPException(404), ApiError("DEPENDENCY_UNAVAILABLE")]

    def work(session):
        leaves_work_uncommitted(session)
        raise failures.pop(0)

    shop.route(work)
    for status in 500, 404, 503:
        first, retry = await shop.post(str(status)), await shop.post(str(status))
        assert (first.status_code, retry.status_code, replayed(retry)) == (status, status, True)
        assert first.json()["error"] == retry.json()["error"]
        assert not first.json()["error"]["retryable"]
        assert "retry-after" not in {**first.headers, **retry.headers}
    assert shop.titles() == ["kept"] * 3


async def test_a_commit_that_fails_is_an_error_that_runs_no_hook_and_frees_the_key(shop):
    ran, parents = [], [None, -1]

    def work(session):
        event.listen(session, "after_commit", lambda _: ran.append("hook"))
        return create(session, parent=parents.pop())

    async def handler(tasks: BackgroundTasks, made=Depends(shop.using_session(work))):
        tasks.add_task(ran.append, "task")
        return made

    shop.add(handler)
    assert code(await shop.post()) == (409, "CONFLICT")
    assert (ran, shop.titles(), shop.records()) == ([], [], [])
    assert (await shop.post()).status_code == 201
    assert ran == ["hook", "task"]


async def test_hooks_and_the_first_byte_follow_the_real_commit(shop):
    seen = []

    def work(session):
        event.listen(session, "after_commit", lambda _: seen.append(("hook", shop.titles())))
        create(session)
        seen.append(("handler", shop.titles()))

    @shop.app.middleware("http")
    async def watch(request, call_next):
        response = await call_next(request)
        seen.append(("start", shop.titles()))
        return response

    shop.route(work)
    await shop.post()
    assert seen == [("hook", ["a"]), ("handler", ["a"]), ("start", ["a"])]


@without_pooler
async def test_a_forgotten_commit_is_a_500_that_says_so(shop, caplog):
    forgetful = {
        "/added": lambda session: session.add(Order(title="a")),
        "/executed": lambda session: write(session, "a"),
        "/again": lambda session: create(session, "kept") and write(session, "a"),
    }
    for path, work in forgetful.items():
        caplog.clear()
        shop.route(work, path=path)
        assert code(await shop.post(path=path)) == (500, "INTERNAL_ERROR"), path
        assert "never called commit()" in caplog.text
    shop.route(lambda session: write(session, "a") or session.rollback())
    assert (await shop.post()).status_code == 201
    assert shop.titles() == ["kept"]


@without_pooler
async def test_commit_on_success_serves_a_dependency_that_used_to_commit(open_shop):
    shop = await open_shop(commit_on_success=True)

    async def async_block(session=Depends(shop.session)):
        async with session.begin():
            yield session

    def block(session=Depends(shop.session)):
        with session.begin():
            yield session

    wrapper = async_block if shop.is_async else block
    shop.route(lambda session: session.add(Order(title="a")), session=wrapper)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@on_postgresql
async def test_a_handler_that_carries_on_after_a_lost_connection_still_writes_once(shop):
    def work(session):
        write(session, "lost")
        with suppress(DBAPIError):
            session.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))
        session.rollback()
        create(session)
        raise RuntimeError

    shop.route(work)
    assert [(await shop.post()).status_code for _ in range(2)] == [500, 500]
    assert shop.titles() == ["a"]


@without_pooler
@pytest.mark.parametrize("options", [{}, {"pool_reset_on_return": None}], ids=["", "no reset"])
async def test_the_apps_own_engine_does_the_work(open_shop, url, is_async, options):
    driver = {"sqlite": "aiosqlite" if is_async else "pysqlite", "postgresql": "psycopg"}
    address = make_url(url)
    address = address.set(drivername=f"{address.drivername}+{driver[address.drivername]}")
    engine = (create_async_engine if is_async else create_engine)(address, **options)
    inner, statements = getattr(engine, "sync_engine", engine), []
    shop = await open_shop(engine)
    event.listen(inner, "before_cursor_execute", lambda *a: statements.append(a[2]))
    shop.route(lambda s: 1 / (shop.runs - 1) and create(s), policy(outside_effects=False))
    answers = [await shop.post() for _ in range(3)]
    assert [(a.status_code, replayed(a)) for a in answers] == [(500, 0), (201, 0), (201, 1)]
    assert sum(statement.startswith("INSERT INTO orders") for statement in statements) == 1
    await engine.dispose() if is_async else engine.dispose()


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
async def test_an_engine_that_prepares_every_statement_serves_keyed_writes(
    open_shop, url, is_async
):
    address = make_url(url).set(drivername="postgresql+psycopg")
    make = create_async_engine if is_async else create_engine
    engine = make(address, connect_args={"prepare_threshold": 0})
    shop = await open_shop(engine)
    shop.route()
    answers = [await shop.post() for _ in range(2)]
    assert [(a.status_code, replayed(a)) for a in answers] == [(201, False), (201, True)]
    assert shop.titles() == ["a"]
    await engine.dispose() if is_async else engine.dispose()


@pytest.mark.parametrize(("url", "is_async"), [("postgresql", True)], indirect=True)
async def test_a_transaction_block_of_asyncpgs_own_nests_in_the_sessions(shop):
    async def handler(ends: str, session=Depends(shop.session)):
        await session.run_sync(write, "a")
        pooled = await (await session.connection()).get_raw_connection()
        async with pooled.driver_connection.transaction():
            await pooled.driver_connection.execute("INSERT INTO orders (title) VALUES ('b')")
        await getattr(session, ends)()

    shop.add(handler, methods=["POST", "PUT"])
    for method, ends in ("PUT", "rollback"), ("PUT", "commit"), ("POST", "commit"):
        assert (await shop.post(method=method, params={"ends": ends})).status_code == 201
        # The pooled connection must begin a real transaction again, not a nested one.
        async with shop.surefoot.open_session() as session:
            assert await session.scalar(select(1)) == 1
    assert shop.titles() == ["a", "b"] * 2


def test_an_engine_that_cannot_keep_requests_apart_is_refused(sqlite_url, shared_postgresql):
    postgresql = make_url(shared_postgresql).set(drivername="postgresql+psycopg")
    for engine, reason in [
        (create_engine(sqlite_url, poolclass=StaticPool), "StaticPool"),
        (create_engine(postgresql, isolation_level="AUTOCOMMIT"), "AUTOCOMMIT"),
    ]:
        surefoot = Surefoot(engine)
        with pytest.raises(ConfigurationError, match=reason):
            surefoot.run_once_sync(print, principal="p", use_case="u", key="k", payload=1)
        surefoot.close()
        engine.dispose()


@without_pooler
async def test_the_apps_session_class_and_options_are_kept(open_shop):
    shop = await open_shop(
        session_factory=async_sessionmaker(class_=SqlModelAsyncSession, autoflush=False),
        sync_session_factory=sessionmaker(class_=sqlmodel.Session, autoflush=False),
    )

    def work(session):
        create(session)
        return [session.autoflush, *session.exec(sqlmodel.select(Order.title))]

    shop.route(work)
    assert [(await shop.post()).json()["data"] for _ in range(2)] == [[False, "a"]] * 2
    assert shop.titles() == ["a"]


@anywhere
async def test_a_factory_that_binds_other_engines_writes_once(open_shop, url):
    engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), poolclass=NullPool)
    shop = await open_shop(session_factory=async_sessionmaker(binds={Order: engine}))
    shop.route(lambda session: session.add(Order(title="a")) or session.commit() or 1 / 0)
    assert (await shop.post()).status_code == 500
    assert (replayed(await shop.post()), shop.titles()) == (True, ["a"])


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
async def test_a_session_that_routes_to_another_engine_is_served_once(open_shop, url, is_async):
    address = make_url(url).set(drivername="postgresql+psycopg")
    other = (create_async_engine if is_async else create_engine)(address, poolclass=NullPool)

    class Routing(Session):
        def get_bind(self, *args, **kwargs):
            return getattr(other, "sync_engine", other)

    shop = await open_shop(
        session_factory=async_sessionmaker(sync_session_class=Routing),
        sync_session_factory=sessionmaker(class_=Routing),
    )
    shop.route()
    shop.route(lambda session: session.scalar(select(1)), methods=["GET"])
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    shop.route(lambda session: create(session, "b") and fail(HTTPException(402)), path="/refuses")
    assert [(await shop.post(path="/refuses")).status_code for _ in range(2)] == [402, 402]
    assert shop.titles() == ["a", "b"]
    assert (await shop.post(method="GET")).json()["data"] == 1


@without_pooler
@pytest.mark.parametrize("method", ["POST", "PUT"])
async def test_every_way_to_fail_gives_the_connection_back(shop, method):
    failures = [
        lambda session: create(session, parent=-1),
        lambda session: create(session, title=None),
        lambda session: session.execute(text("INSERT INTO nowhere VALUES (1)")),
        lambda session: write(session, "a") or object(),
        lambda session: (session.begin_nested() and write(session, "a")) or 1 / 0,
        lambda session: write(session, "a") or session.invalidate() or 1 / 0,
    ]
    work = lambda session: (failures.pop() if failures else create)(session)  # noqa: E731
    shop.route(work, *[policy(rerun_safe=True)] * (method == "POST"), methods=[method])
    while failures:
        assert (await shop.post(method=method)).status_code >= 400
    assert ((await shop.post(method=method)).status_code, shop.titles()) == (201, ["a"])


@without_pooler
@pytest.mark.parametrize("is_async", [False], indirect=True)
async def test_a_session_that_outlives_a_failed_keyed_request_cannot_commit(shop):
    escaped = []
    shop.route(lambda session: escaped.append(session) or 1 / 0)
    await shop.post()
    with pytest.raises(RuntimeError, match="open_session"), escaped[0] as session:
        create(session)
    assert shop.titles() == []


async def test_a_cancelled_handler_that_runs_on_cannot_commit_without_its_record(shop):
    gate, ended = Gate(), []

    def work(session):
        try:
            session.scalar(select(Order.id))
            gate.stop()
            return write(session, "a")
        finally:
            ended.append(True)

    shop.route(work, policy(commit_on_success=True))
    await gate.cancel(shop.start())
    await until(lambda: ended)
    assert (await shop.post()).status_code == 201
    assert shop.titles() == ["a"]


@without_pooler
@pytest.mark.parametrize("is_async", [False], indirect=True)
@pytest.mark.parametrize("when", ["while the failure is sent", "afterwards"])
async def test_a_thread_that_the_handler_gave_up_on_cannot_commit(shop, when):
    gate, threads = Gate(), []

    async def handler(session=Depends(shop.session)):
        def work():
            gate.stop()
            with session:
                return create(session)

        threads.append(asyncio.create_task(asyncio.to_thread(work)))
        if len(threads) == 1:
            await gate.reached()
            raise TimeoutError
        return await threads[-1]

    async def let_it_run():
        gate.open()
        await asyncio.wait(threads)
        threads[0].exception()

    def slow_client(app):
        async def serve(scope, receive, send):
            async def send_late(message):
                if when != "afterwards":
                    await let_it_run()
                await send(message)

            await app(scope, receive, send_late)

        return serve

    shop.app.add_middleware(slow_client)
    shop.add(handler, policy(outside_effects=False))
    assert (await shop.post()).status_code == 500
    await let_it_run()
    assert ((await shop.post()).status_code, shop.titles()) == (201, ["a"])


@pytest.fixture
async def cancelled_connects():
    """asyncpg leaves an error on a future of its own if it is cancelled while it connects."""
    loop = asyncio.get_running_loop()
    usual = loop.get_exception_handler()

    def handle(loop, context):
        if "unexpected connection_lost()" not in str(context.get("exception")):
            usual(loop, context)

    loop.set_exception_handler(handle)
    yield
    # That error is reported when the future is collected.
    gc.collect()
    loop.set_exception_handler(usual)


@without_pooler
@pytest.mark.usefixtures("cancelled_connects")
@pytest.mark.parametrize("style", ["asyncio", "anyio"])
async def test_a_request_cancelled_at_any_instant_leaks_nothing_and_writes_once(
    open_shop, url, is_async, style
):
    release = tuple(map(int, sqlalchemy.__version__.split(".")[:3]))
    if is_async and url.startswith("sqlite") and release < (2, 0, 59):
        pytest.skip("this SQLAlchemy can lose an aiosqlite connection whose task is cancelled")
    shop = await open_shop(idempotency_wait="20s")
    shop.route(lambda session: write(session, "kept"), policy(commit_on_success=True))
    await shop.post("warm")
    delay, rounds, finished = 0.0001, 1, False
    while not finished:
        rounds += 1
        with suppress(TimeoutError):
            if style == "anyio":
                with anyio.fail_after(delay):
                    finished = await shop.post(str(rounds))
            else:
                finished = await asyncio.wait_for(shop.post(str(rounds)), delay)
        assert (await shop.post(str(rounds))).status_code == 201
        delay *= 1.04
    assert shop.titles() == ["kept"] * rounds


@without_pooler
@pytest.mark.parametrize("is_async", [False], indirect=True)
@pytest.mark.parametrize("moment", ["before Surefoot's listener", "after it"])
async def test_a_cancelled_handlers_thread_never_writes_on_a_connection_that_is_back_in_the_pool(
    open_shop, moment
):
    # Only the oldest libraries end a cancelled request without waiting for its thread.
    shop = await open_shop(idempotency_wait="20s")
    gate, ended = Gate(), threading.Event()

    def work(session):
        try:
            # A connection's listeners run before its engine's.
            target = session.bind if moment == "after it" else session.connection()
            event.listen(target, "before_cursor_execute", lambda *_: gate.stop())
            write(session, "a")
        finally:
            ended.set()

    shop.route(work, policy(commit_on_success=True))
    await gate.cancel(shop.start())
    await until(ended.is_set)
    assert ((await shop.post()).status_code, shop.titles()) == (201, ["a"])


async def test_no_request_blocks_the_event_loop(open_shop):
    shop = await open_shop(rate_limit_enabled=True)
    shop.route()
    shop.leased_route(path="/leased")
    for path in "/orders", "/leased":
        await shop.post("imports", path=path)
    with blockbuster_ctx("surefoot"):
        answers = [await shop.post(path=path) for path in ("/orders", "/leased") * 2]
    assert [answer.status_code for answer in answers] == [201] * 4
