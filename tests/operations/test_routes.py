"""The status, cancel and download routes: who may use them, and where they are."""

import os
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyHeader
from openapi_spec_validator import validate
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, Caller, OperationContext, Surefoot
from tests.operations.conftest import Client, bearing, own_rows
from tests.operations.shop import authenticate

UNKNOWN = "/v1/operations/01ARZ3NDEKTSV4RRFFQ69G5FAV"


async def staff(key: Annotated[str, Depends(APIKeyHeader(name="X-Staff"))]) -> Caller:
    if key == "wrong":
        raise HTTPException(401)
    return Caller(key)


def add_start(app, surefoot, path="/v1/reports", way=None):
    def report(context: OperationContext) -> str:
        file = context.file("report.txt", "text/plain")
        file.write("héllo")
        return file.url

    operation = surefoot.operation(path.replace("/", "."))(report)

    @app.post(path, dependencies=[Depends(way)] if way else [])
    async def start(session: Annotated[AsyncSession, Depends(surefoot.session)]) -> Accepted:
        return await operation.start(session)


def make_app(database, ways=(), **options):
    app, surefoot = FastAPI(), Surefoot(database, authenticate=ways, **options)
    surefoot.install(app)
    return app, surefoot


def test_another_callers_operation_is_not_found(shop):
    url = shop.client.start("async", gate="go")
    for stranger in ("bob", "other-tenant/ana"):
        for response in (
            shop.client.get(url, headers=bearing(stranger)),
            shop.client.post(f"{url}:cancel", headers=bearing(stranger)),
        ):
            assert response.status_code == 404
            assert response.json()["error"] == shop.client.get(UNKNOWN).json()["error"]
    assert shop.client.get(url, headers={"Authorization": ""}).status_code == 401
    shop.open("go")
    assert shop.client.outcome(url)["status"] == "SUCCEEDED"


def test_an_id_may_be_in_lower_case_and_a_malformed_one_is_refused(shop):
    url = shop.client.start("async")
    assert shop.client.outcome(url) == shop.client.look(url.lower())
    assert shop.client.get("/v1/operations/a%00b").status_code == 400
    assert shop.client.get(f"{url}:cancel").status_code == 405


@pytest.mark.parametrize("own_handler", [False, True])
def test_each_way_to_authenticate_reaches_its_own_operations_only(sqlite_url, own_handler):
    app, surefoot = make_app(sqlite_url, [authenticate, staff])
    add_start(app, surefoot, "/v1/reports", authenticate)
    add_start(app, surefoot, "/v1/audits", staff)
    if own_handler:
        app.add_exception_handler(401, lambda *_: JSONResponse({"detail": "Who?"}, 401))
    as_customer, as_staff = bearing("ana"), {"X-Staff": "ana"}
    with Client(app) as client:
        client.headers = as_customer | as_staff
        urls = [client.post(path).headers["Location"] for path in ("/v1/reports", "/v1/audits")]
        files = [client.outcome(url)["result"] for url in urls]
        client.headers = {}

        def statuses(headers):
            return [
                {
                    client.get(url, headers=headers).status_code,
                    client.post(f"{url}:cancel", headers=headers).status_code,
                    client.get(file, headers=headers).status_code,
                }
                for url, file in zip(urls, files, strict=True)
            ]

        assert statuses(as_customer) == [{200}, {404}]
        assert statuses(as_staff) == [{404}, {200}]
        assert statuses({}) == statuses({"X-Staff": "wrong"}) == [{401}, {401}]
        assert client.delete(urls[0]).status_code == 405
    security = app.openapi()["paths"]["/v1/operations/{id}"]["get"]["security"]
    assert security == [{"HTTPBearer": []}, {"APIKeyHeader": []}]


def test_a_second_way_to_authenticate_is_no_way_round_the_rate_limit(sqlite_url):
    app, surefoot = make_app(sqlite_url, [authenticate, staff], rate_limit="2/day")
    add_start(app, surefoot, way=staff)
    with Client(app) as client:
        for headers in ({"X-Staff": "ana"}, bearing("ana") | {"X-Staff": "bob"}):
            client.headers = headers
            assert [client.get(UNKNOWN).status_code for _ in range(3)] == [404, 404, 429]
        client.headers = {"X-Staff": "wrong"}
        assert [client.get(UNKNOWN).status_code for _ in range(3)] == [401, 401, 429]
        assert client.get(UNKNOWN, headers={"X-Staff": "guessed"}).status_code == 429


def test_only_a_service_without_authentication_starts_one_anonymously(sqlite_url):
    app, surefoot = make_app(sqlite_url, authenticate)
    add_start(app, surefoot)
    with Client(app) as client:
        assert client.post("/v1/reports").status_code == 401
    app, surefoot = make_app(sqlite_url)
    add_start(app, surefoot)
    with Client(app) as client:
        url = client.post("/v1/reports").headers["Location"]
        assert client.outcome(url)["status"] == "SUCCEEDED"


def test_an_app_has_the_routes_only_once_it_has_an_operation(sqlite_url):
    app, surefoot = make_app(sqlite_url, authenticate)
    app.get("/{anything:path}", include_in_schema=False)(lambda anything: "the app's own")
    assert app.openapi()["paths"] == {}
    with Client(app) as client:
        assert client.look(UNKNOWN) == "the app's own"
        add_start(app, surefoot, way=authenticate)
        url = client.post("/v1/reports").headers["Location"]
        assert client.outcome(url)["status"] == "SUCCEEDED"
    app.openapi_schema = None
    validate(app.openapi())
    paths = app.openapi()["paths"]
    assert {"/v1/operations/{id}", "/v1/operations/{id}:cancel"} < paths.keys()
    responses = paths["/v1/reports"]["post"]["responses"]
    assert "200" not in responses
    assert {"Location", "Retry-After"} <= responses["202"]["headers"].keys()


def test_urls_hold_behind_a_prefix_and_from_a_mounted_app(sqlite_url):
    app, surefoot = make_app(sqlite_url, authenticate)
    app.mount("/back", office := FastAPI())
    add_start(office, surefoot, way=authenticate)
    with Client(app, root_path="/api") as client:
        url = client.post("/api/back/v1/reports").headers["Location"]
        assert url.startswith("/api/v1/operations/")
        outcome = client.outcome(url)
        assert outcome["statusUrl"] == url
        assert client.get(outcome["result"]).text == "héllo"


def test_without_the_envelope_the_bodies_are_bare(sqlite_url):
    app, surefoot = make_app(sqlite_url, authenticate, envelope=False)
    add_start(app, surefoot, way=authenticate)
    with Client(app) as client:
        accepted = client.post("/v1/reports")
        assert accepted.status_code == 202
        assert "status" in client.get(accepted.json()["statusUrl"]).json()
        assert client.get(UNKNOWN).json()["code"] == "RESOURCE_NOT_FOUND"


def test_files_commit_with_the_result_and_download_whole(shop):
    noise = os.urandom(700_000)

    @shop.surefoot.operation("files")
    async def make_files(fails: bool, context: OperationContext) -> list[str]:
        files = [context.file(name) for name in ("a.bin", "b.bin", "empty")]
        for _ in range(2):
            files[0].write(noise)
            files[1].write(noise[::-1])
        assert not fails
        return [file.url for file in files]

    with shop.surefoot.open_sync_session() as session:
        failed = make_files.start_sync(session, True, caller=Caller("ana")).status_url
        assert shop.client.outcome(failed)["status"] == "FAILED"
        assert shop.client.get(f"{failed}/files/a.bin").status_code == 404
        assert own_rows(shop, "operation_parts") == []
        url = make_files.start_sync(session, False, caller=Caller("ana")).status_url
    urls = shop.client.outcome(url)["result"]
    assert [shop.client.get(url).content for url in urls] == [noise * 2, noise[::-1] * 2, b""]
    for accept, status in [("application/octet-stream", 200), ("image/png", 406)]:
        assert shop.client.get(urls[0], headers={"Accept": accept}).status_code == status
    head = shop.client.head(urls[0])
    assert (head.headers["Content-Length"], head.content) == ("1400000", b"")
    assert head.headers["Content-Disposition"] == 'attachment; filename="a.bin"'
    assert shop.client.get(urls[0], headers=bearing("bob")).status_code == 404
    assert shop.client.get(f"{url}/files/other").status_code == 404
