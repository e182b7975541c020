"""The document says what the routes do: each claim is held against a real response."""

import copy
import json
import os
import re
import subprocess
import sys
from typing import Annotated, Any

import pytest
from fastapi import APIRouter, Depends, FastAPI, Form, Header, HTTPException, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from fastapi.security import APIKeyHeader
from fastapi.testclient import TestClient
from pydantic import BaseModel, create_model

from surefoot import (
    Accepted,
    ApiError,
    ApiVersion,
    Batch,
    Caller,
    Collection,
    ConfigurationError,
    ErrorCode,
    IfMatch,
    Page,
    Surefoot,
    patch_model,
    policy,
)
from tests.openapi.support import (
    SIGNED_IN,
    TOKEN,
    Order,
    assert_documented,
    authenticate,
    error_code,
    follow,
    make_app,
    parameter,
    parameters,
    valid_document,
)

PROBLEM = "application/problem+json"
ORDER = {"name": "tea"}
KEYED = {**TOKEN, "Idempotency-Key": "k"}
SOLD_OUT = ErrorCode("SOLD_OUT", 409, "CONFLICT", "None are left.")


@pytest.fixture
def shop(sqlite_url):
    app, _ = make_app(sqlite_url, errors=[SOLD_OUT], max_body_size=200)

    @app.post("/v1/orders", status_code=201, dependencies=[SIGNED_IN, policy(errors="SOLD_OUT")])
    def create(order: Order) -> Order:
        if order.name == "rare":
            raise ApiError("SOLD_OUT")
        if order.name == "bug":
            raise RuntimeError
        return order

    @app.get("/v1/orders/{id}")
    def read(id: int) -> Order:
        if id != 1:
            raise HTTPException(404)
        return Order(**ORDER)

    @app.patch("/v1/orders/{id}", dependencies=[SIGNED_IN, policy(if_match="required")])
    def change(id: int, patch: patch_model(Order), if_match: IfMatch) -> Order:
        """Rename an order."""
        if_match.check(Order(**ORDER))
        return Order(**ORDER)

    @app.delete("/v1/orders/{id}", status_code=204)
    def remove(id: int) -> None: ...

    with TestClient(app, raise_server_exceptions=False) as client:
        yield client


def success_schema(document, path, method="get"):
    response = document["paths"][path][method]["responses"]["200"]
    return response["content"]["application/json"]["schema"]


@pytest.mark.parametrize("accept", ["application/json", PROBLEM])
@pytest.mark.parametrize(
    ("status", "request_"),
    [
        (201, {}),
        (400, {"json": {}}),
        (400, {"content": "{", "headers": {**TOKEN, "Content-Type": "application/json"}}),
        (400, {"headers": {**TOKEN, "Idempotency-Key": ""}}),
        (401, {"headers": {}}),
        (409, {"json": {"name": "rare"}}),
        (412, {"headers": {**TOKEN, "If-Match": '"x"'}}),
        (413, {"json": {"name": "x" * 200}}),
        (414, {"params": {"x": "x" * 9000}}),
        (415, {"content": "x", "headers": {**TOKEN, "Content-Type": "text/plain"}}),
        (500, {"json": {"name": "bug"}}),
    ],
)
def test_every_answer_of_a_write_is_documented(shop, status, request_, accept):
    request_ = {"json": ORDER, "headers": TOKEN, **request_}
    request_["headers"] = {**request_["headers"], "Accept": accept}
    response = shop.post("/v1/orders", **request_)
    assert_documented(shop.app, "/v1/orders", response, status)
    assert (response.headers["content-type"] == PROBLEM) == (status >= 400 and accept == PROBLEM)


def test_replays_and_refused_keys_are_documented(shop):
    def create(name, key):
        return shop.post(
            "/v1/orders", json={"name": name}, headers=KEYED | {"Idempotency-Key": key}
        )

    create("tea", "a")
    replay = create("tea", "a")
    assert replay.headers["Idempotent-Replayed"] == "true"
    assert_documented(shop.app, "/v1/orders", replay, 201)
    assert_documented(shop.app, "/v1/orders", create("coffee", "a"), 422)
    create("bug", "b")
    stored = create("bug", "b")
    assert (error_code(stored), stored.headers["Idempotent-Replayed"]) == ("INTERNAL_ERROR", "true")
    assert_documented(shop.app, "/v1/orders", stored, 500)


def test_every_answer_about_one_resource_is_documented(shop):
    tag = shop.get("/v1/orders/1").headers["ETag"]
    merge_patch = {**TOKEN, "Content-Type": "application/merge-patch+json"}
    for status, response in [
        (200, shop.get("/v1/orders/1")),
        (304, shop.get("/v1/orders/1", headers={"If-None-Match": tag})),
        (400, shop.get("/v1/orders/one")),
        (404, shop.get("/v1/orders/2")),
        (406, shop.get("/v1/orders/1", headers={"Accept": "text/html"})),
        (200, shop.patch("/v1/orders/1", json={}, headers={**TOKEN, "If-Match": tag})),
        (412, shop.patch("/v1/orders/1", json={}, headers={**TOKEN, "If-Match": '"old"'})),
        (415, shop.patch("/v1/orders/1", content="{}", headers=merge_patch)),
        (428, shop.patch("/v1/orders/1", json={}, headers=TOKEN)),
        (204, shop.delete("/v1/orders/1")),
    ]:
        assert_documented(shop.app, "/v1/orders/{id}", response, status)


def test_a_refusal_by_the_limiter_is_documented_unless_the_route_is_exempt(sqlite_url):
    app, _ = make_app(sqlite_url, rate_limit="1/day")
    app.get("/v1/limited")(lambda: 1)
    app.get("/v1/free", dependencies=[policy(rate_limited=False)])(lambda: 1)
    with TestClient(app) as client:
        responses = [client.get("/v1/limited") for _ in range(3)]
    assert_documented(app, "/v1/limited", max(responses, key=lambda r: r.status_code), 429)
    free = app.openapi()["paths"]["/v1/free"]["get"]["responses"]
    assert "429" not in free
    assert "X-RateLimit-Limit" not in free["200"]["headers"]


def test_a_route_lists_no_error_that_it_cannot_give(shop):
    document = shop.get("/openapi.json").json()
    read = document["paths"]["/v1/orders/{id}"]["get"]
    assert list(read["x-error-codes"]) == ["400", "404", "406", "412", "414", "429", "500", "503"]
    assert "422" not in read["responses"]
    assert "ValidationError" not in json.dumps(document)


def test_an_error_that_was_never_declared_fits_the_default_response(shop):
    document = valid_document(shop.app)
    responses = document["paths"]["/v1/orders"]["post"]["responses"]
    default, conflict = (follow(document, responses[status]) for status in ("default", "409"))
    assert default["content"] == conflict["content"]


def test_declared_errors_add_up_from_router_to_route():
    app, _ = make_app(errors=[SOLD_OUT])
    router = APIRouter(dependencies=[policy(errors=[SOLD_OUT])])
    router.get("/v1/stock", dependencies=[policy(errors=["RESOURCE_NOT_FOUND"])])(lambda: 1)
    app.include_router(router)
    codes = valid_document(app)["paths"]["/v1/stock"]["get"]["x-error-codes"]
    assert (codes["409"], codes["404"]) == (["SOLD_OUT"], ["RESOURCE_NOT_FOUND"])


def test_a_declared_error_that_is_not_registered_is_refused_by_name():
    app, _ = make_app()
    app.get("/v1/stock", dependencies=[policy(errors="SOLD_OTU")])(lambda: 1)
    with pytest.raises(ConfigurationError, match=r"GET /v1/stock.*SOLD_OTU"):
        app.openapi()


def test_an_apps_own_error_response_keeps_its_words_and_gets_the_envelope(sqlite_url):
    class Gone(BaseModel):
        reason: str

    app, _ = make_app(sqlite_url)

    @app.get("/v1/old", responses={410: {"model": Gone, "description": "It was archived."}})
    def read():
        return JSONResponse({"reason": "archived"}, 410)

    with TestClient(app) as client:
        assert_documented(app, "/v1/old", client.get("/v1/old"), 410)
    document = app.openapi()
    assert "archived" in document["paths"]["/v1/old"]["get"]["responses"]["410"]["description"]
    assert "Gone" not in document["components"]["schemas"]


@pytest.mark.parametrize(
    ("model", "value", "name"),
    [
        (Order, ORDER, "OrderEnvelope"),
        (list[Order], [ORDER], "OrderListEnvelope"),
        (Order | None, None, "OrderOrNullEnvelope"),
        (int, 7, "IntegerEnvelope"),
        (dict[str, int], {"a": 1}, "ReadThingEnvelope"),
        (None, {"anything": [1]}, "AnyEnvelope"),
        (Batch[Order], {"requests": [ORDER]}, "OrderBatchEnvelope"),
        (create_model("Own", data=int, meta=int), {"data": 1, "meta": 2}, "OwnEnvelope"),
    ],
)
def test_an_envelope_is_named_for_its_data(sqlite_url, model, value, name):
    app, _ = make_app(sqlite_url)
    app.get("/v1/thing", response_model=model, name="read_thing")(lambda: value)
    with TestClient(app) as client:
        assert_documented(app, "/v1/thing", client.get("/v1/thing"), 200)
    assert success_schema(app.openapi(), "/v1/thing") == {"$ref": f"#/components/schemas/{name}"}


def test_a_page_brings_its_own_meta_and_headers(sqlite_url):
    app, _ = make_app(sqlite_url)
    orders = Collection(Order)

    @app.get("/v1/orders")
    def read(page: Annotated[Any, Depends(orders.by_page)]) -> Page[Order]:
        return page.page([Order(**ORDER)], total=1)

    with TestClient(app) as client:
        deep = client.get("/v1/orders?page=10001")
        assert "Deprecation" in deep.headers
        assert_documented(app, "/v1/orders", deep, 200)
        assert_documented(app, "/v1/orders", client.get("/v1/orders?size=101"), 400)
    envelope = app.openapi()["components"]["schemas"]["OrderPageEnvelope"]["properties"]
    assert envelope["data"]["type"] == "array"
    assert "page" in follow(app.openapi(), envelope["meta"])["required"]


def test_starting_an_operation_is_202_whatever_the_route_declares(sqlite_url):
    app, surefoot = make_app(sqlite_url)

    @surefoot.operation("orders.ship")
    def ship(order: Order) -> int:
        return 1

    @app.post("/v1/orders:ship", dependencies=[SIGNED_IN])
    async def always(order: Order, session: Annotated[Any, Depends(surefoot.session)]) -> Accepted:
        return await ship.start(session, order)

    @app.post("/v1/orders", status_code=201, dependencies=[SIGNED_IN])
    async def sometimes(
        order: Order, session: Annotated[Any, Depends(surefoot.session)]
    ) -> Order | Accepted:
        return await ship.start(session, order) if order.name == "slow" else order

    with TestClient(app, headers=TOKEN) as client:
        assert_documented(app, "/v1/orders", client.post("/v1/orders", json=ORDER), 201)
        assert_documented(app, "/v1/orders", client.post("/v1/orders", json={"name": "slow"}), 202)
        started = client.post("/v1/orders:ship", json=ORDER)
        assert_documented(app, "/v1/orders:ship", started, 202)
        assert_documented(app, "/v1/operations/{id}", client.get(started.headers["Location"]), 200)
    paths = app.openapi()["paths"]
    assert "200" not in paths["/v1/orders:ship"]["post"]["responses"]
    created = paths["/v1/orders"]["post"]["responses"]["201"]["content"]["application/json"]
    assert created["schema"]["$ref"].endswith("/OrderEnvelope")


def test_the_routes_of_operations_take_every_way_to_authenticate():
    def by_key(key: Annotated[str, Depends(APIKeyHeader(name="X-Key"))]):
        return Caller(key)

    app, surefoot = FastAPI(), Surefoot(authenticate=[authenticate, by_key])
    surefoot.install(app)

    @surefoot.operation("orders.ship")
    def ship(order: Order) -> None: ...

    document = valid_document(app)
    security = document["paths"]["/v1/operations/{id}"]["get"]["security"]
    assert security == [{"HTTPBearer": []}, {"APIKeyHeader": []}]
    assert document["components"]["securitySchemes"]["APIKeyHeader"]["name"] == "X-Key"


def test_an_apps_schema_keeps_a_name_that_the_library_wants_too(sqlite_url):
    app, _ = make_app(sqlite_url)
    app.get("/v1/puzzle", response_model=create_model("Problem", x=int))(lambda: {"x": 1})
    with TestClient(app) as client:
        assert_documented(app, "/v1/puzzle", client.get("/v1/puzzle"), 200)
        refused = client.get("/v1/puzzle", headers={"Accept": PROBLEM, "If-Match": '"x"'})
        assert_documented(app, "/v1/puzzle", refused, 412)
    assert list(app.openapi()["components"]["schemas"]["Problem"]["properties"]) == ["x"]


def test_what_a_handler_builds_itself_has_no_envelope(sqlite_url):
    app, _ = make_app(sqlite_url)

    @app.get("/v1/declared", response_class=PlainTextResponse)
    def declared():
        return "hello"

    @app.get("/v1/annotated")
    def annotated() -> PlainTextResponse:
        return PlainTextResponse("hello")

    @app.get("/v1/streamed", responses={200: {"content": {"text/csv": {}}}})
    def streamed() -> StreamingResponse:
        return StreamingResponse(iter(["a,b"]), media_type="text/csv")

    with TestClient(app) as client:
        for path, item in app.openapi()["paths"].items():
            assert_documented(app, path, client.get(path), 200)
            assert len(item["get"]["responses"]["200"]["content"]) == 1
            assert "304" not in item["get"]["responses"]


def test_examples_and_links_reach_into_the_envelope():
    app, _ = make_app()
    own = {
        "content": {"application/json": {"example": ORDER}},
        "links": {"self": {"operationId": "read", "parameters": {"q": "$response.body#/name"}}},
    }
    app.get("/v1/order", response_model=Order, responses={200: own}, operation_id="read")(lambda: 1)
    response = valid_document(app)["paths"]["/v1/order"]["get"]["responses"]["200"]
    example = response["content"]["application/json"]["example"]
    assert example == {"success": True, "data": ORDER, "meta": {}}
    assert response["links"]["self"]["parameters"] == {"q": "$response.body#/data/name"}


def test_each_keyed_route_publishes_the_key_and_its_expiry():
    app, _ = make_app(idempotency_ttl="90m")
    for name, options in [
        ("plain", {}),
        ("strict", {"key": "required", "ttl": "3d"}),
        ("ignoring", {"key": "ignored"}),
    ]:
        app.post(f"/v1/{name}", dependencies=[SIGNED_IN, policy(**options)])(lambda: 1)
    app.put("/v1/plain", dependencies=[SIGNED_IN])(lambda: 1)
    app.post("/v1/anonymous")(lambda: 1)
    document = valid_document(app)

    def key(name, method="post"):
        return parameter(document, document["paths"][f"/v1/{name}"][method], "Idempotency-Key")

    assert (key("plain")["required"], key("plain")["x-ttl-seconds"]) == (False, 5400)
    assert "expires after 90m" in key("plain")["description"]
    assert (key("strict")["required"], key("strict")["x-ttl-seconds"]) == (True, 72 * 3600)
    strict_codes = document["paths"]["/v1/strict"]["post"]["x-error-codes"]
    assert "IDEMPOTENCY_KEY_REQUIRED" in strict_codes["400"]
    assert key("ignoring") is key("plain", "put") is None
    assert "refuses any key" in key("anonymous")["description"]


def test_a_key_that_the_handler_reads_too_is_listed_once():
    app, _ = make_app()

    @app.post("/v1/orders", dependencies=[SIGNED_IN])
    def create(idempotency_key: Annotated[str, Header()], version: ApiVersion): ...

    document = valid_document(app)
    listed = parameters(document, document["paths"]["/v1/orders"]["post"])
    assert {each["name"]: each["required"] for each in listed} == {
        "Idempotency-Key": True,
        "X-Api-Version": False,
    }


def test_patch_says_that_it_is_not_merge_patch_and_needs_if_match(shop):
    document = shop.app.openapi()
    item = document["paths"]["/v1/orders/{id}"]
    assert item["patch"]["description"].startswith("Rename an order.")
    assert "not JSON Merge Patch" in item["patch"]["description"]
    assert "`null` clears it" in item["patch"]["description"]
    assert parameter(document, item["patch"], "If-Match")["required"]
    assert parameter(document, item["delete"], "If-Match") is None


def test_the_document_is_the_same_before_and_after_start_up_and_under_overrides(sqlite_url):
    def build():
        app, surefoot = make_app(sqlite_url)

        @app.post("/v1/orders", dependencies=[SIGNED_IN])
        def create(
            name: Annotated[str, Form()], session: Annotated[Any, Depends(surefoot.sync_session)]
        ): ...

        return app, surefoot

    before = json.dumps(build()[0].openapi())
    app, surefoot = build()
    app.dependency_overrides[surefoot.sync_session] = lambda: None
    with TestClient(app) as client:
        assert client.post("/v1/orders", data=ORDER, headers=TOKEN).status_code == 200
        assert [json.dumps(client.get("/openapi.json").json()) for _ in "ab"] == [before] * 2


def test_the_document_does_not_depend_on_the_hash_seed():
    script = """
import json
from tests.openapi.support import *
app, _ = make_app()
app.api_route("/v1/orders", methods=["GET", "POST", "PUT", "DELETE"])(lambda order: 1)
print(json.dumps(valid_document(app)))
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-W", "ignore", "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "123"
    }
    assert len(outputs) == 1


def test_a_route_that_is_added_later_is_described():
    app, _ = make_app()
    app.get("/v1/first")(lambda: 1)
    app.openapi()
    app.get("/v1/second", response_model=Order)(lambda: ORDER)
    if "/v1/second" not in app.openapi()["paths"]:
        # Older releases of FastAPI keep their first document until they are told to drop it.
        app.openapi_schema = None
    assert success_schema(valid_document(app), "/v1/second")["$ref"].endswith("/OrderEnvelope")


@pytest.mark.parametrize("moment", ["before install", "after install"])
@pytest.mark.parametrize("way", ["from scratch", "wrapping", "copying"])
def test_an_app_that_replaces_openapi_keeps_its_changes_and_gets_one_envelope(
    sqlite_url, moment, way
):
    app, surefoot = FastAPI(), Surefoot(sqlite_url)
    app.get("/v1/order", response_model=Order)(lambda: ORDER)
    if moment == "after install":
        surefoot.install(app)
    original = app.openapi

    def custom():
        if way != "from scratch":
            document = copy.deepcopy(original()) if way == "copying" else original()
        elif not (document := app.openapi_schema):
            document = app.openapi_schema = get_openapi(title="x", version="1", routes=app.routes)
        document["info"]["x-logo"] = "logo.png"
        return document

    app.openapi = custom
    if moment == "before install":
        surefoot.install(app)
    assert success_schema(app.openapi(), "/v1/order")["$ref"].endswith("/OrderEnvelope")
    with TestClient(app) as client:
        assert client.get("/openapi.json").json()["info"]["x-logo"] == "logo.png"
        assert_documented(app, "/v1/order", client.get("/v1/order"), 200)


def test_a_change_made_in_place_stays_and_other_apps_are_untouched():
    app, _ = make_app()
    app.get("/v1/thing")(lambda: 1)
    app.openapi()["info"]["x-logo"] = "logo.png"
    assert app.openapi()["info"]["x-logo"] == "logo.png"
    plain = FastAPI()
    plain.get("/thing")(lambda: 1)
    assert list(plain.openapi()["paths"]["/thing"]["get"]["responses"]) == ["200"]


def test_a_mounted_app_has_a_true_document_of_its_own(sqlite_url):
    app, _ = make_app(sqlite_url)
    app.mount("/v1", inner := FastAPI())
    inner.get("/order", response_model=Order)(lambda: ORDER)
    with TestClient(app) as client:
        assert_documented(inner, "/order", client.get("/v1/order"), 200)


def test_protection_only_keeps_the_apps_bodies_and_adds_problems(sqlite_url):
    def add_routes(app):
        @app.post("/orders", dependencies=[SIGNED_IN], responses={409: {"model": Order}})
        def create(order: Order) -> Batch[Order]:
            return Batch[Order](requests=[order])

        @app.patch("/orders", dependencies=[SIGNED_IN])
        def change(order: Order) -> Response: ...

        return app

    plain = add_routes(FastAPI()).openapi()
    app = add_routes(FastAPI())
    Surefoot(sqlite_url, authenticate=authenticate, envelope=False).install(app)
    document = valid_document(app)

    assert document["components"]["schemas"].items() >= plain["components"]["schemas"].items()
    for method, before in plain["paths"]["/orders"].items():
        after = document["paths"]["/orders"][method]
        assert after.get("description") == before.get("description")
        assert [each["name"] for each in after["parameters"]] == ["Idempotency-Key"]
        for status, response in before["responses"].items():
            assert after["responses"][status]["content"].items() >= response["content"].items()
    assert "Envelope" not in json.dumps(document)

    with TestClient(app) as client:
        for status, body, headers in [
            (200, ORDER, KEYED),
            (200, ORDER, KEYED),
            (422, {"name": "other"}, KEYED),
            (400, ORDER, KEYED | {"Idempotency-Key": ""}),
        ]:
            response = client.post("/orders", json=body, headers=headers)
            assert_documented(app, "/orders", response, status)
            assert (response.headers["content-type"] == PROBLEM) == (status >= 400)


@pytest.mark.parametrize(
    ("key", "is_valid"),
    [("abc", True), ('"abc"', True), ('"abc";v=1;w="x y"', True), ('"abc";', False), ('""', False)],
)
def test_the_pattern_of_a_key_admits_the_quoted_form_and_its_parameters(key, is_valid):
    app = FastAPI(dependencies=[Depends(ana := lambda: Caller("ana"))])
    app.post("/v1/pings")(lambda: None)
    Surefoot(authenticate=ana).install(app)
    (parameter,) = app.openapi()["paths"]["/v1/pings"]["post"]["parameters"]
    assert bool(re.search(parameter["schema"]["pattern"], key)) == is_valid
