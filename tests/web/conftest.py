from contextlib import ExitStack

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from surefoot import Surefoot
from tests.web.shop import Base, authenticate


@pytest.fixture
def make_surefoot(sqlite_url):
    made = []

    def make(database=sqlite_url, **options):
        made.append(surefoot := Surefoot(database, authenticate=authenticate, **options))
        Base.metadata.create_all(surefoot.engine)
        return surefoot

    yield make
    for surefoot in made:
        surefoot.close()


@pytest.fixture
def surefoot(make_surefoot):
    return make_surefoot()


@pytest.fixture
def app(surefoot):
    surefoot.install(app := FastAPI())
    return app


@pytest.fixture
def serve(make_surefoot):
    """Starts an app. It asks for `make_surefoot` so that the app stops before that closes."""
    with ExitStack() as stack:

        def start(app, **options):
            options = {"raise_server_exceptions": False, **options}
            return stack.enter_context(TestClient(app, **options))

        yield start


@pytest.fixture
def client(app, serve):
    """The app is running already; a test adds the routes that it needs."""
    return serve(app)
