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

    A call returns the service's final answer, success or failure, or raises `GaveUp` if there is
    none within `deadline` seconds. `on_retry` is called with a `RetryEvent` before each retry.
    All other arguments are httpx's. Requests through a proxy or a mount are retried too.
    """

    def __init__(
        self, *, deadline: float = DEADLINE, on_retry: OnRetry | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        wrap_transports(
            self, lambda inner: RetryTransport(inner, deadline=deadline, on_retry=on_retry)
        )


class AsyncRetryClient(httpx.AsyncClient):
    """`RetryClient` for async code. `on_retry` may be a plain function or an async one."""

    def __init__(
        self, *, deadline: float = DEADLINE, on_retry: OnRetry | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        wrap_transports(
            self, lambda inner: AsyncRetryTransport(inner, deadline=deadline, on_retry=on_retry)
        )
