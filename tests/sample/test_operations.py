"""The sample's export and async batch, on real servers."""

import csv
import io
import re
import time
from pathlib import Path

import httpx
import jwt
import pytest
from sqlalchemy import create_engine

from surefoot import Caller
from surefoot.sample.models import owner_of
from tests.operations.conftest import Polling, bearing
from tests.support.server import Server

SECRET = "a secret that only these tests use!!"


class Remote(Polling, httpx.Client):
    pass


def serve(database):
    env = {"APP_DATABASE_URL": database, "WORKLOGS_JWT_SECRET": SECRET, "APP_RATE_LIMIT": "9999/s"}
    return Server("surefoot.sample.app:app", env=env)


def connect(server, subject):
    token = jwt.encode({"sub": subject, "exp": int(time.time()) + 3600}, SECRET)
    return Remote(base_url=server.url, headers=bearing(token), timeout=60, trust_env=False)


def export(client):
    outcome = client.outcome(client.post("/v1/worklogs:export").headers["Location"], timeout=150)
    return outcome["result"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(f"sqlite:///{tmp_path_factory.mktemp('sample') / 'app.db'}") as server:
        yield server


@pytest.fixture
def client(server, request):
    with connect(server, request.node.name) as client:
        yield client


def test_text_stays_text_in_the_csv(server, client):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "\r=1", "\uff1d1"]
    plain = ['a "b", c', "two\n=lines", "größe 日本", "1+1=2"]
    for title in formulas + plain:
        client.post("/v1/worklogs", json={"title": title, "description": title, "minutes": 5})
    with connect(server, "stranger") as stranger:
        stranger.post("/v1/worklogs", json={"title": "not mine"})
        result = export(client)
        assert stranger.get(result["url"]).status_code == 404
    download = client.get(result["url"], headers={"Accept": "text/csv"})
    assert download.headers["Content-Type"] == "text/csv; charset=utf-8"
    rows = list(csv.DictReader(io.StringIO(download.content.decode("utf-8-sig"), newline="")))
    assert [row["title"] for row in rows] == [f"'{title}" for title in formulas] + plain
    assert all(row["description"] == row["title"] for row in rows)
    assert (rows[0]["status"], rows[0]["minutes"], rows[0]["reference"]) == ("OPEN", "5", "")
    assert result["count"] == len(rows)


def test_an_export_of_nothing_is_a_header_line(client):
    result = export(client)
    assert (result["count"], len(client.get(result["url"]).text.splitlines())) == (0, 1)


@pytest.mark.parametrize("prefer", ["respond-async", "wait=5 , Respond-Async; x=1"])
def test_an_async_batch_keeps_the_items_that_succeed(client, prefer):
    items = [{"title": title, "reference": title[0]} for title in ("a", "again", "b")]
    accepted = client.post(
        "/v1/worklogs:batchCreate", json={"requests": items}, headers={"Prefer": prefer}
    )
    assert (accepted.status_code, accepted.headers["Preference-Applied"]) == (202, "respond-async")
    outcome = client.outcome(accepted.headers["Location"])
    assert outcome["error"]["code"] == "BATCH_PARTIAL_FAILURE"
    first, second, third = outcome["result"]["results"]
    assert second["error"]["code"] == "CONFLICT"
    assert client.look("/v1/worklogs?sort=title") == [first["data"], third["data"]]


@pytest.mark.parametrize("prefer", ["return=minimal", 'note="a, respond-async, b"'])
def test_another_preference_leaves_the_batch_atomic(client, prefer):
    body = {"requests": [{"title": "a"}]}
    created = client.post("/v1/worklogs:batchCreate", json=body, headers={"Prefer": prefer})
    assert (created.status_code, created.json()["data"]) == (201, client.look("/v1/worklogs"))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads memory from /proc")
def test_200_000_rows_are_exported_and_downloaded_in_flat_memory(database_url, stack):
    def peak_memory():
        status = Path(f"/proc/{server.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    def download(url):
        with client.stream("GET", url) as response:
            chunks = [(chunk.count(b"\n"), len(chunk)) for chunk in response.iter_bytes()]
        return map(sum, zip(*chunks, strict=True))

    server = stack.enter_context(serve(database_url))
    client = stack.enter_context(connect(server, "ana"))
    download(export(client)["url"])
    engine = create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        connection.exec_driver_sql(f"""
            INSERT INTO worklogs (
                id, owner, title, description, status, version, created_at, updated_at
            )
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000)
            SELECT '00000000000000000000' || (100000 + i), '{owner_of(Caller("ana"))}', 't',
                '{"d" * 200}', 'OPEN', 1, '2026-01-01 00:00:00', '2026-01-01 00:00:00' FROM n
        """)
    engine.dispose()
    before = peak_memory()
    result = export(client)
    lines, size = download(result["url"])
    assert (result["count"], lines) == (200_000, 200_001)
    assert peak_memory() - before < size / 3

    # The file is in the database, not with the process that made it.
    server.restart()
    assert list(download(result["url"])) == [lines, size]


def test_an_invoice_is_paid_or_declined_within_the_request(client):
    paid = client.post("/v1/invoices", json={"cents": 1200})
    assert (paid.status_code, paid.json()["data"]["status"]) == (201, "PAID")
    assert client.get(f"/v1/invoices/{paid.json()['data']['id']}").json() == paid.json()
    declined = client.post("/v1/invoices", json={"cents": 1200, "card": "declined"})
    assert (declined.status_code, declined.json()["error"]["code"]) == (402, "CARD_DECLINED")


def test_an_item_that_is_not_valid_fails_alone_only_in_an_async_batch(client):
    body = {"requests": [{"title": "a"}, {"title": "b", "minutes": -7777}, 5, {"title": "c"}]}
    assert client.post("/v1/worklogs:batchCreate", json=body).status_code == 400
    started = client.post(
        "/v1/worklogs:batchCreate", json=body, headers={"Prefer": "respond-async"}
    )
    results = client.outcome(started.headers["Location"])["result"]["results"]
    assert [result["success"] for result in results] == [True, False, False, True]
    error = results[1]["error"]
    assert (error["code"], error["details"]["field"]) == (
        "VALIDATION_FAILED",
        "requests[1].minutes",
    )
    assert "-7777" not in str(error)
    assert client.get("/v1/worklogs").json()["meta"]["page"]["total"] == 2
