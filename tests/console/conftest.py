from contextlib import ExitStack

import pytest

from tests.console.office import Office


@pytest.fixture
def open_office():
    with ExitStack() as stack:

        def start(database_url, **options):
            office = Office(database_url, **options)
            stack.callback(office.surefoot.engine.dispose)
            stack.callback(office.surefoot.close)
            stack.enter_context(office.client)
            return office

        yield start


@pytest.fixture
def office(open_office, database_url):
    return open_office(database_url)


@pytest.fixture
def small(open_office, sqlite_url):
    """For the rules in which the database plays no part."""
    return open_office(sqlite_url)
