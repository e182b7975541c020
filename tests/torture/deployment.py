"""One set-up: two servers and two operation workers, and the services that they share."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from random import Random
from typing import NamedTuple

from tests.faults.relay import Link, Relay, is_commit
from tests.faults.support import execute
from tests.support.server import Server
from tests.support.services import S3, PgBouncer, Postgres, Redis
from tests.torture.disk import Disk
from tests.torture.transfers import ACCOUNTS, OPENING_BALANCE

DATABASES = ("sqlite", "postgresql", "pgbouncer")
# Seconds for which a dead or frozen process keeps its leases and locks. Short, so that they
# lapse within an outage, and now and then under a process that is only slow.
BOUND = 1.0

APP = "tests.torture.bank:app"
_PROVIDER = "tests.torture.provider"
_TABLES = (
    "CREATE TABLE accounts (id integer PRIMARY KEY, balance bigint NOT NULL)",
    "CREATE TABLE transfers (reference text, receipt text, payer int, payee int, amount int)",
    "CREATE TABLE order_events (action text, reference text)",
    "INSERT INTO accounts VALUES " + ",".join(f"({n}, {OPENING_BALANCE})" for n in range(ACCOUNTS)),
)


class Setup(NamedTuple):
    handlers: str
    database: str

    def __str__(self) -> str:
        return f"{self.handlers}-{self.database}"


SETUPS = [Setup(handlers, database) for database in DATABASES for handlers in ("async", "sync")]
# On PostgreSQL, from the old release to this code.
UPGRADES = [Setup(handlers, "upgrade") for handlers in ("async", "sync")]
BROKEN = Setup("apart", "postgresql")


class Backends(ExitStack):
    """Started on first use, and shared by the set-ups of a run."""

    @cached_property
    def postgresql(self):
        return self.enter_context(Postgres())

    @cached_property
    def pgbouncer(self):
        return self.enter_context(PgBouncer(self.postgresql, pool_size=40))

    @cached_property
    def redis(self):
        return self.enter_context(Redis())

    @cached_property
    def s3(self):
        return self.enter_context(S3())


class Worker(Server):
    def __init__(self, env):
        super().__init__(command=[sys.executable, "-m", "surefoot", "worker", APP], env=env)

    def _ready(self) -> bool:
        return "Running operations" in self._log_since_start()


class CommitCutter(Link):
    """Once `relay.target_text` has passed, loses the reply to the COMMIT that follows it."""

    _is_marked = _is_doomed = False

    def from_client(self, data):
        relay = self.relay
        if relay.target_text and relay.target_text in data:
            self._is_marked = True
        if self._is_marked and is_commit(data):
            self._is_marked, self._is_doomed, relay.target_text = False, True, None
        super().from_client(data)

    def from_server(self, data):
        if self._is_doomed:
            self.relay.commits_cut += is_commit(data)
            self.cut()
        else:
            super().from_server(data)


class Deployment:
    server_count = 2

    def __init__(self, setup: Setup, backends: Backends, stack: ExitStack, more_env=None) -> None:
        self.setup, self.backends = setup, backends
        self.on_sqlite = setup.database == "sqlite"
        if self.on_sqlite:
            self.disk = stack.enter_context(Disk())
            self.url = f"sqlite:///{self.disk.database}"
            urls = [self.url] * self.server_count
        else:
            cluster = backends.pgbouncer if setup.database == "pgbouncer" else backends.postgresql
            self.url = cluster.create_database()
            stack.callback(cluster.drop_database, self.url)
            self.wire = stack.enter_context(Relay(self.url, CommitCutter))
            self.wire.target_text, self.wire.commits_cut = None, 0
            # The relay costs time, so only the first server is behind it.
            urls = [self.wire.url] + [self.url] * (self.server_count - 1)
        execute(self.url, *_TABLES)
        # This S3 forgets its objects when it stops, so it is the way to it that is stopped.
        self.store = stack.enter_context(Relay(backends.s3.endpoint))
        self.provider = Server(command=[sys.executable, "-m", _PROVIDER, "{port}"])
        stack.enter_context(self.provider)
        env = {
            **backends.s3.env,
            "AWS_ENDPOINT_URL": self.store.url,
            "AWS_ENDPOINT_URL_S3": self.store.url,
            "BANK_HANDLERS": setup.handlers,
            "BANK_PROVIDER": str(self.provider.port),
            "APP_DATABASE_URL": self.url,
            "APP_DATABASE_IDLE_TIMEOUT": f"{BOUND:g}s",
            "APP_IDEMPOTENCY_LEASE": f"{BOUND:g}s",
            # With the usual grace, SIGTERM would interrupt no operation.
            "APP_OPERATIONS_GRACE": "20ms",
            "APP_OBJECT_STORE": backends.s3.url,
            "APP_OPERATIONS_RUNNER": "false",
            "APP_RATE_LIMIT": "1000000/minute",
            "APP_RATE_LIMIT_STORE": backends.redis.url,
            **(more_env or {}),
        }
        self.servers = [Server(APP, env={**env, "APP_DATABASE_URL": url}) for url in urls]
        self.workers = [Worker(env), Worker(env)]
        self.processes = [*self.servers, *self.workers]
        for process in self.processes:
            stack.callback(process.close)
            stack.callback(process.kill)
        # Together, so that they also race to create the library's tables.
        with ThreadPoolExecutor(len(self.processes)) as threads:
            list(threads.map(Server.start, self.processes))

    def pick_server(self, chance: Random) -> Server:
        """The next one for a fault to strike."""
        return chance.choice(self.servers)

    def after_first_fault(self) -> None:
        """Only an upgrade has anything to do here."""
