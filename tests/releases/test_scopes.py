"""Keys that 0.1.0 stores, on routes whose scope or fingerprint is made differently now."""

import httpx
import pytest

from tests.releases.source import extract_release, why_release_cannot_run
from tests.support.server import Server

PATHS = ("/v1/teams/7/notes", "/v1/invoices")


def serve(url, route, **env):
    return Server(
        "tests.releases.teams:app", env={"APP_DATABASE_URL": url, "TEAMS_ROUTE": route, **env}
    )


def post(server, path, key="k", account="A"):
    headers = {"Authorization": "ana", "X-Account": account, "Idempotency-Key": key}
    return httpx.post(server.url + path, headers=headers, timeout=20)


def test_keys_replay_after_a_rename_and_beside_an_authentication_header(database_url, tmp_path):
    if reason := why_release_cannot_run("0.1.0"):
        pytest.skip(reason)
    release = extract_release(tmp_path, "0.1.0")
    with serve(database_url, "/v1/teams/{id}/notes", PYTHONPATH=release) as old:
        stored = [post(old, path) for path in PATHS]
    assert all(answer.json()["data"]["code"].startswith(release) for answer in stored)

    with serve(database_url, "/v1/teams/{team_id}/notes") as new:
        assert [post(new, path).content for path in PATHS] == [each.content for each in stored]
        # For a new key, that header counts.
        assert post(new, "/v1/invoices", key="new").status_code == 201
        assert post(new, "/v1/invoices", key="new", account="B").status_code == 422
