"""Polling an operation's status URL, from a 202 response until there is a result."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio

from surefoot.client.errors import GaveUp, OperationFailed
from surefoot.client.pages import query_of
from surefoot.client.responses import data_of, retry_after

if TYPE_CHECKING:
    import httpx
    import httpx2

DEADLINE = 600.0
DEFAULT_PAUSE = 1.0


def wait_for_result(
    client: "httpx.Client | httpx2.Client",
    response: "httpx.Response | httpx2.Response",
    *,
    deadline: float = DEADLINE,
    headers: Mapping[str, str] | None = None,
) -> Any:
    """Return the result of a call, polling its operation if the service answered 202.

    Args:
        client: The client to poll with.
        response: The response to the call.
        deadline: How many seconds to wait for the operation to end.
        headers: Headers to send with each poll, such as credentials that the client lacks.

    Returns:
        The operation's result, or the response's own `data` if it was not a 202.

    Raises:
        OperationFailed: If the operation fails or is cancelled.
        GaveUp: If the operation has not ended by the deadline.
        httpx.HTTPStatusError: If the response, or a poll's response, is not a success.
        ValueError: If the 202 has no `Location`, or one on another origin.
    """
    poll = _Poll(response, deadline)
    while poll.url:
        time.sleep(poll.pause())
        query = query_of(client, poll.url)
        poll.read(client.get(poll.url, params=query, headers=headers, follow_redirects=False))
    return poll.result


async def wait_for_result_async(
    client: "httpx.AsyncClient | httpx2.AsyncClient",
    response: "httpx.Response | httpx2.Response",
    *,
    deadline: float = DEADLINE,
    headers: Mapping[str, str] | None = None,
) -> Any:
    """`wait_for_result` for an async client.

    Args:
        client: The client to poll with.
        response: The response to the call.
        deadline: How many seconds to wait for the operation to end.
        headers: Headers to send with each poll.
    """
    poll = _Poll(response, deadline)
    while poll.url:
        await anyio.sleep(poll.pause())
        query = query_of(client, poll.url)
        poll.read(await client.get(poll.url, params=query, headers=headers, follow_redirects=False))
    return poll.result


class _Poll:
    """The state of one wait, for the sync and the async loop. `url` is None once it is over."""

    def __init__(self, response: Any, deadline: float) -> None:
        self._ends_at = time.monotonic() + deadline
        self._key = response.request.headers.get("Idempotency-Key")
        self._latest = response.raise_for_status()
        self.url = _status_url(response) if response.status_code == 202 else None
        self.result = None if self.url else data_of(response)

    def pause(self) -> float:
        """Return the seconds to wait before the next poll, or raise `GaveUp` at the deadline."""
        left = self._ends_at - time.monotonic()
        if left <= 0:
            message = f"The operation at {self.url} had not ended by the deadline."
            raise GaveUp(message, key=self._key, response=self._latest)
        return min(retry_after(self._latest) or DEFAULT_PAUSE, left)

    def read(self, response: Any) -> None:
        self._latest = response.raise_for_status()
        operation = data_of(response)
        if operation["status"] in ("FAILED", "CANCELLED"):
            raise OperationFailed(operation)
        if operation["status"] == "SUCCEEDED":
            self.url = None
            self.result = operation.get("result")


def _status_url(response: "httpx.Response") -> str:
    if "Location" not in response.headers:
        raise ValueError("The 202 has no Location, so there is no operation to follow.")
    url = response.url.join(response.headers["Location"])
    # Refuse another origin, because a client sends its credentials to any URL that it is given. For
    # the same reason, polls do not follow redirects.
    asked = [*response.history, response][0].url
    if (url.scheme, url.netloc) != (asked.scheme, asked.netloc):
        raise ValueError(
            f"The 202's Location is on another origin, {url.scheme}://{url.netloc.decode()}, "
            "which must not get this client's credentials."
        )
    return str(url)
