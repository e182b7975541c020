"""A deployment that starts on the old release, and whose processes come back on this code."""

from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from tests.releases.source import extract_release
from tests.support.server import Server
from tests.torture.deployment import Backends, Deployment, Setup


class Upgrade(Deployment):
    """Three servers. Faults strike the first two, so the third is the old release to the end."""

    server_count = 3

    def __init__(self, setup: Setup, backends: Backends, stack: ExitStack) -> None:
        folder = stack.enter_context(TemporaryDirectory(prefix="surefoot-release-"))
        self.release_env = {
            "PYTHONPATH": extract_release(Path(folder)),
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

    def after_first_fault(self) -> None:
        """Upgrade the workers, as the old release runs no operation that this code starts."""
        for worker in self.workers:
            worker.restart()
