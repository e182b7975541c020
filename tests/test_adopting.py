"""support/ordinary_app adopts Surefoot by the edits in docs/howto/adopting.md, and no others."""

import os
import re
import shutil
import sys
from pathlib import Path

import httpx
import pytest
from sqlalchemy import create_engine, text

from surefoot.testing import assert_survives_race, assert_survives_retry
from tests.cli.conftest import SUREFOOT, run
from tests.support.server import PROJECT_ROOT, Server

PAGE = PROJECT_ROOT / "docs" / "howto" / "adopting.md"
ANA = {"username": "ana", "password": "correct horse"}


def copy_app(directory):
    original = Path(__file__).parent / "support" / "ordinary_app"
    return Path(shutil.copytree(original, directory / "app"))


@pytest.fixture(params=["own sessions", "Surefoot's session"])
def stage(request):
    return request.param


def follow_the_page(app, stage):
    page = PAGE.read_text()
    if stage == "own sessions":
        page = page[: page.index("\n## Next")]
    edits = re.findall(r"```diff\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert edits
    for name, edit in edits:
        before, after = (
            "".join(f"{line[1:]}\n" for line in edit.splitlines() if not line.startswith(other))
            for other in "+-"
        )
        source = (app / name).read_text()
        assert source.count(before) == 1, f"{name} has no such lines:\n{before}"
        (app / name).write_text(source.replace(before, after))


def test_its_own_tests_pass_before_and_after(tmp_path, stage):
    app = copy_app(tmp_path)
    assert "3 passed" in run(sys.executable, "-m", "pytest", cwd=app).stdout
    follow_the_page(app, stage)
    assert "3 passed" in run(sys.executable, "-m", "pytest", cwd=app).stdout
    assert list(app.glob("shop.db*")) == []


@pytest.fixture
def adopted(tmp_path, database_url, stage):
    app = copy_app(tmp_path)
    follow_the_page(app, stage)
    return app, {"DATABASE_URL": database_url.replace("postgresql:", "postgresql+psycopg:")}


def test_its_writes_are_made_once_and_its_answers_stay(adopted):
    app, env = adopted

    def alembic(*arguments):
        return run(sys.executable, "-m", "alembic", *arguments, cwd=app, env=os.environ | env)

    alembic("upgrade", "head")
    with (
        Server("shop.main:app", cwd=app, env=env) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):

        def log_in():
            token = client.post("/token", data=ANA).json()["access_token"]
            client.headers["Authorization"] = f"Bearer {token}"

        def order(key, item="tea"):
            return client.post("/orders", json={"item": item}, headers={"Idempotency-Key": key})

        client.post("/users", data=ANA)
        log_in()
        first = order("k")
        assert first.json() == {"id": 1, "item": "tea", "user_id": 1}
        assert "X-RateLimit-Remaining" in first.headers
        log_in()
        assert order("k").content == first.content
        mismatch = order("k", "coffee")
        assert mismatch.headers["Content-Type"] == "application/problem+json"
        assert mismatch.json()["code"] == "IDEMPOTENT_REQUEST_MISMATCH"

        # Authentication's own commits are kept, on a replay and on a refusal too.
        engine = create_engine(env["DATABASE_URL"])
        with engine.connect() as connection:
            assert connection.scalar(text('SELECT requests FROM "user"')) == 3
        engine.dispose()

        assert "detail" in order("other", "").json()
        assert order("other").status_code == 201
        for assert_survives in (assert_survives_retry, assert_survives_race):
            assert_survives(order, lambda: len(client.get("/orders").json()))

    assert "No new upgrade operations" in alembic("check").stdout


def test_check_reports_the_guarantee_that_the_page_promises(tmp_path, stage):
    guarantee = "never twice" if stage == "own sessions" else "once, answer follows"
    assert f'reads "{guarantee}"' in PAGE.read_text()
    app = copy_app(tmp_path)
    follow_the_page(app, stage)
    table = run("sh", "-c", f"'{SUREFOOT}' check shop.main:app || true", cwd=app).stdout
    assert re.search(f"POST +/orders .*{guarantee}", table), table
