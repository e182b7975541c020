"""Back ends for the whole suite. Each xdist worker starts its own, on first use."""

import gc
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.releases import SKIPPED
from tests.support.services import ExistingPostgres, MissingService, PgBouncer, Postgres, Redis

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# The long tests: whatever kills, freezes, installs or waits, and every repeat behind PgBouncer.
_LONG_PATHS = (
    "tests/test_adopting.py",
    "tests/test_checkout_page.py",
    "tests/test_released_manual.py",
    "tests/test_tutorial.py",
    "tests/cli/test_demo.py",
    "tests/cli/test_install.py",
    "tests/cli/test_new.py",
    "tests/client/test_served.py",
    "tests/db/test_bounds.py",
    "tests/db/test_faults.py",
    "tests/db/test_readiness.py",
    "tests/db/test_workers.py",
    "tests/faults/",
    "tests/idempotency/test_servers.py",
    "tests/operations/test_kills.py",
    "tests/operations/test_large_responses.py",
    "tests/operations/test_workers.py",
    "tests/ratelimit/test_outages.py",
    "tests/ratelimit/test_processes.py",
    "tests/ratelimit/test_redis.py",
    "tests/torture/",
    "tests/web/test_served.py",
)
_LONG_WORDS = (
    "pgbouncer",
    "schemathesis",
    "200_000_rows",
    "retry_after_is_waited_out",
    "four_workers",
    "a_newer_release_wrote",
    "a_hung_step",
)
# Outside these folders, a test's repeat on PostgreSQL is long too, and its run on SQLite is not.
_ALWAYS_ON_POSTGRESQL = ("tests/db/", "tests/idempotency/")


def pytest_itemcollected(item: pytest.Item) -> None:
    is_repeat = "postgres" in item.name.partition("[")[2]
    if (
        item.nodeid.startswith(_LONG_PATHS)
        or any(word in item.nodeid for word in _LONG_WORDS)
        or (is_repeat and not item.nodeid.startswith(_ALWAYS_ON_POSTGRESQL))
    ):
        item.add_marker(pytest.mark.long)
    for part, reason in SKIPPED.items():
        if part in item.nodeid:
            item.add_marker(pytest.mark.skip(reason))


def pytest_collection_finish() -> None:
    # Scanning thousands of collected tests would make each full garbage collection long enough to
    # fail a test that depends on a time-out.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """A missing service skips the test, except in CI, where a skip would pass for coverage."""
    try:
        return (yield)
    except MissingService as missing:
        outcome = pytest.fail if os.environ.get("CI") else pytest.skip
        raise outcome.Exception(str(missing)) from None


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(scope="session")
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture(autouse=True)
def _no_inherited_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.upper().startswith("APP_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _no_loop_left_running() -> Iterator[None]:
    """Fail a test that leaves Surefoot's private loop running, as it would log into later tests."""
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.name == "surefoot":
            thread.join(15)
            assert not thread.is_alive(), "The test must call `close()` on its `Surefoot`."


@pytest.fixture(scope="session")
def postgres() -> Iterator[ExistingPostgres]:
    """Shared, and maybe not ours: a test that stops PostgreSQL starts its own `Postgres()`."""
    if url := os.environ.get("SUREFOOT_TEST_POSTGRES_URL"):
        yield ExistingPostgres(url)
    else:
        with Postgres(fsync=False) as server:
            yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres: ExistingPostgres) -> Iterator[PgBouncer]:
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture(scope="session")
def redis() -> Iterator[Redis]:
    with Redis() as server:
        yield server


@pytest.fixture
def postgres_url(postgres: ExistingPostgres) -> Iterator[str]:
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def pgbouncer_url(pgbouncer: PgBouncer) -> Iterator[str]:
    url = pgbouncer.create_database()
    yield url
    pgbouncer.drop_database(url)


@pytest.fixture
def sqlite_url(tmp_path: Path) -> str:
    return f"sqlite:///{tmp_path / 'app.db'}"


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request: pytest.FixtureRequest) -> str:
    fixture = {"sqlite": "sqlite_url", "postgresql": "postgres_url"}[request.param]
    return request.getfixturevalue(fixture)


@pytest.fixture
def redis_url(redis: Redis) -> str:
    # An earlier test may have left it stopped or frozen.
    redis.start()
    redis.thaw()
    redis.flush()
    return redis.url
