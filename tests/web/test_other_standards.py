"""Responses whose shape another standard fixes: OAuth2's tokens, and HTTP's trailers."""

from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Form, Response
from fastapi.responses import JSONResponse
from fastapi.security import OAuth2PasswordBearer, OAuth2PasswordRequestForm
from pydantic import BaseModel

from surefoot import policy
from tests.openapi.support import assert_documented
from tests.web.shop import ANA, AUTHENTICATED, refusal

LOGIN = {"grant_type": "password", "username": "ana", "password": "secret"}
TOKEN = {"access_token": "abc", "token_type": "bearer"}


class Token(BaseModel):
    access_token: str
    token_type: str


def with_fastapis_form(form: Annotated[OAuth2PasswordRequestForm, Depends()]) -> Token:
    return Token(**TOKEN)


def with_own_form(grant_type: Annotated[str, Form()]) -> Token:
    return Token(**TOKEN)


@pytest.mark.parametrize("known_by", ["its form", "tokenUrl", "policy"])
def test_a_token_is_at_the_top_of_its_response(app, serve, known_by):
    router = APIRouter(dependencies=[policy(envelope=False)] if known_by == "policy" else [])
    router.post("/token")(with_fastapis_form if known_by == "its form" else with_own_form)
    app.include_router(router, prefix="/auth")
    scheme = OAuth2PasswordBearer("auth/token" if known_by == "tokenUrl" else "elsewhere")
    app.get("/me", dependencies=[Depends(scheme)])(lambda: "ana")
    client = serve(app)
    response = client.post("/auth/token", data=LOGIN)
    assert (response.json(), response.headers["cache-control"]) == (TOKEN, "no-store")
    assert_documented(app, "/auth/token", response, 200)
    assert_documented(app, "/auth/token", client.post("/auth/token", data={"a": "b"}), 400)
    assert client.get("/me", headers=ANA).json()["data"] == "ana"


def test_a_token_routes_own_error_keeps_its_shape(app, serve):
    @app.post("/token")
    def log_in(form: Annotated[OAuth2PasswordRequestForm, Depends()]):
        return JSONResponse({"error": "invalid_grant"}, 400)

    assert serve(app).post("/token", data=LOGIN).json() == {"error": "invalid_grant"}


def test_a_login_route_may_keep_the_envelope(app, serve):
    app.post("/token", dependencies=[policy(envelope=True)])(with_fastapis_form)
    response = serve(app).post("/token", data=LOGIN)
    assert response.json()["data"] == TOKEN
    assert_documented(app, "/token", response, 200)


def test_a_route_without_the_envelope_is_still_keyed_and_limited(app, serve):
    ran = []

    @app.post("/hooks", dependencies=[*AUTHENTICATED, policy(envelope=False, limits="2/day")])
    def hook() -> Token:
        ran.append(1)
        return Token(**TOKEN)

    client = serve(app, headers=ANA | {"Idempotency-Key": "k"})
    first, retry, third = (client.post("/hooks") for _ in range(3))
    assert (first.json(), retry.json(), ran) == (TOKEN, TOKEN, [1])
    assert refusal(third) == (429, "RATE_LIMIT_EXCEEDED")
    assert_documented(app, "/hooks", retry, 200)
    assert_documented(app, "/hooks", third, 429)


class WithTrailers(Response):
    async def __call__(self, scope, receive, send):
        start = {"type": "http.response.start", "status": 200, "trailers": True}
        await send({**start, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": b"a"})
        await send({"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]})


@pytest.mark.parametrize("is_mounted", [False, True])
@pytest.mark.parametrize("states_length", [False, True])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_trailers_are_announced_and_passed_on(app, serve, method, states_length, is_mounted):
    sent, inner = [], FastAPI() if is_mounted else app
    if is_mounted:
        app.mount("", inner)

    @inner.api_route("/call", methods=[method], dependencies=AUTHENTICATED)
    def call():
        response = WithTrailers(b"a")
        response.raw_headers = response.raw_headers if states_length else []
        return response

    async def server(scope, receive, send):
        async def note(message):
            sent.extend([message] if scope["type"] == "http" else [])
            await send(message)

        await app(scope, receive, note)

    serve(server).request(method, "/call", headers=ANA | {"Idempotency-Key": "k"})
    start, body, trailers = sent
    assert (start["trailers"], body["body"]) == (True, b"a")
    assert trailers["headers"] == [(b"grpc-status", b"0")]
