from contextlib import contextmanager
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends
from fastapi.testclient import TestClient

from tests.rest.pagination.library import Base, Book, create


class Library:
    def __init__(self, app, surefoot, client):
        self.app, self.surefoot, self.client = app, surefoot, client
        self.get, self.post = client.get, client.post

    def execute(self, statement, *parameters):
        with self.surefoot.engine.begin() as connection:
            result = connection.execute(statement, *parameters)
            return result.scalars().all() if result.returns_rows else None

    def add(self, rows, table=Book):
        with self.surefoot.open_sync_session() as session:
            session.add_all(made := [table(**row) for row in rows])
            session.commit()
        return [getattr(row, "id", None) for row in made]

    def count(self):
        return self.execute(sa.select(sa.func.count()).select_from(Book))[0]

    def page(self, path="/v1/books", **query):
        response = self.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def pages(self, path="/v1/books", **query):
        cursor = ""
        for _ in range(200):
            page = self.page(f"{path}:listByCursor", cursor=cursor, **query)
            yield page
            if (cursor := page["meta"]["cursor"]["next"]) is None:
                return
        raise AssertionError("The walk does not end.")

    def walk(self, path="/v1/books", **query):
        return [item for page in self.pages(path, **query) for item in page["data"]]

    def expose(self, collection, query, path="/v1/things", blocking=False):
        """Serve `query` at `path`, by number and by cursor."""
        for verb, reader in (("", collection.by_page), (":listByCursor", collection.by_cursor)):
            Paging = Annotated[object, Depends(reader)]

            async def things(
                session: Annotated[object, Depends(self.surefoot.session)], paging: Paging
            ):
                return await paging.fetch(session, query)

            def blocking_things(
                session: Annotated[object, Depends(self.surefoot.sync_session)], paging: Paging
            ):
                return paging.fetch(session, query)

            self.app.get(path + verb)(blocking_things if blocking else things)

    @contextmanager
    def statements(self):
        seen = []

        def note(_connection, _cursor, statement, parameters, *_):
            if "books" in statement or "reviews" in statement:
                seen.append((statement, parameters))

        sa.event.listen(sa.Engine, "before_cursor_execute", note)
        try:
            yield seen
        finally:
            sa.event.remove(sa.Engine, "before_cursor_execute", note)


@contextmanager
def open_library(url):
    app, surefoot = create(url)
    Base.metadata.create_all(surefoot.engine)
    try:
        with TestClient(app, headers={"Authorization": "Bearer ana"}) as client:
            yield Library(app, surefoot, client)
    finally:
        surefoot.close()


@pytest.fixture
def library(database_url):
    with open_library(database_url) as library:
        yield library


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Five books, for tests that write nothing and whose answer no database affects."""
    with open_library(f"sqlite:///{tmp_path_factory.mktemp('shelf') / 'app.db'}") as library:
        library.add([{"title": f"Secret title {n}", "pages": 100 + n} for n in range(5)])
        yield library


def ids(items):
    return [item["id"] for item in items]


def refusal(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["code"] == "VALIDATION_FAILED"
    return error["details"]["field"], error["details"]["code"]
