"""`surefoot new`: a project made from the sample."""

import keyword
import os
import re
import secrets
import shlex
import subprocess
import sys
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

import click

from surefoot.cli.vendoring import PACKAGE, build_wheel, files_under

_RESERVED = {"surefoot", "tests", "vendor", *sys.stdlib_module_names, *keyword.kwlist}
_NEXT_STEPS = """\
Made {directory}. Next:

  cd {directory}
  python3 -m venv .venv && . .venv/bin/activate
  pip install -e '.[test]'
  pytest
  python -m {package}"""


@click.command("new", epilog="Example: surefoot new timesheets")
@click.argument("directory", metavar="NAME", type=click.Path(file_okay=False, path_type=Path))
def command(directory: Path) -> None:
    """Start a project from the sample, in the directory NAME.

    It has tests, migrations, an OpenAPI snapshot and secrets of its own. No file is overwritten.
    """
    name = directory.resolve().name
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name):
        raise click.ClickException(
            f"{name!r} cannot name a project; use letters, digits, - and _. "
            "Start with a letter, and end with a letter or a digit."
        )
    package = name.lower().replace("-", "_")
    files = _render(name, package)
    for path in [*files, "openapi.json"]:
        if os.path.lexists(directory / path):
            raise click.ClickException(f"{directory / path} exists already; nothing was written.")
    if package in _RESERVED or getattr(PathFinder.find_spec(package), "origin", None):
        raise click.ClickException(f"The name {package} is taken in Python; choose another.")
    files["openapi.json"] = _snapshot(files, package)
    _write(directory, files)
    click.echo(_NEXT_STEPS.format(directory=shlex.quote(str(directory)), package=package))


def _render(name: str, package: str) -> dict[str, bytes]:
    """Return the new project's files by path: the sample, the templates and Surefoot's wheel."""
    wheel_name, wheel = build_wheel()
    jwt_variable = f"{package.upper()}_JWT_SECRET"
    # Rename the sample service. Its worklogs and invoices keep their names, as examples.
    renamed = {
        "surefoot.sample": package,
        "WORKLOGS_JWT_SECRET": jwt_variable,
        'title="Worklogs"': f'title="{name}"',
        '"worklogs_version"': '"alembic_version"',
        'b"worklogs"': f'b"{package[:8]}"',
    }
    values = {
        "name": name,
        "package": package,
        "jwt_variable": jwt_variable,
        "wheel": wheel_name,
        "app_secret": secrets.token_urlsafe(32),
        "jwt_secret": secrets.token_urlsafe(32),
    }
    files = {f"vendor/{wheel_name}": wheel}
    for path, content in files_under(PACKAGE / "sample").items():
        for old, new in renamed.items():
            content = content.replace(old.encode(), new.encode())
        files[f"{package}/{path}"] = content
    for path, content in files_under(PACKAGE / "cli" / "template").items():
        target = path.removesuffix(".tmpl").replace("dot-", ".").replace("package/", f"{package}/")
        files[target] = Template(content.decode()).substitute(values).encode()
    return files


def _snapshot(files: dict[str, bytes], package: str) -> bytes:
    """Generate the project's OpenAPI snapshot, from a temporary copy of its files.

    This shell's `APP_` variables are left out, so that the project's own settings apply.
    """
    environment = {k: v for k, v in os.environ.items() if not k.upper().startswith("APP_")}
    write = ["-m", "surefoot", "openapi", f"{package}.app:app", "--output", "openapi.json"]
    with TemporaryDirectory() as trial:
        _write(Path(trial), files)
        ran = subprocess.run(
            [sys.executable, *write], cwd=trial, env=environment, capture_output=True, text=True
        )
        if ran.returncode:
            raise click.ClickException(f"The new project does not load: {ran.stderr.strip()}")
        return Path(trial, "openapi.json").read_bytes()


def _write(directory: Path, files: dict[str, bytes]) -> None:
    # Make the directories first, so that if a file is in the way of one, no file gets written.
    for path in files:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        opener = partial(os.open, mode=0o600 if path == ".env" else 0o666)
        with open(directory / path, "xb", opener=opener) as file:
            file.write(content)
