from contextlib import AsyncExitStack

import pytest

from tests.idempotency.shop import opened

# For what the database and the kind of handler have no part in.
anywhere = pytest.mark.parametrize(
    ("url", "is_async"), [("sqlite", True)], indirect=True, ids=["sqlite"]
)
on_postgresql = pytest.mark.parametrize("url", ["postgresql", "pgbouncer"], indirect=True)
without_pooler = pytest.mark.parametrize("url", ["sqlite", "postgresql"], indirect=True)
either_way = pytest.mark.parametrize("key", [None, "k"], ids=["no key", "key"])
direct = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


def pytest_generate_tests(metafunc):
    """Every database and both kinds of handler, unless a test names its own."""
    chosen = " ".join(str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize"))
    if "url" in metafunc.fixturenames and "url" not in chosen:
        metafunc.parametrize("url", ["sqlite", "postgresql", "pgbouncer"], indirect=True)
    if "is_async" in metafunc.fixturenames and "is_async" not in chosen:
        metafunc.parametrize("is_async", [True, False], indirect=True, ids=["async", "sync"])


@pytest.fixture(scope="session")
def shared_postgresql(postgres):
    yield (url := postgres.create_database())
    postgres.drop_database(url)


@pytest.fixture(scope="session")
def shared_pgbouncer(pgbouncer):
    yield (url := pgbouncer.create_database())
    pgbouncer.drop_database(url)


@pytest.fixture
def url(request):
    name = "sqlite_url" if request.param == "sqlite" else f"shared_{request.param}"
    return request.getfixturevalue(name)


@pytest.fixture
def is_async(request):
    return request.param


@pytest.fixture
async def open_shop(url, is_async):
    """Two shops on one database share nothing else, as two worker processes would."""
    async with AsyncExitStack() as stack:

        async def open_shop(database=url, **options):
            return await stack.enter_async_context(opened(database, is_async, **options))

        yield open_shop


@pytest.fixture
async def shop(open_shop):
    return await open_shop()
