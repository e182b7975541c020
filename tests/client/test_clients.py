"""`RetryClient` retries however a request leaves it, and reports each retry."""

import asyncio
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from surefoot.client import AsyncRetryClient, GaveUp, RetryClient
from tests.client.support import NO_TLS


@pytest.fixture(params=["sync", "async"])
def post(request, monkeypatch):
    """Make a client with these options, and send one POST through it."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)

    def post(url, **options):
        with RetryClient(verify=NO_TLS, **options) as client:
            return client.post(url)

    async def post_async(url, **options):
        async with AsyncRetryClient(verify=NO_TLS, **options) as client:
            return await client.post(url)

    if request.param == "sync":
        return post
    return lambda url, **options: asyncio.run(post_async(url, **options))


@pytest.fixture
def flaky():
    """A server, or a proxy, that fails the first request. It notes each target and key."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen.append((self.path, self.headers["Idempotency-Key"]))
            self.send_response(502 if len(server.seen) == 1 else 201)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def scripted(*steps):
    remaining = list(steps)

    def handle(request):
        if isinstance(step := remaining.pop(0), Exception):
            raise step
        return httpx.Response(step)

    return httpx.MockTransport(handle)


@pytest.mark.parametrize("route", ["direct", "proxy=", "HTTP_PROXY", "NO_PROXY"])
def test_a_request_is_keyed_and_retried_on_every_route_out(post, flaky, monkeypatch, route):
    if route.endswith("_PROXY"):
        monkeypatch.setenv("HTTP_PROXY", flaky.url)
    if route == "NO_PROXY":
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    response = post(f"{flaky.url}/orders", **{"proxy": flaky.url} if route == "proxy=" else {})
    # A proxy is sent the whole URL, and a server only the path.
    target = f"{flaky.url}/orders" if route in ("proxy=", "HTTP_PROXY") else "/orders"
    assert response.status_code == 201
    assert flaky.seen == [(target, response.request.headers["Idempotency-Key"])] * 2


def test_a_mounted_transport_is_retried(post):
    assert post("http://shop.test", mounts={"http://": scripted(503, 201)}).status_code == 201


def test_each_retry_is_reported(post):
    lost, events = httpx.ReadError("lost"), []
    response = post("http://shop.test", transport=scripted(lost, 502, 201), on_retry=events.append)
    assert [(e.attempt, e.reason, e.error) for e in events] == [
        (1, "ReadError", lost),
        (2, "502", None),
    ]
    assert [e.response and e.response.status_code for e in events] == [None, 502]
    assert {e.key for e in events} == {response.request.headers["Idempotency-Key"]}
    assert all(0 < e.pause < 1 and e.request is response.request for e in events)


def test_giving_up_is_no_retry(post):
    events = []
    with pytest.raises(GaveUp):
        post("http://shop.test", transport=scripted(502), deadline=0.1, on_retry=events.append)
    assert events == []


def test_response_hooks_see_only_the_final_answer():
    hooks = {"response": [httpx.Response.raise_for_status]}
    with RetryClient(transport=scripted(503, 201), event_hooks=hooks) as client:
        assert client.post("http://shop.test").status_code == 201


def test_only_an_async_client_takes_an_async_on_retry():
    reasons = []

    async def note(event):
        reasons.append(event.reason)

    client = AsyncRetryClient(transport=scripted(503, 201), on_retry=note)
    assert asyncio.run(client.post("http://shop.test")).status_code == 201
    assert reasons == ["503"]
    with pytest.raises(TypeError, match="on_retry is async"):
        RetryClient(transport=scripted(), on_retry=note)


def test_only_the_clients_need_httpx():
    script = """
import sys
sys.modules["httpx"] = None
from surefoot.client import RetryTransport
print("imported")
from surefoot.client import RetryClient
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout == "imported\n"
    assert "install surefoot[client]" in ran.stderr
