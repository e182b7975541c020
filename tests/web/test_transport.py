import gzip
from typing import Annotated

import pytest
from fastapi import APIRouter, FastAPI, Form, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse

from surefoot import ApiError, ApiVersion, ConfigurationError, policy
from tests.web.shop import ANA, AUTHENTICATED, JSON, Text, needs_fastapis, refusal

VARY = "Accept, Accept-Encoding, Authorization"


@pytest.fixture
def ran(app):
    ran = []

    @app.post("/v1/notes")
    def create(note: Text):
        ran.append(note.text)

    @app.post("/v1/forms")
    def submit(text: Annotated[str, Form()], file: UploadFile | None = None):
        ran.append(text)

    app.get("/v1/notes/{id}")(lambda id: {"id": id})
    app.patch("/v1/notes/{id}")(lambda id: ran.append("patch"))
    app.delete("/v1/notes/{id}", status_code=204)(lambda id: ran.append("delete"))
    return ran


def test_the_version_header_is_a_hint_and_the_path_wins(app, client):
    for version in ("v1", "v2"):

        @app.get(f"/{version}/which")
        def which(hint: ApiVersion, request: Request):
            return [request.url.path, hint]

    assert client.get("/v1/which", headers={"X-Api-Version": "2"}).json()["data"] == [
        "/v1/which",
        "2",
    ]
    assert client.get("/v2/which").json()["data"] == ["/v2/which", None]


@pytest.mark.parametrize("start", ["/v1/notes/", "/v1/notes/1?q=", "/v1/notes/%C3%A9"])
def test_a_url_of_8192_bytes_is_served_and_one_more_is_414(client, ran, start):
    assert client.get(start.ljust(8192, "a")).status_code == 200
    assert refusal(client.get(start.ljust(8193, "a"))) == (414, "URI_TOO_LONG")


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("path", "limit"), [("/plain", 100), ("/more", 200), ("/less", 50)])
def test_the_body_limit_is_exact_and_a_route_may_change_it(
    make_surefoot, serve, path, limit, chunked
):
    make_surefoot(max_body_size=100).install(app := FastAPI())
    ran = []

    def create(note: Text):
        ran.append(note)

    app.post("/plain")(create)
    app.post("/more", dependencies=[policy(max_body_size=200)])(create)
    app.post("/less", dependencies=[policy(max_body_size=50)])(create)
    client = serve(app)

    def post(size):
        body = b'{"text":"a"}'.ljust(size)
        return client.post(path, content=iter([body]) if chunked else body, headers=JSON)

    assert post(limit).status_code == 200
    assert refusal(post(limit + 1)) == (413, "PAYLOAD_TOO_LARGE")
    assert len(ran) == 1


def test_the_limit_holds_for_forms_and_for_a_handler_that_swallows_it(make_surefoot, serve):
    make_surefoot(max_body_size=100).install(app := FastAPI())

    @app.post("/raw")
    async def raw(request: Request):
        try:
            return len(await request.body())
        except Exception:
            return 0

    @app.post("/form")
    def form(text: Annotated[str, Form()]): ...

    client, headers = serve(app), {"Content-Type": "application/x-www-form-urlencoded"}
    for path in ("/raw", "/form"):
        response = client.post(path, content=iter([b"text=" + b"a" * 200]), headers=headers)
        assert refusal(response) == (413, "PAYLOAD_TOO_LARGE")


def nested(depth):
    return b'{"text":"a","more":%b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


@pytest.mark.parametrize(
    "body",
    [
        *(b"{", b" ", b"{'text': 'a'}", b'{"text":"a"} x', b'{"text":"a","n":NaN}'),
        *(b'{"text":"\xe9"}', '{"text":"a"}'.encode("utf-16"), '{"text":"a"}'.encode("utf-32-le")),
        *(
            b'{"text":"\\ud800"}',
            b'{"text":"\xed\xa0\x80"}',
            b'{"text":"a","n":%b}' % (b"1" * 5000),
        ),
        *(nested(129), b"[[]," * 100_000),
    ],
    ids=lambda body: repr(body[:24]),
)
def test_an_unparseable_body_is_malformed(client, ran, body):
    response = client.post("/v1/notes", content=body, headers=JSON)
    assert (refusal(response), ran) == ((400, "MALFORMED_REQUEST"), [])


@pytest.mark.parametrize(
    "body", [nested(128), b'\xef\xbb\xbf{"text":"a"}', b'\r\n{"text":\t"a"}\r\n']
)
def test_json_as_editors_save_it_is_read(client, ran, body):
    assert client.post("/v1/notes", content=body, headers=JSON).status_code == 200
    assert ran == ["a"]


@pytest.mark.parametrize("parameters", ["", "; boundary=b"])
def test_a_broken_multipart_body_is_malformed(client, ran, parameters):
    headers = {"Content-Type": f"multipart/form-data{parameters}"}
    response = client.post("/v1/forms", content=b"not a part", headers=headers)
    assert (refusal(response), ran) == ((400, "MALFORMED_REQUEST"), [])


@pytest.mark.parametrize(
    "accept",
    [
        *(
            "",
            "*/*",
            "*",
            "application/*",
            "APPLICATION/JSON",
            "json",
            ",,",
            "application/json;q=x",
        ),
        *("text/html, *; q=.2, */*; q=.2", "application/json; charset=utf-8; version=2"),
        "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    ],
)
def test_wildcards_and_sloppy_accept_values_pass(client, ran, accept):
    assert client.get("/v1/notes/1", headers={"Accept": accept}).status_code == 200
    assert client.post("/v1/notes", json={"text": "a"}, headers={"Accept": accept}).is_success


@pytest.mark.parametrize("accept", ["text/html", "text/*", "application/json;q=0, */*", "*/*;q=0"])
def test_an_accept_that_excludes_json_is_406_before_any_write(client, ran, accept):
    headers = {"Accept": accept}
    assert refusal(client.get("/v1/notes/1", headers=headers)) == (406, "NOT_ACCEPTABLE")
    response = client.post("/v1/notes", json={"text": "a"}, headers=headers)
    assert (refusal(response), ran) == ((406, "NOT_ACCEPTABLE"), [])


def test_accept_is_judged_by_what_the_route_produces(app, client, ran):
    app.get("/declared", response_class=PlainTextResponse)(lambda: "a")
    app.get("/undeclared")(lambda: PlainTextResponse("a"))
    for path in ("/declared", "/undeclared"):
        assert client.get(path, headers={"Accept": "text/plain"}).text == "a"
        assert client.get(path, headers={"Accept": "application/json"}).status_code == 406
    assert client.delete("/v1/notes/1", headers={"Accept": "text/html"}).status_code == 204


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "Application/JSON"},
        {"Content-Type": 'application/json ; Charset="UTF-8"'},
        {"Content-Type": "application/json;"},
        {"Content-Type": "application/json; charset=us-ascii"},
        {"Content-Type": "application/vnd.api+json"},
        JSON | {"Content-Encoding": "Identity"},
    ],
)
def test_the_spelling_of_a_media_type_does_not_matter(client, ran, headers):
    assert client.post("/v1/notes", content='{"text":"a"}', headers=headers).status_code == 200
    assert ran == ["a"]


def test_the_letter_case_of_a_forms_media_type_does_not_matter(client, ran):
    part = b'--Bb\r\nContent-Disposition: form-data; name="text"\r\n\r\na\r\n--Bb--\r\n'
    for kind, body in [
        ("Application/X-WWW-Form-Urlencoded", b"text=a"),
        ("Application/X-WWW-Form-Urlencoded; charset=UTF-8", b"text=a"),
        ("Multipart/Form-Data; Boundary=Bb", part),
    ]:
        assert client.post("/v1/forms", content=body, headers={"Content-Type": kind}).is_success
    assert ran == ["a"] * 3


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/v1/notes", {}),
        ("/v1/notes", {"Content-Type": "text/plain"}),
        ("/v1/notes", {"Content-Type": "json"}),
        ("/v1/notes", {"Content-Type": "application/x-www-form-urlencoded"}),
        ("/v1/notes", {"Content-Type": "application/json; charset=utf-16"}),
        ("/v1/forms", JSON),
        ("/v1/forms", {"Content-Type": "multipart/form-data; boundary=b; charset=utf-7"}),
    ],
)
def test_a_media_type_that_the_route_does_not_take_is_415(client, ran, path, headers):
    response = client.post(path, content='{"text":"a"}', headers=headers)
    assert (refusal(response), ran) == ((415, "UNSUPPORTED_MEDIA_TYPE"), [])


def test_a_content_coding_is_415(client, ran):
    headers = JSON | {"Content-Encoding": "gzip"}
    response = client.post("/v1/notes", content=gzip.compress(b'{"text":"a"}'), headers=headers)
    assert (refusal(response), ran) == ((415, "UNSUPPORTED_MEDIA_TYPE"), [])
    assert response.headers["accept-encoding"] == "identity"


def test_allow_names_the_methods_of_every_handler_and_router(app, client, ran):
    router = APIRouter()
    router.put("/notes/{other}")(lambda other: 1)
    app.include_router(router, prefix="/v1")
    methods = ["GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS"]
    refused, options = client.post("/v1/notes/1"), client.options("/v1/notes/1")
    assert refusal(refused) == (405, "METHOD_NOT_ALLOWED")
    assert refused.headers["allow"] == options.headers["allow"] == ", ".join(methods)
    assert (options.status_code, options.json()["data"]) == (200, {"methods": methods})
    assert client.head("/v1/notes").headers["allow"] == "POST, OPTIONS"
    assert refusal(client.options("/nowhere")) == (404, "RESOURCE_NOT_FOUND")


def test_a_405_that_a_handler_raises_has_allow_too(app, client):
    @app.post("/closed")
    def closed():
        raise ApiError("METHOD_NOT_ALLOWED")

    app.get("/closed")(lambda: 1)
    assert client.post("/closed").headers["allow"] == "GET, HEAD, OPTIONS"


def test_a_custom_verb_is_never_taken_for_an_id(app, client, ran):
    app.post("/v1/notes/{id}:archive")(lambda id: id)
    assert client.post("/v1/notes/7:archive").json()["data"] == "7"
    for method in ("GET", "DELETE"):
        response = client.request(method, "/v1/notes/7:archive")
        assert (response.status_code, response.headers["allow"]) == (405, "POST, OPTIONS")
    assert ran == []
    assert client.get("/v1/notes/urn:isbn").json()["data"] == {"id": "urn:isbn"}


def test_a_custom_verb_that_an_earlier_route_hides_stops_start_up(app, serve, ran):
    app.get("/v1/notes/{id}:print")(lambda id: id)
    with pytest.raises(ConfigurationError, match=r"Add GET /v1/notes/{id}:print before GET"):
        serve(app)


def test_head_has_the_status_and_headers_of_get(client, ran):
    for path in ("/v1/notes/1", "/nowhere"):
        get, head = (
            client.request(m, path, headers={"X-Request-Id": "r"}) for m in ("GET", "HEAD")
        )
        assert (head.status_code, head.content) == (get.status_code, b"")
        for name in ("content-length", "content-type", "etag", "cache-control", "vary"):
            assert head.headers.get(name) == get.headers.get(name)


def test_method_overrides_do_nothing(client, ran):
    names = ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
    headers = dict.fromkeys(names, "DELETE")
    assert client.get("/v1/notes/1?_method=DELETE", headers=headers).status_code == 200
    assert (
        client.post("/v1/notes/1", data={"_method": "DELETE"}, headers=headers).status_code == 405
    )
    assert ran == []


def test_a_route_opts_into_private_caching_of_successes_only(app, client):
    @app.get("/cached", dependencies=[policy(cache="90s")])
    def cached(n: int):
        return n

    ok = client.get("/cached?n=1")
    again = client.get("/cached?n=1", headers={"If-None-Match": ok.headers["etag"]})
    assert ok.headers["cache-control"] == again.headers["cache-control"] == "private, max-age=90"
    assert (again.status_code, again.headers["vary"]) == (304, VARY)
    assert client.get("/cached").headers["cache-control"] == "no-store"


@pytest.mark.parametrize(
    ("own", "authenticated"),
    [
        ("public, max-age=5", "private, max-age=5"),
        ("max-age=5,PUBLIC, s-maxage=9", "private, max-age=5"),
        ("no-cache", "private, no-cache"),
        ("max-age=60", "private, max-age=60"),
        ('private="a, b", max-age=5', "private, max-age=5"),
        ("no-store", "no-store"),
    ],
)
def test_a_routes_own_cache_control_is_never_public_when_authenticated(
    app, client, own, authenticated
):
    def read(response: Response):
        response.headers["Cache-Control"] = own

    app.get("/open")(read)
    app.get("/private", dependencies=AUTHENTICATED)(read)
    assert client.get("/open").headers["cache-control"] == own
    assert client.get("/private", headers=ANA).headers["cache-control"] == authenticated


def test_middleware_cannot_make_an_authenticated_response_public_either(app, serve):
    @app.middleware("http")
    async def cache_everything(request, call_next):
        response = await call_next(request)
        response.headers["Cache-Control"] = "public, max-age=5"
        return response

    app.get("/private", dependencies=AUTHENTICATED)(lambda: 1)
    assert serve(app).get("/private", headers=ANA).headers["cache-control"] == "private, max-age=5"


@pytest.mark.parametrize(("own", "merged"), [("Cookie, accept", f"{VARY}, Cookie"), ("*", "*")])
def test_vary_is_merged_with_the_apps_own(app, client, own, merged):
    app.get("/vary")(lambda: Response(headers={"Vary": own}))
    assert client.get("/vary").headers.get_list("vary") == [merged]


def test_a_json_syntax_error_says_where_it_is(client, ran):
    response = client.post("/v1/notes", content='{\n  "text": a\n}', headers=JSON)
    assert response.json()["error"]["message"] == "The body is not valid JSON at line 2, column 11."


@needs_fastapis("max_body_size")
def test_an_app_a_router_or_a_route_may_set_the_body_limit(surefoot, serve):
    surefoot.install(app := FastAPI(max_body_size=20))
    router = APIRouter(max_body_size=40)

    @router.post("/router")
    @app.post("/route", max_body_size=40)
    @app.post("/app")
    def create(note: Text): ...

    app.include_router(router)
    client, note = serve(app), {"text": "a" * 20}
    assert refusal(client.post("/app", json=note)) == (413, "PAYLOAD_TOO_LARGE")
    for path in ("/router", "/route"):
        assert client.post(path, json=note).status_code == 200
        assert refusal(client.post(path, json={"text": "a" * 40})) == (413, "PAYLOAD_TOO_LARGE")
