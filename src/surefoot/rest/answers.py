"""`Answer`, a response that has not been sent yet, and the envelope that goes around its body."""

from dataclasses import dataclass

from pydantic import BaseModel

from surefoot.core.errors import Failure
from surefoot.idempotency.result import Result
from surefoot.rest import media
from surefoot.rest.asgi import Headers

# These headers belong to one request. They are not stored with a key, so a replay never has the
# first response's values.
_NEVER_STORED = frozenset(
    {
        *(b"set-cookie", b"date", b"server", b"content-length", b"connection", b"x-request-id"),
        *(b"x-ratelimit-limit", b"x-ratelimit-remaining", b"x-ratelimit-reset"),
        b"ratelimit-policy",
    }
)


class WithMeta(BaseModel):
    """A response model whose own `data` and `meta` fields become the envelope's."""


@dataclass(slots=True)
class Answer:
    """A response that Surefoot can still change or store, because it has not been sent.

    `body` is None for a stream. An error is kept as a `failure` and is rendered just before it is
    sent, because until then it may stop being retryable.
    """

    status: int
    headers: Headers
    body: bytes | None = b""
    failure: Failure | None = None
    # The exception that led to this response, if any.
    error: BaseException | None = None

    @classmethod
    def of_failure(cls, failure: Failure, error: BaseException) -> "Answer":
        return cls(failure.status, [], b"", failure, error)

    @classmethod
    def replay(cls, result: Result) -> "Answer":
        headers = [*result.headers, (b"idempotent-replayed", b"true")]
        return cls(result.status, headers, result.body, result.failure)

    @property
    def has_failed(self) -> bool:
        """Whether the request failed. An exception counts even if the app answered with a 200."""
        return self.status >= 400 or self.error is not None

    def result(self) -> Result:
        """Return the response in the form that is stored with an idempotency key."""
        headers = [header for header in self.headers if header[0] not in _NEVER_STORED]
        return Result(self.status, self.body, headers, self.failure)

    def make_final(self) -> None:
        """Stop telling the client to retry, because the request has, or may have, taken effect."""
        self.failure = self.failure and self.failure.final()
        self.headers = self.without(b"retry-after")

    def header(self, name: bytes) -> bytes | None:
        for other, value in self.headers:
            if other == name:
                return value
        return None

    def without(self, *names: bytes) -> Headers:
        return [header for header in self.headers if header[0] not in names]

    def is_json_document(self) -> bool:
        """Whether it is a value rendered as JSON, rather than a file or a stream."""
        is_json = False
        for name, value in self.headers:
            if name == b"content-type":
                is_json = media.is_plain_json(value)
            elif name in (b"accept-ranges", b"content-disposition", b"content-encoding"):
                return False
        return is_json and bool(self.body)


def envelop(body: bytes, has_meta: bool = False) -> bytes:
    """Put a JSON body in the success envelope, without parsing it.

    With `has_meta`, the body is an object that already has `data` and `meta`.
    """
    if has_meta:
        return b'{"success":true,' + body[1:]
    return b'{"success":true,"data":%b,"meta":{}}' % body
