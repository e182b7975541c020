"""Deciding whether and when to retry. There is no I/O here, so both transports share this code."""

import random
import ssl
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from surefoot.client.errors import GaveUp
from surefoot.client.responses import Error, error_of, retry_after, retry_hint

if TYPE_CHECKING:
    from httpx import Request, Response

KEY = "Idempotency-Key"
# The methods that are given a key. Most PUT and DELETE routes ignore it, but some need one to be
# safe to repeat.
WRITES = ("POST", "PATCH", "PUT", "DELETE")
FIRST_PAUSE = 0.2
LONGEST_PAUSE = 5.0
# The largest body that is read before the response is returned. A service replays none larger.
LARGEST_BUFFERED = 10 * 2**20

# The request extension that marks a key as generated here, not given by the caller. It survives a
# redirect.
_GENERATED_KEY = "surefoot.key"
_PHASES = ("pool", "connect", "write", "read")


@dataclass(frozen=True)
class RetryEvent:
    """A failed try that the client is about to repeat. `on_retry` is called with it.

    Attributes:
        request: The request that is being sent.
        attempt: The number of the try that failed, counted from 1.
        reason: The status and error code, such as `"429 RATE_LIMIT_EXCEEDED"`, or the name of the
            exception's class.
        pause: The seconds until the next try.
        key: The `Idempotency-Key` that the next try carries, if any.
        response: The response to the failed try, if there was one.
        error: The exception that the failed try raised, if it got no response.
    """

    request: "Request" = field(repr=False)
    attempt: int
    reason: str
    pause: float
    key: str | None
    response: "Response | None" = None
    error: Exception | None = None


OnRetry = Callable[[RetryEvent], object]


class Call:
    """One request and its tries: what to send, whether to send it again, and after how long."""

    def __init__(self, request: "Request", deadline: float) -> None:
        self.httpx = _library_of(request)
        self._request = request
        self._ends_at = time.monotonic() + deadline
        self._timeouts = request.extensions.get("timeout", {})
        self._try_timeouts: dict[str, float | None] = {}
        self._tries = 0
        self._backoff = FIRST_PAUSE
        self._is_repeatable = request.extensions.get("idempotent", True)
        # Whether any try so far may have reached the handler and taken effect.
        self._may_have_run = False
        if self._is_repeatable and request.method in WRITES and KEY not in request.headers:
            # Set the key on the original request, so that a redirect or an auth flow keeps it.
            request.headers[KEY] = key = str(uuid.uuid4())
            request.extensions = {**request.extensions, _GENERATED_KEY: key}

    def next_try(self) -> "Request":
        """Return a copy of the request to send, with timeouts that end by the deadline."""
        self._tries += 1
        left = max(self._time_left(), 0.001)
        self._try_timeouts = {
            phase: left if (own := self._timeouts.get(phase)) is None else min(own, left)
            for phase in _PHASES
        }
        request = self._request
        copy: Request = self.httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "timeout": self._try_timeouts},
        )
        copy.read()
        return copy

    def should_buffer(self, response: "Response") -> bool:
        """Whether to read the body now, so that a connection lost part-way can still be retried."""
        if response.is_stream_consumed:
            return False
        if response.is_error:
            return True
        if (length := response.headers.get("Content-Length", "")).isdecimal():
            return int(length) <= LARGEST_BUFFERED
        media_type: str = response.headers.get("Content-Type", "").partition(";")[0]
        return media_type.strip().lower().endswith(("/json", "+json"))

    def check_deadline(self, chunk: bytes) -> bytes:
        """Return a chunk unless the deadline has passed. A slow body may never hit a timeout."""
        if self._time_left() <= 0:
            raise self.httpx.ReadTimeout("The response was still arriving at the deadline.")
        return chunk

    def plan_retry_of_error(self, error: Exception) -> RetryEvent:
        """Plan the retry of a try that got no whole response. Raises if there can be no retry."""
        httpx = self.httpx
        is_permanent = _is_bad_certificate(error) or isinstance(
            error, httpx.UnsupportedProtocol | httpx.LocalProtocolError
        )
        if is_permanent and not self._may_have_run:
            raise error
        unsent = httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout | httpx.ProxyError
        self._may_have_run |= not isinstance(error, unsent)
        return self._retry(type(error).__name__, error=error)

    def plan_retry_of_response(self, response: "Response") -> RetryEvent | None:
        """Plan the retry that this response calls for. None means that the response is final."""
        if not response.is_error:
            # Restore the caller's timeouts. The deadline limits the wait for a response, but a
            # streamed body may take longer.
            self._try_timeouts.update({phase: self._timeouts.get(phase) for phase in _PHASES})
            return None
        response = self._decoded(response)
        status, error = response.status_code, error_of(response)
        outcome = f"{status} {error.code}" if error else str(status)
        is_replay = response.headers.get("Idempotent-Replayed") == "true"
        if (should_retry := retry_hint(response)) is None:
            should_retry = not is_replay and _is_temporary(status, error)
        if should_retry:
            self._may_have_run |= status != 429
            return self._retry(outcome, response)
        if is_replay:
            return None
        is_anonymous = error is not None and error.code == "IDEMPOTENCY_SCOPE_MISSING"
        # The service sends these refusals before it looks up the key, so they do not show whether
        # an earlier try took effect.
        if self._may_have_run and self._key and (is_anonymous or status in (401, 403, 429)):
            raise self._give_up(f"{outcome}, but an earlier try may have taken effect", response)
        if is_anonymous and self._key and self._key == self._request.extensions.get(_GENERATED_KEY):
            # The route is anonymous, and refuses the key that was added here. Send the request
            # without a key, and from now on never repeat a try that may have taken effect.
            del self._request.headers[KEY]
            self._is_repeatable = False
            return RetryEvent(self._request, self._tries, outcome, 0, None, response)
        return None

    @property
    def _key(self) -> str | None:
        key: str | None = self._request.headers.get(KEY)
        return key

    def _time_left(self) -> float:
        return self._ends_at - time.monotonic()

    def _retry(
        self, outcome: str, response: "Response | None" = None, error: Exception | None = None
    ) -> RetryEvent:
        """Choose the pause before the next try, or raise `GaveUp` if there cannot be one."""
        if self._may_have_run and not self._is_repeatable:
            raise self._give_up(f"{outcome}, and it is not safe to send again", response)
        asked = retry_after(response) if response else 0
        # Leave some time before the deadline for the next try itself.
        spare = self._time_left() - asked - FIRST_PAUSE
        if spare <= 0:
            raise self._give_up(f"{outcome}, and the deadline leaves no time to retry", response)
        backoff = random.uniform(self._backoff / 2, self._backoff)
        self._backoff = min(self._backoff * 2, LONGEST_PAUSE)
        pause = asked + min(backoff, spare)
        return RetryEvent(self._request, self._tries, outcome, pause, self._key, response, error)

    def _give_up(self, reason: str, response: "Response | None") -> GaveUp:
        # Leave the URL's query out of the message, because it may hold a secret.
        message = (
            f"{self._request.method} {self._request.url.path}: try {self._tries} got {reason}."
        )
        if self._key:
            message += f" Send it again later with the {KEY} {self._key}."
        return GaveUp(message, key=self._key, response=response)

    def _decoded(self, response: "Response") -> "Response":
        """Return a copy with its body read. httpx expects the original to be still unread."""
        copy = response
        if not response.is_stream_consumed:
            copy = self.httpx.Response(
                response.status_code, headers=response.headers, stream=response.stream
            )
        try:
            copy.read()
        except self.httpx.DecodingError:
            copy = self.httpx.Response(response.status_code, content=b"")
            copy.headers = response.headers
        copy.request = self._request
        return copy


def _is_temporary(status: int, error: Error | None) -> bool:
    if error is None:
        return status in (408, 429) or (status >= 500 and status not in (501, 505))
    return error.retryable or error.code == "IDEMPOTENT_IN_FLIGHT"


def _is_bad_certificate(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _library_of(request: "Request") -> Any:
    """Return httpx or httpx2, whichever made the request. Neither accepts the other's objects."""
    httpx2 = sys.modules.get("httpx2")
    return httpx2 if httpx2 and isinstance(request, httpx2.Request) else sys.modules["httpx"]
