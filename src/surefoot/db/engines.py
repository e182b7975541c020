"""What both kinds of database need to make an engine, or to take over the app's."""

import copy
from collections.abc import Callable
from typing import Any

import sqlalchemy
import sqlalchemy.ext.asyncio
from sqlalchemy import URL, Engine, QueuePool, SingletonThreadPool, StaticPool

from surefoot.core.compat import pool_overflow
from surefoot.core.errors import ConfigurationError
from surefoot.db.connection import ACQUIRE_TIMEOUT

_WITHOUT_A_LIMIT = 100


def create(url: URL, *, is_async: bool, pool_size: int, **options: Any) -> Engine:
    # Looked up now, as a tracer may have replaced these functions since Surefoot was imported.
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
    """The same way to connect, TLS and event hooks included, with connections of its own."""
    pool = engine.pool.recreate()
    if "pool" not in vars(engine):
        # It is a view that `execution_options()` made, whose pool is another engine's.
        options = engine.get_execution_options()
        return Engine(pool, engine.dialect, engine.url, execution_options=options)
    twin = copy.copy(engine)
    twin.pool = pool
    return twin


def capacity_of(engine: Engine) -> int:
    pool = engine.pool
    if isinstance(pool, QueuePool) and pool.size() > 0 and pool_overflow(pool) >= 0:
        return pool.size() + pool_overflow(pool)
    return _WITHOUT_A_LIMIT


def timeout_of(engine: Engine) -> float:
    return engine.pool.timeout() if isinstance(engine.pool, QueuePool) else ACQUIRE_TIMEOUT


def set_up_by(engine: Engine) -> str | None:
    """The name of a listener or an option by which the app sets up an engine's connections."""
    pool, dispatch = engine.pool.dispatch, engine.dispatch
    listeners = (*pool.connect, *pool.checkout, *dispatch.begin, *dispatch.engine_connect)
    for listener in (*listeners, *engine.dialect.dispatch.do_connect):
        package = str(getattr(listener, "__module__", "")).partition(".")[0]
        if package not in ("sqlalchemy", "surefoot", "opentelemetry"):
            return f"the listener {getattr(listener, '__name__', listener)}"
    options = engine.get_execution_options().keys() & {"schema_translate_map", "isolation_level"}
    return next((f"the option {name}" for name in sorted(options)), None)
