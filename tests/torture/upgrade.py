"""A deployment that starts on the old release, and whose processes come back on this code."""

import io
import subprocess
import tarfile
import tomllib
from contextlib import ExitStack
from importlib.metadata import version
from itertools import cycle
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

from tests.support.server import PROJECT_ROOT, Server
from tests.torture.deployment import Backends, Deployment, Setup

# Version 0.1.0.
RELEASE = "1e8efaf"


def why_release_cannot_run() -> str | None:
    try:
        project = tomllib.loads(_git("show", f"{RELEASE}:pyproject.toml").decode())["project"]
    except (OSError, subprocess.CalledProcessError):
        return f"commit {RELEASE} is not in this checkout's git history"
    for line in (*project["dependencies"], *project["optional-dependencies"]["postgres"]):
        needed = Requirement(line)
        if (installed := version(needed.name)) not in needed.specifier:
            return f"the old release needs {line}, and {installed} is installed"
    return None


class Upgrade(Deployment):
    """Three servers. Faults strike the first two, so the third is the old release to the end."""

    server_count = 3

    def __init__(self, setup: Setup, backends: Backends, stack: ExitStack) -> None:
        folder = stack.enter_context(TemporaryDirectory(prefix="surefoot-release-"))
        with tarfile.open(fileobj=io.BytesIO(_git("archive", RELEASE, "src"))) as archive:
            archive.extractall(folder, filter="data")
        self.release_env = {
            "PYTHONPATH": str(Path(folder, "src")),
            "BANK_VERSION": "old",
            "UVICORN_HEADERS": "x-version:old",
        }
        super().__init__(setup, backends, stack, {"BANK_UPGRADING": "1", **self.release_env})
        for process in self.processes:
            for name in self.release_env:
                del process.env[name]
        # Each is struck once as the old release, and then as this code.
        first, second, _ = self.servers
        self._victims = cycle([first, first, second, second])

    def pick_server(self, chance: Random) -> Server:
        return next(self._victims)


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=PROJECT_ROOT, stderr=subprocess.DEVNULL)
