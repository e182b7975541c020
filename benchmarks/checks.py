"""Proof that a contender did the work, so that an error cannot pass for speed."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage

from benchmarks.apps.shop import USERS
from benchmarks.contenders import Contender
from benchmarks.process import wait_until_idle
from benchmarks.workloads import Workload
from benchmarks.wrk import Totals
from tests.support.server import Server
from tests.support.services import HOST


class CheckFailed(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


@contextmanager
def blaming(contender: Contender, server: Server | None = None) -> Iterator[None]:
    """Add the contender's name, and the end of its server's log, to a check that fails."""
    try:
        yield
    except (CheckFailed, TimeoutError) as failure:
        log = f"\n{server.log[-2000:]}" if server else ""
        raise CheckFailed(f"{contender.name}: {failure}{log}") from None


@dataclass(frozen=True)
class Answer:
    status: int
    replayed: bool
    body: bytes
    headers: HTTPMessage


def send(server: Server, workload: Workload, *, user: int = 0, key: str | None = None) -> Answer:
    headers = {"Authorization": f"Bearer token-{user}", "Accept": "application/json"}
    if key:
        headers |= {"Idempotency-Key": key, "Content-Type": workload.content_type}
    connection = HTTPConnection(HOST, server.port, timeout=60)
    try:
        connection.request(workload.method, workload.path, workload.body() or None, headers)
        response = connection.getresponse()
        replayed = response.getheader("Idempotent-Replayed") == "true"
        answer = Answer(response.status, replayed, response.read(), response.headers)
    finally:
        connection.close()
    require(
        answer.status in (workload.status, 200),
        f"expected {workload.status}, got {answer.status} {answer.body[:300]!r}",
    )
    return answer


def check_sample(server: Server, contender: Contender, workload: Workload) -> None:
    """Look closely at a few answers, as the load generator cannot afford to."""
    key = None if workload.keys == "none" else str(uuid.uuid4())
    first = send(server, workload, key=key)
    if workload.page_size:
        items = first.body.count(b'"title"')
        require(items == workload.page_size, f"the page has {items} items")
    if key and contender.replays:
        stranger = send(server, workload, user=1, key=key)
        require(not stranger.replayed, "one user got another's stored response")
        # Some peers store a response only after sending it.
        wait_until_idle(server.pid)
        retry = send(server, workload, key=key)
        require(retry.replayed and retry.body == first.body, "a retry was not replayed")


def check_run(contender: Contender, workload: Workload, totals: Totals, new_rows: int) -> None:
    responses = totals.responses
    require(responses, "no request was answered: try more --seconds")
    require(not totals.socket_errors, f"{totals.socket_errors} socket errors")

    # When a window rolls over, each user is admitted once more.
    admitted = min(totals.succeeded, len(USERS)) if workload.status == 429 else 0
    wrong = responses - totals.expected - admitted
    require(not wrong, f"{wrong} of {responses} answers were wrong, such as: {totals.surprise}")

    replays = responses if workload.keys == "stored" else 0
    require(totals.replayed == replays, f"{totals.replayed} replays, not {replays}")

    # A limiter that fails open is fast, and sends no headers.
    counted = responses if contender.sends_limit_headers else 0
    require(totals.counted == counted, f"{totals.counted} of {responses} requests were counted")

    # wrk exits with up to one request unanswered on each connection.
    fewest, most = (responses, responses + workload.connections)
    if workload.keys != "fresh":
        fewest = most = 0
    require(fewest <= new_rows <= most, f"{new_rows} new rows for {responses} answers")
