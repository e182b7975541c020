import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from sqlalchemy import text

from surefoot.cli import main
from surefoot.testing import move_clock
from tests.support.services import wait_until

ANA = ("k", "--caller", "ana")


@pytest.fixture(autouse=True)
def _operators_shell(database_url, monkeypatch):
    monkeypatch.setenv("APP_DATABASE_URL", database_url)


def execute(shop, statement, **values):
    table = "surefoot_" if shop.surefoot.engine.name == "sqlite" else "surefoot."
    with shop.surefoot.engine.begin() as connection:
        result = connection.execute(text(statement.format(f"{table}idempotency_keys")), values)
        return result.scalar() if result.returns_rows else None


def leave_unknown(shop, path="/v1/charges", **headers):
    shop.fails = asyncio.CancelledError()
    shop.post(path, "k", **headers)
    shop.fails = False
    assert shop.post(path, "k", **headers).json()["error"]["code"] == "IDEMPOTENT_OUTCOME_UNKNOWN"
    wait_until(lambda: is_listed(shop, path), 30, "The worker has not let go")


def is_listed(shop, path):
    return path in CliRunner().invoke(main, ["keys", "list", "--unknown"]).stdout


@contextmanager
def charge_running(shop):
    shop.may_finish.clear()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(shop.post, "/v1/charges", "k")
        assert shop.entered.wait(60)
        try:
            yield answer
        finally:
            shop.may_finish.set()


def test_show_tells_the_state_expiry_and_derived_key_of_each_use_case(shop, cli):
    shop.post("/v1/orders", "k")
    leave_unknown(shop)
    charge, order = cli("keys", "show", *ANA).output.splitlines()
    assert charge.startswith("POST /v1/charges: unknown,")
    assert charge.endswith(shop.charges[0])
    assert order.startswith("POST /v1/orders: done (status 201),")
    expiry = datetime.fromisoformat(order.split("expiry ")[1].split(",")[0])
    assert timedelta(hours=23) < expiry - datetime.now(UTC) <= timedelta(hours=24)


def test_an_unknown_key_is_logged_listed_and_released_with_no_retry(
    database_url, open_shop, cli, mistake, caplog
):
    shop = open_shop(database_url, idempotency_lease="1s")
    shop.post("/v1/orders", "done")
    with charge_running(shop):
        assert cli("keys", "list", "--unknown").stdout == ""
        shop.fails = asyncio.CancelledError()
    wait_until(lambda: "keys list --unknown" in caplog.text, 30, "Nothing was logged")
    (line,) = cli("keys", "list", "--unknown").stdout.splitlines()
    assert line.endswith("POST /v1/charges  unknown")
    assert "No key" in mistake("keys", "release", "--id", "0" * 16)
    assert "released" in cli("keys", "release", "--id", line.split()[0]).output
    shop.fails = False
    assert (shop.post("/v1/charges", "k").status_code, len(shop.charges)) == (201, 2)


def test_a_key_is_found_under_its_own_caller_only(shop, cli, mistake):
    shop.post("/v1/orders", "k", x_tenant="acme")
    assert "done" in cli("keys", "show", '"k"', "--caller", "ana", "--tenant", "acme").output
    for other in ["--caller bob", "--tenant other", "--kind api_key", "--realm admin"]:
        assert "no record" in mistake("keys", "show", *ANA, "--tenant", "acme", *other.split())


def test_a_released_key_runs_once_more(shop, cli):
    leave_unknown(shop)
    assert "released" in cli("keys", "release", *ANA).output
    assert [shop.post("/v1/charges", "k").status_code for _ in range(2)] == [201, 201]
    assert len(shop.charges) == 2


def test_releasing_an_admins_key_leaves_the_customers_alone(shop, cli):
    leave_unknown(shop)
    leave_unknown(shop, "/v1/refunds")
    assert cli("keys", "release", *ANA, "--realm", "admin").exit_code == 0
    assert shop.post("/v1/refunds", "k").status_code == 201
    assert shop.post("/v1/charges", "k").status_code == 409


def test_a_key_with_two_use_cases_is_released_by_name_only(shop, cli, mistake):
    shop.post("/v1/orders", "k")
    leave_unknown(shop)
    assert "'POST /v1/charges', 'POST /v1/orders'" in mistake("keys", "release", *ANA)
    assert cli("keys", "release", *ANA, "--use-case", "POST /v1/charges").exit_code == 0
    assert shop.post("/v1/charges", "k").status_code == 201


def test_a_key_that_is_done_is_never_released(shop, mistake):
    shop.post("/v1/charges", "k")
    assert "it is done" in mistake("keys", "release", *ANA)
    assert shop.post("/v1/charges", "k").headers["Idempotent-Replayed"] == "true"


def test_a_running_key_is_never_released(shop, cli, mistake):
    with charge_running(shop) as answer:
        assert ": running," in cli("keys", "show", *ANA).output
        assert "still running" in mistake("keys", "release", *ANA)
    assert answer.result().status_code == 201
    assert shop.post("/v1/charges", "k").headers["Idempotent-Replayed"] == "true"


def test_a_key_whose_lease_is_being_renewed_is_never_released(open_shop, database_url, mistake):
    with charge_running(open_shop(database_url, idempotency_lease="1s")):
        time.sleep(1.2)
        assert "still running" in mistake("keys", "release", *ANA)


def test_a_stored_failure_is_released_and_after_a_commit_only_by_force(shop, cli, mistake):
    shop.fails = True
    assert [shop.post(path, "k").status_code for path in ("/v1/charges", "/v1/orders")] == [500] * 2
    shop.fails = False
    assert "/v1/charges: failed (status 500)" in cli("keys", "show", *ANA).output
    assert "released" in cli("keys", "release", *ANA, "--use-case", "POST /v1/charges").output
    assert (shop.post("/v1/charges", "k").status_code, len(shop.charges)) == (201, 2)
    order = "keys", "release", *ANA, "--use-case", "POST /v1/orders"
    assert "--force" in mistake(*order)
    assert "released" in cli(*order, "--force").output
    assert (shop.post("/v1/orders", "k").status_code, shop.orders()) == (201, 2)


def test_reap_deletes_expired_keys_with_progress_and_keeps_live_ones(shop, cli):
    shop.post("/v1/orders", "k")
    execute(
        shop,
        """INSERT INTO {} (tenant, principal, use_case, key_digest, request_hash, state,
            created_at, expires_at)
        WITH RECURSIVE series(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM series WHERE n < 1200)
        SELECT '', CAST(n AS text), 'old', :digest, :digest, 'done', 0, 1 FROM series""",
        digest=b"x",
    )
    result = cli("keys", "reap")
    assert result.stderr.splitlines() == ["500 so far", "1,000 so far", "1,200 so far"]
    assert result.stdout == "Expired keys deleted: 1,200.\n"
    assert execute(shop, "SELECT count(*) FROM {}") == 1
    with move_clock(shop.surefoot, "23h"):
        assert shop.post("/v1/orders", "k").headers["Idempotent-Replayed"] == "true"


def test_an_expired_key_needs_no_release(shop, mistake):
    shop.post("/v1/orders", "k")
    execute(shop, "UPDATE {} SET expires_at = 1")
    assert "expired" in mistake("keys", "release", *ANA)


def test_the_operator_needs_the_services_secret(open_shop, database_url, cli, mistake, monkeypatch):
    open_shop(database_url, secret="a-secret-for-this-test").post("/v1/orders", "k")
    assert "APP_SECRET" in mistake("keys", "show", *ANA)
    monkeypatch.setenv("APP_SECRET", "a-secret-for-this-test")
    assert "done" in cli("keys", "show", *ANA).output


def test_a_wrong_database_is_named_and_left_untouched(mistake, tmp_path):
    lines = [mistake("keys", "reap") for _ in range(2)]
    assert lines[0] == lines[1]
    assert "no database at" in lines[0] or "tables are missing" in lines[0]
    assert list(tmp_path.iterdir()) == []


def test_the_last_of_very_many_unknown_keys_is_listed_and_found(shop):
    shop.post("/v1/orders", "k")
    digest = "randomblob(32)" if shop.surefoot.engine.name == "sqlite" else "sha256(int8send(n))"
    execute(
        shop,
        f"""INSERT INTO {{0}} (tenant, principal, use_case, key_digest, request_hash, state, owner,
            created_at, expires_at)
        WITH RECURSIVE numbers (n) AS (
            SELECT CAST(1 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < 10005
        )
        SELECT tenant, principal, use_case, {digest}, request_hash, state, 'gone:' || n,
            created_at - 3600000 + n, expires_at FROM {{0}}, numbers""",
    )
    last = shop.surefoot.keys.list_sync(unknown=True, offset=10_000)
    assert len(last) == 5
    assert shop.surefoot.keys.get_sync(last[-1].id).id == last[-1].id
