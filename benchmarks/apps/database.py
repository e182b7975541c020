"""Plain SQLAlchemy sessions, for the contenders that don't get theirs from Surefoot."""

import os
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from benchmarks.apps.shop import POOL_SIZE


def engine_options(address: str, postgresql: str, sqlite: str) -> dict[str, Any]:
    url = make_url(address)
    on_sqlite = url.get_backend_name() == "sqlite"
    return {
        "url": url.set(drivername=f"sqlite+{sqlite}" if on_sqlite else f"postgresql+{postgresql}"),
        "pool_size": POOL_SIZE,
        "max_overflow": 0,
        "connect_args": {"timeout": 30} if on_sqlite else {},
    }


# Built on first use, so that a driver which a scenario never needs adds nothing to its start-up.
@cache
def sessions() -> async_sessionmaker[AsyncSession]:
    engine = create_async_engine(
        **engine_options(os.environ["BENCH_DATABASE_URL"], "asyncpg", "aiosqlite")
    )
    return async_sessionmaker(engine, expire_on_commit=False)


@cache
def sync_sessions() -> sessionmaker[Session]:
    engine = create_engine(
        **engine_options(os.environ["BENCH_DATABASE_URL"], "psycopg", "pysqlite")
    )
    return sessionmaker(engine, expire_on_commit=False)


async def session() -> AsyncIterator[AsyncSession]:
    async with sessions()() as session:
        yield session


def sync_session() -> Iterator[Session]:
    with sync_sessions()() as session:
        yield session
