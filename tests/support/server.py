"""An application in a real server process, which a test may kill, freeze or restart."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from tests.support.services import HOST, Service

PROJECT_ROOT = Path(__file__).resolve().parents[2]

# The options for each server, and the line that each worker logs when its lifespan has started.
_RUNNERS = {
    "uvicorn": (["--no-server-header", "--no-access-log"], "Application startup complete."),
    "granian": (["--interface", "asgi"], "Started worker-"),
}


class Server(Service):
    """Serves `app` ("module:name"), or runs `command` with each "{port}" in it filled in.

    The process inherits no `APP_*` variable: its settings come from `env`, which may be changed
    before a restart. `args` are further options for uvicorn or granian.
    """

    def __init__(
        self,
        app: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        workers: int = 1,
        factory: bool = False,
        runner: Literal["uvicorn", "granian"] = "uvicorn",
        args: Sequence[str] = (),
        command: Sequence[str | Path] | None = None,
        cwd: Path = PROJECT_ROOT,
        port: int | None = None,
    ) -> None:
        if (app is None) == (command is None):
            raise ValueError("Pass either an app or a command.")
        super().__init__(port)
        self.url = f"http://{HOST}:{self.port}"
        self.env = dict(env or {})
        self._cwd = cwd
        self._workers = workers
        self._started_line = None
        if command is None:
            options, self._started_line = _RUNNERS[runner]
            command = [
                *(sys.executable, "-m", runner, str(app), *options),
                *("--host", HOST, "--port", "{port}", "--workers", str(workers)),
                *(["--factory"] if factory else []),
                *args,
            ]
        self._arguments = [str(part).replace("{port}", str(self.port)) for part in command]

    def terminate(self, timeout: float = 20) -> int | None:
        """Send SIGTERM, as a deployment does, wait for the exit and return its status."""
        self.stop(timeout)
        return self.exit_code

    def _command(self) -> Sequence[object]:
        return self._arguments

    def _working_directory(self) -> Path:
        return self._cwd

    def _environment(self) -> Mapping[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("APP_")}
        return {**inherited, "PYTHONUNBUFFERED": "1", **self.env}

    def _ready(self) -> bool:
        # The port opens with the first worker, but a race across workers needs all of them.
        if self._started_line and self._log_since_start().count(self._started_line) < self._workers:
            return False
        return super()._ready()
