"""Whose count a request goes to."""

import asyncio
from contextlib import closing
from functools import partial
from typing import Annotated

import pytest
from fastapi import Cookie, Depends, FastAPI, Header, Request
from fastapi.testclient import TestClient

from surefoot import Caller, Surefoot
from tests.ratelimit.conftest import PUBLIC
from tests.ratelimit.shop import QUERY_KEY

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]
KEY = "kind=api_key"


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ("ana#first-token", "ana#refreshed", True),
        ("ana", "bob", False),
        ("ana,tenant=a", "ana,tenant=b", False),
        ("ana,tenant=a", "ana", False),
        ("7", f"7,{KEY}", False),
        (f"k1,{KEY}", f"k2,{KEY}", False),
        (f"k1,{KEY},org=o", f"k2,{KEY},org=o", True),
        (f"k1,{KEY},org=o", f"o,{KEY}", False),
        (f"k1,{KEY},org=o,tenant=a", f"k2,{KEY},org=o,tenant=b", False),
        ("ana,org=o", "bob,org=o", False),
    ],
)
async def test_which_callers_share_a_count(start, one, other, shared):
    shop = await start()
    assert await shop.remaining("/me", one) == 2
    assert await shop.remaining("/other", other, peer="198.51.100.1") == (1 if shared else 2)


async def test_two_ways_to_authenticate_do_not_share_a_count(start):
    shop = await start()
    assert await shop.remaining("/me", "ana") == await shop.remaining("/maybe?key=right") == 2


async def test_plain_python_counts_tenants_and_organisations_as_requests_do(start):
    hit = (await start()).surefoot.hit
    assert await hit(Caller("k1", kind="api_key", org="o"), "sms", "1/day")
    assert not await hit(Caller("k2", kind="api_key", org="o"), "sms", "1/day")
    assert await hit(Caller("k2", "tenant", kind="api_key", org="o"), "sms", "1/day")


async def test_anonymous_requests_count_by_address_and_template(start):
    shop = await start()
    assert [await shop.remaining(f"/items/{n}?q={n}", f"token{n}") for n in range(3)] == [2, 1, 0]
    assert await shop.statuses(1, "/items/4") == [429]
    assert await shop.remaining("/status") == 2
    assert await shop.remaining("/items/1", peer="198.51.100.1") == 2


async def test_unknown_paths_share_one_count(start):
    shop = await start()
    assert [(await shop.get(f"/no/{n}")).status_code for n in range(4)] == [404, 404, 404, 429]


async def test_a_request_refused_before_authentication_counts_by_address(start):
    shop = await start()
    broken = {"method": "POST", "content": "{", "headers": {"content-type": "application/json"}}
    assert await shop.statuses(4, "/orders", "ana", **broken) == [400, 400, 400, 429]
    assert await shop.statuses(4, "/me", "ana", method="DELETE") == [405, 405, 405, 429]
    assert shop.calls["authentication"] == 0
    assert (await shop.order("k")).headers["x-ratelimit-remaining"] == "2"


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ("2001:db8:0:1::1", "2001:DB8:0:1:ffff::2", True),
        ("2001:db8:0:1::1", "2001:db8:0:2::1", False),
        ("::ffff:203.0.113.7", "203.0.113.7", True),
        ("::ffff:203.0.113.7", "::ffff:203.0.113.8", False),
    ],
)
async def test_ipv6_counts_by_its_network(start, one, other, shared):
    shop = await start()
    await shop.get("/status", peer=one)
    assert await shop.remaining("/status", peer=other) == (1 if shared else 2)


@pytest.mark.parametrize("proxies", ["10.0.0.0/8, ::1", "::ffff:10.0.0.0/104"])
async def test_forwarded_addresses_are_read_from_the_right(start, proxies):
    shop = await start(trusted_proxies=proxies, rate_limit="9/hour")

    async def remaining(*lines, peer="10.0.0.1"):
        headers = [("x-forwarded-for", line) for line in lines]
        return await shop.remaining("/status", peer=peer, headers=headers)

    assert await remaining("203.0.113.7") == 8
    assert await remaining("203.0.113.8") == 8
    assert await remaining("198.51.100.1, 203.0.113.7") == 7
    assert await remaining("198.51.100.2", "203.0.113.7,10.0.0.2") == 6
    assert await remaining("203.0.113.7:51234") == 5
    assert await remaining("[::ffff:203.0.113.7]:443", peer="::ffff:10.0.0.1") == 4
    assert await remaining("198.51.100.3", peer="203.0.113.7") == 3
    assert await remaining("198.51.100.4, unknown") == 8
    assert await remaining("198.51.100.5, nonsense") == 7


@pytest.mark.parametrize("status", [401, 403, 400, 404])
async def test_an_address_that_keeps_guessing_is_refused_before_authentication(start, status):
    shop = await start()
    assert await shop.statuses(4, "/me", f"wrong={status}") == [status] * 3 + [429]
    right = await shop.get("/me", "ana")
    assert (right.status_code, shop.calls["authentication"]) == (429, 3)
    assert await shop.remaining("/other", "ana") == 2
    assert await shop.remaining("/me", "ana", peer="198.51.100.1") == 1
    shop.wait(right.headers["retry-after"])
    assert await shop.statuses(1, "/me", "ana") == [200]


async def test_using_up_the_addresss_count_buys_no_free_guesses(start):
    shop = await start()
    await shop.statuses(4, "/me", method="DELETE")
    await shop.statuses(3, "/me", "wrong")
    assert await shop.statuses(1, "/me", "ana") == [429]


async def test_a_right_guess_at_the_end_of_a_burst_gains_nothing(start):
    shop = await start()
    answers = await asyncio.gather(*(shop.get("/me", t) for t in ["wrong"] * 10 + ["ana"]))
    assert (answers[-1].status_code, shop.calls["handler"]) == (429, 0)


@pytest.mark.parametrize("scheme", [QUERY_KEY, partial(QUERY_KEY)], ids=["plain", "partial"])
async def test_a_wrong_key_is_a_guess_even_where_authentication_is_optional(start, scheme):
    shop = await start(key_scheme=scheme)
    await shop.statuses(3, "/maybe?key=guess")
    assert await shop.statuses(1, "/maybe?key=right") == [429]


async def test_anonymous_visitors_do_not_lock_out_a_user_at_their_address(start):
    shop = await start()
    assert await shop.statuses(5, "/maybe") == [200, 200, 200, 429, 429]
    assert await shop.statuses(1, "/maybe?key=right") == [200]


def user_of_request(request: Request):
    return Caller("ana") if request.cookies.get("session") == "right" else None


def user_of_browser(user_agent: Annotated[str, Header()], session: Annotated[str, Cookie()] = ""):
    return Caller("ana") if session == "right" else None


@pytest.mark.parametrize("maybe_user", [user_of_request, user_of_browser])
@pytest.mark.parametrize("visitor", [{}, {"cookie": "theme=dark"}], ids=["bare", "other cookie"])
def test_a_visitor_without_a_session_cookie_is_no_failed_login(sqlite_url, maybe_user, visitor):
    surefoot = Surefoot(sqlite_url, authenticate=maybe_user, rate_limit="3/month")
    surefoot.install(app := FastAPI())
    app.add_api_route("/maybe", lambda: "hello", dependencies=[Depends(maybe_user)])
    with closing(surefoot), TestClient(app) as client:
        visits = [client.get("/maybe", headers=visitor).status_code for _ in range(4)]
        signed_in = client.get("/maybe", headers={"cookie": "session=right"})
    assert visits == [200, 200, 200, 429]
    assert signed_in.status_code == 200
    assert "Cookie" in signed_in.headers["vary"]


@pytest.mark.parametrize("header", ["x-forwarded-for", "x-real-ip", "forwarded"])
@pytest.mark.parametrize("proxy", ["10.1.2.3", "100.64.0.1", "fd00::1"])
async def test_one_guesser_behind_an_untrusted_proxy_locks_nobody_out(
    start, warnings, proxy, header
):
    shop, via = await start(), {"peer": proxy, "headers": {header: "198.51.100.1"}}
    assert await shop.statuses(4, "/me", "wrong", **via) == [401, 401, 401, 429]
    assert await shop.statuses(1, "/me", "ana", **via) == [200]
    assert sum("APP_TRUSTED_PROXIES" in warning for warning in warnings()) == 1


async def test_a_service_with_no_authentication_is_told_about_its_proxy_too(start, warnings):
    shop = await start()
    await shop.get("/status", peer="10.0.0.1", headers={"x-forwarded-for": "198.51.100.1"})
    assert ["APP_TRUSTED_PROXIES" in warning for warning in warnings()] == [True]


async def test_a_public_client_cannot_lift_the_block_with_a_forwarded_header(start):
    shop = await start()
    await shop.statuses(3, "/me", "wrong", headers={"x-forwarded-for": "10.0.0.1"})
    assert await shop.statuses(1, "/me", "ana", headers={"x-forwarded-for": "10.0.0.2"}) == [429]


@pytest.mark.parametrize("trusted", ["", "10.0.0.0/8"])
@pytest.mark.parametrize("port", [0, 50000])
async def test_an_address_that_the_server_took_from_the_header_buys_no_new_count(
    start, trusted, port
):
    shop, statuses = await start(trusted_proxies=trusted), []
    for claim in (f"198.51.100.{n}" for n in range(4)):
        headers = {"x-forwarded-for": f"{claim}{f':{port}' if port else ''}, 203.0.113.9"}
        statuses += await shop.statuses(1, "/status", peer=claim, port=port, headers=headers)
    assert statuses == [200, 200, 200, 429]


async def test_a_direct_client_that_names_itself_in_the_header_is_not_taken_for_a_proxy(start):
    shop = await start(trusted_proxies="127.0.0.1")
    for n in range(3):
        await shop.get("/me", "wrong", headers={"x-forwarded-for": f"{PUBLIC}:50000, 1.2.3.{n}"})
    headers = {"x-forwarded-for": f"{PUBLIC}:50000, 1.2.3.4"}
    assert await shop.statuses(1, "/me", "ana", headers=headers) == [429]
