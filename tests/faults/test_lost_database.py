"""While PostgreSQL does not answer, requests get 503 rather than hang; then service resumes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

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
from tests.support.services import PgBouncer, Postgres


@pytest.fixture(scope="module", params=["direct", "pgbouncer"])
def service(request):
    with ExitStack() as stack:
        postgres = cluster = stack.enter_context(Postgres(fsync=False))
        if request.param == "pgbouncer":
            cluster = stack.enter_context(PgBouncer(postgres))
        url = create_ledger(cluster.create_database())
        relay = stack.enter_context(Relay(url))
        yield url, postgres, relay, stack.enter_context(serve(relay.url, database_timeout="1s"))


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
    # A second request has to open a new connection, which after a failover succeeds.
    handlers = HANDLERS * (1 if outage is failed_over else 2)
    names = [f"{prefix}-{number}" for number in range(len(handlers))]
    with ThreadPoolExecutor() as threads, outage(postgres, relay):
        for response in threads.map(partial(enter, server), handlers, names):
            assert_told_to_retry(response)
    for handler, name in zip(handlers, names, strict=True):
        enter_until_done(server, handler, name)
    assert entries(url, prefix) == names
