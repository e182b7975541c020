"""Calling a Surefoot service with httpx or httpx2. Nothing here imports the server's side."""

from surefoot.client.errors import GaveUp, OperationFailed
from surefoot.client.operations import wait_for_result, wait_for_result_async
from surefoot.client.pages import iter_items, iter_items_async
from surefoot.client.transports import AsyncRetryTransport, RetryTransport

__all__ = [
    "AsyncRetryTransport",
    "GaveUp",
    "OperationFailed",
    "RetryTransport",
    "iter_items",
    "iter_items_async",
    "wait_for_result",
    "wait_for_result_async",
]
