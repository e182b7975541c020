"""Real server processes, started with their default flags."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support.server import Server
from tests.support.services import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def serve(sqlite_url):
    with ExitStack() as stack:

        def serve(count, database=sqlite_url, runner="uvicorn", app="serve", args=(), **settings):
            settings = {"database_url": database, "rate_limit": "10/hour", **settings}
            env = {f"APP_{name.upper()}": value for name, value in settings.items()}
            env["DAY_BEGAN"] = str(time.time())
            app, options = f"tests.ratelimit.shop:{app}", {"runner": runner, "args": args}
            servers = [Server(app, factory=True, env=env, **options) for _ in range(count)]
            with ThreadPoolExecutor() as threads:
                return list(threads.map(stack.enter_context, servers))

        yield serve


@pytest.fixture
async def client():
    async with httpx.AsyncClient(timeout=60, trust_env=False) as client:
        yield client


def bearer(token):
    return {"authorization": f"Bearer {token}"}


async def test_two_processes_share_every_count(serve, client, store, algorithm):
    servers = serve(2, **store, rate_limit_algorithm=algorithm)

    async def get(number, token):
        return await client.get(f"{servers[number % 2].url}/me", headers=bearer(token))

    def logged(words):
        return sum(server.log.count(words) for server in servers)

    burst = await asyncio.gather(*(get(number, "ana") for number in range(50)))
    assert logged("store is down") == 0
    assert Counter(answer.status_code for answer in burst) == {200: 10, 429: 40}
    assert logged("over the limit") == 1

    guesses = [(await get(number, "wrong")).status_code for number in range(14)]
    assert guesses == [401] * 10 + [429] * 4
    assert [(await get(number, "bob")).status_code for number in range(2)] == [429, 429]
    ran = [(await client.get(f"{server.url}/authentications")).json()["data"] for server in servers]
    assert sum(ran) == 50 + 10
    assert logged("over the limit") == 2


async def test_busy_workers_that_contend_for_sqlite_see_no_outage(serve, client):
    servers = serve(2, rate_limit_algorithm="sliding-window", trusted_proxies="127.0.0.1")

    async def caller(number):
        headers = {"x-forwarded-for": f"198.51.100.{number}"}
        urls = [f"{servers[(number + n) % 2].url}/busy/{n}" for n in range(12)]
        return [(await client.get(url, headers=headers)).status_code for url in urls]

    statuses = await asyncio.gather(*map(caller, range(30)))
    assert not any("store is down" in server.log for server in servers)
    assert statuses == [[200] * 10 + [429] * 2] * 30


@pytest.mark.parametrize("runner", ["uvicorn", "granian"])
@pytest.mark.parametrize(
    ("trusted", "expected"), [("", [9, 8, 7, 6, 5]), ("127.0.0.1", [9, 9, 8, 7, 9])]
)
async def test_only_the_setting_decides_whose_forwarded_header_counts(
    serve, client, runner, trusted, expected
):
    (server,) = serve(1, runner=runner, trusted_proxies=trusted)
    claims = ["203.0.113.7", "203.0.113.8", "1.2.3.4, 203.0.113.7", "203.0.113.7:51234", None]
    remaining = []
    for claim in claims:
        headers = {"x-forwarded-for": claim} if claim else {}
        answer = await client.get(f"{server.url}/status", headers=headers)
        remaining.append(int(answer.headers["x-ratelimit-remaining"]))
    assert remaining == expected
    assert server.log.count("APP_TRUSTED_PROXIES") == (0 if trusted else 1)


@pytest.mark.parametrize("app", ["serve_traced", "serve_wrapped"])
async def test_a_server_that_believes_the_forwarded_header_changes_no_count(serve, client, app):
    (server,) = serve(1, app=app, args=["--forwarded-allow-ips", "*"], trusted_proxies="127.0.0.1")

    async def remaining(claim):
        answer = await client.get(f"{server.url}/status", headers={"x-forwarded-for": claim})
        return int(answer.headers["x-ratelimit-remaining"])

    for port, client_number in ((":1", 9), ("", 10)):
        forged = [f"198.51.100.{n}{port}, 203.0.113.{client_number}" for n in range(3)]
        assert [await remaining(claim) for claim in forged] == [9, 8, 7]
    honest = ["203.0.113.1", "203.0.113.2", "203.0.113.3:4711", "[2001:db8::1]:4711"]
    assert [await remaining(claim) for claim in honest * 2] == [9] * 4 + [8] * 4


async def test_concurrency_holds_across_processes_and_outlasts_the_death_of_one(
    serve, client, store
):
    lease = 1.5
    settings = {"rate_limit": "10000/hour", "rate_limit_timeout": "20s"}
    doomed, survivor = serve(2, **store, **settings, idempotency_lease=f"{lease}s")

    def export(server, seconds=0, token="ana"):
        return client.get(f"{server.url}/export?seconds={seconds}", headers=bearer(token))

    running = [asyncio.create_task(export(server, 60)) for server in (doomed, survivor)]
    for server in (doomed, survivor):
        await asyncio.to_thread(wait_until, lambda s=server: "exporting" in s.log, 30, "no export")
    # The places of the living are renewed.
    await asyncio.sleep(lease + 0.1)
    for server in (doomed, survivor):
        refused = await export(server)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert (await export(survivor, token="bob")).status_code == 200

    doomed.kill()
    await asyncio.sleep(lease)
    pair = await asyncio.gather(export(survivor, 0.5), export(survivor, 0.5))
    assert sorted(answer.status_code for answer in pair) == [200, 429]
    survivor.kill()
    await asyncio.gather(*running, return_exceptions=True)
