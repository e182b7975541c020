"""Start-up and the command line, each timed from the launch of a new process."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import checks
from benchmarks.deployment import Deployment
from benchmarks.features.pairs import Pair, Sample, timed
from benchmarks.scripts import run_python
from benchmarks.workloads import WRITE

ONE_COMMAND = "import click; click.command()(lambda: None)()"
ONE_QUERY = """
import click, sqlalchemy, sys
with sqlalchemy.create_engine(sys.argv[1]).connect() as connection:
    print(connection.exec_driver_sql("SELECT * FROM orders LIMIT 50").all())
"""
OPENAPI = """
import json
from benchmarks.apps.bare import create_app
print(json.dumps(create_app().openapi(), indent=2))
"""


def _first_write(deployment: Deployment, app: str) -> float:
    launched = time.perf_counter()
    with replace(deployment, contender=replace(deployment.contender, app=app)).server() as server:
        checks.send(server, WRITE, key=str(uuid.uuid4()))
        return time.perf_counter() - launched


def _python(deployment: Deployment, *arguments: str) -> Sample:
    return timed(partial(run_python, deployment, *arguments))


def pairs(deployment: Deployment) -> Iterator[Pair]:
    # Both apps commit in the handler here, because the bare one has no other way.
    env = deployment.env | {"BENCH_COMMIT": "handler"}
    sizes = {
        size: replace(deployment, env=env | {"BENCH_EXTRA_ROUTES": routes})
        for size, routes in {"a dozen routes": "0", "500 routes": "500"}.items()
    }
    for size, sized in sizes.items():
        samples = (partial(_first_write, sized, app) for app in ("bare", "protected"))
        yield Pair("start-up to a first write", size, "", *samples, ("orders", 1))

    surefoot = partial(_python, deployment, "-m", "surefoot")
    database = ("--database", deployment.env["BENCH_DATABASE_URL"])
    query = _python(deployment, "-c", ONE_QUERY, deployment.engine.url.render_as_string(False))
    # The other commands need the tables, even when the pair for `migrate` is left out.
    surefoot("migrate", *database)()
    for command in ("migrate", "keys list", "operations list"):
        yield Pair(f"surefoot {command}", "", "", query, surefoot(*command.split(), *database))

    # No database takes part in these, so one run of them is enough.
    if deployment.contender.database == "postgresql":
        usage = _python(deployment, "-c", ONE_COMMAND, "--help")
        yield Pair("surefoot --help", "", "", usage, surefoot("--help"))
        for size, sized in sizes.items():
            arguments = ("openapi", "benchmarks.apps.named:app", "--output", "-")
            ours = _python(sized, "-m", "surefoot", *arguments)
            yield Pair("surefoot openapi", size, "", _python(sized, "-c", OPENAPI), ours)
