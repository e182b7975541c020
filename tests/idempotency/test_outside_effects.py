"""Work that a rollback cannot undo is never done twice, however it ends."""

import asyncio

import pytest
from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from surefoot import ApiError, ConfigurationError, DerivedKey, policy
from surefoot.web import compat
from tests.idempotency.conftest import anywhere, without_pooler
from tests.idempotency.shop import Gate, Order, code, create, current_user, fail, replayed

pytestmark = pytest.mark.anyio

OUTSIDE = policy(outside_effects=True)


@anywhere
@pytest.mark.parametrize("envelope", [True, False])
@pytest.mark.parametrize(
    "ending",
    [
        *(HTTPException(status) for status in (408, 424, 500, 502, 503, 504)),
        *map(ApiError, ("DEPENDENCY_UNAVAILABLE", "IDEMPOTENT_IN_FLIGHT")),
        ApiError("IDEMPOTENT_REQUEST_MISMATCH"),
        JSONResponse({}, 503, {"Retry-After": "1"}),
        TimeoutError(),
    ],
    ids=lambda ending: getattr(ending, "code", None) or getattr(ending, "status_code", None),
)
async def test_a_failure_that_may_follow_a_charge_is_never_run_again(open_shop, envelope, ending):
    shop = await open_shop(envelope=envelope)
    shop.route(lambda _: fail(ending) if isinstance(ending, Exception) else ending, OUTSIDE)
    first = await shop.post()
    assert "retry-after" not in first.headers and '"retryable":true' not in first.text
    retry = await shop.post()
    assert (retry.status_code, replayed(retry), shop.runs) == (first.status_code, True, 1)


@anywhere
@pytest.mark.parametrize("envelope", [True, False])
async def test_a_database_error_is_no_refusal_whoever_answers_it(open_shop, envelope):
    shop = await open_shop(envelope=envelope)
    shop.app.add_exception_handler(IntegrityError, lambda *_: JSONResponse({}, 409))
    shop.route(lambda session: create(session, parent=-1), OUTSIDE)
    assert (await shop.post()).status_code == 409
    assert (replayed(await shop.post()), shop.runs) == (True, 1)


@without_pooler
@pytest.mark.parametrize("stalls", ["before its commit", "after its commit"])
async def test_an_owner_that_stalls_and_its_successor_write_one_row(open_shop, stalls):
    owner, other, gate = await open_shop(), await open_shop(), Gate()

    def work(session):
        if stalls == "before its commit":
            gate.stop()
        made = create(session)
        gate.stop()
        return made

    for shop in owner, other:
        shop.route(work, policy(outside_effects=True, rerun_safe=True))
    request = owner.start()
    await gate.reached()
    other.advance(600)
    retry = await other.post()
    gate.open()
    assert retry.status_code == (201 if stalls == "before its commit" else 409)
    assert ((await request).content, owner.titles()) == ((await other.post()).content, ["a"])


@anywhere
@pytest.mark.parametrize("method", ["PUT", "DELETE"])
async def test_a_put_or_delete_that_asks_for_a_key_is_keyed(shop, method):
    refunds = []

    async def refund(key: DerivedKey):
        refunds.append(key)

    shop.add(refund, policy(key="required", outside_effects=True), methods=[method])
    shop.add(refund, path="/derived", methods=[method])
    shop.route(lambda _: refunds.append("plain"), OUTSIDE, path="/outside", methods=[method])
    assert code(await shop.post(None, method=method)) == (400, "IDEMPOTENCY_KEY_REQUIRED")
    for path in "/orders", "/derived", "/outside":
        assert [replayed(await shop.post(path=path, method=method)) for _ in "12"] == [False, True]
        [documented] = shop.app.openapi()["paths"][path].values()
        assert "Idempotency-Key" in str(documented["parameters"])
    assert len(refunds) == 3


@anywhere
async def test_a_routers_key_policy_leaves_its_puts_alone(shop):
    router = APIRouter(dependencies=[Depends(current_user), policy(key="required")])
    for method in "GET", "PUT", "POST":
        router.add_api_route("/notes", lambda: None, methods=[method])
    shop.app.include_router(router)
    answers = [await shop.post(None, path="/notes", method=m) for m in ("GET", "PUT", "POST")]
    assert [answer.status_code for answer in answers] == [200, 200, 400]


@anywhere
@pytest.mark.skipif(not compat.KEEPS_ROUTERS, reason="this FastAPI forgets whose option it was")
@pytest.mark.parametrize(
    ("method", "options"), [("GET", {"key": "required"}), ("POST", {"key": "ignored", "ttl": "1h"})]
)
async def test_an_option_that_a_route_could_only_ignore_stops_start_up(open_shop, method, options):
    shop = await open_shop()
    shop.route(create, policy(**options), methods=[method])
    with pytest.raises(ConfigurationError, match="takes no key"):
        shop.app.openapi()
    shop.app.router.routes.pop()


def in_http_middleware(app, finish):
    @app.middleware("http")
    async def commit(request, call_next):
        response = await call_next(request)
        return finish(request.scope) or response


def at_the_first_byte(app, finish):
    def middleware(app):
        async def serve(scope, receive, send):
            async def finish_and_send(message):
                if message["type"] == "http.response.start":
                    finish(scope)
                await send(message)

            await app(scope, receive, finish_and_send)

        return serve

    app.add_middleware(middleware)


def after_the_response(app, finish):
    def middleware(app):
        async def serve(scope, receive, send):
            await app(scope, receive, send)
            finish(scope)

        return serve

    app.add_middleware(middleware)


def into_an_error_response(app, finish):
    def caught(scope):
        try:
            finish(scope)
        except IntegrityError:
            return JSONResponse({}, 409)

    in_http_middleware(app, caught)


@without_pooler
@pytest.mark.parametrize("is_async", [False], indirect=True)
@pytest.mark.parametrize("envelope", [True, False])
@pytest.mark.parametrize(
    "commit", [in_http_middleware, at_the_first_byte, after_the_response, into_an_error_response]
)
async def test_a_success_is_never_replayed_without_the_row_that_middleware_commits(
    open_shop, envelope, commit
):
    shop, states = await open_shop(envelope=envelope), []

    def finish(scope):
        if (order := scope.get("order")) is not None:
            with Session(shop.surefoot.engine) as session:
                session.add(order)
                session.commit()
            states.append([row.status for row in shop.records()])

    def handler(request: Request, parent: int | None = None):
        request.scope["order"] = Order(title="a", parent=parent)

    commit(shop.app, finish)
    shop.add(handler)
    await shop.post("fails", params={"parent": -1})
    retry = await shop.post("fails", params={"parent": -1})
    assert (retry.status_code >= 400, replayed(retry)) == (True, True)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@without_pooler
@pytest.mark.parametrize("is_async", [False], indirect=True)
async def test_a_commit_on_a_session_that_the_apps_dependency_gives_is_seen(shop):
    engine = create_engine(shop.surefoot.engine.url, poolclass=NullPool)

    def get_db(shard: int = 0):
        with Session(engine) as session:
            yield session

    shop.route(lambda session: create(session) and fail(HTTPException(402)), session=get_db)
    assert [replayed(await shop.post()) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]


@anywhere
@pytest.mark.parametrize(
    "error",
    [
        ApiError("CONFLICT", "half \ud800"),
        ApiError("CONFLICT", details={"\udfff": ["\ud800", b"\xff", {1, 2}, float("nan")]}),
        ApiError("CONFLICT", headers={"X-Why": "snow \u2603\r\nX-Injected: 1"}),
        HTTPException(409, {"message": "\ud800"}),
    ],
    ids=["message", "details", "header", "detail"],
)
async def test_a_failure_whose_text_cannot_be_encoded_is_sent_and_stored(shop, error):
    shop.route(lambda session: create(session) and fail(error))
    first, retry = await shop.post(), await shop.post()
    assert (code(first), code(retry), replayed(retry)) == ((409, "CONFLICT"),) * 2 + (True,)
    assert ("x-injected" not in first.headers, shop.titles()) == (True, ["a"])


@without_pooler
async def test_a_safe_rerun_does_not_repeat_rows_of_another_of_surefoots_sessions(shop):
    shop.leased_route(lambda session: create(session) and 1 / 0, policy(rerun_safe=True))
    await shop.post()
    assert (replayed(await shop.post()), shop.titles()) == (True, ["a"])


@anywhere
async def test_a_handler_that_outlives_its_middleware_is_not_replayed_as_a_success(shop):
    gate, tasks = Gate(), []

    def shielding(app):
        async def serve(*request):
            tasks.append(asyncio.create_task(app(*request)))
            await asyncio.shield(tasks[-1])

        return serve

    shop.app.add_middleware(shielding)
    shop.leased_route(lambda _: gate.stop())
    request = shop.start()
    await gate.reached()
    request.cancel()
    await asyncio.wait([request])
    gate.open()
    await asyncio.wait(tasks)
    assert (code(await shop.post()), shop.runs) == ((500, "INTERNAL_ERROR"), 1)
