"""`Result`, which is what a retry gets. It is stored as one line of JSON and then the body."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import from_json, to_json

from surefoot.core.errors import Failure


class Result(NamedTuple):
    """A response, or what a `run_once` function returned.

    `body` is None if it could not be captured, as for a stream. A failure is kept as data and not
    as a rendered body, so that each retry gets it with its own request id.
    """

    status: int
    body: bytes | None = b""
    headers: Sequence[tuple[bytes, bytes]] = ()
    failure: Failure | None = None

    def encode(self) -> bytes:
        headers = [(name.decode("latin-1"), text.decode("latin-1")) for name, text in self.headers]
        head = to_json({"headers": headers, "failure": self.failure}, fallback=str)
        return b"%b\n%b" % (head, self.body or b"")

    @classmethod
    def decode(cls, status: int, encoded: bytes) -> "Result":
        line, _, body = encoded.partition(b"\n")
        head = from_json(line)
        headers = [
            (name.encode("latin-1"), text.encode("latin-1")) for name, text in head["headers"]
        ]
        return cls(status, body, headers, head["failure"] and Failure(**head["failure"]))
