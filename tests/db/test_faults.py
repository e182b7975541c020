"""What a client is told when the database refuses, and how the service recovers."""

import secrets

import pytest
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from surefoot import policy
from tests.db.conftest import execute, hang_up
from tests.idempotency.shop import code, create, replayed

pytestmark = pytest.mark.anyio


def running(statement, **values):
    def work(session):
        session.execute(text(statement), values)
        session.commit()

    return work


@pytest.mark.parametrize("action", ["RESTRICT", "NO ACTION"])
async def test_deleting_a_row_that_another_refers_to_is_409(open_shop, database_url, action):
    shop = open_shop(database_url)
    shop.query(f"CREATE TABLE lines (parent integer REFERENCES orders ON DELETE {action})")
    shop.query("INSERT INTO orders (id, title) VALUES (1, 'kept')")
    shop.query("INSERT INTO lines VALUES (1)")
    shop.route(running("DELETE FROM orders"))
    assert code(await shop.post()) == (409, "CONFLICT")
    assert shop.titles() == ["kept"]


async def test_an_apps_own_trigger_is_no_conflict(open_shop, sqlite_url):
    shop = open_shop(sqlite_url)
    shop.query("CREATE TRIGGER t BEFORE INSERT ON orders BEGIN SELECT raise(ABORT, 'no'); END")
    shop.route()
    assert code(await shop.post()) == (500, "INTERNAL_ERROR")


async def test_a_value_too_large_for_its_index_is_400_and_frees_the_key(open_shop, postgres_url):
    shop, references = open_shop(postgres_url), ["short", secrets.token_hex(8000)]
    shop.route(lambda session: create(session, reference=references.pop()))
    assert code(await shop.post()) == (400, "VALIDATION_FAILED")
    assert (await shop.post()).status_code == 201


async def test_a_value_too_large_for_sqlite_is_400(open_shop, sqlite_url):
    shop = open_shop(sqlite_url)
    shop.route(running("INSERT INTO orders (title) VALUES (zeroblob(2000000000))"))
    assert code(await shop.post()) == (400, "VALIDATION_FAILED")


@pytest.mark.parametrize(
    ("state", "message", "status"),
    [
        ("54000", "database is not accepting commands to avoid wraparound data loss", 503),
        ("58030", "could not read block", 503),
        ("55000", "currval is not yet defined", 500),
        ("42501", "permission denied", 500),
    ],
)
async def test_a_state_is_judged_by_what_it_means_in_a_statement(
    open_shop, postgres_url, state, message, status
):
    shop = open_shop(postgres_url)
    shop.route(running(f"DO $$ BEGIN RAISE '{message}' USING ERRCODE = '{state}'; END $$"))
    assert (await shop.post()).status_code == status


@pytest.mark.parametrize(
    ("refuse", "allow"),
    [
        ("ALTER ROLE {role} NOLOGIN", "ALTER ROLE {role} LOGIN"),
        (
            "ALTER DATABASE {db} ALLOW_CONNECTIONS false",
            "ALTER DATABASE {db} ALLOW_CONNECTIONS true",
        ),
        ("ALTER DATABASE {db} RENAME TO {role}", "ALTER DATABASE {role} RENAME TO {db}"),
        ("REVOKE CONNECT ON DATABASE {db} FROM PUBLIC", "GRANT CONNECT ON DATABASE {db} TO PUBLIC"),
    ],
    ids=["28000", "55000", "3D000", "42501"],
)
async def test_any_refusal_to_connect_is_503(
    open_shop, postgres, postgres_url, role, refuse, allow
):
    names = {"role": role.name, "db": make_url(postgres_url).database}
    execute(postgres_url, "GRANT CREATE ON DATABASE {db} TO {role}".format(**names))
    shop = open_shop(role.url)
    shop.route()
    assert (await shop.post("before")).status_code == 201
    hang_up(postgres, names["db"])
    execute(postgres.url, refuse.format(**names))
    try:
        # The first finds its connection dead, and the others are refused a new one.
        for _ in range(3):
            assert code(await shop.post()) == (503, "DEPENDENCY_UNAVAILABLE")
    finally:
        execute(postgres.url, allow.format(**names))
    assert (await shop.post()).status_code == 201


@pytest.mark.parametrize("engine_of", ["library", "app"])
@pytest.mark.parametrize(
    ("key", "options"), [(None, {}), ("k", {}), ("k", {"outside_effects": True})], ids=str
)
async def test_writes_resume_after_a_failover(
    open_shop, postgres_url, is_async, failover, engine_of, key, options
):
    engine = None
    if engine_of == "app":
        make, driver = (create_async_engine, "asyncpg") if is_async else (create_engine, "psycopg")
        engine = make(make_url(postgres_url).set(drivername=f"postgresql+{driver}"))
    shop = open_shop(engine or postgres_url)
    shop.route(create, policy(**options))
    assert (await shop.post("before")).status_code == 201

    with failover():
        for _ in range(3):
            assert code(await shop.post(key)) == (503, "DEPENDENCY_UNAVAILABLE")
        # This leaves a read-only connection in the pool.
        assert replayed(await shop.post("before"))
    for number in range(4):
        # A handler with outside effects that meets it has that failure stored.
        if (status := (await shop.post(f"{key}{number}" if options else key)).status_code) != 503:
            break
    assert status == 201
    assert execute(postgres_url, "SELECT count(*) FROM orders") == [(2,)]
    if engine is not None:
        await engine.dispose() if is_async else engine.dispose()
