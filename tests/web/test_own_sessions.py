"""What docs/howto/adopting.md promises to an app that keeps its own sessions."""

import pytest
from fastapi import Depends, FastAPI, HTTPException
from fastapi.testclient import TestClient
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from surefoot import Surefoot, policy
from tests.web.shop import ANA, AUTHENTICATED, Base, Note, authenticate, texts


@pytest.fixture
def engine(database_url):
    engine = create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def get_db(engine):
    def get_db():
        with Session(engine) as session:
            yield session

    return get_db


def write(session):
    session.add(Note(text=str(session.query(Note).count())))
    session.commit()
    session.close()


def post_twice(surefoot, handler, *dependencies):
    """The two statuses, and the number of rows afterwards."""
    surefoot.install(app := FastAPI())
    app.post("/notes", dependencies=[*AUTHENTICATED, *dependencies])(handler)
    headers = ANA | {"Idempotency-Key": "k"}
    with TestClient(app, headers=headers, raise_server_exceptions=False) as client:
        return [client.post("/notes").status_code for _ in range(2)], len(texts(surefoot))


def protecting(database):
    return Surefoot(database, envelope=False, authenticate=authenticate)


@pytest.mark.parametrize(
    ("error", "statuses"),
    [(None, [200, 200]), (HTTPException(402), [402, 402]), (OSError(), [500, 500])],
    ids=["success", "refusal", "fault"],
)
def test_a_handler_that_calls_its_dependency_itself_writes_once(engine, get_db, error, statuses):
    def handler():
        write(next(get_db()))
        if error:
            raise error

    assert post_twice(protecting(engine), handler) == (statuses, 1)


def test_a_dependencys_commit_is_seen_where_only_the_url_was_given(database_url, get_db):
    def handler(session=Depends(get_db)):
        write(session)
        raise HTTPException(402)

    assert post_twice(protecting(database_url), handler) == ([402, 402], 1)


def test_a_refusal_before_any_commit_frees_the_key(engine, get_db):
    refusals = [HTTPException(402)]

    def handler(session=Depends(get_db)):
        if refusals:
            raise refusals.pop()
        write(session)

    assert post_twice(protecting(engine), handler) == ([402, 200], 1)


def test_a_second_session_beside_surefoots_is_an_outside_effect(engine):
    surefoot = protecting(engine)

    def handler(session=Depends(surefoot.sync_session)):
        with surefoot.open_sync_session() as other:
            write(other)
        raise OSError

    assert post_twice(surefoot, handler, policy(outside_effects=True)) == ([500, 500], 1)
