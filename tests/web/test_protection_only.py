from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, HTTPException, Response

from surefoot import ConfigurationError, IfMatch, policy
from tests.web.shop import ANA, AUTHENTICATED, JSON, PROBLEM, Note, Text, needs_fastapis, texts


def existing_app():
    app = FastAPI()

    @app.get("/notes/{id}")
    def read(id: int, response: Response):
        response.headers["Cache-Control"] = "public, max-age=5"
        response.headers["X-Powered-By"] = "us"
        if id == 404:
            raise HTTPException(404, {"own": "shape"})
        return {"ratio": 1 / id}

    @app.put("/notes/{id}", dependencies=AUTHENTICATED)
    def write(id: int, note: Text):
        return len(note.text)

    return app


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        *[("GET", f"/notes/{id}", {}) for id in (1, 0, 404, "x", "1?" + "q" * 9000)],
        *[(method, "/notes/1", {}) for method in ("HEAD", "OPTIONS", "POST")],
        ("GET", "/nowhere", {}),
        ("GET", "/notes/1", {"headers": {"Accept": "text/html", "If-None-Match": "*"}}),
        ("PUT", "/notes/1", {"json": {"text": "a"}}),
        ("PUT", "/notes/1", {"json": {"text": "a"}, "headers": ANA | {"If-Match": '"x"'}}),
        ("PUT", "/notes/1", {"json": {"text": "a" * 2000}, "headers": ANA}),
        ("PUT", "/notes/1", {"content": "{", "headers": ANA | JSON}),
        ("PUT", "/notes/1", {"content": "a", "headers": ANA | {"Content-Type": "text/plain"}}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_app_answers_as_it_did_without_surefoot(make_surefoot, serve, method, path, options):
    make_surefoot(envelope=False, max_body_size=1000).install(protected := existing_app())
    before = serve(existing_app()).request(method, path, **options)
    after = serve(protected).request(method, path, **options)
    assert (after.status_code, after.content) == (before.status_code, before.content)
    assert before.headers.items() <= after.headers.items()
    added = set(after.headers) - set(before.headers)
    assert {name for name in added if "ratelimit" not in name} == {"x-request-id"}


def test_keys_and_limits_apply_and_their_errors_are_problems(make_surefoot, serve):
    surefoot, app = make_surefoot(envelope=False), FastAPI()
    surefoot.install(app)

    @app.post("/notes", dependencies=[*AUTHENTICATED, policy(limits="3/day")])
    async def create(new: Text, session: Annotated[object, Depends(surefoot.session)]):
        session.add(Note(text=new.text))
        await session.commit()
        return new

    client, headers = serve(app), ANA | {"Idempotency-Key": "k"}
    first, retry, *refused = [
        client.post("/notes", json={"text": t}, headers=headers) for t in "aabb"
    ]
    assert first.json() == retry.json() == {"text": "a"}
    assert [(r.headers["content-type"], r.json()["status"], r.json()["code"]) for r in refused] == [
        (PROBLEM, 422, "IDEMPOTENT_REQUEST_MISMATCH"),
        (PROBLEM, 429, "RATE_LIMIT_EXCEEDED"),
    ]
    assert texts(surefoot) == ["a"]


def test_a_retry_with_respaced_json_replays(make_surefoot, serve):
    make_surefoot(envelope=False).install(app := FastAPI())
    ran = []

    @app.post("/notes", dependencies=AUTHENTICATED)
    def create(note: Text):
        ran.append(note.text)

    client, headers = serve(app), ANA | JSON | {"Idempotency-Key": "k"}
    for body in ('{"text":"a"}', '{ "text": "a" }'):
        assert client.post("/notes", content=body, headers=headers).status_code == 200
    assert ran == ["a"]


def test_a_policys_body_limit_holds(make_surefoot, serve):
    make_surefoot(envelope=False).install(app := FastAPI())
    ran = []

    @app.post("/notes", dependencies=[policy(max_body_size=12)])
    def create(note: Text):
        ran.append(note.text)

    client = serve(app, headers=JSON)
    assert client.post("/notes", content=b'{"text":"a"}').is_success
    for content in (b'{"text":"ab"}', iter([b'{"text":"ab"}'])):
        refused = client.post("/notes", content=content)
        assert (refused.status_code, refused.json()["code"]) == (413, "PAYLOAD_TOO_LARGE")
    assert ran == ["a"]


@needs_fastapis("max_body_size")
def test_fastapis_own_body_limits_work_as_before(make_surefoot, serve):
    make_surefoot(envelope=False).install(app := FastAPI(max_body_size=20))

    @app.post("/more", max_body_size=40, dependencies=AUTHENTICATED)
    @app.post("/plain")
    def create(note: Text): ...

    client, note = serve(app), {"text": "a" * 20}
    assert client.post("/more", json=note, headers=ANA | {"Idempotency-Key": "k"}).is_success
    refused = client.post("/plain", json=note)
    assert (refused.status_code, refused.text) == (413, "Content Too Large")


@pytest.mark.parametrize("option", [{"if_match": "required"}, {"cache": "60s"}])
def test_an_option_that_would_do_nothing_stops_start_up(make_surefoot, serve, option):
    make_surefoot(envelope=False).install(app := FastAPI())

    @app.put("/notes/1", dependencies=[policy(**option)])
    def write(if_match: IfMatch): ...

    with pytest.raises(ConfigurationError, match=f"PUT /notes/1 sets {next(iter(option))}="):
        serve(app)
