"""The sample's document, before three judges."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import jwt
import pytest
from click.testing import CliRunner

from surefoot.cli import main
from surefoot.sample.app import app
from tests.openapi.support import SAMPLE, valid_document
from tests.support.server import PROJECT_ROOT, Server
from tests.support.services import wait_until

SNAPSHOT = Path(__file__).with_name("openapi.json")
SECRET = "a secret of the tests that is long enough"

FUZZ_CONFIG = """
[checks.positive_data_acceptance]
# A made-up key may have been used before. fuzz_checks.py judges each 400.
expected-statuses = ["2xx", "304", "400", "404", "409", "422"]

# A made-up tag would stop every write at 412.
[[operations]]
include-path = "/v1/worklogs/{id}"
headers = { If-Match = "*" }

# A made-up signature is refused.
[[operations]]
include-path = "/v1/webhooks"
checks.positive_data_acceptance.expected-statuses = ["400", "403", "409", "422"]

[[operations]]
include-tag = "operations"
parameters = { "path.id" = "%s", "path.name" = "worklogs.csv" }
"""


def test_the_document_is_valid_openapi_3_1_with_readable_names():
    document = valid_document(app)
    assert document["openapi"].startswith("3.1")
    assert [name for name in document["components"]["schemas"] if "_" in name] == []


def test_check_passes_on_the_sample_and_its_snapshot():
    result = CliRunner().invoke(main, ["check", SAMPLE, "--snapshot", str(SNAPSHOT)])
    assert result.exit_code == 0, result.output


@pytest.fixture
def client(sqlite_url):
    settings = {"APP_DATABASE_URL": sqlite_url, "APP_RATE_LIMIT": "1000000/minute"}
    headers = {"Authorization": f"Bearer {jwt.encode({'sub': 'ana', 'exp': 2**32}, SECRET)}"}
    with (
        Server(SAMPLE, env={**settings, "WORKLOGS_JWT_SECRET": SECRET}) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=60) as client,
    ):
        yield client


def finished_export(client):
    """schemathesis cannot guess an operation's id or the name of its file."""
    started = client.post("/v1/worklogs:export").json()["data"]
    wait_until(
        lambda: client.get(started["statusUrl"]).json()["data"]["status"] == "SUCCEEDED",
        60,
        "The export never ended.",
    )
    return started["operationId"]


def test_schemathesis_finds_no_fault_in_the_running_sample(client, tmp_path):
    document = client.get("/openapi.json").json()
    for item in document["paths"].values():
        for operation in item.values():
            # It would excuse any status.
            del operation["responses"]["default"]
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    (tmp_path / "schemathesis.toml").write_text(FUZZ_CONFIG % finished_export(client))
    hooks = {"SCHEMATHESIS_HOOKS": "tests.openapi.fuzz_checks", "PYTHONPATH": str(PROJECT_ROOT)}
    ran = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", "openapi.json"),
            *("--url", str(client.base_url)),
            *("--header", f"Authorization: {client.headers['Authorization']}"),
            *("--checks", "all", "--seed", "7", "--max-examples", "10"),
            *("--suppress-health-check", "all", "--max-redirects", "0"),
        ],
        cwd=tmp_path,
        env=os.environ | hooks,
        capture_output=True,
        text=True,
    )
    print(ran.stdout, ran.stderr)
    assert ran.returncode == 0
    assert client.get("/v1/worklogs").json()["meta"]["page"]["total"] > 0
