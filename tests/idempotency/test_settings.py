"""Start-up: settings, database URLs, the storage version and the secret."""

import sqlite3
from datetime import timedelta

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from surefoot import Caller, ConfigurationError, Surefoot, policy
from surefoot.core.settings import read_settings
from surefoot.db.database import open_backend
from tests.idempotency.shop import Shop

OLD, NEW = "an old secret, long enough", "a new secret, long enough"


def start(database=None, *dependencies, **settings):
    app = FastAPI()
    Surefoot(database, **settings).install(app)
    app.post("/orders", dependencies=dependencies)(lambda: None)
    with TestClient(app):
        pass


def remembered(database, value, **settings):
    surefoot = Surefoot(database, **settings)
    try:
        return surefoot.run_once_sync(
            lambda _: value, principal="p", use_case="u", key="k", payload=None
        )
    finally:
        surefoot.close()


@pytest.mark.parametrize("scope", [{"tenant": 0}, {"org": 0}, {"tenant": 7}])
def test_a_tenant_or_org_that_is_not_text_is_refused(scope):
    with pytest.raises(ValueError, match="string or None"):
        Caller("ana", **scope)


def test_the_defaults():
    settings = read_settings({})
    times = (settings.idempotency_ttl, settings.idempotency_wait, settings.idempotency_lease)
    assert times == (24 * 3600, 0.2, 30)
    assert (settings.auto_migrate, settings.max_body_size) == (True, 10 * 2**20)
    assert (settings.secret, settings.jwt_rotation_overlap) == (None, None)


@pytest.mark.parametrize("written", ["90m", " 90 M\r\n", "1.5h", "5400000ms", '"90m"', "\ufeff90m"])
def test_a_duration_reads_as_people_write_it(monkeypatch, written):
    monkeypatch.setenv("APP_IDEMPOTENCY_TTL", written)
    assert read_settings({}).idempotency_ttl == 5400


def test_an_argument_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("APP_IDEMPOTENCY_TTL", "1h")
    assert read_settings({"idempotency_ttl": timedelta(days=3)}).idempotency_ttl == 72 * 3600


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("APP_IDEMPOTENCY_TTL", "96h", "is 96h; the most allowed is 72h."),
        ("APP_IDEMPOTENCY_TTL", "3600", "write a duration"),
        ("APP_IDEMPOTENCY_TTL", "0s", "at least 1ms"),
        ("APP_IDEMPOTENCY_WAIT", "-1s\nmore", "write a duration"),
        ("APP_IDEMPOTENCY_TLL", "1h", "is not a setting; there are APP_IDEMPOTENCY_LEASE"),
        ("APP_RATE_LIMIT_WINDOW", "1m", "is not a setting"),
        ("APP_AUTO_MIGRATE", "perhaps", "is perhaps"),
        ("APP_MAX_BODY_SIZE", "ten", "write a size"),
        ("APP_MAX_BODY_SIZE", "0", "at least 1 byte"),
        ("APP_MAX_BODY_SIZE", "500.000", "whole number of bytes"),
        ("APP_IDEMPOTENCY_WAIT", "1.500ms", "whole number of milliseconds"),
        ("APP_OBJECT_STORE", "file://objects # on the big disk", "has a comment"),
        ("APP_DATABASE_URL", "sqlite:///app.db  # for now", "has a comment"),
        ("APP_DATABASE_URL", "sqlite:///app.db\rAPP_SECRET=hunter2", "line break"),
        ("APP_JWT_ROTATION_OVERLAP", "23h", "APP_IDEMPOTENCY_TTL is 24h, above"),
        ("APP_SECRET", "hunter2", "at least 16"),
        ("APP_OBJECT_STORE", "ftp://u:hunter2@127.0.0.1", "s3://"),
        ("APP_DATABASE_URL", "", "is not set"),
        ("APP_DATABASE_URL", "password=hunter2", "is not a URL"),
        ("APP_DATABASE_URL", "mysql://u:hunter2@127.0.0.1/shop", "not with mysql"),
        ("APP_DATABASE_URL", "sqlite:///:memory:", "name a file"),
        ("APP_DATABASE_URL", "sqlite:///no/folder/app.db", "no/folder, which is not a folder"),
        ("APP_DATABASE_URL", "sqlite://app.db", "sqlite:///app.db"),
    ],
)
def test_a_bad_setting_stops_start_up_in_one_line(monkeypatch, tmp_path, name, value, reason):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("APP_DATABASE_URL", "sqlite:///app.db")
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError) as refusal:
        start()
    (line,) = str(refusal.value).splitlines()
    assert name in line and reason in line and "hunter2" not in line


def test_no_routes_ttl_may_exceed_the_cap_or_the_rotation_overlap(sqlite_url):
    with pytest.raises(ConfigurationError, match="the most allowed is 72h"):
        policy(ttl="4321m")
    with pytest.raises(ConfigurationError, match="POST /orders is 48h, above APP_JWT_ROTATION"):
        start(sqlite_url, policy(ttl="48h"), jwt_rotation_overlap="24h")
    start(sqlite_url, policy(ttl="48h"), jwt_rotation_overlap="48h")
    start(sqlite_url, policy(ttl="72h"), jwt_rotation_overlap="None")


def test_urls_work_as_hosts_hand_them_out(postgres_url):
    rest = postgres_url.partition("://")[2]
    joiner = "&" if "?" in rest else "?"
    spellings = [f"{s}://{rest}" for s in ("postgres", "POSTGRESQL+asyncpg", "postgresql+psycopg2")]
    spellings += [f' "{postgres_url}"\r\n', f"\ufeff{postgres_url}"]
    spellings += [
        postgres_url + joiner + options
        for options in (
            "sslmode=prefer&application_name=shop",
            "sslmode=prefer&channel_binding=prefer&connect_timeout=9",
            "ssl=false&pgbouncer=true",
        )
    ]
    for spelling in spellings:
        start(spelling)
        assert remembered(spelling, spelling) == spellings[0]
    assert open_backend(f"{postgres_url}{joiner}ssl=true").url.query["sslmode"] == "require"


def test_a_database_from_a_newer_release_is_refused(database_url):
    with pytest.raises(ConfigurationError, match="surefoot migrate"):
        start(database_url, auto_migrate=False)
    start(database_url)
    start(database_url, auto_migrate=False)
    shop = Shop(database_url, is_async=False)
    shop.query("INSERT INTO {own}version VALUES (999)")
    shop.surefoot.engine.dispose()
    with pytest.raises(ConfigurationError, match="newer Surefoot"):
        start(database_url)


def test_a_changed_secret_stops_start_up_and_the_safe_way_forgets_no_key(database_url):
    assert remembered(database_url, "first") == "first"
    with pytest.raises(ConfigurationError, match="APP_SECRET_PREVIOUS set to `generated`"):
        remembered(database_url, "second", secret=OLD)
    assert remembered(database_url, "second", secret=OLD, secret_previous="generated") == "first"
    for wrong in {}, {"secret": NEW}, {"secret": NEW, "secret_previous": "generated"}:
        with pytest.raises(ConfigurationError, match="APP_SECRET_PREVIOUS set to the old one"):
            remembered(database_url, "second", **wrong)
    for previous in OLD, OLD, None:
        assert remembered(database_url, "second", secret=NEW, secret_previous=previous) == "first"


def test_with_a_secret_the_files_hold_neither_the_root_nor_a_response(sqlite_url, tmp_path):
    remembered(sqlite_url, "a readable response")
    database = sqlite3.connect(tmp_path / "app.db")
    ((root,),) = database.execute("SELECT root FROM surefoot_secret")
    remembered(sqlite_url, "", secret=NEW, secret_previous="generated")
    dump = "\n".join(database.iterdump()).lower()
    database.close()
    assert "surefoot_idempotency_keys" in dump
    for private in root, NEW.encode(), b"a readable response":
        assert private.hex() not in dump


def test_settings_do_not_print_their_secrets():
    assert "hunter2" not in repr(read_settings({"secret": "hunter2" * 3}))
