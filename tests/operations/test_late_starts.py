"""A start or an event on the request's session, made after the handler has returned."""

import pytest
from fastapi import BackgroundTasks, Depends
from fastapi.responses import JSONResponse, StreamingResponse

from surefoot import OperationContext, policy
from surefoot.testing import run_until_idle
from tests.operations.shop import Note, Task, authenticate


@pytest.mark.parametrize("commit_on_success", [False, True])
@pytest.mark.parametrize("key", [{}, {"Idempotency-Key": "k"}], ids=["unkeyed", "keyed"])
@pytest.mark.parametrize("place", ["background task", "stream"])
def test_it_is_committed(database_url, open_shop, kind, place, key, commit_on_success):
    shop = open_shop(database_url, serve=False)
    surefoot, work = shop.surefoot, shop.operations[kind]

    @surefoot.operation("waits")
    async def waits(context: OperationContext) -> str:
        return await context.wait_for("paid", str, timeout="1h")

    with surefoot.open_sync_session() as session:
        id = waits.start_sync(session).operation_id

    async def later(session, text):
        await work.start(session, Task(text=text))
        assert await surefoot.operations.send(session, id, "paid", text)

    def later_sync(session, text):
        work.start_sync(session, Task(text=text))
        assert surefoot.operations.send_sync(session, id, "paid", text)

    async def stream(session, text):
        yield "x"
        await later(session, text)

    def stream_sync(session, text):
        yield "x"
        later_sync(session, text)

    is_async = kind == "async"
    guards = [Depends(authenticate), policy(commit_on_success=commit_on_success)]

    @shop.app.post("/v1/lates/{text}", dependencies=guards)
    def handler(
        text: str,
        tasks: BackgroundTasks,
        session=Depends(surefoot.session if is_async else surefoot.sync_session),
    ):
        if place == "stream":
            return StreamingResponse((stream if is_async else stream_sync)(session, text))
        return tasks.add_task(later if is_async else later_sync, session, text)

    with shop.client as client:
        client.post("/v1/lates/kept", headers=key)
        run_until_idle(surefoot)
        assert (shop.notes(), surefoot.operations.get_sync(id).result) == (["kept"], "kept")


@pytest.mark.parametrize("abandoned", ["a refused write", "an object changed for display"])
def test_it_never_commits_what_the_handler_has_abandoned(
    database_url, open_shop, abandoned, caplog
):
    shop = open_shop(database_url, serve=False)
    with shop.surefoot.open_sync_session() as session:
        session.add(Note(id=1, text="stored"))
        session.commit()

    @shop.app.api_route("/v1/lates", methods=["GET", "POST"], dependencies=[Depends(authenticate)])
    async def handler(tasks: BackgroundTasks, session=Depends(shop.surefoot.session)):
        (await session.get_one(Note, 1)).text = "abandoned"
        tasks.add_task(shop.operations["async"].start, session, Task())
        if abandoned == "a refused write":
            await session.flush()
            return JSONResponse({}, 402)
        return None

    with shop.client as client:
        client.request("POST" if abandoned == "a refused write" else "GET", "/v1/lates")
        run_until_idle(shop.surefoot)
    assert shop.notes() == ["stored"]
    assert "ended with uncommitted changes" in caplog.text


@pytest.mark.parametrize("form", ["begin", "rows first", "a read first"])
@pytest.mark.parametrize("ends_well", [True, False])
def test_it_joins_a_transaction_of_the_tasks_own(database_url, open_shop, form, ends_well):
    shop = open_shop(database_url, serve=False)

    async def task(session):
        if form == "rows first":
            session.add(Note(text="own"))
        else:
            # A read may hold a lock or a cursor, which a commit would take away.
            await (session.begin() if form == "begin" else session.get(Note, 1))
        await shop.operations["async"].start(session, Task())
        await (session.commit() if ends_well else session.rollback())

    @shop.app.post("/v1/lates", dependencies=[Depends(authenticate)])
    async def handler(tasks: BackgroundTasks, session=Depends(shop.surefoot.session)):
        tasks.add_task(task, session)

    with shop.client as client:
        client.post("/v1/lates")
        run_until_idle(shop.surefoot)
    assert shop.notes() == (["note", "own"] if form == "rows first" else ["note"]) * ends_well


def test_a_stream_that_surefoot_commits_keeps_no_start_if_it_fails(database_url, open_shop):
    shop = open_shop(database_url, serve=False, commit_on_success=True)
    started = []

    async def stream(session):
        yield "x"
        started.append(await shop.operations["async"].start(session, Task()))
        raise RuntimeError

    @shop.app.post("/v1/lates", dependencies=[Depends(authenticate)])
    async def handler(session=Depends(shop.surefoot.session)):
        return StreamingResponse(stream(session))

    with shop.client as client:
        client.post("/v1/lates")
    assert shop.surefoot.operations.get_sync(started[0].operation_id) is None
