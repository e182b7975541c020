"""While PostgreSQL does not answer, requests get 503 rather than hang; then service resumes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests.faults.relay import Relay
from tests.faults.support import (
    HANDLERS,
    assert_told_to_retry,
    create_ledger,
    enter,
    enter_until_done,
    entries,
    execute,
    serve,
)
from tests.support.services import Postgres


@pytest.fixture(scope="module")
def service():
    with Postgres(fsync=False) as postgres:
        url = create_ledger(postgres.create_database())
        with Relay(url) as relay, serve(relay.url, database_timeout="2s") as server:
            yield url, postgres, relay, server


def signal_each(backends, number):
    for (pid,) in backends:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def stopped(postgres, relay):
    postgres.crash()
    try:
        yield
    finally:
        postgres.start()


@contextmanager
def frozen(postgres, relay):
    # Each backend leads a process group of its own, which `freeze` does not reach.
    clients = "backend_type = 'client backend' AND datname <> 'postgres'"
    backends = execute(postgres.url, f"SELECT pid FROM pg_stat_activity WHERE {clients}")
    postgres.freeze()
    try:
        signal_each(backends, signal.SIGSTOP)
        yield
    finally:
        signal_each(backends, signal.SIGCONT)
        postgres.thaw()


@contextmanager
def failed_over(postgres, relay):
    """New connections work, and the open ones are never heard from again."""
    for link in list(relay.links):
        link.is_silent = True
    yield


@pytest.mark.parametrize("outage", [stopped, frozen, failed_over])
def test_a_database_that_does_not_answer_is_a_503_and_service_resumes(service, outage):
    url, postgres, relay, server = service
    prefix = outage.__name__
    for handler in HANDLERS:
        enter_until_done(server, handler, f"before-{prefix}-{handler}")
    with ThreadPoolExecutor() as threads, outage(postgres, relay):
        for response in threads.map(lambda h: enter(server, h, f"{prefix}-{h}"), HANDLERS):
            assert_told_to_retry(response)
    for handler in HANDLERS:
        enter_until_done(server, handler, f"{prefix}-{handler}")
    assert entries(url, prefix) == [f"{prefix}-async", f"{prefix}-sync"]
