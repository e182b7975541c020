"""A URL reaches the server that psql would reach, through async and blocking sessions alike."""

import os
import ssl
import subprocess
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from urllib.parse import quote

import pytest
from sqlalchemy import text

from surefoot import ConfigurationError, Surefoot
from tests.db.conftest import execute
from tests.idempotency.shop import replayed
from tests.support.services import Postgres, find_program, free_port

pytestmark = pytest.mark.anyio

WHERE = """
    SELECT current_database(), current_user, inet_server_addr() IS NULL, ssl,
        current_setting('application_name'), current_setting('work_mem')
    FROM pg_stat_ssl WHERE pid = pg_backend_pid()
"""


@pytest.fixture(scope="module")
def server():
    """It has a socket, TLS, and a role that needs its password."""
    with TemporaryDirectory() as sockets, ExitStack() as stack:
        os.chmod(sockets, 0o777)
        settings = {"unix_socket_directories": sockets}
        server = stack.enter_context(Postgres(fsync=False, settings=settings))
        folder = server.directory
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        subprocess.run(
            [
                *(find_program("openssl", "openssl"), "req", "-x509", "-nodes", "-days", "2"),
                *("-newkey", "rsa:2048", "-keyout", key, "-out", certificate),
                *("-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"),
            ],
            check=True,
            capture_output=True,
            user=folder.stat().st_uid,
        )
        execute(
            server.url,
            "CREATE DATABASE shop",
            """CREATE ROLE "me@corp" SUPERUSER LOGIN PASSWORD 'a+b/c@d'""",
            "ALTER SYSTEM SET ssl = on",
            f"ALTER SYSTEM SET ssl_cert_file = '{certificate}'",
            f"ALTER SYSTEM SET ssl_key_file = '{key}'",
        )
        rules = folder / "data" / "pg_hba.conf"
        rules.write_text(f'host all "me@corp" all scram-sha-256\n{rules.read_text()}')
        server.restart()
        yield {
            "port": server.port,
            "tcp": f"127.0.0.1:{server.port}",
            "dead": free_port(),
            "socket": sockets,
            "quoted_socket": quote(sockets, safe=""),
            "certificate": certificate,
        }


async def asked(url, question=WHERE):
    """What an async session answers, and what a blocking one does."""
    surefoot = Surefoot(url)
    try:
        async with surefoot.open_session() as session:
            first = tuple((await session.execute(text(question))).one())
        with surefoot.open_sync_session() as session:
            return first, tuple(session.execute(text(question)).one())
    finally:
        await surefoot.aclose()


@pytest.mark.parametrize(
    "form",
    [
        "postgres@127.0.0.1:{dead},{tcp}/shop",
        "postgres@127.0.0.1:{dead},{tcp}/shop?target_session_attrs=read-write",
        "postgres@[::1]:{dead},{quoted_socket}:{port}/shop",
        "postgres@/shop?host=127.0.0.1,127.0.0.1&port={dead},{port}",
        "postgres@/shop?host={socket},127.0.0.1&port={port}",
        "postgres@{quoted_socket}:{port}/shop",
        "postgres@{tcp}/shop?host={socket}",
        "/shop?host={socket}&port={port}&user=postgres",
        "nobody@127.0.0.1:{dead}/other?port={port}&dbname=shop&user=postgres",
        "{tcp}/shop?user=me@corp&password=a+b/c@d",
        "me%40corp:a+b%2Fc%40d@{tcp}/sh%6Fp",
        "postgres@{tcp}?dbname=shop&application_name=a+b%20c",
        "postgres@{tcp}/shop?options=-c%20work_mem%3D7MB",
        "postgres@{tcp}/shop?sslmode=require&sslmode=disable",
        "postgres@{tcp}/shop?sslmode=verify-full&sslrootcert={certificate}",
        "postgres@{tcp}/shop?sslrootcert=system",
        "postgres@{tcp}/shop?ssl=true",
    ],
)
async def test_a_url_is_read_as_libpq_reads_it(server, monkeypatch, form):
    monkeypatch.setenv("SSL_CERT_FILE", str(server["certificate"]))
    url = "postgresql://" + form.format(**server)
    (expected,) = execute(url, WHERE)
    assert expected[0] == "shop"
    assert await asked(url) == (expected, expected)


@pytest.mark.parametrize(
    "form",
    [
        "+asyncpg://postgres@{tcp}/shop?ssl=require&timeout=9&statement_cache_size=0",
        "+asyncpg://postgres@/shop?host=127.0.0.1:{dead}&host={tcp}",
        "+psycopg://postgres@/shop?host={tcp}&options=-c+work_mem%3D4MB",
        "://me@corp:a+b/c%40d@{tcp}/shop?SSLMODE=Require",
    ],
)
async def test_so_is_a_url_that_was_written_for_sqlalchemy(server, form):
    first, second = await asked("postgresql" + form.format(**server))
    assert first == second and first[0] == "shop"


async def test_a_statement_cache_of_no_size_keeps_no_statement(open_shop, postgres_url):
    def count_prepared(session):
        for _ in range(8):
            session.execute(text("SELECT 4242"))
        listed = session.scalars(text("SELECT statement FROM pg_prepared_statements"))
        return listed.all().count("SELECT 4242")

    url = postgres_url.replace("postgresql:", "postgresql+asyncpg:")
    shop = open_shop(f"{url}{'&' if '?' in url else '?'}prepared_statement_cache_size=0")
    shop.route(count_prepared)
    assert (await shop.post()).json()["data"] == 0


async def test_the_systems_certificates_are_those_that_python_trusts(server, monkeypatch):
    # psycopg's own OpenSSL would look elsewhere.
    paths = ssl.get_default_verify_paths()._replace(cafile=str(server["certificate"]))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    url = "postgresql://postgres@{tcp}/shop?sslrootcert=system".format(**server)
    assert await asked(url, "SELECT 1") == ((1,), (1,))


async def test_the_systems_certificates_are_really_asked(server, open_shop):
    url = "postgresql://postgres@{tcp}/shop?sslrootcert=system".format(**server)
    shop = open_shop(url, create_tables=False)
    shop.route()
    assert ((await shop.post()).status_code, shop.runs) == (503, 0)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("postgresql://u:hunter2@127.0.0.1:1/x?schema=public", "no connection option named schema"),
        ("postgresql://u:hunter2@127.0.0.1:1/x?sslmode=sure", "sslmode must be one of"),
        ("postgresql://u:hunter2@127.0.0.1:1/x?connect_timeout=5s", "connect_timeout must be"),
        ("postgresql://127.0.0.1:1/x?sslrootcert=system&sslmode=require", "sslmode=verify-full"),
        ("postgresql://u:hunter2@127.0.0.1:port/x", "port must be a number"),
        ("postgresql://u:hunter2@127.0.0.1:99999/x", "port must be a number"),
        ("postgresql://u:hunter2@/x?host=127.0.0.1&port=1,2", "2 ports for 1 hosts"),
        ("postgresql://u:a@hunter2@127.0.0.1:1/x", "%40"),
        ("postgresql://u:hunter2@127.0.0.1:1/x?sslmode", "is not a URL"),
        ("sqlite://folder/app.db", "sqlite:///app.db"),
        ("sqlite:///app.db?mode=rw", "there is no database at app.db"),
        ("sqlite:///file:app.db?mode=rw&uri=true", "there is no database at app.db"),
        ("sqlite:///app.db?mode=ro", "lock and write"),
        ("sqlite:///file:app.db?nolock=1&uri=true", "lock and write"),
        ("sqlite:///file::memory:?uri=true", "name a file"),
        ("sqlite:///app.db?timeout=soon", "timeout in seconds"),
        ("sqlite+pysqlcipher:///app.db", "the driver pysqlcipher"),
    ],
)
async def test_a_url_that_cannot_be_followed_is_refused_by_name(monkeypatch, tmp_path, url, reason):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigurationError, match="APP_DATABASE_URL") as refusal:
        await asked(url)
    assert reason in str(refusal.value) and "hunter2" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning")
@pytest.mark.parametrize(
    "form",
    [
        "sqlite:///{}?mode=rw",
        "sqlite:///{}?mode=rw&uri=true",
        "sqlite:///file:{}?mode=rw&uri=true",
        "sqlite+aiosqlite:///file://{}?uri=true&mode=rwc&timeout=9",
    ],
)
async def test_sqlite_opens_the_file_that_is_named_and_counts_beside_it(open_shop, tmp_path, form):
    (file := tmp_path / "a@b.db").touch()
    shop = open_shop(form.format(file), rate_limit_enabled=True)
    shop.route()
    await shop.post()
    retry = await shop.post()
    assert replayed(retry) and "x-ratelimit-remaining" in retry.headers
    assert shop.titles() == ["a"]
    files = {path.name.removesuffix("-wal").removesuffix("-shm") for path in tmp_path.iterdir()}
    assert files == {"a@b.db", "a@b.db-surefoot", "a@b.db-surefoot-workers"}


@pytest.mark.parametrize("url", ["sqlite:///shop.db", "sqlite:///file:shop.db?uri=true"])
async def test_sqlite_keeps_its_file_when_the_working_directory_changes(
    open_shop, tmp_path, monkeypatch, url
):
    for name in "first home", "elsewhere":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "first home")
    shop = open_shop(url, rate_limit_enabled=True)
    shop.route()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert (await shop.post()).status_code == 201
    assert replayed(await shop.post()) and shop.titles() == ["a"]
    assert list((tmp_path / "elsewhere").iterdir()) == []


@pytest.mark.parametrize(("query", "milliseconds"), [("", 5000), ("?timeout=30", 30_000)])
async def test_sqlite_waits_for_another_process_as_long_as_the_url_says(
    open_shop, tmp_path, query, milliseconds
):
    shop = open_shop(f"sqlite:///{tmp_path}/shop.db{query}")
    assert shop.query("PRAGMA busy_timeout") == [(milliseconds,)]
