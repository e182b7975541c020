"""`surefoot.operations`, the Python API, and the spans of operations."""

from datetime import timedelta
from typing import Annotated

import pytest
from fastapi import Depends
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, ApiError, Caller, OperationContext, Surefoot
from surefoot.testing import run_until_idle
from tests.operations.checkout import PAID, Checkout, NewOrder
from tests.operations.conftest import bearing, id_of, idle

NO_ID = "01JB8Z5N3XKQ4W7R2M9T6V1C0D"


def test_get_gives_the_timeline(checkout):
    @checkout.surefoot.operation("label")
    def label() -> str:
        return "printed"

    async def place(new: NewOrder, context: OperationContext) -> None:
        order = await context.step(checkout.reserve, new, undo=checkout.release)
        await context.step(checkout.pay, order)
        await context.call(label)
        await context.sleep("1m")
        await context.wait_for("paid", timeout="1h")

    checkout.script("pay", "break", "503")
    url = checkout.run(place, {"item": "jam"})
    idle(checkout, url, "10m")
    operation = checkout.surefoot.operations.get_sync(id_of(url).lower())
    assert (operation.name, operation.status, operation.ended_at) == ("custom", "PENDING", None)
    assert (operation.caller, operation.input) == (Caller("ana"), {"item": "jam"})
    assert [(step.name, step.kind, step.state, step.tries) for step in operation.steps] == [
        ("reserve", "step", "done", 1),
        ("pay", "step", "done", 3),
        ("label", "children", "done", 0),
        ("sleep", "sleep", "done", 0),
        ("paid", "event", "waiting", 0),
    ]
    pay, wait = operation.steps[1], operation.steps[-1]
    assert pay.result["charge"] == pay.derived_key
    assert [text.split(":")[0] for _, text in pay.errors] == ["ConnectionError", "ApiError"]
    assert abs(wait.until - operation.wakes_at) < timedelta(seconds=30)
    assert [(each.result, each.parent) for each in operation.children] == [
        ("printed", operation.id)
    ]

    idle(checkout, url, "1h")
    ended = checkout.surefoot.operations.get_sync(operation.id)
    assert (ended.error.code, ended.undoing, ended.input) == ("INTERNAL_ERROR",) * 2 + (
        {"item": "jam"},
    )
    assert (ended.steps[-1].id, ended.steps[-1].kind) == ("reserve#1:undo", "undo")
    assert ended.ended_at - ended.created_at > timedelta(hours=1)


def test_list_filters_and_pages(checkout):
    api, client = checkout.surefoot.operations, checkout.client
    checkout.script("reserve", "decline")
    failed = idle(checkout, client.start("async"))["operationId"]
    done = idle(checkout, client.start("sync"))["operationId"]
    bens = id_of(
        client.post("/v1/starts/async?after=1h", json={}, headers=bearing("ben")).headers[
            "Location"
        ]
    )
    checkout.script("mail", "break")
    unknown = idle(checkout, checkout.run(lambda context: context.step_sync(checkout.at, "mail")))[
        "operationId"
    ]

    def ids(**filters):
        return [operation.id for operation in api.list_sync(**filters)]

    assert ids() == [unknown, bens, done, failed]
    assert (ids(limit=2), ids(before=bens)) == ([unknown, bens], [done, failed])
    assert (ids(name="async"), ids(name="nothing\0")) == ([bens, failed], [])
    assert (ids(status="failed"), ids(status="FAILED", unknown=False)) == (
        [unknown, failed],
        [failed],
    )
    assert (ids(caller=Caller("ben")), ids(caller=Caller("ben", "south"))) == ([bens], [])
    (waiting,) = api.list_sync(unknown=True)
    assert (waiting.unknown_step, waiting.steps[0].is_unclear) == ("at#1", True)
    assert "not safe to repeat" in waiting.unknown_reason
    with pytest.raises(ValueError, match="DONE"):
        ids(status="done")

    overview = api.overview_sync()
    assert (overview.backlog["custom"].unknown, len(overview.hours)) == (1, 24)
    assert [sum(counts) for counts in list(zip(*overview.hours, strict=True))[1:]] == [1, 1, 0]


def test_result_waits_and_raises_the_operations_error(checkout):
    api = checkout.surefoot.operations
    checkout.script("pay", "hang")
    id = id_of(checkout.client.start("async", item="jam"))
    with pytest.raises(TimeoutError):
        api.result_sync(id, timeout="50ms")
    checkout.go()
    assert api.result_sync(id)["item"] == api.result_sync(id, timeout="0s")["item"] == "jam"
    cancelled = api.cancel_sync(id_of(checkout.client.start("async?after=1h")))
    assert cancelled.status == "CANCELLED"
    with pytest.raises(ApiError, match="OPERATION_CANCELLED"):
        api.result_sync(cancelled.id)


def test_retry_starts_a_failed_one_anew_for_its_caller(checkout):
    api = checkout.surefoot.operations
    checkout.script("reserve", "decline")
    failed = idle(checkout, checkout.client.start("async", item="jam"))["operationId"]
    again = api.retry_sync(failed)
    assert idle(checkout, again.status_url)["result"]["item"] == "jam"
    assert (api.get_sync(failed).status, checkout.books()) == ("FAILED", PAID)
    for action in (api.retry_sync, api.resume_sync, api.close_sync):
        with pytest.raises(ApiError, match="CONFLICT: It is SUCCEEDED"):
            action(again.operation_id)


def test_a_batch_shows_its_items_and_is_not_retried_whole(shop):
    url = shop.client.start("async-batch", [{}, {"then": "refuse"}])
    seen, operation = idle(shop, url), shop.surefoot.operations.get_sync(id_of(url))
    assert (operation.result, operation.error.model_dump()) == (seen["result"], seen["error"])
    assert operation.input == [{}, {"then": "refuse"}]
    with pytest.raises(ApiError, match="finished items would run again"):
        shop.surefoot.operations.retry_sync(operation.id)


@pytest.mark.anyio
async def test_the_async_methods_and_an_unknown_id(database_url):
    surefoot = Surefoot(database_url)
    later = surefoot.operation("later")(lambda: None)
    try:
        async with surefoot.open_session() as session:
            id = (await later.start(session)).operation_id
            assert await surefoot.operations.send(session, id, "ping") is True
        assert [each.id for each in await surefoot.operations.list(status="PENDING")] == [id]
        assert (await surefoot.operations.overview()).backlog["later"].due == 1
        assert await surefoot.operations.get(NO_ID) is None
        for name in ("result", "cancel", "resume", "close", "retry"):
            with pytest.raises(ApiError, match="RESOURCE_NOT_FOUND"):
                await getattr(surefoot.operations, name)(NO_ID)
    finally:
        await surefoot.aclose()


def test_run_until_idle_needs_no_app_and_leaves_the_clock_moved(database_url, stack):
    surefoot = Surefoot(database_url)
    stack.callback(surefoot.close)

    @surefoot.operation("nap")
    def nap(context: OperationContext) -> None:
        context.sleep_sync("1h")
        context.sleep_sync("1h")

    with surefoot.open_sync_session() as session:
        id = nap.start_sync(session).operation_id
    run_until_idle(surefoot, advance="90m")
    assert [step.state for step in surefoot.operations.get_sync(id).steps] == ["done", "waiting"]
    run_until_idle(surefoot, advance="30m")
    assert surefoot.operations.get_sync(id).status == "SUCCEEDED"


def test_each_run_and_try_is_a_span_in_the_trace_of_the_request(
    sqlite_url, open_shop, monkeypatch, kind
):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    shop, tracer = open_shop(sqlite_url, make=Checkout), provider.get_tracer("app")

    @shop.surefoot.operation("parent")
    async def parent(context: OperationContext) -> None:
        await context.call(shop.operations[kind], NewOrder())

    @shop.app.post("/v1/traced")
    async def traced(session: Annotated[AsyncSession, Depends(shop.surefoot.session)]) -> Accepted:
        with tracer.start_as_current_span("request"):
            return await parent.start(session)

    shop.script("pay", "break")
    idle(shop, shop.client.post("/v1/traced").headers["Location"], "1m")
    ours = [
        each
        for each in spans.get_finished_spans()
        if each.instrumentation_scope.name in ("app", "surefoot")
    ]
    names = {each.context.span_id: each.name for each in ours}
    assert len({each.context.trace_id for each in ours}) == 1
    tree = [(names[s.parent.span_id], s.name, s.status.is_ok) for s in ours if s.name != "request"]
    assert sorted(tree) == sorted(
        [("request", "parent", True), ("parent", kind, True)] * 2
        + [(kind, step, True) for step in ("reserve", "pay", "confirm")]
        + [(kind, "pay", False)]
    )
    attempts = [
        each.attributes["surefoot.operation.attempt"] for each in ours if each.name == "pay"
    ]
    assert attempts == [1, 2]
