"""What only a real server and a real socket can show."""

import re
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
import pytest
from websockets.sync.client import connect

from surefoot.core.errors import BUILT_IN
from tests.support.server import Server
from tests.web.served import HAS_SSE, ORIGIN
from tests.web.shop import ANA, JSON, refusal

MIB = 2**20


@contextmanager
def running(directory, runner):
    env = {"APP_DATABASE_URL": f"sqlite:///{directory / 'app.db'}"}
    with Server("tests.web.served:create_app", factory=True, runner=runner, env=env) as server:
        server.database = directory / "app.db"
        yield server


@pytest.fixture(scope="module")
def uvicorn(tmp_path_factory):
    with running(tmp_path_factory.mktemp("uvicorn"), "uvicorn") as server:
        yield server


@pytest.fixture(scope="module")
def granian(tmp_path_factory):
    with running(tmp_path_factory.mktemp("granian"), "granian") as server:
        yield server


@pytest.fixture
def runner():
    return "uvicorn"


@pytest.fixture
def server(request, runner):
    return request.getfixturevalue(runner)


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client


both_servers = pytest.mark.parametrize("runner", ["uvicorn", "granian"])


def keyed(http, path, key, text="a"):
    return http.post(path, json={"text": text}, headers=ANA | {"Idempotency-Key": key})


def second(send):
    send(0)
    return send(1)


def after_a_cancellation(http):
    # The server answers the first request itself, or closes its connection.
    with suppress(httpx.TransportError):
        keyed(http, "/v1/cancelled", "k")
    return keyed(http, "/v1/cancelled", "k")


def over_the_limit(http, path):
    # A third try is for the window that ends between the first two.
    return next(r for r in (http.get(path) for _ in range(3)) if r.status_code != 200)


def in_flight(http, _):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keyed, http, "/v1/slow", "slow")
        try:
            http.get("/v1/entered")
            return keyed(http, "/v1/slow", "slow")
        finally:
            http.post("/v1/release")


def while_locked(http, server):
    with closing(sqlite3.connect(server.database, timeout=30)) as other:
        other.execute("begin immediate")
        return http.post("/v1/locked")


def ended(http, path, cancel=False):
    url = http.post(path, headers=ANA).json()["data"]["statusUrl"]
    if cancel:
        http.post(f"{url}:cancel", headers=ANA)
    while "retry-after" in (response := http.get(url, headers=ANA)).headers:
        time.sleep(0.05)
    return response


# Written out, so that a change to the registry is a change here too.
PROVOCATIONS = {
    "VALIDATION_FAILED 400 VALIDATION": lambda h, _: h.get("/v1/number?n=x"),
    "MALFORMED_REQUEST 400 VALIDATION": lambda h, _: h.post(
        "/v1/length", content="{", headers=JSON
    ),
    "IDEMPOTENCY_KEY_INVALID 400 VALIDATION": lambda h, _: keyed(h, "/v1/notes", "k" * 256),
    "IDEMPOTENCY_KEY_REQUIRED 400 VALIDATION": lambda h, _: h.post("/v1/notes", headers=ANA),
    "IDEMPOTENCY_SCOPE_MISSING 400 VALIDATION": lambda h, _: keyed(h, "/v1/length", "k"),
    "UNAUTHENTICATED 401 AUTHENTICATION": lambda h, _: h.post("/v1/notes"),
    "FORBIDDEN 403 AUTHORIZATION": lambda h, _: h.get("/v1/forbidden"),
    "RESOURCE_NOT_FOUND 404 NOT_FOUND": lambda h, _: h.get("/v1/nowhere"),
    "METHOD_NOT_ALLOWED 405 VALIDATION": lambda h, _: h.post("/v1/number"),
    "NOT_ACCEPTABLE 406 VALIDATION": lambda h, _: h.get("/v1/number", headers={"Accept": "a/b"}),
    "CONFLICT 409 CONFLICT": lambda h, _: second(lambda n: keyed(h, "/v1/notes", f"{n}", "twin")),
    "IDEMPOTENT_IN_FLIGHT 409 CONFLICT": in_flight,
    "IDEMPOTENT_OUTCOME_UNKNOWN 409 CONFLICT": lambda h, _: after_a_cancellation(h),
    "IDEMPOTENT_RESULT_UNAVAILABLE 409 CONFLICT": (
        lambda h, _: second(lambda _: keyed(h, "/v1/stream", "k"))
    ),
    "PRECONDITION_FAILED 412 CONFLICT": lambda h, _: h.put("/v1/number", headers={"If-Match": "x"}),
    "PAYLOAD_TOO_LARGE 413 VALIDATION": (
        lambda h, _: h.post("/v1/upload", content=iter([bytes(10 * MIB), b"x"]))
    ),
    "URI_TOO_LONG 414 VALIDATION": lambda h, _: h.get("/v1/number?".ljust(8193, "a")),
    "UNSUPPORTED_MEDIA_TYPE 415 VALIDATION": lambda h, _: h.post("/v1/length", data={"text": "a"}),
    "IDEMPOTENT_REQUEST_MISMATCH 422 VALIDATION": (
        lambda h, _: second(lambda n: keyed(h, "/v1/notes", "reused", f"{n}"))
    ),
    "PRECONDITION_REQUIRED 428 VALIDATION": lambda h, _: h.put("/v1/number"),
    "RATE_LIMIT_EXCEEDED 429 RATE_LIMIT retryable": lambda h, _: over_the_limit(h, "/v1/scarce"),
    "QUOTA_EXCEEDED 429 RATE_LIMIT": lambda h, _: over_the_limit(h, "/v1/metered"),
    "INTERNAL_ERROR 500 INTERNAL": lambda h, _: h.get("/v1/crash", headers=ANA),
    "DEPENDENCY_UNAVAILABLE 503 DEPENDENCY retryable": while_locked,
    "OPERATION_CANCELLED None CONFLICT": lambda h, _: ended(h, "/v1/endless", cancel=True),
    "BATCH_PARTIAL_FAILURE None BATCH_PARTIAL_FAILURE": lambda h, _: ended(h, "/v1/picky"),
}


@pytest.mark.parametrize("entry", BUILT_IN.values(), ids=lambda entry: entry.code)
def test_every_code_of_the_registry_can_be_provoked(http, server, entry):
    facts = f"{entry.code} {entry.status} {entry.category}" + " retryable" * entry.retryable
    response = PROVOCATIONS[facts](http, server)
    if entry.status is None:
        assert response.status_code == 200
        error = response.json()["data"]["error"]
    else:
        assert refusal(response) == (entry.status, entry.code)
        error = response.json()["error"]
    assert error["code"] == entry.code
    assert (error["category"], error["retryable"]) == (entry.category, entry.retryable)
    says_when = entry.retryable or entry.status == 429
    assert (int(response.headers.get("retry-after", 0)) >= 1) == says_when


STATUSES = {
    200: lambda http: http.get("/v1/number"),
    201: lambda http: http.post("/v1/length", json={"text": "a"}),
    204: lambda http: http.delete("/v1/number"),
    304: lambda http: http.get("/v1/number", headers={"If-None-Match": "*"}),
    400: lambda http: http.get("/v1/number?n=x"),
    404: lambda http: http.get("/v1/nowhere"),
    429: lambda h: over_the_limit(h, "/v1/scarce"),
    500: lambda http: http.get("/v1/crash", headers=ANA),
}


@both_servers
@pytest.mark.parametrize("status", STATUSES)
def test_every_status_has_the_common_headers(http, runner, status):
    http.headers.update({"Origin": ORIGIN, "X-Request-Id": "r-1"})
    response = STATUSES[status](http)
    headers = response.headers
    assert response.status_code == status
    [date] = headers.get_list("date")
    assert abs(parsedate_to_datetime(date).timestamp() - time.time()) < 3600
    # granian names itself, and has no switch for that.
    assert headers.get_list("server") in ([], [runner] if runner == "granian" else [])
    assert "x-powered-by" not in headers
    assert headers.get_list("x-request-id") == ["r-1"]
    assert headers.get_list("cache-control") == ["no-store"]
    assert headers.get_list("vary") == ["Accept, Accept-Encoding, Authorization, Origin"]
    assert headers["access-control-allow-origin"] == ORIGIN
    assert {"x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"} <= set(headers)
    assert ("etag" in headers) == (status in (200, 201, 304))
    if status in (204, 304):
        assert (response.content, headers.get("content-type")) == (b"", None)
    else:
        assert response.json()["success"] is (status < 400)


@both_servers
def test_head_sends_the_length_and_leaves_the_connection_in_step(http):
    for path in ("/v1/number", "/v1/nowhere"):
        head, get = http.head(path), http.get(path)
        assert (head.status_code, head.content) == (get.status_code, b"")
        assert int(head.headers["content-length"]) == len(get.content)


@both_servers
def test_an_unhandled_exception_is_logged_with_its_request_id(http, server):
    before = len(server.log)
    http.get("/v1/crash", headers=ANA | {"X-Request-Id": "crash-1"})
    # The server has dealt with the exception by the time it takes another request.
    http.get("/v1/number")
    logged = server.log[before:]
    assert "RuntimeError: a fault in the program" in logged
    assert logged.count("ERROR <crash-1> Unhandled exception in GET /v1/crash") == 1


@both_servers
@pytest.mark.parametrize("path", ["/v1/chunks", "/v1/events", "/v1/lines"])
def test_a_stream_is_never_buffered(http, path):
    if path != "/v1/chunks" and not HAS_SSE:
        pytest.skip("in this FastAPI a handler cannot be a generator")
    with http.stream("GET", path, headers={"Accept-Encoding": "identity"}) as response:
        lines = (line for line in response.iter_lines() if line)
        assert next(lines).endswith('"hello"')
        http.post("/v1/events", json={"text": "sent only now"})
        assert next(lines).endswith('"sent only now"')
        assert "x-request-id" in response.headers


@both_servers
def test_head_of_an_endless_stream_leaves_the_connection_free(http):
    assert http.head("/v1/chunks").status_code == 200
    assert http.get("/nowhere", timeout=10).status_code == 404


@both_servers
def test_a_websocket_is_left_alone(server):
    with connect(f"ws{server.url.removeprefix('http')}/v1/echo", proxy=None) as connection:
        connection.send("hello")
        assert connection.recv(30) == "hello"


@contextmanager
def memory_stays_flat(server):
    status = Path(f"/proc/{server.pid}/status")
    if not status.exists():
        pytest.skip("Memory is read from /proc.")

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+) kB", status.read_text())[1]) * 1024

    before = peak()
    yield
    assert peak() - before < 40 * MIB


def start_request(server, path, *headers):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    lines = [f"POST {path} HTTP/1.1", "Host: test", "Content-Type: application/json", *headers]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


@pytest.mark.parametrize("path", ["/v1/length", "/v1/upload"])
def test_a_chunked_gibibyte_is_refused_without_reading_the_rest(server, path):
    chunk, sent = b"%x\r\n%b\r\n" % (MIB, b" " * MIB), 0
    with memory_stays_flat(server), start_request(server, path, "Transfer-Encoding: chunked") as c:
        with suppress(ConnectionError):
            while sent < 1024:
                c.sendall(chunk)
                sent += 1
        assert c.recv(4096).startswith(b"HTTP/1.1 413 ")
    assert sent < 100


def test_a_declared_gibibyte_is_refused_before_its_first_byte(server):
    headers = (f"Content-Length: {1024 * MIB}", "Expect: 100-continue")
    with start_request(server, "/v1/length", *headers) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413 ")


@pytest.mark.parametrize(("opening", "end"), [(b"[", b"]"), (b'{"a":', b"}"), (b"[[],", b"]")])
def test_json_nested_100000_deep_is_refused(http, server, opening, end):
    with memory_stays_flat(server):
        body = opening * 100_000 + b"1" + end * 100_000
        response = http.post("/v1/length", content=body, headers=JSON)
    assert refusal(response) == (400, "MALFORMED_REQUEST")


@both_servers
def test_a_body_of_9_mib_passes(http):
    assert http.post("/v1/length", json={"text": "a" * 9 * MIB}).json()["data"] == 9 * MIB
