"""The sample's document, before three judges."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import jwt
from click.testing import CliRunner

from surefoot.cli import main
from surefoot.sample.app import app
from tests.openapi.support import SAMPLE, valid_document
from tests.support.server import PROJECT_ROOT, Server

SNAPSHOT = Path(__file__).with_name("sample.openapi.json")
SECRET = "a secret of the tests that is long enough"

FUZZ_CONFIG = """
[checks.positive_data_acceptance]
# A made-up tag is stale, and a made-up key may have been used. fuzz_checks.py judges each 400.
expected-statuses = ["2xx", "304", "400", "404", "409", "412", "422"]
"""


def test_the_document_is_valid_openapi_3_1_with_readable_names():
    document = valid_document(app)
    assert document["openapi"].startswith("3.1")
    assert [name for name in document["components"]["schemas"] if "_" in name] == []


def test_check_passes_on_the_sample_and_its_snapshot():
    result = CliRunner().invoke(main, ["check", SAMPLE, "--snapshot", str(SNAPSHOT)])
    assert result.exit_code == 0, result.output


def test_schemathesis_finds_no_fault_in_the_running_sample(sqlite_url, tmp_path):
    settings = {"APP_DATABASE_URL": sqlite_url, "APP_RATE_LIMIT": "1000000/minute"}
    token = jwt.encode({"sub": "ana", "exp": 2**32}, SECRET)
    with Server(SAMPLE, env={**settings, "WORKLOGS_JWT_SECRET": SECRET}) as server:
        document = httpx.get(f"{server.url}/openapi.json").json()
        for item in document["paths"].values():
            for operation in item.values():
                # It would excuse any status.
                del operation["responses"]["default"]
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        (tmp_path / "schemathesis.toml").write_text(FUZZ_CONFIG)
        ran = subprocess.run(
            [
                *(sys.executable, "-m", "schemathesis.cli", "run", "openapi.json"),
                *("--url", server.url, "--header", f"Authorization: Bearer {token}"),
                *("--checks", "all", "--seed", "7", "--max-examples", "10"),
                *("--suppress-health-check", "all", "--max-redirects", "0"),
            ],
            cwd=tmp_path,
            env=os.environ
            | {"SCHEMATHESIS_HOOKS": "tests.openapi.fuzz_checks", "PYTHONPATH": str(PROJECT_ROOT)},
            capture_output=True,
            text=True,
        )
        written = httpx.get(
            f"{server.url}/v1/worklogs", headers={"Authorization": f"Bearer {token}"}
        )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert written.json()["meta"]["page"]["total"] > 0
