"""Keys from anonymous callers."""

import asyncio

import httpx
import pytest
from fastapi import Cookie, Depends, FastAPI, Request
from fastapi.security import HTTPBearer

from surefoot import Caller, ConfigurationError, DerivedKey, Surefoot, policy
from surefoot.testing import assert_responses_documented, assert_survives_crash
from tests.web.shop import Base, Note, Text, refusal, texts

KEY = {"Idempotency-Key": "k" * 22}


async def maybe_user(request: Request) -> Caller | None:
    return Caller(name) if (name := request.headers.get("Authorization")) else None


@pytest.fixture
def shop(database_url, serve):
    surefoot = Surefoot(database_url, authenticate=maybe_user, commit_on_success=True)
    Base.metadata.create_all(surefoot.engine)
    surefoot.install(app := FastAPI())

    async def create(new: Text, derived: DerivedKey, session=Depends(surefoot.session)) -> str:
        session.add(Note(text=f"{new.text} {derived}"))
        return derived

    app.post("/accounts", dependencies=[policy(guests=True)])(create)
    app.post("/carts/{id}", dependencies=[policy(guests=True), Depends(maybe_user)])(create)
    client = serve(app)
    client.surefoot = surefoot
    with assert_responses_documented(app):
        yield client
    surefoot.close()


def post(shop, text="ana", path="/accounts", **headers):
    return shop.post(path, json={"text": text}, headers=KEY | headers)


def test_a_guests_retry_replays_and_racers_write_once(shop):
    async def race():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(shop.app)) as client:
            options = {"json": {"text": "ana"}, "headers": KEY}
            posts = [client.post("http://shop/accounts", **options) for _ in range(5)]
            return await asyncio.gather(*posts)

    answers = shop.portal.call(race)
    retry = post(shop)
    assert retry.headers["Idempotent-Replayed"] == "true"
    assert {answer.content for answer in answers if answer.status_code != 409} == {retry.content}
    assert len(texts(shop.surefoot)) == 1


def test_the_key_alone_gets_nobody_the_answer(shop):
    answers = [post(shop), post(shop, "eve"), post(shop, path="/accounts?x=1")]
    assert [answer.status_code for answer in answers] == [200] * 3
    assert len({answer.json()["data"] for answer in answers}) == len(texts(shop.surefoot)) == 3


def test_a_guests_key_needs_22_characters_and_a_callers_does_not(shop):
    short = {"Idempotency-Key": "k" * 21}
    refused = post(shop, path="/carts/1", **short)
    assert refusal(refused) == (400, "IDEMPOTENCY_KEY_INVALID")
    assert "22 characters" in refused.json()["error"]["message"]
    assert texts(shop.surefoot) == []
    assert post(shop, path="/carts/1", Authorization="ana", **short).status_code == 200


def test_a_caller_never_shares_a_key_with_a_guest(shop):
    guest, caller = post(shop, path="/carts/1"), post(shop, path="/carts/1", Authorization="guest")
    assert guest.content != caller.content
    other = post(shop, "eve", "/carts/1", Authorization="guest")
    assert refusal(other) == (422, "IDEMPOTENT_REQUEST_MISMATCH")


def test_a_guests_write_survives_a_crash(shop):
    def send(key):
        return post(shop, **{"Idempotency-Key": key.ljust(22, "k")})

    assert_survives_crash(shop.surefoot, send, lambda: len(texts(shop.surefoot)))


def test_the_document_says_what_a_guest_must_send(shop):
    operation = shop.app.openapi()["paths"]["/accounts"]["post"]
    assert "22 characters" in str(operation["parameters"])
    assert "IDEMPOTENCY_SCOPE_MISSING" not in str(operation["x-error-codes"])


def test_guests_is_a_flag():
    with pytest.raises(ConfigurationError, match=r"policy\(guests='no'\)"):
        policy(guests="no")


@pytest.mark.parametrize("header", ["Cookie", "Authorization"])
def test_a_guests_cookie_or_token_is_part_of_the_request(make_surefoot, serve, header):
    make_surefoot().install(app := FastAPI())

    @app.post("/checkout", dependencies=[policy(guests=True)])
    async def check_out(cart: str = Cookie(""), token=Depends(HTTPBearer(auto_error=False))) -> str:
        return cart or token.credentials

    client, prefix = serve(app), "cart=" if header == "Cookie" else "Bearer "
    names = ["ana", "bob", "ana"]
    answers = [client.post("/checkout", headers=KEY | {header: prefix + name}) for name in names]
    assert [each.json()["data"] for each in answers] == names
    assert "idempotent-replayed" in answers[2].headers
