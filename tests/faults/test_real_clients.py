"""HTTP clients with retry logic of their own, behind a proxy that loses responses."""

import json
import re
import shutil
import subprocess
import time
import uuid
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
import urllib3

from tests.faults.relay import Link, Relay
from tests.faults.support import HANG, create_ledger, entries, serve
from tests.support.services import find_program

KY = "ky@1.14.3"


class Seen(NamedTuple):
    asked_at: float
    answered_at: float
    status: int
    retry_after: int
    is_replay: bool


class Lossy(Link):
    """Notes every answer, and loses the one that reports the work being done."""

    def from_client(self, data):
        if line := re.match(rb"POST /v1/async/(\w+) ", data):
            self.name, self.asked_at = line[1].decode(), time.monotonic()
        super().from_client(data)

    def from_server(self, data):
        if line := re.match(rb"HTTP/1.1 (\d+)", data):
            wait = re.search(rb"retry-after: (\d+)", data)
            status, is_replay = int(line[1]), b"idempotent-replayed: true" in data
            seen = Seen(self.asked_at, time.monotonic(), status, wait and int(wait[1]), is_replay)
            self.relay.seen[self.name].append(seen)
            if status == 201 and not is_replay:
                self.cut()
        super().from_server(data)


@pytest.fixture
def with_urllib3():
    retry = urllib3.Retry(total=8, allowed_methods=["POST"])

    def post(url):
        headers = {"Idempotency-Key": str(uuid.uuid4())}
        return pool.request("POST", url, headers=headers).json()["data"]["number"]

    with urllib3.PoolManager(retries=retry, timeout=HANG) as pool:
        yield lambda url, names: [post(f"{url}/{name}") for name in names]


@pytest.fixture
def with_ky(tmp_path):
    npm, node = find_program("npm", "npm"), find_program("node", "nodejs")
    quietly = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run([npm, "install", *quietly, "--prefix", tmp_path, KY], check=True)
    script = shutil.copy(Path(__file__).with_name("ky_client.mjs"), tmp_path)
    return lambda url, names: json.loads(subprocess.check_output([node, script, url, *names]))


@pytest.mark.parametrize("client", ["with_urllib3", "with_ky"])
def test_a_retrying_client_writes_once_and_waits_out_a_429(sqlite_url, client, request):
    post_all, url = request.getfixturevalue(client), create_ledger(sqlite_url)
    # Six admitted requests cannot fit in the two windows that a burst may straddle.
    names = ["a", "b", "c"]
    with serve(url, rate_limit="2/2s") as server, Relay(server.url, Lossy) as proxy:
        proxy.seen = defaultdict(list)
        assert post_all(f"{proxy.url}/v1/async", names) == [1, 2, 3]
    assert entries(url) == names
    waits = []
    for name in names:
        seen = proxy.seen[name]
        admitted = [(each.status, each.is_replay) for each in seen if each.status != 429]
        assert admitted == [(201, False), (201, True)]
        waits += [pair for pair in pairwise(seen) if pair[0].status == 429]
    assert waits
    for refusal, retry in waits:
        # Node's timers can fire a millisecond early.
        assert retry.asked_at - refusal.answered_at > refusal.retry_after - 0.01
        assert retry.status == 201
