"""A FastAPI app is protected however it is mounted."""

from functools import partial

import pytest
from fastapi import APIRouter, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Host, Mount, Route, Router

from surefoot import ConfigurationError, policy
from tests.web.keyed_write import add_write, assert_written_once
from tests.web.shop import ANA, AUTHENTICATED, refusal

URL = "http://shop.example.test/shop"
APPS = {}


async def by_module_name(scope, receive, send):
    await APPS["shop"](scope, receive, send)


def named_in_module(inner):
    APPS["shop"] = inner
    return by_module_name


def in_closure(inner):
    async def serve(scope, receive, send):
        await inner(scope, receive, send)

    return serve


async def forward(inner, scope, receive, send):
    await inner(scope, receive, send)


async def pass_on(request, call_next):
    return await call_next(request)


class Slotted:
    __slots__ = ("next",)

    def __init__(self, inner):
        self.next = inner

    async def __call__(self, scope, receive, send):
        await self.next(scope, receive, send)


class ByVersion:
    def __init__(self, inner):
        self.versions = {"1": FastAPI(), "2": inner}

    async def __call__(self, scope, receive, send):
        await self.versions["2"](scope, receive, send)


WRAPPERS = {
    "bare": lambda inner: inner,
    "middleware": lambda inner: GZipMiddleware(CORSMiddleware(inner)),
    "BaseHTTPMiddleware": lambda inner: BaseHTTPMiddleware(inner, pass_on),
    "closure": in_closure,
    "module's name": named_in_module,
    "partial": lambda inner: partial(forward, inner),
    "slots": Slotted,
    "bound method": lambda inner: Slotted(inner).__call__,
    "dispatcher": ByVersion,
    "Starlette": lambda inner: Starlette(routes=[Mount("", inner)]),
    "Router": lambda inner: Router([Mount("", CORSMiddleware(inner))]),
    "FastAPI": lambda inner: FastAPI(routes=[Mount("", inner)]),
}
MOUNTS = {name: lambda inner, w=wrap: Mount("/shop", w(inner)) for name, wrap in WRAPPERS.items()}
MOUNTS |= {
    "Mount(middleware=)": lambda inner: Mount("/shop", inner, middleware=[Middleware(Slotted)]),
    "Mount(routes=)": lambda inner: Mount("", routes=[Mount("/shop", inner)]),
    "Host": lambda inner: Host("{name}.example.test", Router([Mount("/shop", inner)])),
}


@pytest.fixture
def inner(surefoot):
    add_write(inner := FastAPI(), surefoot, "/notes", policy(limits="2/day"))
    return inner


def assert_protected(client, surefoot):
    first, retry = assert_written_once(client, surefoot)
    assert [r.headers.get_list("x-ratelimit-remaining") for r in (first, retry)] == [["1"], ["0"]]
    assert refusal(client.post("/notes", headers=ANA)) == (429, "RATE_LIMIT_EXCEEDED")


@pytest.mark.parametrize("mount", MOUNTS)
def test_a_mounted_app_is_keyed_and_limited(app, inner, surefoot, serve, mount):
    app.routes.append(MOUNTS[mount](inner))
    assert_protected(serve(app, base_url=URL), surefoot)


@pytest.mark.parametrize("by_the_same", [True, False])
def test_an_app_that_is_installed_on_too_counts_once(
    app, surefoot, make_surefoot, serve, by_the_same
):
    own = surefoot if by_the_same else make_surefoot()
    own.install(inner := FastAPI())
    add_write(inner, own, "/notes", policy(limits="2/day"))
    app.mount("/shop", CORSMiddleware(inner))
    assert_protected(serve(app, base_url=URL), own)


def test_an_app_that_is_mounted_twice_has_one_limit(app, inner, surefoot, serve):
    app.mount("/old", inner)
    app.mount("/shop", CORSMiddleware(inner))
    client = serve(app, base_url=URL)
    assert_protected(client, surefoot)
    assert client.post("http://shop.example.test/old/notes", headers=ANA).status_code == 429


def test_an_app_may_be_mounted_after_start_up(app, inner, surefoot, serve):
    client = serve(app, base_url=URL)
    app.mount("/shop", inner)
    assert_protected(client, surefoot)


def test_an_installed_app_may_be_mounted_in_one_that_is_not(inner, surefoot, serve):
    surefoot.install(inner)
    client = serve(Starlette(routes=[Mount("/shop", inner)]), base_url=URL)
    assert_protected(client, surefoot)
    client.portal.call(surefoot.aclose)


def test_a_key_is_not_replayed_on_another_host(app, surefoot, serve):
    add_write(inner := FastAPI(), surefoot)
    app.host("{shop}.example.test", CORSMiddleware(inner))
    client = serve(app, headers=ANA | {"Idempotency-Key": "k"})
    responses = [client.post(f"http://{shop}.example.test/notes") for shop in "aab"]
    assert [response.status_code for response in responses] == [201, 201, 422]


def test_a_success_that_a_wrapper_fails_to_commit_is_not_replayed(app, serve):
    failures = [OSError()]

    async def commit_afterwards(request, call_next):
        response = await call_next(request)
        if failures:
            raise failures.pop()
        return response

    (inner := FastAPI()).post("/notes", dependencies=AUTHENTICATED)(lambda: 1)
    app.mount("/shop", BaseHTTPMiddleware(inner, commit_afterwards))
    client = serve(app, base_url=URL, headers=ANA | {"Idempotency-Key": "k"})
    assert client.post("/notes").status_code == 500
    assert refusal(client.post("/notes")) == (500, "INTERNAL_ERROR")


def test_starlettes_routes_beside_a_mounted_app_are_counted(app, inner, serve):
    plain = Route("/plain", lambda request: PlainTextResponse("mine"))
    app.mount("/shop", Starlette(routes=[plain, Mount("/api", inner)]))
    response = serve(app).get("/shop/plain")
    assert (response.text, response.headers["x-ratelimit-remaining"]) == ("mine", "599")


def test_wrapped_static_files_are_not_counted(app, serve, tmp_path):
    (folder := tmp_path / "static").mkdir()
    (folder / "a.txt").write_text("a")
    app.mount("/static", GZipMiddleware(StaticFiles(directory=folder)))
    response = serve(app).get("/static/a.txt")
    assert (response.text, response.headers.get("x-ratelimit-limit")) == ("a", None)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_mounted_api_router_stops_start_up(app, surefoot, serve, is_nested):
    add_write(router := APIRouter(), surefoot)
    (outer := APIRouter()).include_router(router)
    app.mount("/shop", outer if is_nested else router)
    with pytest.raises(ConfigurationError, match=r"mounted at /shop .* include_router\(\)"):
        serve(app)
