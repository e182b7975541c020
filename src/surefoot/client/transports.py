"""The httpx transports that send a request and repeat it, as `retries.Call` decides."""

import inspect
import math
import threading
import time
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, Self

import anyio

from surefoot.client.retries import Call, OnRetry

if TYPE_CHECKING:
    import httpx
    import httpx2

    # With `Any` as the base, type checkers accept these transports for both httpx and httpx2.
    _Base = Any
else:
    _Base = object

# The default is longer than a service's lease, so that if a worker dies during a call, the client
# is still retrying when another worker can take the key over.
DEADLINE = 60.0


class _WrappingTransport(_Base):  # type: ignore[misc]
    def __init__(self, transport: Any, deadline: float, on_retry: OnRetry | None) -> None:
        if not (isinstance(deadline, int | float) and 0 < deadline < math.inf):
            raise ValueError(f"deadline is {deadline!r}; it must be a number of seconds above 0.")
        if not (on_retry is None or callable(on_retry)):
            raise TypeError(f"on_retry is {on_retry!r}; it must be a function of one argument.")
        self._transport = transport
        self._on_retry = on_retry or (lambda _event: None)
        self._deadline = deadline
        self._lock = threading.Lock()

    def _wrapped(self, default: type) -> Any:
        # Make the default transport on first use, when the request shows if it is httpx or httpx2.
        with self._lock:
            if self._transport is None:
                self._transport = default()
            return self._transport


class RetryTransport(_WrappingTransport):
    """The retries of `RetryClient` as a transport, for httpx2 or for an SDK's own httpx client.

    httpx does not apply a client's `verify`, `http2`, `limits` or proxies to a transport that it
    is given, so set those on the wrapped transport.

    Args:
        transport: The transport that sends each try. The default is a plain `HTTPTransport`.
        deadline: How many seconds a call may take, with all its retries.
        on_retry: A function that is called with a `RetryEvent` before each retry.
    """

    def __init__(
        self,
        transport: "httpx.BaseTransport | httpx2.BaseTransport | None" = None,
        *,
        deadline: float = DEADLINE,
        on_retry: OnRetry | None = None,
    ) -> None:
        if inspect.iscoroutinefunction(on_retry):
            raise TypeError("on_retry is async; give a blocking client a plain function.")
        super().__init__(transport, deadline, on_retry)

    def handle_request(self, request: Any) -> Any:
        """Send a request, retrying until its response is final. httpx calls this.

        Args:
            request: The request to send.
        """
        # Read the body into memory for the retries: a generator or a file can be read only once.
        request.read()
        call = Call(request, self._deadline)
        transport = self._wrapped(call.httpx.HTTPTransport)
        while True:
            try:
                response = transport.handle_request(call.next_try())
                if call.should_buffer(response):
                    with closing(response.stream) as stream:
                        chunks = [call.check_deadline(chunk) for chunk in stream]
                    response.stream = call.httpx.ByteStream(b"".join(chunks))
            except call.httpx.TransportError as error:
                retry = call.plan_retry_of_error(error)
            else:
                if (planned := call.plan_retry_of_response(response)) is None:
                    return response
                retry = planned
            self._on_retry(retry)
            time.sleep(retry.pause)

    def close(self) -> None:
        """Close the wrapped transport."""
        if self._transport is not None:
            self._transport.close()

    def __enter__(self) -> Self:
        if self._transport is not None:
            self._transport.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._transport is not None:
            self._transport.__exit__(*exc_info)


class AsyncRetryTransport(_WrappingTransport):
    """`RetryTransport` for an `httpx.AsyncClient`.

    Args:
        transport: The transport that sends each try. The default is a plain `AsyncHTTPTransport`.
        deadline: How many seconds a call may take, with all its retries.
        on_retry: A plain or async function that is called with a `RetryEvent` before each retry.
    """

    def __init__(
        self,
        transport: "httpx.AsyncBaseTransport | httpx2.AsyncBaseTransport | None" = None,
        *,
        deadline: float = DEADLINE,
        on_retry: OnRetry | None = None,
    ) -> None:
        super().__init__(transport, deadline, on_retry)

    async def handle_async_request(self, request: Any) -> Any:
        """Send a request, retrying until its response is final. httpx calls this.

        Args:
            request: The request to send.
        """
        await request.aread()
        call = Call(request, self._deadline)
        transport = self._wrapped(call.httpx.AsyncHTTPTransport)
        while True:
            try:
                response = await transport.handle_async_request(call.next_try())
                if call.should_buffer(response):
                    async with aclosing(response.stream) as stream:
                        chunks = [call.check_deadline(chunk) async for chunk in stream]
                    response.stream = call.httpx.ByteStream(b"".join(chunks))
            except call.httpx.TransportError as error:
                retry = call.plan_retry_of_error(error)
            else:
                if (planned := call.plan_retry_of_response(response)) is None:
                    return response
                retry = planned
            if inspect.isawaitable(reported := self._on_retry(retry)):
                await reported
            await anyio.sleep(retry.pause)

    async def aclose(self) -> None:
        """Close the wrapped transport."""
        if self._transport is not None:
            await self._transport.aclose()

    async def __aenter__(self) -> Self:
        if self._transport is not None:
            await self._transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._transport is not None:
            await self._transport.__aexit__(*exc_info)
