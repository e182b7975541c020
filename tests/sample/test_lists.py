"""The sample's lists and batches, over real HTTP."""

import time

import httpx
import jwt
import pytest

from tests.rest.pagination.conftest import ids
from tests.support.server import Server

SECRET = "only-for-these-tests-" * 2


def bearer(subject):
    token = jwt.encode({"sub": subject, "exp": int(time.time()) + 3600}, SECRET)
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def client(database_url):
    env = {"APP_DATABASE_URL": database_url, "WORKLOGS_JWT_SECRET": SECRET}
    with (
        Server("surefoot.sample.app:app", env=env) as server,
        httpx.Client(base_url=server.url, headers=bearer("ana"), timeout=60) as client,
    ):
        yield client


def walk(client, **query):
    items, cursor = [], ""
    while cursor is not None:
        page = client.get("/v1/worklogs:listByCursor", params=query | {"cursor": cursor}).json()
        items, cursor = items + page["data"], page["meta"]["cursor"]["next"]
    return items


def test_a_caller_creates_a_batch_and_lists_only_their_own(client):
    def create(requests, **options):
        return client.post("/v1/worklogs:batchCreate", json={"requests": requests}, **options)

    requests = [
        {"title": "𝄞" * 199 + str(n % 3), "minutes": n % 4 or None, "reference": str(n)}
        for n in range(7)
    ]
    requests[2]["status"] = "DONE"
    created = create(requests).json()["data"]
    assert create(requests, headers=bearer("bob")).status_code == 201
    twins = create([{"title": "a", "reference": "twin"}] * 2)
    assert (twins.status_code, twins.json()["error"]["details"]["field"]) == (409, "requests[1]")

    page = client.get("/v1/worklogs").json()
    assert page["data"] == created[::-1]
    assert page["meta"]["page"] == {"number": 0, "size": 20, "total": 7, "sort": ["createdAt,desc"]}
    for sort in ("createdAt", "title", "title,desc", "minutes", "minutes,desc"):
        numbered = client.get("/v1/worklogs", params={"sort": sort}).json()["data"]
        assert walk(client, sort=sort, size=2) == numbered
    assert ids(walk(client, status="DONE")) == [created[2]["id"]]
    assert len(walk(client, title=requests[0]["title"], sort="title", size=1)) == 3
