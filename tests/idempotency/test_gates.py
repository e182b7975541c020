"""A chain of authentication runs as one dependency, and behaves as it would as several."""

from copy import copy
from functools import partial
from typing import Annotated

import pytest
from fastapi import Depends, Header, Request, Response, Security
from fastapi.dependencies.utils import get_dependant
from fastapi.openapi.utils import get_openapi
from fastapi.security import OAuth2PasswordBearer
from fastapi.testclient import TestClient

from surefoot import Caller
from tests.idempotency.conftest import anywhere
from tests.idempotency.shop import Shop, code, headers, replayed

pytestmark = [pytest.mark.anyio, anywhere]

bearer = OAuth2PasswordBearer("token")


def chain(calls, middle):
    """`bearer -> claims -> authenticate`, with each kind of dependency in the middle."""

    async def plain(token=Depends(bearer)):
        calls.append("claims")
        return token

    async def with_request(request: Request, token=Depends(bearer)):
        assert request.method == "POST"
        return await plain(token)

    async def with_response(response: Response, token=Depends(bearer)):
        response.headers["x-seen"] = token
        return await plain(token)

    async def with_header(authorization: Annotated[str, Header()], token=Depends(bearer)):
        assert authorization.endswith(token)
        return await plain(token)

    async def with_teardown(token=Depends(bearer)):
        yield await plain(token)

    def blocking(token=Depends(bearer)):
        calls.append("claims")
        return token

    claims = locals()[middle]

    async def authenticate(name=Depends(claims)):
        calls.append("authenticate")
        return Caller(name)

    return claims, authenticate


@pytest.mark.parametrize("handler_also_takes", ["nothing", "claims", "the user again"])
@pytest.mark.parametrize(
    "middle", ["plain", "with_request", "with_response", "with_header", "with_teardown", "blocking"]
)
async def test_each_link_runs_once_and_in_order(open_shop, middle, handler_also_takes):
    claims, authenticate = chain(calls := [], middle)
    shop = await open_shop(authenticate=authenticate)

    async def nested(user=Depends(authenticate), page: int = 0):
        return user.id

    also = {"nothing": lambda: "ana", "claims": claims, "the user again": nested}

    @shop.app.post("/orders")
    async def handler(user=Depends(authenticate), name=Depends(also[handler_also_takes])):
        return [user.id, name]

    first, retry = await shop.post(), await shop.post()
    assert first.json()["data"] == ["ana", "ana"]
    assert replayed(retry)
    assert calls == ["claims", "authenticate"] * 2
    assert ("x-seen" in first.headers) == (middle == "with_response")
    assert code(await shop.post(token=None)) == (401, "UNAUTHENTICATED")


async def test_a_link_in_the_middle_can_be_overridden_after_requests_were_served(open_shop):
    claims, authenticate = chain([], "plain")
    shop = await open_shop(authenticate=authenticate)

    @shop.app.post("/orders")
    async def handler(user=Depends(authenticate)):
        return user.id

    seen = []
    for overrides in ({}, {claims: lambda: "bo"}, {}):
        shop.app.dependency_overrides = overrides
        seen.append((await shop.post(key=None)).json()["data"])
    assert seen == ["ana", "bo", "ana"]


async def test_dependencies_that_a_library_adds_at_start_up_stay(open_shop):
    claims, authenticate = chain(calls := [], "plain")
    shop = await open_shop(authenticate=authenticate)

    @shop.app.post("/orders")
    async def handler(user=Depends(authenticate)):
        return user.id

    async def late(_=Depends(claims)):
        calls.append("late")

    shop.app.openapi()
    added = shop.app.routes[-1].dependant.dependencies
    added.insert(0, get_dependant(path="", call=lambda: calls.append("early")))
    added.append(get_dependant(path="", call=late))
    for overrides in ({}, {print: print}, {}):
        shop.app.dependency_overrides = overrides
        assert (await shop.post(key=None)).status_code == 200
    assert calls == ["early", "claims", "authenticate", "late"] * 3


async def test_a_library_may_replace_the_dependencies_with_copies(shop):
    shop.route()
    shop.app.openapi()
    dependant = shop.app.routes[-1].dependant
    for key, overrides in {"a": {}, "b": {print: print}, "c": {}}.items():
        dependant.dependencies = list(map(copy, dependant.dependencies))
        shop.app.dependency_overrides = overrides
        assert [(await shop.post(key)).status_code for _ in range(2)] == [201, 201]
    assert shop.runs == 3


def test_each_start_up_sees_the_overrides_of_its_time(url, is_async):
    started = []

    def needing(name):
        async def resource():
            started.append(name)
            yield name

        async def authenticate(name=Depends(resource, scope="lifespan")):
            return Caller(name)

        return authenticate

    real, fake = needing("real"), needing("fake")
    shop = Shop(url, is_async, authenticate=real)

    @shop.app.get("/me")
    async def me(user=Depends(real)):
        return user.id

    seen = []
    for overrides in ({real: fake}, {}, {real: fake}, {}):
        shop.app.dependency_overrides = overrides
        with TestClient(shop.app) as client:
            seen.append(client.get("/me", headers=headers()).json()["data"])
    assert seen == started == ["fake", "real", "fake", "real"]


@pytest.mark.parametrize("kind", ["plain", "with a dependency", "partial"])
async def test_fastapis_own_document_still_shows_the_scheme_and_its_scopes(open_shop, kind):
    async def settings():
        return None

    class Configured(OAuth2PasswordBearer):
        async def __call__(self, request: Request, _=Depends(settings)):
            return await super().__call__(request)

    configured = Configured("token", scheme_name="OAuth2PasswordBearer")
    schemes = {"plain": bearer, "with a dependency": configured, "partial": partial(bearer)}

    async def authenticate(name=Depends(schemes[kind])):
        return Caller(name)

    shop = await open_shop(authenticate=authenticate)

    @shop.app.post("/orders")
    async def handler(user=Security(authenticate, scopes=["write"])):
        return user.id

    def security():
        document = get_openapi(title="shop", version="1", routes=shop.app.routes)
        return document["paths"]["/orders"]["post"]["security"]

    before = security()
    assert (await shop.post()).status_code == 200
    assert security() == before == [{"OAuth2PasswordBearer": ["write"]}]
