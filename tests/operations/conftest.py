import inspect
import sys
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import text

from surefoot.testing import move_clock, run_until_idle
from tests.operations.checkout import Checkout
from tests.operations.shop import Base, Shop
from tests.support.server import Server
from tests.support.services import wait_until

SUCCEEDED = ("SUCCEEDED", None)
CANCELLED = ("CANCELLED", "OPERATION_CANCELLED")
UNKNOWN = ("FAILED", "IDEMPOTENT_OUTCOME_UNKNOWN")
FAULT = ("FAILED", "INTERNAL_ERROR")


def eventually(look, timeout=60):
    return wait_until(look, timeout, "It had not happened")


def bearing(token):
    return {"Authorization": f"Bearer {token}"}


class Polling:
    def start(self, name, items=None, **task):
        response = self.post(f"/v1/starts/{name}", json=task if items is None else items)
        assert response.status_code == 202, response.text
        return response.headers["Location"]

    def look(self, url):
        response = self.get(url)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def outcome(self, url, **patience):
        eventually(lambda: self.look(url)["status"] not in ("PENDING", "RUNNING"), **patience)
        return self.look(url)


class Client(Polling, TestClient):
    def __init__(self, app, **options):
        super().__init__(app, headers=bearing("ana"), raise_server_exceptions=False, **options)


class Worker(Server):
    """A process that serves no port, and is ready once it has logged `line`."""

    def __init__(self, command, env, line):
        super().__init__(command=[sys.executable, "-m", *command], env=env)
        self._line = line

    def _ready(self):
        return self._line in self._log_since_start()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["async", "sync"])
def kind(request):
    return request.param


@pytest.fixture
def open_shop(tmp_path, stack):
    def open_shop(database, serve=True, make=Shop, **options):
        shop = make(tmp_path, database, **{"operations_grace": "500ms", **options})
        Base.metadata.create_all(shop.surefoot.engine)
        stack.callback(shop.surefoot.engine.dispose)
        stack.callback(shop.surefoot.close)
        shop.client = Client(shop.app)
        if serve:
            stack.enter_context(shop.client)
        return shop

    return open_shop


@pytest.fixture
def shop(database_url, open_shop):
    return open_shop(database_url)


@pytest.fixture
def checkout(database_url, open_shop):
    return open_shop(database_url, make=Checkout)


@pytest.fixture
def small(sqlite_url, open_shop):
    """For the rules in which the database plays no part."""
    return open_shop(sqlite_url, make=Checkout)


class _Blocking:
    """A context whose `await`s block, so that one coroutine can also test a `def` operation."""

    def __init__(self, context):
        self._context = context

    def __getattr__(self, name):
        if not hasattr(self._context, f"{name}_sync"):
            return getattr(self._context, name)

        async def call(*args, **kwargs):
            return getattr(self._context, f"{name}_sync")(*args, **kwargs)

        return call


@pytest.fixture
def flow(kind):
    """Turn an async operation that awaits only its context into one of this `kind`."""

    def as_def(function):
        def operation(context, **input):
            try:
                function(context=_Blocking(context), **input).send(None)
            except StopIteration as end:
                return end.value
            raise AssertionError("It awaited something other than its context.")

        operation.__signature__ = inspect.signature(function)
        operation.__annotations__ = function.__annotations__
        operation.__module__, operation.__qualname__ = function.__module__, function.__qualname__
        return operation

    return as_def if kind == "sync" else lambda function: function


def id_of(url):
    return url.rpartition("/")[2]


def idle(shop, url, advance="0s"):
    """The operation once all that is due has run."""
    run_until_idle(shop.surefoot, advance)
    return shop.client.look(url)


def hurry(shop, url, by="20s"):
    """The outcome, with the clock moved on through each pause."""

    def has_ended():
        if (status := shop.client.look(url)["status"]) == "PENDING":
            move_clock(shop.surefoot, by)
        return status not in ("PENDING", "RUNNING")

    eventually(has_ended)
    return shop.client.look(url)


def own_rows(shop, table):
    prefix = "surefoot_" if shop.surefoot.engine.name == "sqlite" else "surefoot."
    with shop.surefoot.engine.connect() as connection:
        return connection.execute(text(f"SELECT * FROM {prefix}{table}")).all()


def ending(outcome):
    return outcome["status"], outcome.get("error", {}).get("code")


@pytest.fixture
def make_worker(tmp_path, stack):
    def make_worker(
        database,
        command=("surefoot", "worker", "tests.operations.served:app"),
        line="Running operations",
        **env,
    ):
        env = {
            "APP_DATABASE_URL": database,
            "APP_IDEMPOTENCY_LEASE": "2s",
            "APP_OPERATIONS_GRACE": "500ms",
            "SHOP_DIRECTORY": str(tmp_path),
            **env,
        }
        return stack.enter_context(Worker(command, env, line))

    return make_worker


@pytest.fixture
def any_url(request):
    """For `parametrize(..., indirect=True)` over sqlite, postgres and pgbouncer."""
    return request.getfixturevalue(f"{request.param}_url")
