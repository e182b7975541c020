"""What the manual tells an operator is true."""

import re
import socket

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

from surefoot import ConfigurationError
from surefoot.cli import main
from surefoot.core.errors import BUILT_IN
from surefoot.core.telemetry import COUNTERS, GAUGES
from tests.cli.conftest import JWT_SECRET
from tests.cli.shop import Shop
from tests.support.server import PROJECT_ROOT, Server

DOCS = PROJECT_ROOT / "docs"


@pytest.mark.parametrize("entry", [e for e in BUILT_IN.values() if e.runbook], ids=lambda e: e.code)
def test_the_command_in_a_log_line_prints_the_runbook(entry):
    program, *arguments = entry.runbook.strip("`").split()
    printed = CliRunner().invoke(main, arguments).output
    assert program == "surefoot"
    assert printed.startswith(f"{entry.code}\n\nStatus {entry.status}")
    assert "\n## " not in printed and "](" not in printed


def test_a_code_without_a_runbook_is_told_which_have_one():
    ran = CliRunner().invoke(main, ["runbook", "gone"])
    assert ran.exit_code == 1
    assert re.fullmatch(r"Error: gone has no runbook; these do: .*QUOTA_EXCEEDED.*\n", ran.output)


def test_every_metric_is_listed():
    page = (DOCS / "reference" / "telemetry.md").read_text()
    listed = dict(re.findall(r"\| `surefoot\.(\S+)` \| (\w+)", page))
    assert listed == dict.fromkeys(COUNTERS, "counter") | dict.fromkeys(GAUGES, "gauge")


def test_changing_the_secret_forgets_no_key(shop, database_url):
    def retry(**settings):
        worker = Shop(database_url, **settings)
        with TestClient(worker.app) as worker.client:
            return worker.post("/v1/orders", "k").headers["Idempotent-Replayed"]

    one, two = "the-first-secret-of-two", "the-second-secret-of-two"
    shop.post("/v1/orders", "k")
    assert retry(secret=one, secret_previous="generated")
    assert retry(secret=two, secret_previous=one)
    assert retry(secret=two)
    assert shop.post("/v1/orders", "k").headers["Idempotent-Replayed"]
    with pytest.raises(ConfigurationError, match="APP_SECRET"):
        retry(secret=one)


def test_uvicorn_refuses_a_broken_request_by_itself(sqlite_url):
    requests = [
        b"hello",
        b"BREW /v1/status HTTP/1.1",
        b"GET /" + b"a" * 2**16 + b" HTTP/1.1",
        b"POST /v1/worklogs HTTP/1.1\r\nContent-Length: many",
    ]
    env = {"APP_DATABASE_URL": sqlite_url, "WORKLOGS_JWT_SECRET": JWT_SECRET}
    with Server("surefoot.sample.app:app", env=env) as server:
        for request in requests:
            with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
                connection.sendall(request + b"\r\n\r\n")
                answer = connection.recv(4096)
            assert answer.startswith(b"HTTP/1.1 400") and b"x-request-id" not in answer
        assert server.log.count("Invalid HTTP request received.") == len(requests)
