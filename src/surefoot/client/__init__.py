"""Calling a Surefoot service with httpx or httpx2. This package imports no server code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from surefoot.client.errors import GaveUp, OperationFailed
from surefoot.client.operations import wait_for_result, wait_for_result_async
from surefoot.client.pages import iter_items, iter_items_async
from surefoot.client.retries import RetryEvent
from surefoot.client.transports import AsyncRetryTransport, RetryTransport

if TYPE_CHECKING:
    from surefoot.client.clients import AsyncRetryClient, RetryClient
else:

    def __getattr__(name: str) -> Any:
        # The two clients subclass httpx's. They load on first use, so the rest works without httpx.
        if name not in ("AsyncRetryClient", "RetryClient"):
            raise AttributeError(f"module 'surefoot.client' has no attribute {name!r}")
        return getattr(import_module("surefoot.client.clients"), name)


__all__ = [
    "AsyncRetryClient",
    "AsyncRetryTransport",
    "GaveUp",
    "OperationFailed",
    "RetryClient",
    "RetryEvent",
    "RetryTransport",
    "iter_items",
    "iter_items_async",
    "wait_for_result",
    "wait_for_result_async",
]
