"""One contender with a database of its own, from nothing to serving."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
from sqlalchemy import Engine, NullPool, create_engine, func, insert, select

from benchmarks.apps.shop import USERS, Account, Base, Order
from benchmarks.contenders import Contender
from tests.support.server import Server
from tests.support.services import Postgres, Redis


@dataclass(frozen=True)
class Backends:
    postgres: Postgres
    redis: Redis


@dataclass(frozen=True)
class Deployment:
    contender: Contender
    engine: Engine
    env: dict[str, str]

    def server(self, profile: Path | None = None) -> Server:
        app, env = self.contender.app, self.env
        if profile:
            env = env | {"BENCH_APP": app, "BENCH_PROFILE": str(profile.resolve())}
            app = "profiled"
        return Server(f"benchmarks.apps.{app}:create_app", factory=True, env=env)

    def order_count(self) -> int:
        with self.engine.connect() as connection:
            return connection.scalar(select(func.count()).select_from(Order))

    def add_orders(self, per_user: int) -> None:
        orders = [
            {"owner": user.id, "title": f"Order {number}", "quantity": number}
            for user in USERS.values()
            for number in range(per_user)
        ]
        with self.engine.begin() as connection:
            connection.execute(insert(Order), orders)
            connection.exec_driver_sql("ANALYZE orders")


@contextmanager
def start_backends() -> Iterator[Backends]:
    with Postgres() as postgres, Redis() as redis:
        yield Backends(postgres, redis)


@contextmanager
def deploy(contender: Contender, backends: Backends) -> Iterator[Deployment]:
    with ExitStack() as stack:
        if contender.database == "sqlite":
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/shop.db"
        else:
            url = backends.postgres.create_database()
            stack.callback(backends.postgres.drop_database, url)
        engine = create_engine(
            url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool
        )
        with engine.begin() as connection:
            if contender.database == "sqlite":
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            Base.metadata.create_all(connection)
            accounts = [{"id": user.id, "name": token} for token, user in USERS.items()]
            connection.execute(insert(Account), accounts)
        if contender.env.get("BENCH_KEY_STORE") == "postgresql":
            from idemkit.backends.postgres import init_pg

            asyncio.run(init_pg(url))
        if contender.app == "checkout_absurd":
            # Absurd's makers ship its schema in their command-line package, not in the SDK.
            from absurdctl import BUNDLED_SCHEMA_SQL

            with psycopg.connect(url) as connection:
                connection.execute(BUNDLED_SCHEMA_SQL)
        backends.redis.flush()
        env = {"BENCH_DATABASE_URL": url, "BENCH_REDIS_URL": backends.redis.url, **contender.env}
        yield Deployment(contender, engine, env)
