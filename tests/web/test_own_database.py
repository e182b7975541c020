"""An app keeps its database as it had it, and may do as it likes with its tables."""

import pytest
import sqlalchemy as sa
from fastapi import Depends, FastAPI
from sqlalchemy.orm import Session

from surefoot import ApiError, ConfigurationError
from tests.support.releases import release_of
from tests.support.services import wait_until
from tests.web.keyed_write import add_write, assert_written_once
from tests.web.shop import ANA, AUTHENTICATED, Base, Note, texts


def drop_every_table(engine):
    tables = sa.MetaData()
    for schema in (None, "surefoot") if engine.name == "postgresql" else (None,):
        tables.reflect(engine, schema=schema)
    tables.drop_all(engine)
    Base.metadata.create_all(engine)


@pytest.mark.parametrize("secret", [None, "a secret of the app's own, 32 long"])
def test_keyed_requests_recover_after_a_restore_drops_every_table(
    make_surefoot, serve, database_url, secret
):
    def start_worker():
        (surefoot := make_surefoot(database_url, secret=secret)).install(app := FastAPI())
        add_write(app, surefoot)
        return serve(app), surefoot

    running = [start_worker(), start_worker()]
    assert_written_once(*running[0])
    drop_every_table(running[0][1].engine)
    first, _ = assert_written_once(*running[1])
    # A worker that starts now shares the secret, and so the keys, of those that ran before.
    for client, _ in (running[0], start_worker()):
        retry = client.post("/notes", headers=first.request.headers)
        assert (retry.content, retry.headers["Idempotent-Replayed"]) == (first.content, "true")


def test_the_reaper_makes_dropped_tables_again(make_surefoot, serve, database_url):
    (surefoot := make_surefoot(database_url, idempotency_ttl="1s")).install(app := FastAPI())
    client = serve(app)
    drop_every_table(surefoot.engine)

    async def is_ready():
        try:
            return await surefoot.check_ready() is None
        except ApiError:
            return False

    wait_until(lambda: client.portal.call(is_ready), 30, "the tables are still missing")


def test_an_own_sqlite_engine_still_lets_orphans_be(make_surefoot, serve, sqlite_url):
    engine = sa.create_engine(sqlite_url)
    make_surefoot(engine, envelope=False).install(app := FastAPI())
    with Session(engine) as session:
        session.add_all([Note(id=1, text="parent"), Note(id=2, text="child", parent=1)])
        session.commit()

    def get_session():
        with Session(engine) as session:
            yield session

    @app.post("/purge", dependencies=AUTHENTICATED)
    def purge(session=Depends(get_session)):
        session.execute(sa.delete(Note).where(Note.id == 1))
        session.commit()
        return session.scalar(sa.text("PRAGMA foreign_keys"))

    client = serve(app)
    for headers in (ANA | {"Idempotency-Key": "k"}, ANA):
        response = client.post("/purge", headers=headers)
        assert (response.status_code, response.json()) == (200, 0)


@pytest.mark.parametrize("style", ["return", "yield"])
def test_an_overridden_session_is_committed_or_refused_by_name(make_surefoot, serve, caplog, style):
    (surefoot := make_surefoot(commit_on_success=True)).install(app := FastAPI())

    @app.post("/notes", dependencies=AUTHENTICATED)
    def create(session=Depends(surefoot.sync_session)):
        session.add(Note(text="a"))

    def yielding():
        with session:
            yield session

    with Session(surefoot.engine) as session:
        override = yielding if style == "yield" else lambda: session
        app.dependency_overrides[surefoot.sync_session] = override
        status = serve(app).post("/notes", headers=ANA).status_code
    is_refused = style == "yield" and release_of("fastapi") < (0, 118)
    assert (status, texts(surefoot)) == ((500, []) if is_refused else (200, ["a"]))
    assert ("a function that returns the session" in caplog.text) == is_refused


def test_an_emptied_table_of_versions_is_refused_by_name(make_surefoot, serve, sqlite_url):
    (first := make_surefoot(sqlite_url)).install(app := FastAPI())
    serve(app)
    with first.engine.begin() as connection:
        connection.execute(sa.text("DELETE FROM surefoot_version"))
    make_surefoot(sqlite_url).install(app := FastAPI())
    with pytest.raises(ConfigurationError, match="table of storage versions is empty"):
        serve(app)
