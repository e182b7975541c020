import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

from surefoot.cli import main
from tests.cli.shop import Shop

SUREFOOT = Path(sys.executable).with_name("surefoot")
JWT_SECRET = "only-for-tests-" * 5


def run(*command, cwd=None, succeeds=True, **options):
    ran = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, **options
    )
    assert (ran.returncode == 0) == succeeds, ran.stdout + ran.stderr
    return ran


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty directory. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def invoke(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    yield invoke
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def mistake(cli):
    """Runs a command that must fail in one line, and gives the line."""

    def invoke(*arguments):
        result = cli(*arguments)
        assert result.exit_code != 0, result.output
        (line,) = result.output.splitlines()
        return line

    return invoke


@pytest.fixture
def open_shop():
    with ExitStack() as stack:

        def start(database_url, **settings):
            shop = Shop(database_url, **settings)
            shop.create_tables()
            stack.callback(shop.surefoot.close)
            shop.client = stack.enter_context(TestClient(shop.app, raise_server_exceptions=False))
            stack.callback(shop.may_finish.set)
            return shop

        yield start


@pytest.fixture
def shop(open_shop, database_url):
    return open_shop(database_url)
