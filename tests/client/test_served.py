"""The transport against a real server: one row for each call, whatever happens in between."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from httpx import Client

from surefoot.client import GaveUp, RetryTransport
from tests.client.support import ANA, lossy_proxy, new_item, orders, serve
from tests.faults.relay import Link, Relay
from tests.support.services import MissingService, wait_until


@pytest.mark.parametrize("passes_headers", [False, True], ids=["whole", "body"])
def test_a_lost_response_is_replayed(shop, connect, passes_headers):
    item = new_item()
    with lossy_proxy(shop, passes_headers=passes_headers) as proxy:
        response = connect(proxy.url).request("POST", "/v1/orders", json={"item": item})
    assert (response.status_code, response.json()["data"]) == (201, {"item": item})
    assert response.headers["Idempotent-Replayed"] == "true"
    assert response.elapsed.total_seconds() > 0
    assert orders(shop, item) == [item]


def test_calls_outlast_a_server_killed_before_and_after_its_commit(database_url, tmp_path):
    items, killed = [f"item {number}" for number in range(8)], threading.Event()

    def post(item, headers=None):
        response = client.post("/v1/orders", json={"item": item}, headers=headers)
        return response.raise_for_status().json()["data"]["item"]

    def kill_once():
        if not killed.is_set():
            server.kill()
            killed.set()

    with (
        serve(database_url) as server,
        lossy_proxy(server, on_loss=kill_once) as proxy,
        Client(base_url=proxy.url, headers=ANA, transport=RetryTransport()) as client,
        ThreadPoolExecutor(len(items)) as threads,
    ):
        first = threads.submit(post, items[0], {"X-Die-Once": str(tmp_path / "fuse")})
        wait_until(lambda: not server.running, 30, "the handler did not die")
        assert orders(server) == []
        # The retry can commit, and the proxy kill the server, before `start` has seen it ready.
        with suppress(RuntimeError):
            server.start()
        assert killed.wait(30)
        assert orders(server) == items[:1]
        rest = threads.map(post, items[1:])
        server.start()
        assert [first.result(), *rest] == items
        assert orders(server) == items
        assert proxy.lost == len(items)


def test_a_call_that_times_out_polls_until_its_first_try_ends(shop, connect):
    item = new_item()
    response = connect(shop.url, timeout=0.4).request(
        "POST", "/v1/orders", json={"item": item}, headers={"X-Seconds": "1"}
    )
    assert (response.status_code, response.headers["Idempotent-Replayed"]) == (201, "true")
    assert orders(shop, item) == [item]


def test_the_key_of_a_call_that_gave_up_finishes_it_later(shop, connect):
    class Silent(Link):
        def from_server(self, data):
            pass

    item = new_item()
    with Relay(shop.url, Silent) as proxy, pytest.raises(GaveUp, match="ReadTimeout") as raised:
        client = connect(proxy.url, deadline=0.3, timeout=None)
        client.request("POST", "/v1/orders", json={"item": item})
    assert raised.value.key in str(raised.value)
    wait_until(lambda: orders(shop, item), 10, "the first try did not run")
    response = connect(shop.url).request(
        "POST", "/v1/orders", json={"item": item}, headers={"Idempotency-Key": raised.value.key}
    )
    assert response.headers["Idempotent-Replayed"] == "true"
    assert orders(shop, item) == [item]


def test_a_generator_and_a_file_are_sent_whole_each_time(shop, connect):
    item = new_item()
    with lossy_proxy(shop) as proxy:
        client = connect(proxy.url)
        body = client.body(b'{"item":', f'"{item} a"}}'.encode())
        json_type = {"Content-Type": "application/json"}
        streamed = client.request("POST", "/v1/orders", content=body, headers=json_type)
        file = io.BytesIO(f"{item} b".encode())
        uploaded = client.request("POST", "/v1/uploads", files={"file": file})
    assert (streamed.status_code, uploaded.status_code, proxy.lost) == (201, 201, 2)
    assert orders(shop, item) == [f"{item} a", f"{item} b"]


@pytest.mark.parametrize("accept", ["application/json", "application/problem+json"])
def test_a_503_that_may_have_left_effects_is_final(shop, connect, accept):
    item, client = new_item(), connect(shop.url, headers={**ANA, "Accept": accept})
    response = client.request("POST", "/v1/charges", json={"item": item})
    assert (response.status_code, response.headers["Content-Type"]) == (503, accept)
    assert "Idempotent-Replayed" not in response.headers
    assert orders(shop, item) == [item]


@pytest.mark.parametrize("path", ["/v1/samples", "/v1/samples/"], ids=["direct", "redirected"])
def test_an_anonymous_call_goes_without_our_key(shop, connect, path):
    item, client = new_item(), connect(shop.url, headers={}, follow_redirects=True)
    assert client.request("POST", path, json={"item": item}).status_code == 201
    assert orders(shop, item) == [item]


def test_an_anonymous_call_is_not_repeated_when_its_response_is_lost(shop, connect):
    item = new_item()
    with lossy_proxy(shop) as proxy, pytest.raises(GaveUp, match="not safe") as raised:
        connect(proxy.url, headers={}).request("POST", "/v1/samples", json={"item": item})
    assert raised.value.key is None
    assert orders(shop, item) == [item]


def test_the_callers_own_key_is_never_dropped(shop, connect):
    item, client = new_item(), connect(shop.url, headers={"Idempotency-Key": "mine"})
    response = client.request("POST", "/v1/samples", json={"item": item})
    assert response.json()["error"]["code"] == "IDEMPOTENCY_SCOPE_MISSING"
    assert orders(shop, item) == []


def test_a_stream_may_pause_for_longer_than_the_deadline(shop, httpx):
    class Slow(Link):
        def from_server(self, data):
            self.client.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\na")
            time.sleep(1.2)
            self.client.sendall(b"b")
            self.cut()

    transport = RetryTransport(deadline=1)
    with (
        Relay(shop.url, Slow) as proxy,
        httpx.Client(transport=transport) as client,
        client.stream("GET", f"{proxy.url}/events") as response,
    ):
        assert list(response.iter_bytes()) == [b"a", b"b"]


def run(program, *arguments, **options):
    ran = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, **options
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.split()


def test_a_call_loads_nothing_of_the_servers_side(shop, httpx):
    program = f"""
import sys
from {httpx.__name__} import Client
from surefoot.client import RetryTransport
Client(transport=RetryTransport()).get(sys.argv[1]).raise_for_status()
print(*{{name.partition(".")[0] for name in sys.modules}})
"""
    loaded = set(run(program, f"{shop.url}/openapi.json"))
    assert loaded & {"fastapi", "starlette", "sqlalchemy", "pydantic"} == set()
    assert loaded & {"httpx", "httpx2"} == {httpx.__name__}


GENERATED = """
import asyncio, sys
from shop_client import AuthenticatedClient
from shop_client.api.default import create_order, get_manual
from shop_client.models import Order
from surefoot.client import AsyncRetryTransport, RetryTransport

def connect(transport, url=sys.argv[1]):
    return AuthenticatedClient(url, token="ana", httpx_args={"transport": transport})

item = sys.argv[3]
print(create_order.sync(client=connect(RetryTransport()), body=Order(item + "a")).data.item)
call = create_order.asyncio(client=connect(AsyncRetryTransport()), body=Order(item + "b"))
print(asyncio.run(call).data.item)
print(get_manual.sync(client=connect(RetryTransport(), sys.argv[2])).payload.read().decode())
"""


def test_a_generated_client_writes_once_and_downloads_a_file(shop, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not (generator := shutil.which("openapi-python-client", path=path)):
        raise MissingService("openapi-python-client is not installed (`make test` installs it)")
    (tmp_path / "config.json").write_text(json.dumps({"post_hooks": []}))
    options = ["--meta", "none", "--output-path", "shop_client", "--config", "config.json"]
    command = [generator, "generate", "--url", f"{shop.url}/openapi.json"]
    subprocess.run([*command, *options], cwd=tmp_path, check=True)
    item = new_item()
    with lossy_proxy(shop) as proxy:
        printed = run(GENERATED, proxy.url, shop.url, item, cwd=tmp_path)
    assert printed == [f"{item}a", f"{item}b", "a,b"]
    (download,) = (tmp_path / "shop_client" / "api" / "operations").glob("download*.py")
    assert "BytesIO(response.content)" in download.read_text()
    assert proxy.lost == 2
    assert orders(shop, item) == [f"{item}a", f"{item}b"]
