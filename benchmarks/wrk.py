"""Load from wrk, through `load.lua`."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.apps.shop import USERS
from benchmarks.workloads import Workload
from tests.support.server import Server
from tests.support.services import find_program

STORED_KEYS = 2_000


@dataclass(frozen=True)
class Totals:
    responses: int
    seconds: float
    socket_errors: int
    p50_ms: float
    p99_ms: float
    expected: int
    succeeded: int
    replayed: int
    counted: int
    surprise: str


def command(server: Server, workload: Workload, seconds: int) -> list[str]:
    body = server.directory / "body"
    body.write_bytes(workload.body())
    parts = [
        *(find_program("wrk", "wrk"), "-t1", f"-c{workload.connections}", f"-d{seconds}s"),
        *("--timeout=60s", "-s", Path(__file__).with_name("load.lua")),
        *(server.url + workload.path, "--", workload.method, workload.content_type, body),
        *(workload.status, workload.keys, 1 if workload.is_one_caller else len(USERS), STORED_KEYS),
    ]
    return [str(part) for part in parts]


def run(server: Server, workload: Workload, seconds: int) -> Totals:
    output = subprocess.check_output(
        command(server, workload, seconds), text=True, timeout=seconds + 60
    )
    return Totals(**json.loads(output.splitlines()[-1]))
