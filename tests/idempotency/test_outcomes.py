"""What each way to end does to the key. `test_servers.py` has the death of the worker."""

import asyncio

import pytest
from fastapi import HTTPException
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from surefoot import ApiError, policy
from tests.idempotency.conftest import anywhere
from tests.idempotency.shop import (
    Gate,
    code,
    create,
    engine_for,
    fail,
    giving,
    replayed,
    sessions_of,
    until,
    write,
)

pytestmark = pytest.mark.anyio

# Each has its policy, and whether its handler takes the library's session.
ROUTES = {
    "transactional": ({}, True),
    "declared": ({"outside_effects": False}, True),
    "outside": ({"outside_effects": True}, True),
    "rerun_safe": ({"outside_effects": True, "rerun_safe": True}, True),
    "own": ({}, False),
    "own_declared": ({"outside_effects": False}, False),
}
SAFE = {"declared", "rerun_safe", "own_declared"}


def raising(error):
    return lambda _: fail(error)


# Each has the routes on which it frees the key, if it comes before any commit.
ENDINGS = {
    "success": (lambda _: None, set()),
    "refusal": (raising(HTTPException(402)), set(ROUTES)),
    "nothing": (raising(ApiError("DEPENDENCY_UNAVAILABLE", nothing_happened=True)), set(ROUTES)),
    "unique": (lambda s: [write(s, "", reference="r") for _ in "12"], set(ROUTES) - {"outside"}),
    "not_null": (lambda session: write(session, None), set(ROUTES) - {"outside"}),
    "database": (raising(OperationalError("", None, Exception())), {*SAFE, "transactional"}),
    "exception": (raising(TimeoutError()), SAFE),
    "raised_503": (raising(ApiError("DEPENDENCY_UNAVAILABLE")), SAFE),
    "raised_408": (raising(HTTPException(408)), SAFE),
    "raised_424": (raising(HTTPException(424)), SAFE),
}


def add_routes(shop, work, engine=None):
    own = giving(sessions_of(engine)) if engine else None
    for name, (options, is_ours) in ROUTES.items():
        if is_ours or own:
            shop.route(work, policy(**options), path=f"/{name}", session=None if is_ours else own)
        else:
            shop.leased_route(work, policy(**options), path=f"/{name}")


@pytest.mark.parametrize("commits", [False, True], ids=["before any commit", "after one"])
async def test_each_ending_frees_the_key_or_is_stored(open_shop, url, is_async, commits, request):
    # An app's own asyncpg engine needs settings of its own behind a pooler.
    engine = None if "pgbouncer" in request.node.name else engine_for(url, is_async)
    shop, end = await open_shop(engine or url), None
    add_routes(shop, lambda session: [commits and create(session), end(session)][1], engine)
    for route in ROUTES:
        for name, (end, freed_on) in ENDINGS.items():  # noqa: B007 - the handler reads `end`
            case, runs, rows = (route, name), shop.runs, len(shop.titles())
            first, retry = [await shop.post(name, path=f"/{route}") for _ in range(2)]
            is_stored = commits or route not in freed_on
            assert retry.status_code == first.status_code, case
            assert (replayed(retry), shop.runs - runs) == (is_stored, 2 - is_stored), case
            assert len(shop.titles()) - rows == commits, case
            for answer in (first, retry) if is_stored and name != "success" else ():
                assert not answer.json()["error"]["retryable"], case
                assert "retry-after" not in answer.headers, case
            if not is_stored and first.status_code == 503:
                assert first.json()["error"]["retryable"], case


@pytest.mark.parametrize("commits", [False, True], ids=["before any commit", "after one"])
@pytest.mark.parametrize("is_async", [True], indirect=True)
async def test_a_cancelled_request_is_free_or_unknown_to_every_worker(open_shop, commits):
    shop, other, gates = await open_shop(), await open_shop(idempotency_wait="5s"), []
    for each in shop, other:
        add_routes(each, lambda session: [commits and create(session), gates[-1].stop()])
    for route in ROUTES:
        gates.append(gate := Gate())
        request = shop.start(path=f"/{route}")
        await gate.reached()
        request.cancel()
        await until(request.done)
        retry = await other.post(path=f"/{route}")
        if not commits and route in {*SAFE, "transactional"}:
            assert retry.status_code == 201, route
        else:
            assert code(retry) == (409, "IDEMPOTENT_OUTCOME_UNKNOWN"), route
            assert retry.json()["error"]["details"] == ({"committed": True} if commits else {})
    assert len(shop.titles()) == len(ROUTES) * commits


@anywhere
async def test_a_charge_that_times_out_is_made_once_and_the_log_names_the_ways_out(
    open_shop, caplog
):
    shop, charges = await open_shop(commit_on_success=True), []

    def work(session):
        write(session, "order")
        charges.append(1)
        raise TimeoutError

    shop.route(work)
    assert [(await shop.post()).status_code for _ in range(2)] == [500, 500]
    assert (charges, shop.titles()) == ([1], [])
    for way_out in "outside_effects=False", "rerun_safe=True", "nothing_happened", "keys release":
        assert way_out in caplog.text


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
async def test_a_key_is_free_although_its_release_was_lost(open_shop):
    shop, other = await open_shop(), await open_shop(idempotency_wait="2s")
    kill = text("SELECT pg_terminate_backend(pg_backend_pid())")
    shop.route(lambda session: session.execute(kill)), other.route()
    assert code(await shop.post()) == (503, "DEPENDENCY_UNAVAILABLE")
    assert len(await shop.claims()) == 1
    assert ((await other.post()).status_code, shop.titles()) == (201, ["a"])


@anywhere
async def test_a_request_that_is_cancelled_while_it_claims_leaves_no_unknown_key(open_shop):
    shop = await open_shop(idempotency_wait="5s")
    shop.route(lambda _: None, policy(outside_effects=True))
    await shop.post("starts the service")
    for turns in range(12):
        runs, request = shop.runs, shop.start(f"{turns}")
        for _ in range(turns):
            await asyncio.sleep(0)
        request.cancel()
        await until(request.done)
        has_run = shop.runs > runs
        assert has_run or (await shop.post(f"{turns}")).status_code == 201
