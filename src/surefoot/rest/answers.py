"""Responses as values, and their two shapes on the wire: the envelope and RFC 9457."""

from dataclasses import dataclass

from pydantic import BaseModel

from surefoot.core.errors import Failure
from surefoot.idempotency.result import Result
from surefoot.rest import media
from surefoot.rest.asgi import Headers

# Each of these describes one delivery, so a replay has its own or none.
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
    """`body` is None for a stream. A `failure` is rendered last, when its final form is known."""

    status: int
    headers: Headers
    body: bytes | None = b""
    failure: Failure | None = None
    # The exception that it came of, if any.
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
        """The app may answer an exception with any status."""
        return self.status >= 400 or self.error is not None

    def result(self) -> Result:
        headers = [header for header in self.headers if header[0] not in _NEVER_STORED]
        return Result(self.status, self.body, headers, self.failure)

    def make_final(self) -> None:
        """Where work was kept, or may have been, nobody is invited to repeat it."""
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
    """The rendered bytes are wrapped, never parsed again."""
    if has_meta:
        return b'{"success":true,' + body[1:]
    return b'{"success":true,"data":%b,"meta":{}}' % body
