import secrets
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

import psycopg
import pytest
from sqlalchemy import make_url

from tests.idempotency.shop import Base, Shop


def execute(url, *statements):
    """Gives the rows of the last statement."""
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def hang_up(postgres, database):
    clients = f"pg_stat_activity WHERE datname = '{database}'"
    execute(postgres.url, f"SELECT pg_terminate_backend(pid, 9000) FROM {clients}")


@pytest.fixture(params=[True, False], ids=["async", "sync"])
def is_async(request):
    return request.param


@pytest.fixture
async def open_shop(is_async):
    async with AsyncExitStack() as stack:

        def open_shop(database, *, create_tables=True, **options):
            shop = Shop(database, is_async, **options)
            stack.callback(shop.surefoot.close)
            stack.push_async_callback(shop.surefoot.aclose)
            if create_tables:
                Base.metadata.create_all(shop.surefoot.engine)
            return shop

        yield open_shop


@pytest.fixture
def role(postgres_url):
    """A role that may log in, and make tables in `public`."""
    name = f"shop_{secrets.token_hex(4)}"
    execute(
        postgres_url,
        f"CREATE ROLE {name} LOGIN PASSWORD '{name}'",
        f"GRANT CREATE ON SCHEMA public TO {name}",
    )
    url = make_url(postgres_url).set(username=name, password=name)
    yield SimpleNamespace(name=name, url=url.render_as_string(hide_password=False))
    execute(postgres_url, f"DROP OWNED BY {name} CASCADE", f"DROP ROLE {name}")


@pytest.fixture
def failover(postgres, postgres_url):
    """Connections that are opened inside it stay read-only, as those to an old primary do."""
    name = make_url(postgres_url).database

    @contextmanager
    def failover():
        execute(postgres.url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        hang_up(postgres, name)
        yield
        execute(postgres.url, f"ALTER DATABASE {name} RESET default_transaction_read_only")

    return failover
