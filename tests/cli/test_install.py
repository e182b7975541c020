"""Surefoot as users get it: installed in a clean environment, outside the checkout."""

import shutil
import sys

import pytest

from tests.cli.conftest import run
from tests.cli.test_demo import create, demo, printed_token
from tests.support.server import PROJECT_ROOT

pytestmark = pytest.mark.timeout(900)

RAW_UPLOAD = """
from fastapi import Depends, FastAPI, Request
from fastapi.testclient import TestClient
from surefoot import Caller, Surefoot

def user():
    return Caller("ana")

app = FastAPI(dependencies=[Depends(user)])
Surefoot("sqlite:///uploads.db", authenticate=user).install(app)

@app.post("/uploads")
async def upload(request: Request) -> int:
    return len(await request.body())

with TestClient(app, headers={"Idempotency-Key": "k"}) as client:
    request = client.build_request("POST", "/uploads", files={"file": b"text"})
    print([client.send(request).headers.get("Idempotent-Replayed") for _ in range(2)])
"""


def install(environment, *requirements, cwd=None):
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin" / "pip", "install", "--no-compile", *requirements, cwd=cwd)
    return environment / "bin"


def copy_checkout(source):
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in run(*listing, cwd=PROJECT_ROOT).stdout.splitlines():
        if (PROJECT_ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT_ROOT / name, source / name, follow_symlinks=False)


def as_wheel(source):
    run(sys.executable, "-m", "build", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *step, cwd=source)
    # Older releases of pip take `name[extra] @ URL` only where the URL has a host.
    return f"git+file://localhost{source}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_a_plain_install_runs_the_readme_and_the_sample_extra_adds_the_rest(package, tmp_path):
    copy_checkout(source := tmp_path / "source")
    built = package(source)
    tools = install(tmp_path / "plain", built)
    surefoot = tools / "surefoot"
    installed = run(tools / "pip", "freeze").stdout.lower()
    assert [name for name in ("alembic", "jwt", "uvicorn", "multipart") if name in installed] == []
    for command in (["demo"], ["new", "shop"]):
        ran = run(surefoot, *command, cwd=tmp_path, succeeds=False)
        assert ran.stderr == "Error: alembic is missing; install surefoot[sample].\n"

    assert "Status 429" in run(surefoot, "runbook", "QUOTA_EXCEEDED", cwd=tmp_path).stdout

    # The README's test needs only a runner and an HTTP client beside the library.
    url = built if isinstance(built, str) else built.as_uri()
    run(tools / "pip", "install", "--no-compile", "pytest", "httpx2")
    (tmp_path / "readme" / "tests").mkdir(parents=True)
    for name in ("README.md", "tests/test_readme.py"):
        shutil.copy(source / name, tmp_path / "readme" / name)
    assert "1 passed" in run(tools / "pytest", cwd=tmp_path / "readme").stdout
    # No multipart parser is installed, so the request's fingerprint is made from its bytes.
    assert run(tools / "python", "-c", RAW_UPLOAD, cwd=tmp_path).stdout == "[None, 'true']\n"

    run(tools / "pip", "install", "--no-compile", f"surefoot[sample] @ {url}")
    shutil.rmtree(source)

    with demo(tmp_path, surefoot=surefoot) as server:
        first, retry = (create(server, printed_token(server)) for _ in range(2))
    assert (first.status_code, retry.content) == (201, first.content)

    for extra, setting in {
        "postgres": "APP_DATABASE_URL=postgresql://127.0.0.1:{port}/x",
        "redis": "APP_RATE_LIMIT_STORE=redis://127.0.0.1:{port}",
        "s3": "APP_OBJECT_STORE=s3://bucket",
    }.items():
        settings = [setting.format(port=server.port), f"AWS_ENDPOINT_URL={server.url}"]
        settings += ["AWS_ACCESS_KEY_ID=dummy", "AWS_SECRET_ACCESS_KEY=dummy"]
        command = ["env", *settings, surefoot, "demo", "--port", server.port]
        ran = run(*command, cwd=tmp_path, succeeds=False, timeout=120)
        (line,) = (ran.stdout + ran.stderr).splitlines()
        assert f"surefoot[{extra}]" in line

    run(surefoot, "new", "made/shop", cwd=tmp_path)
    shutil.rmtree(tmp_path / "plain")
    project = (tmp_path / "made" / "shop").rename(tmp_path / "moved here")
    tools = install(project / ".venv", "-e", ".[test,postgres]", cwd=project)
    assert " passed" in run(tools / "pytest", cwd=project).stdout
    run(tools / "surefoot", "check", "shop.app:app", cwd=project)
    assert "surefoot @ file://" in run(tools / "pip", "freeze").stdout
