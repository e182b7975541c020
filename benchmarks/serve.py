"""Start one contender as a scenario would, to profile it or to try it by hand."""

import argparse
import os
import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import wrk
from benchmarks.deployment import deploy, start_backends
from benchmarks.load import Load
from benchmarks.options import Options
from benchmarks.scenarios import SCENARIOS
from tests.support.services import wait_until


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    served = [name for name, scenario in SCENARIOS.items() if isinstance(scenario.measure, Load)]
    parser.add_argument("scenario", choices=served)
    parser.add_argument("contender", nargs="?", default="surefoot")
    parser.add_argument("--seconds", type=int, help="send load for this long, then exit")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="save a cProfile of the load")
    arguments = parser.parse_args()
    if arguments.profile and not arguments.seconds:
        parser.error("--profile needs --seconds")
    entries = {entry[0].name: entry for entry in SCENARIOS[arguments.scenario].entries()}
    if arguments.contender not in entries:
        parser.error(f"choose a contender from {', '.join(entries)}")
    contender, load = entries[arguments.contender]

    with start_backends() as backends, deploy(contender, backends) as deployment:
        server = deployment.server(profile=arguments.profile)
        with load.prepared(deployment, server, Options()):
            print(f"url:      {server.url}  (Authorization: Bearer token-0)")
            print(f"pid:      {server.pid}")
            print(f"log:      {server.directory / 'log'}")
            print(f"database: {deployment.env['BENCH_DATABASE_URL']}")
            print(f"load:     {shlex.join(wrk.command(server, load.workload, 10))}", flush=True)
            if not arguments.seconds:
                while server.running:
                    time.sleep(0.5)
            elif arguments.profile:
                arguments.profile.unlink(missing_ok=True)
                os.kill(server.pid, signal.SIGUSR1)
                print(load.run(deployment, server, arguments.seconds))
                os.kill(server.pid, signal.SIGUSR2)
                wait_until(arguments.profile.exists, 30, "no profile was written")
            else:
                print(load.run(deployment, server, arguments.seconds))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main()
