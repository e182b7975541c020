import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Annotated

import anyio.to_thread
import pytest
from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sqlalchemy import JSON, update
from sqlalchemy.ext.mutable import MutableList
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from surefoot import ApiError, Collection, ConfigurationError, IfMatch, Page, policy
from tests.web.shop import ANA, AUTHENTICATED, Note, Text, VersionedNote, add, refusal, texts

FAILED = (412, "PRECONDITION_FAILED")
both_tables = pytest.mark.parametrize("table", [Note, VersionedNote])


@pytest.fixture
def make_notes(make_surefoot, sqlite_url, serve):
    def make(table, url=sqlite_url, kind="async", after_check=lambda: None):
        surefoot, app = make_surefoot(url), FastAPI(dependencies=AUTHENTICATED)
        surefoot.install(app)
        add(surefoot, table(id=1, text="old"), table(id=2, text="other"))
        Session = Annotated[object, Depends(surefoot.session)]
        SyncSession = Annotated[object, Depends(surefoot.sync_session)]

        @app.get("/notes/{id}", response_model=Text)
        async def read(id: int, session: Session):
            return await session.get(table, id)

        async def write(id: int, new: Text, if_match: IfMatch, session: Session):
            if_match.check(note := await session.get(table, id))
            await anyio.to_thread.run_sync(after_check)
            session.add(note := note or table(id=id))
            note.text = new.text
            await session.commit()
            return note

        def write_sync(id: int, new: Text, if_match: IfMatch, session: SyncSession):
            if_match.check(note := session.get(table, id))
            after_check()
            note.text = new.text
            session.commit()
            return note

        for route in (app.put, app.patch):
            route("/notes/{id}", response_model=Text)(write if kind == "async" else write_sync)

        @app.delete("/notes/{id}", status_code=204)
        async def delete(id: int, if_match: IfMatch, session: Session):
            if_match.check(note := await session.get(table, id))
            await anyio.to_thread.run_sync(after_check)
            await session.delete(note)
            await session.commit()

        client = serve(app, headers=ANA)

        def send(text, tag=None, method="PUT", id=1, header="If-Match"):
            headers = {} if tag is None else {header: tag}
            return client.request(method, f"/notes/{id}", json={"text": text}, headers=headers)

        return SimpleNamespace(
            app=app,
            client=client,
            surefoot=surefoot,
            send=send,
            tag=lambda id=1: client.get(f"/notes/{id}").headers["etag"],
            texts=lambda: texts(surefoot, table),
        )

    return make


@both_tables
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_matching_if_none_match_is_304(make_notes, table, method):
    notes = make_notes(table)
    full = notes.client.get("/notes/1")
    tag = full.headers["etag"]
    assert tag[0] == tag[-1] == '"'
    for header in (tag, f"W/{tag}", f'"x", {tag}', "*"):
        response = notes.client.request(method, "/notes/1", headers={"If-None-Match": header})
        assert (response.status_code, response.content) == (304, b"")
        for name in ("etag", "cache-control", "vary"):
            assert response.headers[name] == full.headers[name]
    for header in (notes.tag(2), '"*"', ""):
        response = notes.client.request(method, "/notes/1", headers={"If-None-Match": header})
        assert response.status_code == 200


def test_a_changed_body_is_never_304_though_its_version_is_the_same(make_notes):
    notes = make_notes(VersionedNote)
    tag = notes.tag()
    with notes.surefoot.engine.begin() as connection:
        connection.exec_driver_sql("update versioned_notes set text = 'quietly' where id = 1")
    assert notes.client.get("/notes/1", headers={"If-None-Match": tag}).status_code == 200
    assert notes.send("new", tag).status_code == 200


def test_a_version_tells_apart_states_whose_bodies_are_equal(make_notes):
    notes = make_notes(VersionedNote)
    tag = notes.tag()
    assert notes.send("new").is_success and notes.send("old").is_success
    assert refusal(notes.send("lost", tag)) == FAILED


@both_tables
@pytest.mark.parametrize("spelling", ["{}", "W/{}", '"x" ,{}, W/"y"', "*", "{}-gzip"])
def test_a_matching_if_match_writes_and_gives_the_next_tag(make_notes, table, spelling):
    notes = make_notes(table)
    response = notes.send("new", spelling.format(notes.tag()))
    assert (response.status_code, notes.texts()) == (200, ["new", "other"])
    assert response.headers["etag"] == notes.tag()
    assert notes.send("newer", response.headers["etag"], "PATCH").status_code == 200


@both_tables
@pytest.mark.parametrize("method", ["PUT", "PATCH", "DELETE", "GET"])
def test_an_if_match_that_does_not_match_writes_nothing(make_notes, table, method):
    notes = make_notes(table)
    stale = notes.tag()
    notes.send("new")
    for tag in (stale, notes.tag(2), '"x"', '"*"', "", "\\"):
        assert refusal(notes.send("lost", tag, method)) == FAILED
    assert notes.texts() == ["new", "other"]
    assert notes.send("new", notes.tag(), method).is_success


@both_tables
def test_a_missing_resource_is_404_not_412(make_notes, table):
    notes = make_notes(table)
    for tag in ("*", notes.tag()):
        assert refusal(notes.send("new", tag, id=3)) == (404, "RESOURCE_NOT_FOUND")
    assert notes.texts() == ["old", "other"]


@both_tables
def test_if_none_match_on_a_write_creates_but_never_replaces(make_notes, table):
    notes = make_notes(table)
    for tag in ("*", notes.tag()):
        assert refusal(notes.send("lost", tag, header="If-None-Match")) == FAILED
    assert notes.send("third", "*", id=3, header="If-None-Match").status_code == 200
    assert notes.texts() == ["old", "other", "third"]


def race(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def meeting(url):
    """Holds both writers after their checks. SQLite lets only one get that far at a time."""
    barrier = threading.Barrier(2, timeout=30)
    return (lambda: None) if url.startswith("sqlite") else barrier.wait


@both_tables
@pytest.mark.parametrize("kind", ["async", "sync"])
@pytest.mark.parametrize("method", ["PUT", "PATCH"])
def test_of_two_racing_writers_one_gets_412(make_notes, database_url, table, kind, method):
    notes = make_notes(table, database_url, kind, meeting(database_url))
    tag = notes.tag()
    answers = race(lambda: notes.send("a", tag, method), lambda: notes.send("b", tag, method))
    won, lost = sorted(answers, key=lambda response: response.status_code)
    assert (won.status_code, refusal(lost)) == (200, FAILED)
    assert notes.texts() == [won.json()["data"]["text"], "other"]


@both_tables
def test_a_delete_and_an_update_never_both_win(make_notes, postgres_url, table):
    notes = make_notes(table, postgres_url, after_check=meeting(postgres_url))
    tag = notes.tag()
    answers = race(lambda: notes.send("a", tag), lambda: notes.send("", tag, "DELETE"))
    outcome = [response.status_code for response in answers], notes.texts()
    assert outcome in (([200, 412], ["a", "other"]), ([412, 204], ["other"]))


def test_a_race_lost_without_if_match_is_409(make_notes, postgres_url):
    notes = make_notes(VersionedNote, postgres_url, after_check=meeting(postgres_url))
    answers = race(lambda: notes.send("a"), lambda: notes.send("b"))
    won, lost = sorted(answers, key=lambda response: response.status_code)
    assert (won.status_code, refusal(lost)) == (200, (409, "CONFLICT"))
    assert notes.texts() == [won.json()["data"]["text"], "other"]


def test_a_plain_value_is_compared_by_its_hash(app, client):
    value = {"colour": "red"}
    app.get("/setting")(lambda: value)

    @app.put("/setting")
    def write(colour: str, if_match: IfMatch):
        if_match.check(value)
        value["colour"] = colour

    headers = {"If-Match": client.get("/setting").headers["etag"]}
    assert client.put("/setting?colour=blue", headers=headers).status_code == 200
    assert refusal(client.put("/setting?colour=green", headers=headers)) == FAILED
    assert value == {"colour": "blue"}


@both_tables
@pytest.mark.parametrize("coding", ["-gzip", "-br", "-zstd", "--gzip"])
def test_a_tag_that_a_compressing_proxy_changed_still_matches(make_notes, table, coding):
    notes = make_notes(table)
    tag = f'{notes.tag()[:-1]}{coding}"'
    assert notes.client.get("/notes/1", headers={"If-None-Match": tag}).status_code == 304
    assert notes.send("new", tag).status_code == 200
    assert refusal(notes.send("lost", tag)) == FAILED
    assert notes.texts() == ["new", "other"]


class Rate(BaseModel):
    rate: float


class Spaced(JSONResponse):
    def render(self, content):
        return super().render(content).replace(b":", b": ")


@pytest.mark.parametrize("rate", [0.00001, 1e-7, 1e22])
@pytest.mark.parametrize("how", ["model", "built", "class", "own class"])
def test_a_tag_matches_whichever_encoder_the_read_used(app, client, rate, how):
    value = {"rate": rate}
    classes = {"class": {"response_class": JSONResponse}, "own class": {"response_class": Spaced}}

    @app.get("/rate", response_model=Rate, **classes.get(how, {}))
    def read():
        return JSONResponse(value) if how == "built" else value

    @app.put("/rate")
    def write(if_match: IfMatch):
        if_match.check(value)
        value["rate"] *= 2

    headers = {"If-Match": client.get("/rate").headers["etag"]}
    assert client.put("/rate", headers=headers).status_code == 200
    assert refusal(client.put("/rate", headers=headers)) == FAILED
    assert value == {"rate": rate * 2}


class Rack(BaseModel):
    slots: frozenset[int] | None


class Store(BaseModel):
    codes: set[int]
    racks: dict[str, list[Rack]]
    queue: list[int]


@pytest.mark.parametrize("model", [Page[Rack], Page[Rack] | None], ids=["page", "union"])
def test_the_order_of_a_set_is_no_part_of_a_pages_tag(app, client, model):
    order = [0, 8]

    @app.get("/racks", response_model=model)
    def read(paging=Depends(Collection(Rack).by_page)):
        return paging.page([{"slots": order}], total=1)

    first = client.get("/racks")
    order.reverse()
    second = client.get("/racks")
    assert second.content != first.content
    assert second.headers["etag"] == first.headers["etag"]


def test_the_order_of_a_set_is_no_part_of_a_tag_but_that_of_a_list_is(app, client):
    # These two collide, so a set lists them as they were added: as two workers might.
    order, queue = [0, 8], [0, 8]

    @app.get("/store", response_model=Store)
    def read():
        return {"codes": order, "racks": {"a": [{"slots": order}]}, "queue": queue}

    @app.put("/store")
    def write(if_match: IfMatch):
        if_match.check(read())

    first = client.get("/store")
    tag = first.headers["etag"]
    order.reverse()
    assert client.get("/store").content != first.content
    assert client.get("/store", headers={"If-None-Match": tag}).status_code == 304
    assert client.put("/store", headers={"If-Match": tag}).status_code == 200
    queue.reverse()
    assert client.get("/store", headers={"If-None-Match": tag}).status_code == 200
    assert refusal(client.put("/store", headers={"If-Match": tag})) == FAILED


def test_changing_a_list_in_place_is_not_taken_for_another_writer(app, surefoot, client):
    class Base(DeclarativeBase):
        pass

    class Basket(Base):
        __tablename__ = "baskets"
        id: Mapped[int] = mapped_column(primary_key=True)
        fruit: Mapped[list] = mapped_column(MutableList.as_mutable(JSON))

    class Shown(BaseModel):
        fruit: list[str]

    Base.metadata.create_all(surefoot.engine)
    add(surefoot, Basket(id=1, fruit=["fig"]))
    Session = Annotated[object, Depends(surefoot.sync_session)]

    @app.get("/basket", response_model=Shown)
    def read(session: Session):
        return session.get(Basket, 1)

    @app.put("/basket")
    def write(if_match: IfMatch, session: Session):
        if_match.check(basket := session.get(Basket, 1))
        basket.fruit.append("plum")
        session.commit()

    headers = {"If-Match": client.get("/basket").headers["etag"]}
    assert client.put("/basket", headers=headers).status_code == 200
    assert client.get("/basket").json()["data"] == {"fruit": ["fig", "plum"]}


def test_a_handlers_own_tag_is_kept_and_honoured(app, client):
    @app.get("/own")
    def read(response: Response):
        response.headers["ETag"] = 'W/"1.2.3"'

    assert client.get("/own").headers.get_list("etag") == ['W/"1.2.3"']
    assert client.get("/own", headers={"If-None-Match": '"1.2.3"'}).status_code == 304
    assert client.get("/own", headers={"If-Match": '"1.2.3"'}).status_code == 200


def test_an_error_is_never_304(app, client):
    @app.get("/gone")
    def gone():
        raise ApiError("RESOURCE_NOT_FOUND")

    response = client.get("/gone", headers={"If-None-Match": "*"})
    assert (response.status_code, response.headers.get("etag")) == (404, None)


@pytest.mark.parametrize(
    ("method", "header"),
    [*((m, "If-Match") for m in ("POST", "PUT", "PATCH", "DELETE")), ("PUT", "If-None-Match")],
)
def test_a_route_that_cannot_evaluate_a_precondition_says_so(app, client, method, header):
    ran = []
    app.api_route("/blind", methods=[method])(lambda: ran.append(1))
    response = client.request(method, "/blind", headers={header: "*"})
    assert (refusal(response), ran) == (FAILED, [])
    assert f"cannot evaluate {header}" in response.json()["error"]["message"]


@pytest.mark.parametrize("method", ["PUT", "PATCH"])
@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_handler_that_forgets_to_check_commits_nothing(
    app, surefoot, client, caplog, method, header
):
    @app.api_route("/forgetful", methods=[method])
    async def write(if_match: IfMatch, session: Annotated[object, Depends(surefoot.session)]):
        session.add(Note(text="lost"))
        await session.commit()

    response = client.request(method, "/forgetful", headers={header: "*"})
    assert (refusal(response), texts(surefoot)) == ((500, "INTERNAL_ERROR"), [])
    assert "did not call check()" in caplog.text


def test_a_router_may_require_if_match_of_its_updates(app, client):
    router, ran = APIRouter(dependencies=[policy(if_match="required")]), []
    router.get("/thing")(lambda: 1)
    router.post("/thing")(lambda: 1)

    @router.put("/thing")
    def write(if_match: IfMatch):
        ran.append(if_match.check(1))

    app.include_router(router)
    assert (refusal(client.put("/thing")), ran) == ((428, "PRECONDITION_REQUIRED"), [])
    assert client.post("/thing").status_code == 200
    tag = client.get("/thing").headers["etag"]
    assert client.put("/thing", headers={"If-Match": tag}).status_code == 200


def test_requiring_if_match_without_evaluating_it_stops_start_up(app, serve):
    app.put("/thing", dependencies=[policy(if_match="required")])(lambda: 1)
    with pytest.raises(ConfigurationError, match="PUT /thing requires If-Match"):
        serve(app)


@both_tables
def test_the_check_also_guards_a_write_made_with_a_statement(make_notes, postgres_url, table):
    notes, meet = make_notes(table, postgres_url), meeting(postgres_url)
    Session = Annotated[object, Depends(notes.surefoot.sync_session)]

    @notes.app.post("/notes/{id}:append")
    def append(id: int, if_match: IfMatch, session: Session):
        if_match.check(session.get(table, id))
        meet()
        session.execute(update(table).where(table.id == id).values(text=table.text + "!"))
        session.commit()

    headers = {"If-Match": notes.tag()}
    answers = race(*[lambda: notes.client.post("/notes/1:append", headers=headers)] * 2)
    assert sorted(response.status_code for response in answers) == [200, 412]
    assert notes.texts() == ["old!", "other"]


@both_tables
def test_another_versioned_row_of_the_request_does_not_speak_for_the_resource(make_notes, table):
    notes = make_notes(table)
    add(notes.surefoot, VersionedNote(id=9, text="an account"))

    @notes.app.get("/account/notes/1", response_model=Text)
    async def read(session: Annotated[object, Depends(notes.surefoot.session)]):
        await session.get(VersionedNote, 9)
        return await session.get(table, 1)

    tag = notes.client.get("/account/notes/1").headers["etag"]
    assert notes.send("new", tag).status_code == 200
    assert refusal(notes.send("lost", tag)) == FAILED
