"""Measurements that need no load generator: the plain-Python executor, and start-up."""

import json
import os
import subprocess
import sys
import time
from typing import Literal

from benchmarks import checks
from benchmarks.deployment import Deployment
from benchmarks.options import Figures, Options
from benchmarks.workloads import WRITE
from tests.support.server import PROJECT_ROOT


def run_python(deployment: Deployment, *arguments: str, timeout: float = 60) -> str:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("APP_")}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=PROJECT_ROOT,
        env=inherited | deployment.env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    checks.require(done.returncode == 0, done.stderr[-2000:])
    return done.stdout


def consume(style: Literal["async", "sync"], deployment: Deployment, options: Options) -> Figures:
    arguments = ("benchmarks.apps.consumer", deployment.contender.app, style, str(options.seconds))
    run = json.loads(run_python(deployment, "-m", *arguments, timeout=options.seconds + 60))
    rows = deployment.order_count()
    checks.require(rows == run["rows"], f"{rows} rows for {run['rows']} messages")
    return {"per second": run["calls"] / run["s"], "CPU µs each": run["cpu_s"] / run["calls"] * 1e6}


def start_up(deployment: Deployment, options: Options) -> Figures:
    """The app's imports, and the time from launch to a first write on an unmigrated database."""
    # Building the app is timed too, because Surefoot imports its parts on first use.
    timed_import = (
        "import time; started = time.perf_counter();"
        f"from benchmarks.apps.{deployment.contender.app} import create_app; create_app();"
        "print(time.perf_counter() - started)"
    )
    # The first import may have bytecode to compile.
    run_python(deployment, "-c", timed_import)
    import_seconds = float(run_python(deployment, "-c", timed_import))
    launched = time.perf_counter()
    with deployment.server() as server:
        checks.send(server, WRITE, key="first")
        first_request_seconds = time.perf_counter() - launched
    return {"first request ms": first_request_seconds * 1000, "import ms": import_seconds * 1000}
