"""Every private name of another library that Surefoot reads. Each has no public counterpart."""

from collections.abc import Callable
from typing import Any


def pool_overflow(pool: Any) -> int:
    """The `max_overflow` that a SQLAlchemy pool was made with; negative where it has no limit."""
    return int(getattr(pool, "_max_overflow", -1))


def routes_version(router: Any) -> int:
    """A number that FastAPI increments whenever it drops its cache of a router's routes."""
    return int(getattr(router, "_routes_version", 0))


def shared_limit(limit: Any) -> dict[str, Any]:
    """The arguments with which a new `Depends` shares an existing `max_concurrency` limit."""
    return {"max_concurrency": limit.max_concurrency, "_concurrency": limit}


def wrap_transports(client: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap every transport that an httpx client has made: the default, and each proxy and mount."""
    client._transport = wrap(client._transport)
    # A mount of None sends its URLs through the default transport.
    client._mounts = {
        urls: None if each is None else wrap(each) for urls, each in client._mounts.items()
    }


def is_for_update(clause: Any) -> bool:
    """Whether a part of a SQLAlchemy statement is a SELECT with `with_for_update()`."""
    return getattr(clause, "_for_update_arg", None) is not None
