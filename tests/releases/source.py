"""The last release's code, from git's history, for tests that run it in a process of its own."""

import io
import subprocess
import tarfile
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.server import PROJECT_ROOT

# Version 0.2.0.
COMMIT = "57b597cedb8d577dba6c9767728ded34ef8be86a"


def why_release_cannot_run() -> str | None:
    try:
        project = tomllib.loads(_git("show", f"{COMMIT}:pyproject.toml").decode())["project"]
    except (OSError, subprocess.CalledProcessError):
        return "this checkout's history lacks the commit of 0.2.0"
    for line in (*project["dependencies"], *project["optional-dependencies"]["postgres"]):
        needed = Requirement(line)
        if (installed := version(needed.name)) not in needed.specifier:
            return f"0.2.0 needs {line}, and {installed} is installed"
    return None


def extract_release(folder: Path) -> str:
    """Give the `PYTHONPATH` that runs it."""
    with tarfile.open(fileobj=io.BytesIO(_git("archive", COMMIT, "src"))) as archive:
        archive.extractall(folder, filter="data")
    return str(folder / "src")


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=PROJECT_ROOT, stderr=subprocess.DEVNULL)
