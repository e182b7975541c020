"""Middleware, mounted apps, files and root paths."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI, HTTPException, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.testclient import WebSocketDenialResponse

from surefoot import ConfigurationError
from tests.web.shop import ANA, AUTHENTICATED, refusal

ORIGIN = "https://shop.example"


@pytest.fixture(params=["before install", "after install"])
def wrapped(request, surefoot, serve):
    app = FastAPI()
    if request.param == "after install":
        surefoot.install(app)
    app.add_middleware(GZipMiddleware)
    app.add_middleware(CORSMiddleware, allow_origins=[ORIGIN], allow_methods=["*"])
    if request.param == "before install":
        surefoot.install(app)
    app.get("/crash")(lambda: 1 / 0)
    app.get("/long")(lambda: "a" * 5000)
    app.post("/long", dependencies=AUTHENTICATED)(lambda: "a" * 5000)
    return serve(app, headers={"Origin": ORIGIN})


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/crash", 500), ("GET", "/none", 404), ("PUT", "/long", 405), ("POST", "/long", 401)],
)
def test_errors_have_cors_headers(wrapped, method, path, status):
    response = wrapped.request(method, path)
    assert refusal(response)[0] == status
    assert response.headers["access-control-allow-origin"] == ORIGIN


@pytest.mark.parametrize(("error", "status"), [(HTTPException(401), 401), (KeyError(), 500)])
def test_errors_of_other_middleware_have_cors_headers(app, serve, caplog, error, status):
    @app.middleware("http")
    async def fail(request, call_next):
        raise error

    app.add_middleware(CORSMiddleware, allow_origins=[ORIGIN])
    response = serve(app).get("/", headers={"Origin": ORIGIN})
    assert refusal(response)[0] == status
    assert response.headers["access-control-allow-origin"] == ORIGIN
    assert sum(bool(record.exc_info) for record in caplog.records) == (status == 500)


def test_errors_of_other_middleware_keep_cors_headers_in_a_rebuilt_stack(app, serve):
    @app.middleware("http")
    async def refuse(request, call_next):
        raise HTTPException(401)

    app.add_middleware(CORSMiddleware, allow_origins=[ORIGIN])
    client = serve(app)
    app.middleware_stack = app.build_middleware_stack()
    response = client.get("/", headers={"Origin": ORIGIN})
    assert refusal(response)[0] == 401
    assert response.headers["access-control-allow-origin"] == ORIGIN


def test_a_preflight_is_the_middlewares_and_is_not_counted(wrapped):
    response = wrapped.options("/long", headers={"Access-Control-Request-Method": "POST"})
    assert (response.status_code, response.text) == (200, "OK")
    assert "x-request-id" in response.headers
    assert "x-ratelimit-limit" not in response.headers


def test_gzip_wraps_the_envelope_and_its_tag_still_matches(wrapped):
    response = wrapped.get("/long")
    assert (response.headers["content-encoding"], response.json()["data"]) == ("gzip", "a" * 5000)
    assert response.headers["vary"] == "Accept, Accept-Encoding, Authorization, Origin"
    assert wrapped.head("/long").headers["content-length"] == response.headers["content-length"]
    again = wrapped.get("/long", headers={"If-None-Match": response.headers["etag"]})
    assert (again.status_code, again.headers["vary"]) == (304, response.headers["vary"])


def test_a_replay_is_compressed_only_for_a_client_that_asks(wrapped):
    headers = ANA | {"Idempotency-Key": "k"}
    first = wrapped.post("/long", headers=headers)
    retry = wrapped.post("/long", headers=headers | {"Accept-Encoding": "identity"})
    assert [r.headers.get("content-encoding") for r in (first, retry)] == ["gzip", None]
    assert (retry.headers["idempotent-replayed"], retry.content) == ("true", first.content)


@pytest.mark.parametrize("given_to", ["app", "server"])
@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
def test_everything_holds_under_a_root_path(surefoot, serve, given_to):
    surefoot.install(app := FastAPI(root_path="/api" if given_to == "app" else ""))
    app.get("/notes/{id}")(lambda id: id)
    app.post("/notes/{id}:pin")(lambda id: id)
    client = serve(app, root_path="/api" if given_to == "server" else "")
    assert client.get("/api/notes/1").json()["data"] == "1"
    assert client.put("/api/notes/1").headers["allow"] == "GET, HEAD, OPTIONS"
    assert client.get("/api/notes/1:pin").headers["allow"] == "POST, OPTIONS"
    assert "openapi" in client.get("/api/openapi.json").json()


def test_static_files_and_downloads_are_served_as_they_are(app, serve, tmp_path):
    (folder := tmp_path / "static").mkdir()
    (folder / "a.json").write_text('{"a":1}')
    app.mount("/static", StaticFiles(directory=folder))
    app.get("/download")(lambda: FileResponse(folder / "a.json"))
    app.get("/stream")(lambda: StreamingResponse(iter(['{"a":1}']), media_type="application/json"))
    client = serve(app)
    assert client.get("/stream").text == '{"a":1}'
    for path in ("/static/a.json", "/download"):
        whole, part = client.get(path), client.get(path, headers={"Range": "bytes=1-3"})
        assert (whole.text, part.status_code, part.text) == ('{"a":1}', 206, '"a"')
        assert client.head(path).headers["content-length"] == "7"
        assert client.get(path, headers={"If-None-Match": whole.headers["etag"]}).status_code == 304
        assert client.get(path, headers={"Range": "bytes=50-"}).status_code == 416
    assert refusal(client.get("/static/none")) == (404, "RESOURCE_NOT_FOUND")


def test_a_websocket_that_fails_authentication_is_refused_as_usual(app, client):
    @app.websocket("/socket")
    async def socket(socket: WebSocket):
        raise HTTPException(401)

    with pytest.raises(WebSocketDenialResponse) as denial, client.websocket_connect("/socket"):
        pass
    assert denial.value.status_code == 401


def test_a_mounted_fastapi_app_keeps_the_whole_contract(app, serve, caplog):
    inner = FastAPI()
    inner.get("/value")(lambda: 1)
    inner.delete("/value")(lambda: 1)
    inner.get("/crash")(lambda: 1 / 0)
    app.mount("/inner", inner)
    client = serve(app)
    response = client.get("/inner/value")
    assert response.json() == {"success": True, "data": 1, "meta": {}}
    for name in ("x-request-id", "x-ratelimit-limit", "etag", "vary", "cache-control"):
        assert len(response.headers.get_list(name)) == 1
    assert client.put("/inner/value").headers["allow"] == "GET, HEAD, DELETE, OPTIONS"
    assert refusal(client.get("/inner/none")) == (404, "RESOURCE_NOT_FOUND")
    assert refusal(client.get("/inner/crash")) == (500, "INTERNAL_ERROR")
    assert len([record for record in caplog.records if record.exc_info]) == 1


def test_any_other_mounted_app_keeps_its_bodies(app, serve):
    app.mount("/other", PlainTextResponse("mine", 404, {"Server": "other"}))
    response = serve(app).get("/other/x")
    assert (response.status_code, response.text) == (404, "mine")
    assert "server" not in response.headers
    assert {"x-request-id", "x-ratelimit-limit"} <= set(response.headers)


def test_a_configuration_error_in_the_apps_own_start_up_is_one_line(surefoot):
    @asynccontextmanager
    async def lifespan(_):
        raise ConfigurationError("SHOP_KEY is not set.")
        yield

    surefoot.install(app := FastAPI(lifespan=lifespan))
    sent = []

    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append(message)

    with pytest.raises(ConfigurationError):
        asyncio.run(app({"type": "lifespan", "state": {}}, receive, send))
    assert sent == [{"type": "lifespan.startup.failed", "message": "SHOP_KEY is not set."}]
