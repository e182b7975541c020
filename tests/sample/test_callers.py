"""Who the sample lets in, what each caller sees, and its migrations."""

import os
import subprocess
import sys
import time

import httpx
import jwt
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from surefoot import Surefoot, include_name
from surefoot.sample.models import Base
from tests.cli.conftest import JWT_SECRET
from tests.support.server import Server

ABSENT = object()


def bearer(secret=JWT_SECRET, algorithm="HS256", **claims):
    claims = {"sub": "ana", "exp": time.time() + 600, **claims}
    stated = {name: value for name, value in claims.items() if value is not ABSENT}
    return {"Authorization": f"Bearer {jwt.encode(stated, secret, algorithm)}"}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def client(request, tmp_path_factory):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path_factory.mktemp('sample') / 'app.db'}"
    else:
        postgres = request.getfixturevalue("postgres")
        url = postgres.create_database()
        request.addfinalizer(lambda: postgres.drop_database(url))
    env = {"APP_DATABASE_URL": url, "WORKLOGS_JWT_SECRET": JWT_SECRET}
    with (
        Server("surefoot.sample.app:app", env=env) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "token",
    [
        {"exp": 1},
        {"exp": ABSENT},
        {"sub": ABSENT},
        {"sub": ""},
        {"sub": 7},
        {"tenant": 0},
        {"org": ["acme"]},
        {"kind": "admin"},
        {"secret": "another-secret-" * 5},
        {"algorithm": "HS512"},
        {"algorithm": "none", "secret": None},
    ],
    ids=lambda token: ",".join(token),
)
def test_a_faulty_token_is_refused(client, token):
    refused = client.post("/v1/worklogs", json={"title": "No"}, headers=bearer(**token))
    assert (refused.status_code, refused.json()["error"]["code"]) == (401, "UNAUTHENTICATED")
    assert refused.headers["WWW-Authenticate"].startswith("Bearer")
    assert client.get("/v1/worklogs?title=No", headers=bearer()).json()["data"] == []


@pytest.mark.parametrize("value", [None, "Bearer", "Bearer not.a.token", "Basic YTpi"])
def test_a_request_without_a_token_is_refused(client, value):
    refused = client.get("/v1/worklogs", headers={"Authorization": value} if value else {})
    assert (refused.status_code, refused.json()["error"]["code"]) == (401, "UNAUTHENTICATED")
    assert refused.headers["WWW-Authenticate"].startswith("Bearer")


def test_each_caller_sees_and_changes_only_their_own(client):
    differences = [{}, {"sub": "Eve"}, {"tenant": "a"}, {"tenant": "b"}, {"kind": "api_key"}]
    callers = [bearer(**{"sub": "eve", **claims}) for claims in differences]
    same = {"title": "Mine", "reference": "R-1"}
    made = [
        client.post("/v1/worklogs", json=same, headers={**caller, "Idempotency-Key": "same"})
        for caller in callers
    ]
    for caller in callers[1:]:
        for method in ("GET", "PUT", "PATCH", "DELETE"):
            body = {"title": "Taken"} if method.startswith("P") else None
            answer = client.request(method, made[0].headers["Location"], json=body, headers=caller)
            assert answer.status_code == 404
    for caller, own in zip(callers, made, strict=True):
        for path in ("/v1/worklogs", "/v1/worklogs:listByCursor"):
            assert client.get(path, headers=caller).json()["data"] == [own.json()["data"]]
    assert len({own.json()["data"]["id"] for own in made}) == len(callers)


def test_api_keys_of_one_organisation_share_a_limit_but_no_worklogs(client):
    one, two = (bearer(sub=name, kind="api_key", org="acme") for name in ("one", "two"))
    made = client.post("/v1/worklogs", json={"title": "One's"}, headers=one)
    listed = client.get("/v1/worklogs", headers=two)
    assert listed.json()["data"] == []
    if made.headers["X-RateLimit-Reset"] == listed.headers["X-RateLimit-Reset"]:
        assert listed.headers["X-RateLimit-Remaining"] == "598"


def test_four_workers_at_once_build_exactly_the_models_schema(database_url):
    worker = """
import surefoot.sample.app as sample
print(flush=True); input()
sample.migrations.upgrade()
"""
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", worker],
            env={**os.environ, "APP_DATABASE_URL": database_url},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        for _ in range(4)
    ]
    for process in workers:
        process.stdout.readline()
    for process in workers:
        process.stdin.write(b"\n")
    for process in workers:
        process.communicate()
    assert [process.returncode for process in workers] == [0] * 4

    surefoot = Surefoot(database_url)
    assert surefoot.hit_sync("ana", "makes the library's tables", "1/day")
    options = {
        "include_name": include_name,
        "include_schemas": True,
        "compare_server_default": True,
        "version_table": "worklogs_version",
    }
    with surefoot.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, Base.metadata) == []
        # Alembic does not compare primary keys.
        assert inspect(connection).get_pk_constraint("worklogs")["constrained_columns"] == ["id"]
    surefoot.close()
