"""The sample's writes, and a linter's view of its responses, over real HTTP."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import jwt
import pytest
from httplint import HttpRequestLinter, HttpResponseLinter, levels

from tests.support.server import Server
from tests.web.shop import PROBLEM, details, refusal

SECRET = "only-for-these-tests-" * 2
FULL = {"title": "a", "description": "b", "status": "DONE", "minutes": 5}


def bearer(subject):
    token = jwt.encode({"sub": subject, "exp": int(time.time()) + 3600}, SECRET)
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def http(request, tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('sample') / 'app.db'}"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").create_database()
    env = {"APP_DATABASE_URL": url, "WORKLOGS_JWT_SECRET": SECRET}
    with (
        Server("surefoot.sample.app:app", env=env) as server,
        httpx.Client(base_url=server.url, headers=bearer("ana"), timeout=60, trust_env=False) as c,
    ):
        yield c
    if request.param == "postgresql":
        request.getfixturevalue("postgres").drop_database(url)


@pytest.fixture
def url(http):
    return http.post("/v1/worklogs", json=FULL).headers["location"]


def fields(response):
    return {name: response.json()["data"][name] for name in FULL}


def test_put_replaces_the_whole_worklog(http, url):
    response = http.put(url, json={"title": "new"})
    assert fields(response) == {
        "title": "new",
        "description": None,
        "status": "OPEN",
        "minutes": None,
    }
    assert (response.json()["data"]["version"], http.get(url).content) == (2, response.content)


def test_patch_changes_only_what_it_names(http, url):
    response = http.patch(url.lower(), json={"title": "new", "minutes": None, "version": 9})
    assert fields(response) == FULL | {"title": "new", "minutes": None}
    assert (response.json()["data"]["version"], http.get(url).content) == (2, response.content)


@pytest.mark.parametrize(
    "patch", [{"title": None}, {"status": None}, {"minutes": -1}, {"title": "\0"}]
)
def test_a_bad_patch_names_its_field(http, url, patch):
    assert [details(http.patch(url, json=patch))["field"]] == list(patch)
    assert fields(http.get(url)) == FULL


def test_each_write_gives_the_tag_for_the_next(http):
    response = http.post("/v1/worklogs", json=FULL)
    url = response.headers["location"]
    for method, status in (("PUT", 200), ("PATCH", 200), ("DELETE", 204)):
        assert response.headers["etag"] == http.get(url).headers["etag"]
        headers = {"If-Match": response.headers["etag"]}
        response = http.request(method, url, json={"title": method}, headers=headers)
        assert response.status_code == status
        again = http.request(method, url, json={"title": "lost"}, headers=headers)
        assert again.status_code == (404 if method == "DELETE" else 412)


def test_of_patches_sent_at_once_with_one_tag_one_wins(http, url):
    headers = {"If-Match": http.get(url).headers["etag"]}
    with ThreadPoolExecutor(6) as pool:
        answers = list(
            pool.map(lambda n: http.patch(url, json={"minutes": n}, headers=headers), range(6))
        )
    statuses = [response.status_code for response in answers]
    assert sorted(statuses) == [200] + [412] * 5
    assert fields(http.get(url))["minutes"] == statuses.index(200)


def test_a_keyed_patch_replays_although_its_tag_is_stale_by_then(http, url):
    headers = {"If-Match": http.get(url).headers["etag"], "Idempotency-Key": url}
    first, retry = (http.patch(url, json={"minutes": 1}, headers=headers) for _ in range(2))
    assert (retry.status_code, retry.content) == (200, first.content)
    assert retry.headers["etag"] == http.get(url).headers["etag"]


@pytest.mark.parametrize("method", ["PUT", "PATCH", "DELETE"])
def test_another_callers_worklog_is_missing(http, url, method):
    response = http.request(
        method, url, json={"title": "x"}, headers=bearer("eve") | {"If-Match": "x"}
    )
    assert refusal(response) == (404, "RESOURCE_NOT_FOUND")
    assert fields(http.get(url)) == FULL


def complaints(response):
    sent, linter = HttpRequestLinter(), HttpResponseLinter(start_time=time.time())
    request = response.request
    sent.process_request_topline(request.method.encode(), str(request.url).encode(), b"1.1")
    sent.process_headers(request.headers.raw)
    linter.request, linter.is_head_response = sent, request.method == "HEAD"
    linter.process_response_topline(b"1.1", b"%d" % response.status_code)
    linter.process_headers(response.headers.raw)
    linter.feed_content(response.content)
    linter.finish_content(True)
    # The server's Date is a few seconds old on a busy machine, which is not the app's doing.
    notes = [note for note in linter.notes if type(note).__name__ != "DATE_INCORRECT"]
    return [f"{response.status_code} {note.summary}" for note in notes if note.level is levels.BAD]


def test_httplint_finds_nothing_bad(http, url):
    key, tag = {"Idempotency-Key": url}, http.get(url).headers["etag"]
    responses = [
        *(http.request(method, url) for method in ("GET", "HEAD", "OPTIONS", "POST")),
        *(http.post("/v1/worklogs", json=FULL, headers=key) for _ in range(2)),
        *(http.get(f"/v1/{path}") for path in ("status", "worklogs", "worklogs:listByCursor")),
        http.get("/v1/worklogs?page=10001"),
        http.get(url, headers={"If-None-Match": tag}),
        http.get(url, headers={"Authorization": "Bearer no"}),
        http.get(url, headers={"Accept": "text/html"}),
        http.get("/v1/none", headers={"Accept": PROBLEM}),
        http.put(url, json={}),
        http.put(url, json=FULL, headers={"If-Match": '"x"'}),
        http.patch(url, data=FULL),
        http.post("/v1/worklogs:export"),
        http.delete(url),
    ]
    statuses = {response.status_code for response in responses}
    assert statuses == {200, 201, 202, 204, 304, 400, 401, 404, 405, 406, 412, 415}
    assert [complaint for response in responses for complaint in complaints(response)] == []
