"""`commit()` means commit, with a key and without one."""

import asyncio
import time
from contextlib import suppress

import pytest
from fastapi import BackgroundTasks, Depends, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from sqlalchemy import (
    NullPool,
    create_engine,
    event,
    insert,
    inspect,
    make_url,
    select,
    text,
    update,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from surefoot import ApiError, ConfigurationError, policy
from tests.idempotency.conftest import anywhere, direct, either_way, without_pooler
from tests.idempotency.shop import Order, code, create, fail, pause, replayed, until, write

pytestmark = pytest.mark.anyio

LEVEL = text("SELECT upper(current_setting('transaction_isolation'))")


def own_engine(url, is_async, **options):
    address = make_url(url).set(drivername="postgresql+psycopg")
    return (create_async_engine if is_async else create_engine)(address, **options)


@either_way
async def test_another_connection_sees_and_can_change_the_row_as_soon_as_commit_returns(shop, key):
    def work(session):
        create(session)
        seen = shop.titles()
        with Session(session.get_bind()) as second:
            second.execute(update(Order).values(title="changed"))
            second.commit()
        return seen

    shop.route(work)
    assert ((await shop.post(key)).json()["data"], shop.titles()) == (["a"], ["changed"])


@direct
@either_way
async def test_other_work_after_a_commit_may_outlast_the_idle_time_out(open_shop, key):
    shop = await open_shop(database_idle_timeout="200ms")

    def work(session):
        made = create(session)
        session.scalar(select(Order.id))
        pause(0.5)
        return [made, session.scalar(select(Order.title))][1]

    shop.route(work)
    assert ((await shop.post(key)).json()["data"], shop.titles()) == ("a", ["a"])


@without_pooler
@either_way
async def test_jobs_are_sent_for_committed_rows_and_for_no_others(shop, key):
    sent = []

    def work(session):
        jobs = []
        event.listen(session, "after_commit", lambda _: sent.extend(jobs))
        event.listen(session, "after_transaction_end", lambda _, t: t.parent or jobs.clear())
        for title, end in ("a", "commit"), ("lost", "rollback"), ("b", "commit"):
            write(session, title)
            jobs.append(title)
            getattr(session, end)()

    shop.route(work)
    await shop.post(key)
    assert sent == shop.titles() == ["a", "b"]


@without_pooler
@either_way
@pytest.mark.parametrize("second_ends_with", ["commit", "rollback", "close"])
@pytest.mark.parametrize("first_ends_with", ["commit", "rollback"])
async def test_a_second_session_on_the_bind_neither_commits_nor_ends_the_work(
    shop, key, first_ends_with, second_ends_with
):
    def work(session):
        write(session, "a")
        assert inspect(session.get_bind()).has_table("orders")
        with Session(session.get_bind()) as second:
            second.scalar(select(Order.id))
            getattr(second, second_ends_with)()
        getattr(session, first_ends_with)()

    shop.route(work)
    assert (await shop.post(key)).status_code == 201
    assert shop.titles() == ["a"] * (first_ends_with == "commit")


def on_the_bare_connection(session):
    connection = session.connection()
    connection.execute(insert(Order).values(title="a"))
    connection.commit()


def through_the_driver(session):
    session.connection().connection.cursor().execute("INSERT INTO orders (title) VALUES ('a')")
    session.commit()


def through_a_second_session(session):
    with Session(session.get_bind()) as second:
        create(second)


def after_a_rollback(session):
    session.scalar(select(1))
    session.rollback()
    create(session)


def after_a_refused_commit(session):
    with suppress(DBAPIError):
        create(session, "lost", parent=-1)
    session.rollback()
    create(session)


@without_pooler
@pytest.mark.parametrize(
    "commit",
    [
        *(on_the_bare_connection, through_the_driver, through_a_second_session),
        *(after_a_rollback, after_a_refused_commit),
    ],
)
async def test_every_way_to_commit_carries_the_record(shop, commit):
    shop.route(lambda session: commit(session) or 1 / 0)
    first, retry = await shop.post(), await shop.post()
    assert (first.status_code, retry.status_code, replayed(retry)) == (500, 500, True)
    assert shop.titles() == ["a"]


@direct
async def test_a_failure_after_a_commit_through_another_of_surefoots_sessions_is_stored(shop):
    def work(_):
        with shop.surefoot.open_sync_session() as other:
            create(other)
        raise ApiError("DEPENDENCY_UNAVAILABLE")

    shop.route(work)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@without_pooler
async def test_a_commit_that_wrote_nothing_carries_no_record(shop):
    def work(session):
        session.execute(select(Order).with_for_update())
        session.execute(update(Order).where(Order.id < 0).values(title="none"))
        session.commit()
        if shop.runs == 1:
            raise HTTPException(404)

    shop.route(work)
    assert [(await shop.post()).status_code for _ in range(2)] == [404, 201]


@direct
@either_way
async def test_reads_may_go_to_a_replica(open_shop, url, is_async, key):
    replica = own_engine(url, is_async, poolclass=NullPool)

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None, **more):
            is_read = clause is not None and clause.is_select
            return getattr(replica, "sync_engine", replica) if is_read else self.bind

    shop = await open_shop(
        session_factory=async_sessionmaker(sync_session_class=Routing, expire_on_commit=False),
        sync_session_factory=sessionmaker(class_=Routing, expire_on_commit=False),
    )
    shop.route(lambda session: create(session) and session.scalar(select(Order.title)))
    assert (await shop.post(key)).json()["data"] == "a"
    assert (replayed(await shop.post(key)), len(shop.titles())) == (bool(key), 1 if key else 2)


@direct
@either_way
async def test_the_first_call_may_set_options_on_the_connection(shop, key):
    shop.query("CREATE SCHEMA IF NOT EXISTS north")
    shop.query("CREATE TABLE north.orders (LIKE orders INCLUDING DEFAULTS)")

    def work(session):
        options = {"schema_translate_map": {None: "north"}, "isolation_level": "SERIALIZABLE"}
        with session.begin():
            session.connection(execution_options=options)
            write(session, "a")
            return session.scalar(LEVEL)

    shop.route(work)
    try:
        assert (await shop.post(key)).json()["data"] == "SERIALIZABLE"
        assert (shop.query("SELECT title FROM north.orders"), shop.titles()) == ([("a",)], [])
    finally:
        shop.query("DROP SCHEMA north CASCADE")


@direct
async def test_a_route_can_set_or_declare_its_isolation_level(shop):
    def sets_it(session):
        session.execute(text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
        return session.scalar(LEVEL)

    shop.route(sets_it, path="/sets")
    shop.route(sets_it, policy(isolation="serializable"), path="/both")
    shop.route(lambda session: session.scalar(LEVEL), policy(isolation="repeatable_read"))
    shop.route(lambda session: session.scalar(LEVEL), path="/plain")
    asked = [(None, "/sets"), ("k", "/both"), ("k", "/orders"), (None, "/orders"), ("k", "/plain")]
    levels = [(await shop.post(key, path=path)).json()["data"] for key, path in asked]
    assert levels == [*["SERIALIZABLE"] * 2, *["REPEATABLE READ"] * 2, "READ COMMITTED"]
    with pytest.raises(ConfigurationError, match="choose one of"):
        policy(isolation="AUTOCOMMIT")


@without_pooler
@either_way
async def test_uploads_that_stall_hold_up_nobody(open_shop, key):
    shop, stalled, hang = await open_shop(database_pool_size=2), [], asyncio.Event()

    async def upload(request: Request, session=Depends(shop.session)):
        await request.body()

    async def trickle():
        stalled.append(True)
        yield b"x"
        await hang.wait()

    shop.add(upload, path="/uploads")
    shop.route()
    uploads = [shop.start(key and f"{n}", path="/uploads", content=trickle()) for n in range(45)]
    await until(lambda: len(stalled) == 45)
    assert (await shop.post("other")).status_code == 201
    hang.set()
    assert {answer.status_code for answer in await asyncio.gather(*uploads)} == {201}


@direct
@either_way
async def test_the_apps_own_engine_has_only_the_time_outs_that_the_app_set(
    open_shop, url, is_async, key
):
    def slow(session):
        write(session, "a")
        limit = session.scalar(text("SHOW idle_in_transaction_session_timeout"))
        session.execute(text("SELECT pg_sleep(0.6)"))
        session.commit()
        return limit

    engine = own_engine(url, is_async, poolclass=NullPool)
    left_alone = await open_shop(engine, envelope=False)
    limited = await open_shop(engine, envelope=False, database_timeout="100ms")
    for shop in left_alone, limited:
        shop.route(slow)
    assert (await left_alone.post(key)).json() == "0"
    assert (await limited.post(key and "other")).status_code >= 500


@without_pooler
@pytest.mark.parametrize("is_async", [True], indirect=True)
@pytest.mark.parametrize("function_commits", [True, False])
async def test_run_once_over_the_requests_session_never_acknowledges_a_lost_row(
    open_shop, function_commits
):
    shop, parents = await open_shop(commit_on_success=True), [None, -1]

    async def deliver(session=Depends(shop.session)):
        async def record(payload):
            session.add(Order(title="a", parent=parents.pop()))
            if function_commits:
                await session.commit()

        terms = {"principal": "sender", "use_case": "hook", "key": "event", "payload": None}
        await shop.surefoot.run_once(record, **terms)

    shop.add(deliver)
    first, again = await shop.post(None), await shop.post(None)
    assert first.status_code >= 400
    assert (again.status_code == 201) == (shop.titles() == ["a"]) == function_commits


@without_pooler
async def test_with_commit_on_success_the_answer_commits_with_the_write(shop):
    states = []

    def work(session):
        event.listen(session, "after_commit", lambda _: states.extend(shop.records()))
        write(session, "a")
        assert shop.titles() == []

    shop.route(work, policy(commit_on_success=True))
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert ([row.status for row in states], shop.titles()) == ([201], ["a"])


@without_pooler
@either_way
@pytest.mark.parametrize("commits_first", [False, True])
async def test_when_surefoots_commit_fails_no_task_runs_and_no_record_is_lost(
    shop, key, commits_first
):
    ran = []

    def work(session):
        if commits_first:
            create(session)
        write(session, "lost", parent=-1)

    async def handler(tasks: BackgroundTasks, _=Depends(shop.using_session(work))):
        tasks.add_task(ran.append, "task")

    shop.add(handler, policy(commit_on_success=True))
    assert code(await shop.post(key)) == (409, "CONFLICT")
    assert (ran, shop.titles()) == ([], ["a"] * commits_first)
    assert replayed(await shop.post(key)) == bool(key and commits_first)


@without_pooler
@either_way
async def test_with_commit_on_success_a_failure_keeps_nothing(shop, key):
    shop.route(
        lambda session: write(session, "a") or JSONResponse({}, 402), policy(commit_on_success=True)
    )
    assert ((await shop.post(key)).status_code, shop.titles(), shop.records()) == (402, [], [])


@direct
async def test_a_success_whose_answer_cannot_be_stored_is_sent_and_stored_later(shop):
    shop.route()
    await shop.post("starts the service")
    shop.query(
        "ALTER TABLE {own}idempotency_keys ADD CONSTRAINT no CHECK (status IS NULL) NOT VALID"
    )
    try:
        first = await shop.post()
        assert (first.status_code, code(await shop.post())) == (201, (409, "IDEMPOTENT_IN_FLIGHT"))
    finally:
        shop.query("ALTER TABLE {own}idempotency_keys DROP CONSTRAINT no")
    await until(lambda: all(row.status for row in shop.records()))
    assert (await shop.post()).content == first.content
    assert shop.titles() == ["a", "a"]


@without_pooler
async def test_a_background_tasks_commit_is_no_part_of_the_record(shop):
    async def handler(tasks: BackgroundTasks, session=Depends(shop.session)):
        tasks.add_task(shop.using_session(lambda s: create(s, "later")), session)
        return JSONResponse({}, 402, background=tasks)

    shop.add(handler)
    assert ((await shop.post()).status_code, shop.titles(), shop.records()) == (402, ["later"], [])


@anywhere
async def test_a_forgotten_commit_without_a_key_is_a_warning_in_protection_only_mode(
    open_shop, caplog
):
    shop = await open_shop(envelope=False)
    shop.route(lambda session: write(session, "a"))
    assert [(await shop.post(key)).status_code for key in (None, "k")] == [201, 500]
    levels = [record.levelname for record in caplog.records if "never called" in record.message]
    assert (levels, shop.titles()) == (["WARNING", "ERROR"], [])


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_an_engine_with_its_own_begin_hook_serves_keyed_writes(open_shop, url, is_async):
    address = url.replace("sqlite:", "sqlite+aiosqlite:") if is_async else url
    made = (create_async_engine if is_async else create_engine)(address, poolclass=NullPool)
    engine = getattr(made, "sync_engine", made)
    event.listen(engine, "connect", lambda c, _: setattr(c, "isolation_level", None))
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    shop = await open_shop(made)
    shop.route(lambda session: [session.scalar(select(Order.id)), create(session)][1])
    assert [replayed(await shop.post(key)) for key in ("k", "k", None)] == [False, True, False]
    assert shop.titles() == ["a", "a"]


@without_pooler
async def test_run_once_can_leave_the_commit_to_surefoot(shop, is_async):
    terms = {"principal": "p", "use_case": "u", "key": "k", "payload": None}

    def plain(payload, session):
        write(session, "a")
        return time.monotonic()

    async def on_the_loop(payload, session):
        return await session.run_sync(lambda inner: plain(payload, inner))

    async def call(**more):
        if is_async:
            return await shop.surefoot.run_once(on_the_loop, **terms, **more)
        return await asyncio.to_thread(shop.surefoot.run_once_sync, plain, **terms, **more)

    with pytest.raises(ApiError, match="INTERNAL_ERROR"):
        await call()
    assert await call(commit_on_success=True) == await call(commit_on_success=True)
    assert shop.titles() == ["a"]


@direct
@pytest.mark.parametrize("hook", ["before_commit", "after_commit"])
async def test_a_hook_that_commits_a_second_session_does_not_take_the_answer_with_it(shop, hook):
    def audit(session):
        with Session(session.get_bind()) as second:
            create(second, "audit")

    def work(session):
        event.listen(session, hook, audit)
        write(session, "a")

    shop.route(work, policy(commit_on_success=True))
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert sorted(shop.titles()) == ["a", "audit"]


@without_pooler
@either_way
@pytest.mark.parametrize("parent", [None, -1], ids=["commits", "fails"])
async def test_a_yield_dependency_may_commit_what_follows_the_handlers_commit(shop, key, parent):
    async def async_db(session=Depends(shop.session)):
        yield session
        await session.commit()

    def db(session=Depends(shop.session)):
        yield session
        session.commit()

    shop.route(
        lambda session: create(session) and write(session, "b", parent=parent),
        session=async_db if shop.is_async else db,
    )
    assert (await shop.post(key)).status_code == 201
    assert shop.titles() == (["a"] if parent else ["a", "b"])
    if key:
        assert (await shop.post(key)).status_code == (409 if parent else 201)


@without_pooler
@either_way
@pytest.mark.parametrize("is_async", [True], indirect=True)
@pytest.mark.parametrize("commit_on_success", [False, True])
async def test_a_stream_goes_on_reading_from_the_handlers_cursor(shop, key, commit_on_success):
    async def export(session=Depends(shop.session)):
        numbers = "WITH RECURSIVE t(n) AS (SELECT 1 UNION SELECT n + 1 FROM t WHERE n < 3000)"
        rows = await session.stream_scalars(text(f"{numbers} SELECT 'x' FROM t"))
        return StreamingResponse(rows)

    shop.add(export, policy(commit_on_success=commit_on_success))
    assert (await shop.post(key)).text == "x" * 3000


@direct
@either_way
async def test_surefoot_does_not_report_a_commit_that_a_swallowed_error_has_doomed(shop, key):
    def work(session):
        write(session, "a")
        with suppress(DBAPIError):
            session.execute(text("SELECT 1 / 0"))

    shop.route(work, policy(commit_on_success=True))
    assert ((await shop.post(key)).status_code, shop.titles()) == (500, [])


@direct
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_a_write_commits_although_a_guard_took_the_snapshot(shop, level):
    def guard(session):
        session.execute(text("SELECT set_config('app.tenant', 'north', true) FROM (SELECT 1) t"))

    shop.route(
        lambda s: create(s, s.scalar(text("SELECT current_setting('app.tenant')"))),
        Depends(shop.using_session(guard)),
        policy(outside_effects=True, isolation=level),
    )
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["north"]


@direct
async def test_unrelated_serializable_writes_do_not_conflict_over_their_keys(shop):
    shop.route(create, policy(isolation="SERIALIZABLE"))
    answers = await asyncio.gather(*(shop.post(f"{n}") for n in range(16)))
    assert {answer.status_code for answer in answers} == {201}


@without_pooler
async def test_a_second_session_may_write_after_the_handler_has_only_read(shop):
    shop.route(lambda session: session.scalar(select(1)) and through_a_second_session(session))
    assert ((await shop.post()).status_code, shop.titles()) == (201, ["a"])


@without_pooler
async def test_an_empty_commit_does_not_excuse_a_forgotten_one(shop):
    shop.route(lambda s: s.scalar(select(1)) and (s.commit() or write(s, "a")))
    assert ((await shop.post()).status_code, shop.titles()) == (500, [])


@without_pooler
async def test_an_update_that_matches_no_row_needs_no_commit(shop):
    shop.route(lambda s: s.scalar(update(Order).values(title="b").returning(Order.id)))
    assert (await shop.post()).status_code == 201


@without_pooler
async def test_a_conflict_on_an_expired_key_is_the_handlers_own(shop):
    shop.route(lambda session: create(session) if shop.runs == 1 else fail(HTTPException(409)))
    await shop.post()
    shop.advance(24 * 3600 + 1)
    assert code(await shop.post()) == (409, "CONFLICT")


@without_pooler
@pytest.mark.parametrize("view_first", [False, True])
async def test_two_services_may_share_an_engine_through_a_view(open_shop, url, view_first):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    engines = [engine, engine.execution_options(logging_token="view")]
    ordered = reversed(engines) if view_first else engines
    shops = [await open_shop(each, commit_on_success=True) for each in ordered]
    for key, shop in zip("ab", shops, strict=True):
        shop.route(lambda session: write(session, "a"))
        shop.route(lambda session: create(session, "b") and fail(RuntimeError()), path="/failing")
        assert [replayed(await shop.post(key)) for _ in range(2)] == [False, True]
        assert [replayed(await shop.post(key, path="/failing")) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a", "b", "a", "b"]


@without_pooler
async def test_a_commit_on_a_view_of_the_sessions_bind_carries_the_record(shop):
    def work(session):
        session.bind = session.get_bind().execution_options(schema_translate_map={"other": None})
        create(session)
        raise RuntimeError

    shop.route(work, policy(outside_effects=True, rerun_safe=True))
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@direct
async def test_work_that_is_read_only_has_its_answer_stored(open_shop):
    def count(session):
        session.execute(text("SET TRANSACTION READ ONLY"))
        return session.scalar(text("SELECT count(*) FROM orders"))

    shop = await open_shop(commit_on_success=True)
    shop.route(count)
    first, retry = await shop.post(), await shop.post()
    assert (first.status_code, replayed(retry), shop.runs) == (201, True, 1)
