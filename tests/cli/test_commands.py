import sys

import click
import pytest

from surefoot.cli import main
from tests.cli.conftest import run

COMMANDS = [
    "demo",
    "new",
    "check",
    "openapi",
    "migrate",
    "console",
    "keys",
    "operations",
    "limits",
    "runbook",
    "worker",
]
SUBCOMMANDS = [
    f"{group} {name}"
    for group in ("keys", "operations", "limits")
    for name in main.get_command(click.Context(main), group).commands
]
APP = """
from fastapi import FastAPI
from starlette.middleware.gzip import GZipMiddleware
from surefoot import Surefoot

plain, app, surefoot = FastAPI(), FastAPI(), Surefoot("sqlite:///own.db")
surefoot.install(app)
wrapped = GZipMiddleware(app)
"""


def test_every_command_is_listed():
    assert main.list_commands(click.Context(main)) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS + SUBCOMMANDS)
def test_help_has_an_example(cli, command):
    result = cli(*command.split(), "--help")
    assert result.exit_code == 0
    assert f"surefoot {command}" in result.output.partition("Example")[2]


def test_help_loads_no_framework():
    imports = run(sys.executable, "-X", "importtime", "-m", "surefoot", "--help").stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {"fastapi", "sqlalchemy", "pydantic", "uvicorn", "alembic"}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("frobnicate", "frobnicate"),
        ("--frobnicate", "--frobnicate"),
        ("demo --port http", "--port"),
        ("demo --workers 0", "--workers"),
        ("keys show k", "--caller"),
        ("migrate", "APP_DATABASE_URL is not set"),
        ("migrate --database nonsense", "not a URL"),
        ("migrate --database mysql://localhost/x", "not with mysql"),
        ("migrate --database sqlite:///no/such/dir.db", "no/such, which is not a folder"),
        ("migrate --database sqlite:///shop.py", "not a database"),
        ("migrate --database sqlite:///a.db --app shop:app", "not both"),
        ("migrate --app shop", "module:name"),
        ("migrate --app ../shop:app", "module:name"),
        ("migrate --app absent.main:app", "no module absent.main"),
        ("migrate --app needy:app", "absent_package"),
        ("migrate --app shop:absent", "nothing named absent"),
        ("migrate --app shop:plain", "not installed"),
        ("migrate --app shop:FastAPI", "not a FastAPI app"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(mistake, tmp_path, arguments, named):
    (tmp_path / "shop.py").write_text(APP)
    (tmp_path / "needy.py").write_text("import absent_package")
    assert named in mistake(*arguments.split())


def test_a_fault_in_the_app_keeps_its_traceback(cli, tmp_path):
    (tmp_path / "faulty.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        cli("migrate", "--app", "faulty:app")


@pytest.mark.parametrize("target", ["shop:app", "./shop.py:app", "shop:wrapped", "shop:surefoot"])
def test_an_app_is_found_in_the_working_directory(cli, tmp_path, target):
    (tmp_path / "shop.py").write_text(APP)
    assert "Migrated" in cli("migrate", "--app", target).output
    assert (tmp_path / "own.db").exists()
