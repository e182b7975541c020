"""The test kit catches a response that the document does not describe."""

import pytest
from fastapi import FastAPI, HTTPException, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from fastapi.testclient import TestClient

from surefoot import ConfigurationError
from surefoot.testing import assert_responses_documented
from tests.openapi.support import SIGNED_IN, TOKEN, Order, make_app


@pytest.mark.parametrize("options", [{}, {"envelope": False}], ids=str)
@pytest.mark.parametrize("is_mounted", [False, True])
@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda: JSONResponse({"name": 7}), "200: at $"),
        (lambda: JSONResponse({}), "'name' is a required property"),
        (lambda: JSONResponse({"name": "tea", "cost": 3}), "'cost' was unexpected"),
        (lambda: JSONResponse({"name": "tea"}, 201), "201: the status is not declared"),
        (lambda: PlainTextResponse("tea"), "text/plain is not declared"),
    ],
)
def test_an_undeclared_answer_is_caught(sqlite_url, options, is_mounted, answer, complaint):
    app, _ = make_app(sqlite_url, **options)
    app.add_middleware(GZipMiddleware, minimum_size=1)
    app.mount("/v2", inner := FastAPI())
    path = "/v2/basket" if is_mounted else "/v1/basket"
    owner = inner if is_mounted else app
    owner.get(path.removeprefix("/v2"), response_model=Order)(answer)
    with TestClient(app) as client:
        with pytest.raises(AssertionError) as caught, assert_responses_documented(app):
            answered = [client.get(path) for _ in range(2)]
        assert client.get(path).content == answered[0].content
    (line,) = str(caught.value).splitlines()[1:]
    assert f"GET {path} " in line and complaint in line


def test_whatever_is_declared_passes(sqlite_url):
    app, _ = make_app(sqlite_url)

    @app.post("/v1/orders", status_code=201, dependencies=[SIGNED_IN])
    def create(order: Order) -> Order:
        if order.name == "teapot":
            raise HTTPException(418)
        return order

    app.get("/v1/basket", response_model=Order)(lambda: {"name": "tea", "filtered": True})
    app.delete("/v1/basket", status_code=204)(lambda: None)
    app.get("/v1/text", response_class=PlainTextResponse)(lambda: "tea")
    app.get("/v1/hidden", include_in_schema=False)(lambda: Response(status_code=202))

    @app.get("/v1/file")
    def download() -> StreamingResponse:
        return StreamingResponse(iter([b"a", b"b"]), media_type="text/csv")

    keyed, problem = {**TOKEN, "Idempotency-Key": "k"}, {"Accept": "application/problem+json"}
    with assert_responses_documented(app), TestClient(app) as client:
        tag = client.get("/v1/basket").headers["etag"]
        responses = [
            *(client.post("/v1/orders", headers=keyed, json={"name": n}) for n in "aab"),
            client.post("/v1/orders", headers=TOKEN, json={"name": "teapot"}),
            client.post("/v1/orders", headers=TOKEN | problem, json={}),
            client.post("/v1/orders", json={}),
            client.get("/v1/basket", headers={"If-None-Match": tag}),
            *(client.request(m, "/v1/basket") for m in ("HEAD", "OPTIONS", "DELETE", "PUT")),
            *map(client.get, ["/v1/text", "/v1/file", "/v1/hidden", "/docs", "/nowhere"]),
        ]
    assert [response.status_code for response in responses] == [
        *(201, 201, 422, 418, 400, 401, 304, 200, 200, 204, 405, 200, 200, 202, 200, 404)
    ]


def test_an_app_without_surefoot_is_refused():
    with pytest.raises(ConfigurationError, match="install"), assert_responses_documented(FastAPI()):
        pass
