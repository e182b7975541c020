"""httpx clients that give each write an idempotency key, and retry with that key."""

from typing import TYPE_CHECKING, Any

from surefoot.client.retries import OnRetry
from surefoot.client.transports import DEADLINE, AsyncRetryTransport, RetryTransport
from surefoot.core.compat import wrap_transports
from surefoot.core.errors import import_extra

if TYPE_CHECKING:
    import httpx
else:
    httpx = import_extra("httpx", "client")


class RetryClient(httpx.Client):
    """An `httpx.Client` that gives each write an idempotency key, and retries with that key.

    A call returns the service's final response, whether that is a success or a failure. It raises
    `GaveUp` if it cannot get one. Requests through a proxy or a mount are retried too.

    Args:
        deadline: How many seconds a call may take, with all its retries.
        on_retry: A function that is called with a `RetryEvent` before each retry.
        **options: The arguments of `httpx.Client`.
    """

    def __init__(
        self, *, deadline: float = DEADLINE, on_retry: OnRetry | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        wrap_transports(
            self, lambda inner: RetryTransport(inner, deadline=deadline, on_retry=on_retry)
        )


class AsyncRetryClient(httpx.AsyncClient):
    """An `httpx.AsyncClient` that retries as `RetryClient` does.

    Args:
        deadline: How many seconds a call may take, with all its retries.
        on_retry: A plain or async function that is called with a `RetryEvent` before each retry.
        **options: The arguments of `httpx.AsyncClient`.
    """

    def __init__(
        self, *, deadline: float = DEADLINE, on_retry: OnRetry | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        wrap_transports(
            self, lambda inner: AsyncRetryTransport(inner, deadline=deadline, on_retry=on_retry)
        )
