import logging
import re
from datetime import date
from http import HTTPStatus
from typing import Annotated, Literal
from uuid import UUID

import pytest
from fastapi import (
    BackgroundTasks,
    Cookie,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Query,
    Response,
)
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse
from pydantic import BaseModel, Field, field_validator
from sqlalchemy import create_engine, text

from surefoot import ApiError, ConfigurationError, ErrorCode, policy
from tests.support.server import PROJECT_ROOT
from tests.web.shop import ANA, AUTHENTICATED, PROBLEM, Note, Text, add, details, refusal, texts

SOLD_OUT = ErrorCode("SOLD_OUT", 409, "CONFLICT", "None are left.")
SECRET = "hunter2-4111"


def failing(app, error):
    @app.get("/fail")
    def fail():
        raise error


@pytest.mark.parametrize("value", [{"id": "é"}, [], [1], "text", 0, None, {"data": 1, "meta": 2}])
def test_a_handlers_plain_value_gets_the_envelope(app, client, value):
    app.get("/value")(lambda: value)
    response = client.get("/value")
    assert response.json() == {"success": True, "data": value, "meta": {}}
    assert int(response.headers["content-length"]) == len(response.content)


@pytest.mark.parametrize(
    "own",
    [
        Response(status_code=204),
        PlainTextResponse("plain"),
        PlainTextResponse("gone", 410),
        HTMLResponse("<p>"),
        RedirectResponse("/elsewhere"),
        JSONResponse({"a": 1}, headers={"Content-Disposition": "attachment"}),
        JSONResponse({"a": 1}, media_type="application/geo+json"),
    ],
)
def test_a_response_that_is_no_json_value_is_left_as_built(app, client, own):
    app.get("/own")(lambda: own)
    response = client.get("/own", follow_redirects=False)
    assert (response.status_code, response.content) == (own.status_code, own.body)


def test_the_openapi_and_docs_pages_have_no_envelope(client):
    assert client.get("/openapi.json").json()["openapi"].startswith("3.1")
    assert client.get("/docs").text.strip().lower().startswith("<!doctype html>")


def test_an_unknown_path_has_the_envelope(client):
    response = client.get(f"/{SECRET}")
    assert refusal(response) == (404, "RESOURCE_NOT_FOUND")
    assert SECRET not in response.text


@pytest.mark.parametrize(
    ("status", "code"),
    [
        *[(400, "VALIDATION_FAILED"), (401, "UNAUTHENTICATED"), (403, "FORBIDDEN")],
        *[(404, "RESOURCE_NOT_FOUND"), (409, "CONFLICT"), (410, "GONE")],
        *[(422, "UNPROCESSABLE_CONTENT"), (429, "RATE_LIMIT_EXCEEDED"), (499, "STATUS_499")],
        *[(500, "INTERNAL_ERROR"), (503, "DEPENDENCY_UNAVAILABLE")],
    ],
)
def test_a_bare_http_exception_takes_the_general_code(app, client, status, code):
    failing(app, HTTPException(status, "Because.", {"X-Own": "1"}))
    response = client.get("/fail")
    assert refusal(response) == (status, code)
    assert (response.json()["error"]["message"], response.headers["x-own"]) == ("Because.", "1")
    assert response.headers.get("retry-after") == ("1" if status in (429, 503) else None)


def test_a_structured_detail_is_kept(app, client):
    failing(app, HTTPException(409, {"message": "Taken.", "by": None}))
    error = client.get("/fail").json()["error"]
    assert (error["message"], error["details"]) == ("Taken.", {"by": None})


def test_an_error_response_without_a_body_gets_the_envelope(app, client):
    app.get("/empty")(lambda: Response(status_code=404, headers={"X-Own": "1"}))
    response = client.get("/empty")
    assert (refusal(response), response.headers["x-own"]) == ((404, "RESOURCE_NOT_FOUND"), "1")


def test_unauthenticated_keeps_its_challenge(app, client):
    app.get("/private", dependencies=AUTHENTICATED)(lambda: 1)
    response = client.get("/private")
    assert refusal(response) == (401, "UNAUTHENTICATED")
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(("wait", "header"), [(None, "1"), (0, "1"), (-5, "1"), (2.1, "3")])
def test_retry_after_is_whole_seconds_and_at_least_one(app, client, wait, header):
    failing(app, ApiError("DEPENDENCY_UNAVAILABLE", retry_after=wait))
    assert client.get("/fail").headers["retry-after"] == header


# Validation


class Batch(BaseModel):
    requests: list[Text]


def test_violations_name_nested_fields_and_the_first_is_repeated(app, client):
    @app.post("/batch")
    def create(batch: Batch, size: int = 1): ...

    requests = [{"text": "a"}] * 3 + [{"text": 1}] * 150
    found = details(client.post("/batch", json={"requests": requests}))
    assert (found["field"], found["code"]) == ("requests[3].text", "STRING_TYPE")
    assert len(found["violations"]) == 100
    assert details(client.post("/batch?size=x", json={"requests": []}))["violations"] == [
        {
            "in": "query",
            "field": "size",
            "code": "INT_PARSING",
            "message": "size: Input should be a valid integer, "
            "unable to parse string as an integer",
        }
    ]


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Everything(BaseModel):
    number: int
    day: date
    id: UUID
    choice: Literal["a"]
    short: str = Field(max_length=2, pattern="^a")
    pet: Cat | Dog = Field(discriminator="kind")
    quoted: str
    shouted: str
    parsed: str

    @field_validator("quoted", "shouted", "parsed")
    @classmethod
    def refuse(cls, value, info):
        if info.field_name == "parsed":
            int(value)
        raise ValueError(f"{value.upper() if info.field_name == 'shouted' else value} is wrong")


def test_no_violation_or_log_line_echoes_a_submitted_value(app, client, caplog):
    @app.post("/all/{path}")
    def create(
        body: Everything,
        path: UUID,
        query: Annotated[float, Query()],
        header: Annotated[date, Header()],
        cookie: Annotated[int, Cookie()],
    ): ...

    caplog.set_level(logging.DEBUG, "surefoot")
    body = dict.fromkeys(Everything.model_fields, SECRET) | {"pet": {"kind": SECRET}}
    headers = {"header": SECRET, "cookie": f"cookie={SECRET}"}
    response = client.post(f"/all/{SECRET}?query={SECRET}", json=body, headers=headers)
    assert len(details(response)["violations"]) == 13
    logged = "".join(r.getMessage() for r in caplog.records if r.name == "surefoot")
    assert "VALIDATION_FAILED" in logged
    assert "hunter" not in (response.text + logged).lower()


# Unhandled exceptions


def test_an_unhandled_exception_is_hidden_logged_once_and_raised_on(app, serve, caplog):
    failing(app, RuntimeError(SECRET))
    tracked = []

    async def tracker(scope, receive, send):
        try:
            await app(scope, receive, send)
        except Exception as error:
            tracked.append(error)
            raise

    client = serve(tracker)
    for request_id in ("first", "second"):
        response = client.get("/fail", headers={"X-Request-Id": request_id})
        assert refusal(response) == (500, "INTERNAL_ERROR")
        assert not re.search(f"{SECRET}|Traceback|RuntimeError", response.text)
    assert [str(error) for error in tracked] == [SECRET] * 2
    assert [r.x_request_id for r in caplog.records if r.exc_info] == ["first", "second"]


def test_an_exception_in_the_apps_middleware_has_the_envelope(app, serve, caplog):
    @app.middleware("http")
    async def broken(request, call_next):
        raise RuntimeError(SECRET)

    response = serve(app).get("/")
    assert refusal(response) == (500, "INTERNAL_ERROR")
    [record] = [record for record in caplog.records if record.exc_info]
    assert response.headers["x-request-id"] in record.getMessage()


@pytest.mark.parametrize(
    "error",
    [HTTPException(403, headers={"X-Why": "a"}), ApiError("FORBIDDEN", headers={"X-Why": "a"})],
)
def test_the_apps_middleware_may_refuse_a_request(app, serve, caplog, error):
    @app.middleware("http")
    async def refuse(request, call_next):
        raise error

    response = serve(app, raise_server_exceptions=True).get("/")
    assert refusal(response) == (403, "FORBIDDEN")
    assert response.headers["x-why"] == "a"
    assert not [record for record in caplog.records if record.exc_info]


def test_a_response_that_breaks_its_model_reveals_nothing(app, client):
    app.get("/broken", response_model=int)(lambda: SECRET)
    response = client.get("/broken")
    assert refusal(response) == (500, "INTERNAL_ERROR")
    assert SECRET not in response.text


# The app's own exception handlers


def test_the_apps_exception_handlers_decide_status_headers_and_content(app, serve):
    seen = []
    failing(app, LookupError())
    app.get("/crash")(lambda: 1 / 0)
    app.post("/text")(lambda number: number)

    @app.exception_handler(LookupError)
    def missing(request, error):
        return JSONResponse({"detail": "No such thing.", "hint": 1}, 404, {"X-Own": "1"})

    app.add_exception_handler(RequestValidationError, lambda *_: JSONResponse({"a": 1}, 422))
    app.add_exception_handler(HTTPException, lambda *_: JSONResponse("Mine.", 403))
    app.add_exception_handler(Exception, lambda _, error: seen.append(error) or Response(None, 500))
    app.get("/private", dependencies=AUTHENTICATED)(lambda: 1)
    client = serve(app)

    response = client.get("/fail")
    error = response.json()["error"]
    assert (refusal(response), response.headers["x-own"]) == ((404, "RESOURCE_NOT_FOUND"), "1")
    assert (error["message"], error["details"]) == ("No such thing.", {"hint": 1})
    assert refusal(client.post("/text")) == (422, "UNPROCESSABLE_CONTENT")
    assert refusal(client.get("/private")) == (403, "FORBIDDEN")
    assert refusal(client.get("/crash")) == (500, "INTERNAL_ERROR")
    assert [type(error) for error in seen] == [ZeroDivisionError]


def test_an_exception_handler_may_raise_a_code(app, serve):
    failing(app, LookupError())

    @app.exception_handler(LookupError)
    async def missing(request, error):
        raise ApiError("RESOURCE_NOT_FOUND")

    assert refusal(serve(app).get("/fail")) == (404, "RESOURCE_NOT_FOUND")


# The registry


def test_the_code_of_every_error_status_is_registered_and_documented(make_surefoot, serve):
    make_surefoot().install(app := FastAPI())

    @app.get("/by-status/{status}")
    def by_status(status: int):
        raise HTTPException(status)

    @app.get("/by-code/{code}")
    def by_code(code: str):
        raise ApiError(code)

    client, page = serve(app), (PROJECT_ROOT / "docs" / "reference" / "codes.md").read_text()
    for status in [int(each) for each in HTTPStatus if each >= 400]:
        _, code = refusal(client.get(f"/by-status/{status}"))
        assert refusal(client.get(f"/by-code/{code}")) == (status, code)
        assert f"`{code}`" in page


def test_an_app_may_describe_a_general_code_itself(make_surefoot, serve):
    code = ErrorCode("PAYMENT_REQUIRED", 402, "BILLING", "Top up first.")
    make_surefoot(errors=[code]).install(app := FastAPI())
    failing(app, ApiError("PAYMENT_REQUIRED"))
    error = serve(app).get("/fail").json()["error"]
    assert (error["category"], error["message"]) == ("BILLING", "Top up first.")


def test_an_app_adds_codes_with_their_own_level_and_runbook(make_surefoot, serve, caplog):
    code = ErrorCode("BANK_BUSY", 503, "DEPENDENCY", "Later.", True, logging.ERROR, "wiki/bank")
    make_surefoot(errors=[code]).install(app := FastAPI())
    failing(app, ApiError("BANK_BUSY", details={"day": date(2030, 1, 2)}, retry_after=30))
    response = serve(app).get("/fail")
    assert (response.status_code, response.headers["retry-after"]) == (503, "30")
    assert response.json()["error"] == {
        "code": "BANK_BUSY",
        "category": "DEPENDENCY",
        "retryable": True,
        "message": "Later.",
        "details": {"day": "2030-01-02"},
    }
    [record] = [record for record in caplog.records if "BANK_BUSY" in record.getMessage()]
    assert record.levelno == logging.ERROR
    assert "wiki/bank" in record.getMessage()


@pytest.mark.parametrize(
    ("codes", "complaint"),
    [
        ([ErrorCode("CONFLICT", 400, "X", "")], "CONFLICT is registered twice"),
        ([SOLD_OUT, ErrorCode("SOLD_OUT", 410, "X", "")], "SOLD_OUT is registered twice"),
        ([ErrorCode("GONE", 404, "X", "")], "general code of status 410"),
        ([ErrorCode("GONE", 410, "X", "")] * 2, "GONE is registered twice"),
        ([ErrorCode("sold out", 409, "X", "")], "LIKE_THIS"),
        ([ErrorCode("FINE", 200, "X", "")], "400 to 599"),
    ],
)
def test_a_clash_or_a_bad_entry_stops_start_up(make_surefoot, serve, codes, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        make_surefoot(errors=codes).install(app := FastAPI())
        serve(app)


def test_a_code_that_is_not_registered_is_a_500_that_says_so_in_the_log(app, client, caplog):
    failing(app, ApiError("SOLD_OUT"))
    assert refusal(client.get("/fail")) == (500, "INTERNAL_ERROR")
    assert "SOLD_OUT is not registered" in caplog.text
    assert "did you mean" not in caplog.text


def test_the_log_names_a_registered_code_that_is_like_the_unknown_one(app, client, caplog):
    failing(app, ApiError("NOT_FOUND"))
    assert refusal(client.get("/fail")) == (500, "INTERNAL_ERROR")
    assert "did you mean RESOURCE_NOT_FOUND?" in caplog.text


def test_a_code_of_operations_never_answers_a_request(app, client):
    failing(app, ApiError("BATCH_PARTIAL_FAILURE"))
    assert refusal(client.get("/fail")) == (500, "INTERNAL_ERROR")


def test_a_registered_codes_status_cannot_drift(app, client):
    failing(app, ApiError(ErrorCode("FORBIDDEN", 404, "NOT_FOUND", "Hidden.")))
    assert refusal(client.get("/fail")) == (403, "FORBIDDEN")


def test_a_route_that_declares_an_unknown_code_stops_start_up(app, serve):
    app.get("/x", dependencies=[policy(errors="SOLD_OUT")])(lambda: 1)
    with pytest.raises(ConfigurationError, match="GET /x declares the error SOLD_OUT"):
        serve(app)


# RFC 9457


@pytest.mark.parametrize(
    ("accept", "as_problem"),
    [
        (PROBLEM, True),
        (f"application/json;q=0.5, {PROBLEM.upper()}", True),
        (f"application/json, {PROBLEM}", True),
        (f"application/json, {PROBLEM};q=0.5", False),
        (f"*/*, {PROBLEM};q=0", False),
        ("*/*", False),
    ],
)
def test_a_client_that_prefers_problem_json_gets_the_same_error(app, client, accept, as_problem):
    @app.get("/number")
    def read(n: int) -> int:
        return n

    headers = {"Accept": accept, "X-Request-Id": "r1"}
    assert client.get("/number?n=1", headers=headers).json()["data"] == 1
    error, response = client.get("/number").json()["error"], client.get("/number", headers=headers)
    if not as_problem:
        assert response.json()["error"] == error
        return
    assert (response.status_code, response.headers["content-type"]) == (400, PROBLEM)
    assert response.json() == {
        "type": "about:blank",
        "title": "Bad Request",
        "status": 400,
        "detail": error.pop("message"),
        **error,
        "requestId": "r1",
    }


# Request ids


@pytest.mark.parametrize("offered", ["a", "A-z_0.9", "x" * 128])
def test_a_clients_request_id_is_kept(client, offered):
    assert client.get("/", headers={"X-Request-Id": offered}).headers["x-request-id"] == offered


@pytest.mark.parametrize("offered", [b"", b"a b", b"x" * 129, b"a\n", b"\xe9", b"%s"])
def test_an_unfit_request_id_is_replaced(client, offered):
    ids = {client.get("/", headers={"X-Request-Id": offered}).headers["x-request-id"] for _ in "ab"}
    assert len(ids) == 2
    assert all(re.fullmatch(r"[A-Za-z0-9._-]{16,128}", each) for each in ids)


def test_every_log_record_has_the_request_id_and_no_success_body_does(app, client, caplog):
    log = logging.getLogger("shop")

    async def dependency():
        log.warning("on the loop", extra={"request_id": "the app's own"})

    @app.get("/log", dependencies=[Depends(dependency)])
    def handler(tasks: BackgroundTasks):
        log.warning("in a thread")
        tasks.add_task(log.warning, "afterwards")

    response = client.get("/log", headers={"X-Request-Id": "r-7"})
    log.warning("outside")
    assert [r.x_request_id for r in caplog.records if r.name == "shop"] == ["r-7"] * 3 + ["-"]
    assert "r-7" not in response.text


# Databases


@pytest.fixture
def database(make_surefoot, database_url, serve):
    surefoot, app = make_surefoot(database_url), FastAPI()
    surefoot.install(app)
    add(surefoot, Note(id=1, text=SECRET))

    @app.post("/sql", dependencies=AUTHENTICATED)
    async def run(sql: Text, session: Annotated[object, Depends(surefoot.session)]):
        await session.execute(text(sql.text))
        await session.commit()

    client = serve(app)
    return surefoot, lambda sql: client.post("/sql", json={"text": sql}, headers=ANA)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (f"(2, '{SECRET}', null)", (409, "CONFLICT")),
        ("(1, 'other', null)", (409, "CONFLICT")),
        ("(2, 'other', 99)", (409, "CONFLICT")),
        ("(2, null, null)", (500, "INTERNAL_ERROR")),
    ],
)
def test_a_violated_constraint_shows_no_sql_and_no_value(database, values, expected):
    surefoot, run = database
    response = run(f"insert into notes (id, text, parent) values {values}")
    assert refusal(response) == expected
    assert not re.search(f"{SECRET}|insert|notes", response.text, re.IGNORECASE)
    assert texts(surefoot) == [SECRET]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize(
    "sql",
    [
        "do $$ begin raise deadlock_detected; end $$",
        "do $$ begin raise serialization_failure; end $$",
        "do $$ begin raise lock_not_available; end $$",
        "select pg_terminate_backend(pg_backend_pid())",
    ],
)
def test_a_passing_database_failure_is_503_and_the_next_request_is_served(database, sql):
    _, run = database
    response = run(sql)
    assert refusal(response) == (503, "DEPENDENCY_UNAVAILABLE")
    assert response.json()["error"]["retryable"] is True
    assert int(response.headers["retry-after"]) >= 1
    assert run("select 1").status_code == 200


@pytest.mark.parametrize("fault", ["unreachable", "pool exhausted"])
def test_an_engine_that_gives_no_connection_is_503(app, client, sqlite_url, tmp_path, fault):
    url = f"postgresql+psycopg:///none?host={tmp_path}" if fault == "unreachable" else sqlite_url
    engine = create_engine(url, pool_size=1, max_overflow=0, pool_timeout=0.01)

    @app.get("/twice")
    def connect_twice():
        with engine.connect(), engine.connect():
            pass

    assert refusal(client.get("/twice")) == (503, "DEPENDENCY_UNAVAILABLE")
    engine.dispose()


class Card(BaseModel):
    type: Literal["card"]
    card: dict[int, int]


class Bank(BaseModel):
    type: Literal["bank"]
    iban: str


class Payment(BaseModel):
    methods: list[Annotated[Card | Bank, Field(discriminator="type")]] = []
    amount: int | list[int] = 0


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"amount": "much"}, "amount"),
        ({"methods": [{"type": "bank", "iban": 1}]}, "methods[0].iban"),
        ({"methods": [{"type": "bank"}]}, "methods[0].iban"),
        ({"methods": [{"type": "card"}]}, "methods[0].card"),
        ({"methods": [{"type": "card", "card": {"1": "x"}}]}, "methods[0].card.1"),
        ({"methods": [{"type": "card", "card": {"x": 1}}]}, "methods[0].card.x"),
    ],
)
def test_a_field_is_named_by_its_place_in_the_body_and_not_by_its_union(app, client, body, field):
    @app.post("/payments")
    def pay(payment: Payment): ...

    violations = details(client.post("/payments", json=body))["violations"]
    assert {violation["field"] for violation in violations} == {field}
