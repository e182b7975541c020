"""A start or an event on the request's session, made after the handler has returned."""

import pytest
from fastapi import BackgroundTasks, Depends
from fastapi.responses import StreamingResponse

from surefoot import OperationContext, policy
from surefoot.testing import run_until_idle
from tests.operations.conftest import bearing
from tests.operations.shop import Task, authenticate


@pytest.mark.parametrize("commit_on_success", [False, True])
@pytest.mark.parametrize("key", [{}, {"Idempotency-Key": "k"}], ids=["unkeyed", "keyed"])
@pytest.mark.parametrize("place", ["background task", "stream"])
def test_it_is_committed_once_the_request_ends_well(
    database_url, open_shop, kind, place, key, commit_on_success
):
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
        assert text == "kept"

    def later_sync(session, text):
        work.start_sync(session, Task(text=text))
        assert surefoot.operations.send_sync(session, id, "paid", text)
        assert text == "kept"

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
        # This task or stream fails after its start and its event, so neither is committed.
        client.post("/v1/lates/dropped", headers=bearing("ben") | key)
        assert client.post("/v1/lates/kept", headers=bearing("ana") | key).status_code == 200
        run_until_idle(surefoot)
        assert (shop.notes(), surefoot.operations.get_sync(id).result) == (["kept"], "kept")
