"""The features that a handler uses, and the client, against two real servers."""

import asyncio
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection

import httpx
import uvloop
from sqlalchemy.orm import Session

from benchmarks.apps.ledger import Base, Entry
from benchmarks.apps.plain_features import Note, Usage
from benchmarks.checks import require
from benchmarks.deployment import Deployment
from benchmarks.features.pairs import Pair, Sample, document, timed
from surefoot.client import AsyncRetryClient, RetryClient
from tests.support.services import HOST

LISTED_ROWS = 2000
# Lists are read as user 0 and batches are written as user 1, so that the list does not grow.
READER, WRITER = 0, 1


class Browser(HTTPConnection):
    """Sends requests to one server's handlers of one style, and keeps the last answer."""

    def __init__(self, port: int, style: str) -> None:
        super().__init__(HOST, port, timeout=60)
        self.style = style

    def call(self, method: str, path: str, body: bytes | None = None, **headers: str) -> float:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["Authorization"] = f"Bearer token-{WRITER if body else READER}"
        if body:
            headers |= {"Content-Type": "application/json", "Idempotency-Key": str(uuid.uuid4())}
        started = time.perf_counter()
        self.request(method, f"/{self.style}/{path}", body, headers)
        self.response = self.getresponse()
        self.body = self.response.read()
        taken, status = time.perf_counter() - started, self.response.status
        require(status == 200, f"{path} got {status} {self.body[:300]!r}")
        return taken

    def expecting(self, items: int, seconds: float) -> float:
        found = self.body.count(b'"title"')
        require(found == items, f"an answer had {found} items, not {items}")
        return seconds


def page(size: int, browser: Browser) -> Sample:
    return lambda: browser.expecting(size, browser.call("GET", f"entries?size={size}&page=1"))


def cursor_page(size: int, browser: Browser) -> Sample:
    browser.call("GET", path := f"entries:listByCursor?size={size}")
    first = json.loads(browser.body)
    cursor = first.get("next") or first["meta"]["cursor"]["next"]
    return lambda: browser.expecting(size, browser.call("GET", f"{path}&cursor={cursor}"))


def read(lines: int, browser: Browser) -> Sample:
    return lambda: browser.expecting(lines, browser.call("GET", f"notes/{-lines}"))


def patch(lines: int, browser: Browser) -> Sample:
    def sample() -> float:
        browser.call("GET", path := f"notes/{-lines}")
        tag, text = browser.response.headers["ETag"], str(uuid.uuid4())
        body = json.dumps({"text": text, **document(lines)}).encode()
        taken = browser.call("PATCH", path, body, If_Match=tag)
        require(text.encode() in browser.body, "a patch was not applied")
        return browser.expecting(lines, taken)

    return sample


def batch(size: int, browser: Browser) -> Sample:
    requests = [{"title": f"Entry {n}", "amount": n, "rank": n} for n in range(size)]
    body = json.dumps({"requests": requests}).encode()
    return lambda: browser.expecting(size, browser.call("POST", "entries:batchCreate", body))


def settled_cost(tokens: int, browser: Browser) -> Sample:
    return partial(browser.call, "GET", f"answer?tokens={tokens}")


def _check_settled(sample: Sample, browser: Browser, tokens: int) -> None:
    remaining = []
    for _ in range(2):
        sample()
        remaining.append(int(browser.response.headers["X-RateLimit-Remaining"]))
    require(remaining[0] - remaining[1] == tokens, "a cost was not settled")


def event(lines: int, browser: Browser) -> Sample:
    body = json.dumps(document(lines)).encode()

    def sample() -> float:
        browser.call("POST", "events", body)
        answer = json.loads(browser.body)
        return answer["data"] if isinstance(answer, dict) else answer

    return sample


# Each feature's name, its sampler, its unit, and its small and large size.
FEATURES = [
    ("page", page, "item", (5, 100)),
    ("cursor page", cursor_page, "item", (5, 100)),
    ("GET with an ETag", read, "line", (1, 1000)),
    ("PATCH", patch, "line", (1, 1000)),
    ("batch", batch, "item", (1, 1000)),
    ("settled cost", settled_cost, "token", (10, 5000)),
    ("event", event, "line", (1, 1000)),
]


def _fill(deployment: Deployment) -> None:
    Base.metadata.create_all(deployment.engine)
    with Session(deployment.engine) as session, session.begin():
        session.add_all(Entry(owner=READER, title="Entry", rank=n) for n in range(LISTED_ROWS))
        # These ids are negative, so that no generated id can collide with them.
        session.add_all(Note(id=-lines, **document(lines)) for lines in (1, 1000))
        session.add(Usage(owner=READER))
    with deployment.engine.begin() as connection:
        connection.exec_driver_sql("ANALYZE entries")


def pairs(deployment: Deployment) -> Iterator[Pair]:
    _fill(deployment)
    by_hand = replace(deployment, contender=replace(deployment.contender, app="plain_features"))
    with by_hand.server() as plain, deployment.server() as ours:
        for (name, sampler, unit, sizes), style in itertools.product(FEATURES, ("async", "def")):
            for size in sizes:
                with (
                    closing(Browser(plain.port, style)) as first,
                    closing(Browser(ours.port, style)) as second,
                ):
                    samples = sampler(size, first), sampler(size, second)
                    if sampler is settled_cost:
                        _check_settled(samples[1], second, size)
                    adds = ("entries", size if sampler is batch else 0)
                    yield Pair(name, f"{size:,} {unit}{'s' * (size > 1)}", style, *samples, adds)
        # No database takes part in these, so one run of them is enough.
        if deployment.contender.database == "postgresql":
            yield from _clients(f"{plain.url}/lines")


def _clients(url: str) -> Iterator[Pair]:
    def post(client: httpx.Client, lines: int) -> Sample:
        body = document(lines)
        return timed(lambda: client.post(url, json=body).raise_for_status())

    def post_async(client: httpx.AsyncClient, lines: int) -> Sample:
        body = document(lines)
        return timed(lambda: runner.run(client.post(url, json=body)).raise_for_status())

    with (
        httpx.Client() as plain,
        RetryClient() as ours,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        async_clients = httpx.AsyncClient(), AsyncRetryClient()
        for lines, size in {1: "1 line", 1000: "1,000 lines"}.items():
            yield Pair("client", size, "async", *(post_async(c, lines) for c in async_clients))
            yield Pair("client", size, "def", post(plain, lines), post(ours, lines))
        for client in async_clients:
            runner.run(client.aclose())
