import sqlite3
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import text

from surefoot import ConfigurationError, Surefoot
from tests.support.services import free_port


def test_a_service_that_may_not_migrate_starts_after_the_command(cli, open_shop, database_url):
    refused = Surefoot(database_url, auto_migrate=False)
    with pytest.raises(ConfigurationError, match="surefoot migrate"):
        refused.hit_sync("ana", "anything", "1/day")
    refused.close()
    assert "from storage version 0" in cli("migrate", "--database", database_url).output
    assert "up to date" in cli("migrate", "--database", database_url).output
    # The command fixes no secret, so the job that runs it need not know one.
    shop = open_shop(database_url, auto_migrate=False, secret="a-secret-for-this-test")
    assert shop.post("/v1/orders", "k").status_code == 201


def test_the_printed_sql_is_all_that_a_service_needs(cli, open_shop, database_url, tmp_path):
    script = cli("migrate", "--sql", "--database", database_url).stdout
    assert list(tmp_path.iterdir()) == []
    if database_url.startswith("sqlite"):
        with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    else:
        with psycopg.connect(database_url, autocommit=True) as connection:
            connection.execute(script)
    shop = open_shop(database_url, auto_migrate=False)
    assert [shop.post("/v1/orders", "k").status_code for _ in range(2)] == [201, 201]
    assert shop.orders() == 1


def test_sql_leaves_out_the_versions_that_are_applied(cli, mistake, sqlite_url):
    printed = cli("migrate", "--sql", "--after", 1, "--database", sqlite_url)
    assert printed.exit_code == 0
    assert "CREATE TABLE surefoot_version" not in printed.stdout
    assert "--sql" in mistake("migrate", "--after", 1, "--database", sqlite_url)


def test_a_newer_database_is_refused(shop, mistake, database_url):
    table = "surefoot_version" if database_url.startswith("sqlite") else "surefoot.version"
    with shop.surefoot.engine.begin() as connection:
        connection.execute(text(f"INSERT INTO {table} VALUES (99)"))
    assert "newer Surefoot" in mistake("migrate", "--database", database_url)


def test_an_unreachable_database_is_one_line_without_its_password(mistake):
    line = mistake("migrate", "--database", f"postgres://me:hunter2@127.0.0.1:{free_port()}/x")
    assert "database cannot be used" in line
    assert "hunter2" not in line
