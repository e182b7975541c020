"""Limits that count only failures, as a login needs them."""

import asyncio
from collections import Counter

import httpx
import pytest
from fastapi import Depends, HTTPException

from surefoot import ApiError, ErrorCode, policy
from surefoot.client import AsyncRetryClient

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


@pytest.fixture
def login(roomy):
    """Five failures for an address, and three for an account."""

    async def check(name: str, password: str):
        async with roomy.surefoot.limit_failures(name, "login", "3/hour"):
            roomy.calls["password"] += 1
            await asyncio.sleep(0.01)
            if password == "outage":
                raise ApiError("DEPENDENCY_UNAVAILABLE")
            if password != "right":
                raise HTTPException(401)

    roomy.add("/login", policy(limits="5/hour", failures_only=True), handler=check, signed_in=False)

    async def login(name, password, host=1):
        path = f"/login?name={name}&password={password}"
        return (await roomy.get(path, peer=f"198.51.100.{host}")).status_code

    return login


async def test_correct_logins_use_up_nothing_even_all_at_once(login):
    assert await asyncio.gather(*(login("ana", "right") for _ in range(10))) == [200] * 10
    assert [await login("ana", "wrong") for _ in range(2)] == [401] * 2
    assert await asyncio.gather(*(login("ana", "right") for _ in range(3))) == [200] * 3


async def test_an_account_gets_no_more_guesses_from_many_addresses_at_once(login, roomy):
    statuses = await asyncio.gather(*(login("ana", "wrong", host) for host in range(12)))
    assert (Counter(statuses), roomy.calls["password"]) == ({401: 3, 429: 9}, 3)
    assert [await login("ana", "right", 99), await login("bob", "right", 99)] == [429, 200]
    roomy.wait(3600)
    assert await login("ana", "right") == 200


async def test_an_address_gets_no_more_guesses_at_many_accounts_at_once(login, roomy):
    statuses = await asyncio.gather(*(login(f"user{n}", "wrong") for n in range(12)))
    assert (Counter(statuses), roomy.calls["password"]) == ({401: 5, 429: 7}, 5)
    assert [await login("ana", "right"), await login("ana", "right", 2)] == [429, 200]


async def test_the_services_own_faults_lock_nobody_out(login):
    assert [await login("ana", "outage") for _ in range(6)] == [503] * 6
    assert await login("ana", "right") == 200


async def test_an_exception_of_the_apps_own_is_a_failure(start):
    surefoot = (await start()).surefoot
    for expected in (PermissionError, ApiError):
        with pytest.raises(expected):
            async with surefoot.limit_failures("ana", "pin", "1/day"):
                raise PermissionError


async def test_a_5xx_of_the_apps_own_that_is_raised_by_name_is_no_failure(start):
    down = ErrorCode("DIRECTORY_DOWN", 503, "DEPENDENCY", "The directory is down.")
    surefoot = (await start(errors=[down])).surefoot
    for _ in range(2):
        with pytest.raises(ApiError, match="DIRECTORY_DOWN"):
            async with surefoot.limit_failures("ana", "pin", "1/day"):
                raise ApiError("DIRECTORY_DOWN")


async def test_failures_of_authentication_count_against_such_a_limit(start):
    shop = await start(rate_limit="99/hour")
    shop.add("/vault", policy(limits="2/hour", failures_only=True))
    assert await shop.statuses(3, "/vault", "ana") == [200] * 3
    assert await shop.statuses(3, "/vault", "wrong") == [401, 401, 429]
    assert await shop.statuses(1, "/vault", "ana") == [429]


async def test_a_dependency_protects_a_blocking_handler(start):
    shop = await start(rate_limit="99/hour")

    async def by_account(name: str):
        async with shop.surefoot.limit_failures(name, "login", "2/hour"):
            yield

    def check(password: str):
        if password != "right":
            raise HTTPException(401)

    shop.add("/login", Depends(by_account, scope="function"), handler=check, signed_in=False)
    assert await shop.statuses(3, "/login?name=ana&password=right") == [200] * 3
    assert await shop.statuses(3, "/login?name=ana&password=wrong") == [401, 401, 429]


async def test_one_guesser_behind_an_unlisted_proxy_does_not_close_the_login(start, warnings):
    shop = await start(rate_limit="99/hour")
    shop.add("/login", policy(limits="1/hour", failures_only=True), signed_in=False)
    via = {"peer": "10.0.0.1", "headers": {"x-forwarded-for": "198.51.100.1"}}
    assert await shop.statuses(2, "/login?status=401", **via) == [401, 401]
    assert await shop.statuses(1, "/login", **via) == [200]
    assert ["APP_TRUSTED_PROXIES" in warning for warning in warnings()] == [True]


async def test_a_key_that_a_login_refuses_is_no_failure(start):
    shop = await start(rate_limit="99/hour")
    shop.app.post("/login", dependencies=[policy(limits="1/hour", failures_only=True)])(lambda: 1)
    async with AsyncRetryClient(transport=httpx.ASGITransport(shop.app), deadline=5) as client:
        answers = [await client.post("http://shop/login") for _ in range(3)]
    assert [answer.status_code for answer in answers] == [200] * 3
