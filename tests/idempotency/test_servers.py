"""Real server processes: killed, raced and started together."""

import asyncio
import sys
import time
from functools import partial

import httpx
import pytest
from sqlalchemy import NullPool, create_engine, text

from tests.idempotency.conftest import without_pooler
from tests.idempotency.shop import PATIENCE, Base, Shop, code, headers, opened, replayed
from tests.support.server import Server
from tests.support.services import Postgres, wait_until

APP = "tests.idempotency.served:make"


@pytest.fixture
def url(request):
    name = {"postgresql": "postgres"}.get(request.param, request.param)
    return request.getfixturevalue(f"{name}_url")


@pytest.fixture
def tables(url):
    shop = Shop(url, is_async=False)
    Base.metadata.create_all(shop.surefoot.engine)
    yield shop
    shop.surefoot.engine.dispose()


def post(server, path, key, **more):
    return httpx.post(server.url + path, headers={**headers(key), **more}, timeout=PATIENCE)


def let_lease_lapse(tables):
    """Age all that dead workers have left by two hours."""
    side = tables.surefoot.engine
    if side.name == "sqlite":
        side = create_engine(f"{side.url}-surefoot", poolclass=NullPool)
    own = "surefoot_" if side.name == "sqlite" else "surefoot."
    tables.query("UPDATE {own}idempotency_keys SET created_at = created_at - 7200000")
    with side.begin() as connection:
        connection.execute(text(f"UPDATE {own}claims SET created_at = created_at - 7200000"))
        connection.execute(text(f"UPDATE {own}workers SET renewed_at = renewed_at - 7200000"))


def post_once_free(server, path, key, *, tables, has_pooler):
    """Behind a pooler no lock shows that the worker has died, so its key is free within 3 s."""
    first = post(server, path, key)
    if has_pooler and first.status_code == 409:
        time.sleep(3) if path == "/async" else let_lease_lapse(tables)
        return post(server, path, key)
    return first


POINTS = {
    "before the write": False,
    "after the write": False,
    "before the commit": False,
    "after the commit": True,
}


def test_a_server_killed_at_any_point_makes_one_row(url, tables, request):
    command = [sys.executable, "-m", "tests.idempotency.forking", "{port}"]
    env = {"APP_DATABASE_URL": url, "APP_IDEMPOTENCY_LEASE": "1h"}
    has_pooler = "pgbouncer" in request.node.name
    post_if_free = partial(post_once_free, tables=tables, has_pooler=has_pooler)
    with Server(command=command, env=env) as server:
        for path in "/async", "/sync", "/async/flushes", "/sync/flushes", "/own", "/safe":
            for point, committed in POINTS.items():
                with pytest.raises(httpx.TransportError):
                    post(server, path, point, **{"x-die": point})
                assert tables.titles() == [path] * committed, point
                ask = post if committed else post_if_free
                retry = ask(server, path, point)
                if committed and not path.endswith("/flushes"):
                    # The handler committed, and its answer was still to follow.
                    assert code(retry) == (409, "IDEMPOTENT_IN_FLIGHT")
                    let_lease_lapse(tables)
                    retry = post(server, path, point)
                    assert code(retry) == (409, "IDEMPOTENT_OUTCOME_UNKNOWN")
                    assert retry.json()["error"]["details"] == {"committed": True}
                else:
                    assert (retry.status_code, replayed(retry)) == (201, committed), point
                    assert post(server, path, point).content == retry.content
                assert tables.titles() == [path], point
                tables.query("DELETE FROM orders")

            with pytest.raises(httpx.TransportError):
                post(server, path, "late", **{"x-die": "before the first byte"})
            assert (replayed(post(server, path, "late")), tables.titles()) == (True, [path])
            tables.query("DELETE FROM orders")

        # Nobody has said that these routes do nothing outside the database.
        for path in "/leased", "/outside":
            for point, details in (
                ("after the write", {}),
                ("after the commit", {"committed": True}),
            ):
                with pytest.raises(httpx.TransportError):
                    post(server, path, point, **{"x-die": point})
                assert code(post(server, path, point)) == (409, "IDEMPOTENT_IN_FLIGHT")
                let_lease_lapse(tables)
                retry = post(server, path, point)
                assert code(retry) == (409, "IDEMPOTENT_OUTCOME_UNKNOWN")
                assert retry.json()["error"]["details"] == details
        assert tables.titles() == ["/leased", "/outside"]
        assert server.log.count("The worker was killed.") == 34


@pytest.mark.anyio
async def test_fifty_at_once_over_two_servers_make_one_row(url, tables):
    command = [sys.executable, "-m", "tests.idempotency.forking", "{port}"]
    env = {"APP_DATABASE_URL": url}
    with Server(command=command, env=env) as one, Server(command=command, env=env) as two:
        # On a slow machine, uvicorn may close an idle connection just as the next round takes it.
        fresh = httpx.Limits(max_keepalive_connections=0)
        async with httpx.AsyncClient(headers=headers(), timeout=PATIENCE, limits=fresh) as client:
            await asyncio.gather(client.get(one.url), client.get(two.url))
            for path in "/async", "/sync", "/leased":
                answers = await asyncio.gather(
                    *(client.post(server.url + path) for server in (one, two) * 25)
                )
                created = [answer for answer in answers if answer.status_code == 201]
                refused = {code(answer) for answer in answers if answer not in created}
                assert refused <= {(409, "IDEMPOTENT_IN_FLIGHT")}
                assert len({answer.content for answer in created}) == 1
                assert sum(not replayed(answer) for answer in created) == 1
    assert tables.titles() == ["/async", "/sync", "/leased"]


@without_pooler
def test_four_workers_start_on_an_empty_database_and_reap_by_themselves(url):
    env = {"APP_DATABASE_URL": url, "APP_IDEMPOTENCY_TTL": "1s"}
    with Server(APP, factory=True, workers=4, env=env) as server:
        tables = Shop(url, is_async=False)
        Base.metadata.create_all(tables.surefoot.engine)
        assert [post(server, p, "k").status_code for p in ("/async", "/lasting")] == [201, 201]
        wait_until(lambda: len(tables.records()) == 1, PATIENCE, "nothing was reaped")
        assert tables.records()[0].use_case == "POST /lasting"
        assert tables.query("SELECT * FROM {own}version") == [(1,), (2,), (3,)]
        assert "Traceback" not in server.log and "died" not in server.log
    tables.surefoot.engine.dispose()


@pytest.mark.anyio
async def test_no_handler_runs_while_the_database_is_down():
    with Postgres(fsync=False) as postgres:
        url = postgres.create_database()
        async with opened(url, True) as one, opened(url, False) as two:
            routes = [(shop, path) for shop in (one, two) for path in ("/orders", "/leased")]
            for shop in one, two:
                shop.route(), shop.leased_route(path="/leased")
            first = [await shop.post("before", path=path) for shop, path in routes]
            postgres.crash()
            for shop, path in routes * 2:
                assert code(await shop.post(path=path)) == (503, "DEPENDENCY_UNAVAILABLE")
            postgres.start()
            again = [await shop.post("before", path=path) for shop, path in routes]
            assert [answer.content for answer in again] == [answer.content for answer in first]
            assert one.runs + two.runs == 2
