"""Whose key it is, what counts as the same request, and what a retry is told."""

import time
from typing import Annotated

import pytest
from fastapi import BackgroundTasks, Depends, Form, Header, Request, Response, UploadFile
from fastapi.responses import StreamingResponse
from sqlalchemy import func, select

from surefoot import ApiError, DerivedKey, policy
from tests.idempotency.conftest import anywhere, without_pooler
from tests.idempotency.shop import Order, code, create, replayed

pytestmark = pytest.mark.anyio

MISMATCH = (422, "IDEMPOTENT_REQUEST_MISMATCH")


async def test_a_retry_replays_and_another_request_is_refused(shop):
    shop.route()
    first = await shop.post(token="ana.old", json={"a": 1, "b": 2})
    retry = await shop.post(
        token="ana.refreshed",
        content='{ "b": 2, "\\u0061": 1 }',
        headers={"content-type": "application/json"},
    )
    assert (first.status_code, replayed(first)) == (201, False)
    assert (retry.status_code, replayed(retry), retry.content) == (201, True, first.content)
    assert code(await shop.post(json={"a": 1, "b": 3})) == MISMATCH
    assert shop.titles() == ["a"]


async def test_a_key_belongs_to_one_tenant_caller_and_use_case(shop):
    shop.route()
    shop.route(path="/refunds")
    assert code(await shop.post(token="ana.expired")) == (401, "UNAUTHENTICATED")
    others = [{}, {"token": "ben"}, {"token": "acme/ana"}, {"path": "/refunds"}, {"key": "K"}]
    answers = [await shop.post(**other) for other in others]
    assert [(answer.status_code, replayed(answer)) for answer in answers] == [(201, False)] * 5
    assert code(await shop.post(token=None)) == (401, "UNAUTHENTICATED")
    assert len(shop.titles()) == 5


async def test_a_replay_has_the_handlers_headers_but_no_cookie_and_no_background_task(open_shop):
    shop, sent = await open_shop(rate_limit_enabled=True, rate_limit="100/day"), []

    async def handler(
        response: Response, tasks: BackgroundTasks, made=Depends(shop.using_session(create))
    ):
        response.headers["location"] = "/orders/1"
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        tasks.add_task(lambda: sent.append(shop.titles()))
        return made

    shop.add(handler)
    first, retry = await shop.post(), await shop.post()
    assert len(first.headers.get_list("set-cookie")) == 2
    assert "set-cookie" not in retry.headers
    assert (retry.headers["location"], retry.headers["etag"]) == (
        "/orders/1",
        first.headers["etag"],
    )
    for fresh in ("x-request-id", "x-ratelimit-remaining"):
        assert retry.headers[fresh] != first.headers[fresh]
    assert sent == [["a"]]


@anywhere
async def test_the_rate_limit_comes_before_a_replay(open_shop):
    shop = await open_shop(rate_limit_enabled=True, rate_limit="1/day")
    # Noon, far from the window's edge.
    shop.advance(43200 - time.time() % 86400)
    shop.route()
    assert [(await shop.post()).status_code for _ in range(2)] == [201, 429]


@anywhere
@pytest.mark.parametrize("length", [3, 40])
async def test_a_damaged_response_is_unavailable_and_the_work_is_not_repeated(shop, length):
    shop.route()
    await shop.post()
    shop.query(f"UPDATE {{own}}idempotency_keys SET response = substr(response, 1, {length})")
    assert (code(await shop.post()), shop.runs) == ((409, "IDEMPOTENT_RESULT_UNAVAILABLE"), 1)


async def test_a_204_replays(shop):
    shop.route(lambda session: create(session) and None, status_code=204)
    first, retry = await shop.post(), await shop.post()
    assert (first.status_code, retry.status_code, retry.content) == (204, 204, b"")
    assert shop.titles() == ["a"]


async def test_a_stream_may_read_the_session_and_its_retry_is_told_it_was_not_stored(shop):
    def work(session):
        create(session)

        def count():
            yield str(session.scalar(select(func.count(Order.id))))

        return StreamingResponse(iter(["1"]) if shop.is_async else count())

    shop.route(work)
    assert (await shop.post()).text == "1"
    assert code(await shop.post()) == (409, "IDEMPOTENT_RESULT_UNAVAILABLE")
    assert shop.titles() == ["a"]


@anywhere
async def test_a_large_response_stays_in_the_row_and_a_huge_one_is_not_stored(shop, caplog):
    most = 10 * 2**20
    shop.route(lambda session: create(session) and Response(b"x" * most))
    shop.route(lambda session: create(session) and Response(b"x" * (most + 1)), path="/huge")
    await shop.post()
    assert (await shop.post()).content == b"x" * most
    assert "APP_OBJECT_STORE" in caplog.text
    assert len((await shop.post(path="/huge")).content) == most + 1
    assert code(await shop.post(path="/huge")) == (409, "IDEMPOTENT_RESULT_UNAVAILABLE")
    assert len(shop.titles()) == 2


@anywhere
@pytest.mark.parametrize(
    ("method", "mode", "rows"),
    [
        ("PATCH", None, 1),
        ("PUT", None, 2),
        ("DELETE", None, 2),
        ("GET", None, 2),
        ("POST", "ignored", 2),
        ("POST", "required", 1),
    ],
)
async def test_only_post_and_patch_honour_the_header(shop, method, mode, rows):
    shop.route(create, policy(key=mode), methods=[method])
    for _ in range(2):
        assert (await shop.post("k" if rows == 1 else '"bad', method=method)).status_code == 201
    assert len(shop.titles()) == rows


@anywhere
async def test_a_key_is_optional_unless_required_and_needs_a_caller(shop):
    shop.route()
    shop.route(create, policy(key="required"), path="/strict")
    shop.app.post("/open")(shop.using_session(create))
    assert code(await shop.post(None, path="/strict")) == (400, "IDEMPOTENCY_KEY_REQUIRED")
    assert code(await shop.post(path="/open")) == (400, "IDEMPOTENCY_SCOPE_MISSING")
    assert shop.titles() == []
    await shop.post(None), await shop.post(None)
    assert (len(shop.titles()), shop.records()) == (2, [])


@anywhere
async def test_a_key_is_one_printable_value_quoted_or_bare(shop):
    shop.route()

    def send(*keys):
        lines = [(b"authorization", b"Bearer ana"), *((b"idempotency-key", key) for key in keys)]
        return shop.client.post("/orders", headers=lines)

    for keys in (
        [b""],
        [b'""'],
        [b"x" * 256],
        [b"a", b"b"],
        ["é".encode()],
        [b'"a", "b"'],
        [b"a\tb"],
    ):
        assert code(await send(*keys)) == (400, "IDEMPOTENCY_KEY_INVALID"), keys
    key = b"x" * 255
    await send(key)
    assert replayed(await send(b'"%b"' % key))
    assert replayed(await send(key, key))
    assert shop.titles() == ["a"]


@anywhere
async def test_the_path_the_query_and_declared_headers_count(shop):
    def options(
        x_currency: Annotated[str, Header()] = "",
        user_agent: Annotated[str, Header()] = "",
        traceparent: Annotated[str, Header()] = "",
    ):
        pass

    shop.route(create, Depends(options), path="/carts/{id}")
    path = "/carts/1?a=1&a=2&b=3"
    await shop.post(path=path)
    noise = {"user-agent": "other", "traceparent": "00-1", "x-undeclared": "1"}
    assert replayed(await shop.post(path="/carts/1?b=3&a=1&a=%32", headers=noise))
    assert code(await shop.post(path="/carts/2?a=1&a=2&b=3")) == MISMATCH
    assert code(await shop.post(path="/carts/1?a=2&a=1&b=3")) == MISMATCH
    assert code(await shop.post(path=path, headers={"x-currency": "EUR"})) == MISMATCH
    assert shop.titles() == ["a"]


@anywhere
async def test_routes_that_name_one_use_case_share_its_keys(shop):
    shop.route(create, policy(use_case="pay"))
    shop.route(create, policy(use_case="pay"), path="/v2/orders")
    await shop.post()
    assert code(await shop.post(path="/v2/orders")) == MISMATCH
    assert [row.use_case for row in shop.records()] == ["pay"]


@without_pooler
@pytest.mark.parametrize("declared", [True, False], ids=["declared", "read by hand"])
async def test_an_upload_replays_whatever_its_boundary(shop, declared):
    made = Depends(shop.using_session(create))

    async def with_parameters(file: UploadFile, note: Annotated[str, Form()], _=made):
        return len(await file.read())

    async def by_hand(request: Request, _=made):
        async with request.form() as form:
            return len(await form["file"].read())

    def upload(name="a.csv", content=b"x" * 200_000, note="n"):
        return shop.post(files={"file": (name, content)}, data={"note": note})

    shop.add(with_parameters if declared else by_hand)
    first, retry = await upload(), await upload()
    assert first.request.headers["content-type"] != retry.request.headers["content-type"]
    assert (first.json()["data"], replayed(retry)) == (200_000, True)
    for change in {"name": "b.csv"}, {"content": b"y" * 200_000}, {"note": "m"}:
        assert code(await upload(**change)) == MISMATCH
    assert shop.titles() == ["a"]


@anywhere
async def test_form_fields_may_be_reordered_but_other_bodies_are_bytes(shop):
    shop.route()
    await shop.post(data={"a": "1", "b": "x y"})
    assert replayed(await shop.post(data={"b": "x y", "a": "1"}))
    assert code(await shop.post(data={"a": "2", "b": "x y"})) == MISMATCH
    await shop.post("text", content=b"[1]")
    assert replayed(await shop.post("text", content=b"[1]"))
    assert code(await shop.post("text", content=b"[ 1]")) == MISMATCH


async def test_a_key_lives_until_its_ttl_and_then_runs_once_more_unreaped(shop):
    shop.route()
    shop.route(create, policy(ttl="72h"), path="/long")
    await shop.post(), await shop.post(path="/long")
    shop.advance(24 * 3600 - 60)
    assert replayed(await shop.post())
    shop.advance(60.01)
    assert len(shop.records()) == 2
    again, retry = await shop.post(json="new"), await shop.post(json="new")
    assert (again.status_code, replayed(again), retry.content) == (201, False, again.content)
    assert replayed(await shop.post(path="/long"))
    shop.advance(48 * 3600)
    assert not replayed(await shop.post(path="/long"))
    assert len(shop.titles()) == 4


@anywhere
async def test_the_derived_key_is_stable_across_attempts_and_private_to_its_scope(shop):
    seen = []

    async def handler(derived: DerivedKey, session=Depends(shop.session)):
        seen.append(derived)
        raise ApiError("CONFLICT")

    shop.add(handler)
    for request in {}, {}, {"token": "ben"}, {"key": "other"}:
        await shop.post(**request)
    assert seen[0] == seen[1]
    assert len(set(seen)) == 3


@without_pooler
@pytest.mark.parametrize("is_async", [True], indirect=True)
async def test_the_tables_are_unique_by_scope_and_hold_nothing_readable(shop):
    shop.route(lambda _: {"card": "secret-card"})
    await shop.post("secret-key", "secret-tenant/secret-caller", json="secret-body")
    (row,) = shop.records()
    assert "secret-" not in repr(tuple(row))
    if shop.surefoot.engine.name == "sqlite":
        columns = shop.query("""
            SELECT c.name, c."notnull" FROM pragma_index_list('{own}idempotency_keys') l,
                pragma_index_info(l.name) i, pragma_table_info('{own}idempotency_keys') c
            WHERE l."unique" AND c.cid = i.cid ORDER BY i.seqno""")
    else:
        columns = shop.query("""
            SELECT attname, attnotnull FROM pg_constraint
            JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
            WHERE conrelid = '{own}idempotency_keys'::regclass AND contype = 'u' ORDER BY attnum""")
    assert columns == [(name, True) for name in ("tenant", "principal", "use_case", "key_digest")]
