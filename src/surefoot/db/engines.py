"""Creating and inspecting SQLAlchemy engines, on either database."""

import copy
from collections.abc import Callable
from typing import Any

import sqlalchemy
import sqlalchemy.ext.asyncio
from sqlalchemy import URL, Engine, QueuePool, SingletonThreadPool, StaticPool

from surefoot.core.compat import pool_overflow
from surefoot.core.errors import ConfigurationError
from surefoot.db.connection import ACQUIRE_TIMEOUT

_CAPACITY_OF_UNLIMITED_POOL = 100


def create(url: URL, *, is_async: bool, pool_size: int, **options: Any) -> Engine:
    """Create an engine with a pool of fixed size. An async one is returned as its `sync_engine`."""
    # Look the function up at each call, because tracing instrumentation may have replaced it since
    # Surefoot was imported.
    make: Callable[..., Any] = (
        sqlalchemy.ext.asyncio.create_async_engine if is_async else sqlalchemy.create_engine
    )
    made = make(
        url,
        pool_size=pool_size,
        max_overflow=0,
        pool_timeout=ACQUIRE_TIMEOUT,
        hide_parameters=True,
        **options,
    )
    return made.sync_engine if is_async else made  # type: ignore[no-any-return]


def refuse_shared_connections(engine: Engine) -> None:
    if isinstance(engine.pool, StaticPool | SingletonThreadPool):
        raise ConfigurationError(
            f"The engine's {type(engine.pool).__name__} shares connections, so one request could "
            "commit another's work. Leave `poolclass` out."
        )


def with_own_pool(engine: Engine) -> Engine:
    """Copy an engine, with its TLS options and event listeners, and give the copy a new pool."""
    pool = engine.pool.recreate()
    if "pool" not in vars(engine):
        # This engine came from `execution_options()`, and only forwards to its parent's pool.
        # Setting `pool` on a copy would replace the parent's.
        options = engine.get_execution_options()
        return Engine(pool, engine.dialect, engine.url, execution_options=options)
    copied = copy.copy(engine)
    copied.pool = pool
    return copied


def capacity_of(engine: Engine) -> int:
    """The most connections that the engine's pool opens at once."""
    pool = engine.pool
    if isinstance(pool, QueuePool) and pool.size() > 0 and pool_overflow(pool) >= 0:
        return pool.size() + pool_overflow(pool)
    return _CAPACITY_OF_UNLIMITED_POOL


def timeout_of(engine: Engine) -> float:
    """The seconds to wait for one of the engine's connections."""
    return engine.pool.timeout() if isinstance(engine.pool, QueuePool) else ACQUIRE_TIMEOUT


def find_customisation(engine: Engine) -> str | None:
    """Name a listener or an option with which the app customises this engine's connections.

    Returns None if there is none, so that a connection from the URL alone would miss nothing.
    """
    pool, dispatch = engine.pool.dispatch, engine.dispatch
    listeners = (*pool.connect, *pool.checkout, *dispatch.begin, *dispatch.engine_connect)
    for listener in (*listeners, *engine.dialect.dispatch.do_connect):
        package = str(getattr(listener, "__module__", "")).partition(".")[0]
        if package not in ("sqlalchemy", "surefoot", "opentelemetry"):
            return f"the listener {getattr(listener, '__name__', listener)}"
    options = engine.get_execution_options().keys() & {"schema_translate_map", "isolation_level"}
    return next((f"the option {name}" for name in sorted(options)), None)
