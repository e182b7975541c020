"""What depends on FastAPI's internals, in a file that is quick to run on any release of it."""

from typing import Annotated

import pytest
from fastapi import APIRouter, Body, Depends, FastAPI, Header, Request, Security
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from fastapi.security import SecurityScopes

from surefoot import Caller, Surefoot, policy
from tests.web.keyed_write import add_write, assert_written_once
from tests.web.shop import ANA, AUTHENTICATED, JSON, authenticate, refusal, texts


class OwnRoute(APIRoute):
    def get_route_handler(self):
        handle = super().get_route_handler()

        async def handle_own(request):
            return await handle(request)

        return handle_own


@pytest.fixture(params=["app", "nested routers", "mounted app"])
def place(request, app, serve):
    """Where to put routes, and a function that starts the app with `/a/b` leading there."""
    if request.param == "app":
        return app, lambda: serve(app)
    inner = APIRouter() if request.param == "nested routers" else FastAPI()

    def start():
        if request.param == "mounted app":
            app.mount("/a/b", inner)
        else:
            (outer := APIRouter()).include_router(inner, prefix="/b")
            app.include_router(outer, prefix="/a")
        return serve(app, base_url="http://testserver/a/b")

    return inner, start


def test_a_keyed_write_is_made_once_and_counted(place, surefoot):
    router, start = place
    add_write(router, surefoot)
    first, retry = assert_written_once(start(), surefoot)
    assert [r.headers["x-ratelimit-limit"] for r in (first, retry)] == ["600", "600"]


def test_an_overridden_user_owns_the_key(place, app, surefoot):
    router, start = place
    add_write(router, surefoot)
    client = start()
    first, _ = assert_written_once(client, surefoot)
    overrides = (router if isinstance(router, FastAPI) else app).dependency_overrides
    overrides[authenticate] = lambda: Caller("bo")
    other, retry = (client.post("/notes", headers=first.request.headers) for _ in range(2))
    assert other.content == retry.content != first.content
    overrides.clear()
    assert client.post("/notes", headers=first.request.headers).content == first.content
    assert len(texts(surefoot)) == 2


def test_head_is_get_without_the_body(place):
    router, start = place
    methods = []
    router.post("/notes")(lambda: None)
    router.get("/own/{id}")(lambda: None)
    router.head("/own/{name}", status_code=204)(lambda: None)

    @router.get("/notes")
    def read(request: Request):
        methods.append(request.method)
        return [1]

    client = start()
    get, head = client.get("/notes"), client.head("/notes")
    assert (head.status_code, head.content, methods) == (200, b"", ["GET", "HEAD"])
    for name in ("content-length", "content-type", "etag"):
        assert head.headers[name] == get.headers[name]
    assert client.head("/own/1").status_code == 204


def test_head_does_not_wait_for_a_stream(place):
    router, start = place
    chunks = iter([b"x"] * 1000)
    router.get("/events")(lambda: StreamingResponse(chunks))
    assert start().head("/events").status_code == 200
    assert len(list(chunks)) > 990


def test_another_method_is_refused_with_the_paths_own(place):
    router, start = place
    router.get("/notes")(lambda: None)
    router.post("/notes")(lambda: None)
    response = start().put("/notes")
    assert refusal(response) == (405, "METHOD_NOT_ALLOWED")
    assert response.headers["allow"] == "GET, HEAD, POST, OPTIONS"


@pytest.mark.parametrize(("limit", "size"), [("100B", 100), ("11MiB", 11 * 1024 * 1024)])
def test_a_policy_sets_a_routes_body_limit(place, limit, size):
    router, start = place
    sizes = []

    @router.post("/files", dependencies=[policy(max_body_size=limit)])
    def upload(content: Annotated[bytes, Body(media_type="application/octet-stream")]):
        sizes.append(len(content))

    client = start()
    client.headers["Content-Type"] = "application/octet-stream"
    assert client.post("/files", content=b"x" * size).status_code == 200
    for content in (b"x" * (size + 1), iter([b"x" * size, b"x"])):
        assert refusal(client.post("/files", content=content)) == (413, "PAYLOAD_TOO_LARGE")
    assert sizes == [size]


def test_bad_bodies_are_refused_by_kind(place):
    router, start = place

    @router.post("/sums")
    def total(numbers: list[int]):
        return sum(numbers)

    client = start()
    assert client.post("/sums", json=[1, 2]).json()["data"] == 3
    assert refusal(client.post("/sums", json=["a"])) == (400, "VALIDATION_FAILED")
    assert refusal(client.post("/sums", content="[", headers=JSON)) == (400, "MALFORMED_REQUEST")
    assert refusal(client.post("/sums", data={"a": "1"})) == (415, "UNSUPPORTED_MEDIA_TYPE")


def test_the_document_has_the_key_and_the_envelope(place, surefoot):
    router, start = place
    add_write(router, surefoot)
    router.get("/notes")(lambda: None)
    url = "/openapi.json" if isinstance(router, FastAPI) else "http://testserver/openapi.json"
    (path,) = start().get(url).json()["paths"].values()
    assert path.keys() == {"get", "post"}
    assert "Idempotency-Key" in str(path["post"]["parameters"])
    assert {"201", "401", "409", "429"} <= path["post"]["responses"].keys()


def test_a_routers_policy_holds_for_each_inclusion_alone(app, surefoot, serve):
    router = APIRouter(dependencies=[policy(limits="7/hour")])
    add_write(router, surefoot)
    app.include_router(router, prefix="/strict", dependencies=[policy(key="required")])
    app.include_router(router, prefix="/plain")
    client = serve(app)
    assert refusal(client.post("/strict/notes", headers=ANA)) == (400, "IDEMPOTENCY_KEY_REQUIRED")
    assert client.post("/plain/notes", headers=ANA).headers["x-ratelimit-limit"] == "7"
    assert_written_once(client, surefoot, "/strict/notes")


def test_a_route_class_of_the_apps_own_is_protected(app, surefoot, serve):
    add_write(router := APIRouter(route_class=OwnRoute), surefoot)
    app.include_router(router)
    assert_written_once(serve(app), surefoot)


def test_routes_added_after_start_up_are_protected(app, surefoot, serve):
    add_write(early := APIRouter(), surefoot, "/early")
    app.include_router(early)
    client = serve(app)
    add_write(app, surefoot, "/own")
    assert_written_once(client, surefoot, "/own")
    # Where FastAPI keeps the router, this has it build the router's other routes anew.
    early.get("/more")(lambda: None)
    add_write(late := APIRouter(), surefoot, "/late")
    app.include_router(late)
    for url in ("/early", "/late"):
        assert_written_once(client, surefoot, url)


def test_authentication_and_a_guard_run_once_a_request(sqlite_url, serve):
    calls = []

    def user(scopes: SecurityScopes, x_user: Annotated[str, Header()]):
        calls.append(scopes.scopes)
        return Caller(x_user)

    def guard(caller=Security(user, scopes=["write"])):
        calls.append("guard")

    Surefoot(sqlite_url, authenticate=user).install(app := FastAPI())

    @app.post("/notes", dependencies=[Depends(guard)])
    def create(caller=Security(user, scopes=["write"])):
        calls.append("handler")

    client = serve(app, headers={"X-User": "ana", "Idempotency-Key": "k"})
    assert [client.post("/notes").status_code for _ in range(2)] == [200, 200]
    assert calls == [["write"], "guard", "handler", ["write"], "guard"]


def test_a_success_is_not_stored_before_a_yield_dependency_ends(app, serve):
    def commit_afterwards():
        yield
        raise OSError

    app.post("/notes", dependencies=[*AUTHENTICATED, Depends(commit_afterwards)])(lambda: 1)
    client = serve(app, headers=ANA | {"Idempotency-Key": "k"})
    client.post("/notes")
    assert refusal(client.post("/notes")) == (500, "INTERNAL_ERROR")
