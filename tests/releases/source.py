"""A release's code, from git's history, for tests that run it in a process of its own."""

import io
import subprocess
import tarfile
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.server import PROJECT_ROOT

COMMITS = {
    "0.1.0": "1e8efaf21840d59fea5a6df8b3d3a05b4f32e7cc",
    "0.2.0": "57b597cedb8d577dba6c9767728ded34ef8be86a",
}
# The release that the upgrade tests start from.
PREVIOUS = "0.2.0"


def why_release_cannot_run(release: str = PREVIOUS) -> str | None:
    try:
        project = tomllib.loads(_git("show", f"{COMMITS[release]}:pyproject.toml").decode())[
            "project"
        ]
    except (OSError, subprocess.CalledProcessError):
        return f"this checkout's history lacks the commit of {release}"
    for line in (*project["dependencies"], *project["optional-dependencies"]["postgres"]):
        needed = Requirement(line)
        if (installed := version(needed.name)) not in needed.specifier:
            return f"{release} needs {line}, and {installed} is installed"
    return None


def extract_release(folder: Path, release: str = PREVIOUS) -> str:
    """Give the `PYTHONPATH` that runs it."""
    with tarfile.open(fileobj=io.BytesIO(_git("archive", COMMITS[release], "src"))) as archive:
        archive.extractall(folder, filter="data")
    return str(folder / "src")


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=PROJECT_ROOT, stderr=subprocess.DEVNULL)
