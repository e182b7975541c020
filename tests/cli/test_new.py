import json
import os
import re
import sys
import tomllib

import httpx
import pytest

from tests.cli.conftest import SUREFOOT, run
from tests.support.server import Server

PYTHON = sys.executable


def make_project(directory):
    # Settings of the shell that it is made in must leave no mark.
    run("env", "APP_IDEMPOTENCY_TTL=1h", SUREFOOT, "new", "Time-Sheets", cwd=directory)
    return directory / "Time-Sheets"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("new"))


def secrets_of(project):
    return re.findall(r"SECRET=(.*)", (project / ".env").read_text())


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_it_passes_its_tests_and_check_at_once(project, database_url):
    env = {**os.environ, "TEST_DATABASE_URL": database_url}
    assert "8 passed" in run(PYTHON, "-m", "pytest", cwd=project, env=env).stdout
    assert list(project.glob("*.db*")) == []


def test_it_serves_the_readmes_request(project, tmp_path):
    env = {"APP_DATABASE_URL": f"sqlite:///{tmp_path}/app.db"}
    (lines,) = re.findall(r"TOKEN=.*?(?=```)", (project / "README.md").read_text(), re.DOTALL)
    command = [PYTHON, "-m", "time_sheets", "--port", "{port}"]
    with Server(command=command, cwd=project, env=env) as server:
        lines = lines.replace(".venv/bin/python", PYTHON).replace(":8000", f":{server.port}")
        first, second = (run("sh", "-c", lines, cwd=project).stdout for _ in range(2))
        assert "server" not in httpx.get(f"{server.url}/v1/status").headers
        ready = httpx.get(f"{server.url}/v1/ready")
    assert ready.status_code == 200 and "x-ratelimit-limit" not in ready.headers
    assert first.startswith("HTTP/1.1 201")
    assert "idempotent-replayed: true" in second


def test_it_bears_its_own_name_and_only_its_example_resource_is_a_worklog(project):
    assert json.loads((project / "openapi.json").read_text())["info"]["title"] == "Time-Sheets"
    assert "TIME_SHEETS_JWT_SECRET=" in (project / ".env").read_text()
    own = ["__init__.py", "__main__.py", "auth.py", "service.py", "migrations/env.py"]
    paths = [".env", "README.md", "pyproject.toml", "alembic.ini", "tests/conftest.py"]
    for path in [*paths, *(f"time_sheets/{name}" for name in own)]:
        assert "worklog" not in (project / path).read_text().replace("/v1/worklogs", "").lower()
    assert not any("WORKLOGS_" in path.read_text() for path in project.rglob("*.py"))


def test_its_start_up_raises_the_collectors_threshold_and_surefoot_commits(project, tmp_path):
    script = """if True:
        import gc
        from fastapi.testclient import TestClient
        from time_sheets.app import app
        with TestClient(app):
            print(gc.get_threshold()[0])
    """
    env = {**os.environ, "APP_DATABASE_URL": f"sqlite:///{tmp_path}/app.db"}
    assert run(PYTHON, "-c", script, cwd=project, env=env).stdout == "20000\n"
    table = run(SUREFOOT, "check", "time_sheets.app:app", cwd=project, env=env).stdout
    assert re.search(r"POST /v1/worklogs +authenticated +exactly once", table)
    assert "If a handler calls commit() itself" in table


def test_git_would_commit_no_secret(project, tmp_path):
    git = ["git", f"--git-dir={tmp_path}", "--work-tree=."]
    run(*git, "init", cwd=project)
    tracked = run(*git, "ls-files", "--others", "--exclude-standard", cwd=project).stdout.split()
    assert "openapi.json" in tracked and any(name.endswith(".whl") for name in tracked)
    committed = b"".join((project / name).read_bytes() for name in tracked)
    assert not any(secret.encode() in committed for secret in secrets_of(project))
    assert (project / ".env").stat().st_mode & 0o077 == 0


def test_surefoot_is_only_ever_asked_for_by_its_wheel(project, tmp_path):
    declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    groups = [declared["dependencies"], *declared["optional-dependencies"].values()]
    (source,) = {
        need.partition(" @ ")[2] for group in groups for need in group if "surefoot" in need
    }
    wheel = source.replace("{root:uri}", str(project))
    run(PYTHON, "-m", "pip", "install", "--no-index", "--no-deps", "--target", tmp_path, wheel)
    (metadata,) = tmp_path.glob("*.dist-info/METADATA")
    assert "Requires-Dist: fastapi" in metadata.read_text()
    assert "Requires-Dist: surefoot" not in metadata.read_text()

    # The copy is whole: run in place of the original, it makes a project in its turn.
    from_the_copy = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    where = run(PYTHON, "-c", "import surefoot; print(surefoot.__file__)", **from_the_copy)
    assert where.stdout.startswith(str(tmp_path))
    run(tmp_path / "bin" / "surefoot", "new", "child", **from_the_copy)
    assert (tmp_path / "child" / ".gitignore").exists()


def test_the_project_stands_on_the_public_names_alone(project):
    sources = "".join(path.read_text() for path in (project / "time_sheets").rglob("*.py"))
    assert set(re.findall(r"from (surefoot\S*) import", sources)) == {"surefoot"}


def test_a_second_project_has_its_own_secrets_and_can_grow(project, tmp_path):
    grown = make_project(tmp_path)
    assert len({*secrets_of(project), *secrets_of(grown)}) == 4
    with (grown / "time_sheets" / "models.py").open("a") as models:
        models.write("    billed_at: Mapped[datetime | None] = mapped_column(UtcDateTime)\n")
    alembic = [PYTHON, "-m", "alembic"]
    run(*alembic, "upgrade", "head", cwd=grown)
    assert "billed_at" in run(*alembic, "check", cwd=grown, succeeds=False).stdout
    run(*alembic, "revision", "--autogenerate", "-m", "Bill", cwd=grown)
    run(*alembic, "upgrade", "head", cwd=grown)
    run(*alembic, "check", cwd=grown)


@pytest.mark.parametrize("existing", ["README.md", "openapi.json", "shop/app.py", "tests"])
def test_no_file_is_overwritten_and_none_is_added(mistake, tmp_path, existing):
    (mine := tmp_path / "shop" / existing).parent.mkdir(parents=True)
    mine.write_text("mine")
    assert existing in mistake("new", "shop")
    assert contents(tmp_path) == {mine: b"mine"}


def test_a_dangling_link_is_not_written_through(mistake, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / ".env").symlink_to(tmp_path / "elsewhere")
    assert ".env exists already" in mistake("new", "shop")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["my shop", "9lives", "class", "json", "fastapi", "Surefoot"])
def test_a_name_that_python_could_not_import_is_refused(mistake, tmp_path, name):
    assert name.lower() in mistake("new", name)
    assert list(tmp_path.iterdir()) == []
