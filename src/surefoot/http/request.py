"""What every layer knows of a request, from its first byte to its last."""

import os
import re
import time
from typing import TYPE_CHECKING, Any

from starlette.types import Receive, Scope

from surefoot.core.errors import ConfigurationError

if TYPE_CHECKING:
    from surefoot.http.exchange import Exchange

SCOPE_KEY = "surefoot"

_REQUEST_ID = re.compile(rb"[A-Za-z0-9._-]{1,128}")


class RequestInfo:
    __slots__ = (
        "_receive",
        "exchange",
        "headers",
        "raw_headers",
        "refusal",
        "reply_headers",
        "request_id",
    )

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        self.read_headers(scope)
        offered = self.headers.get(b"x-request-id")
        self.request_id = offered if offered and _REQUEST_ID.fullmatch(offered) else _new_id()
        # Added to whichever response is sent, by the app or by any of its middleware.
        self.reply_headers = [(b"x-request-id", self.request_id)]
        self.exchange: Exchange | None = None
        # What the app's middleware raised to turn the request away, once that is answered.
        self.refusal: Exception | None = None

    def read_headers(self, scope: Scope) -> None:
        self.raw_headers = raw = list(scope["headers"])
        self.headers: dict[bytes, bytes] = dict(raw)
        if len(self.headers) != len(raw):
            lines: dict[bytes, list[bytes]] = {}
            for name, value in raw:
                lines.setdefault(name, []).append(value)
            self.headers = {name: b", ".join(values) for name, values in lines.items()}

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    def header_lines(self, name: bytes) -> list[str]:
        return [value.decode("latin-1") for other, value in self.raw_headers if other == name]

    def announce_close(self, scope: Scope) -> None:
        """Tell the client, or it would send its next request into a closing connection."""
        closing = (b"connection", b"close")
        if scope["http_version"] == "1.1" and closing not in self.reply_headers:
            self.reply_headers.append(closing)

    def peer(self, scope: Scope) -> str:
        """The other end of the socket, or "" where that is not an address."""
        client = scope.get("client")
        if b"x-forwarded-for" in self.headers:
            # uvicorn may have replaced the client with what that header claims. Its socket still
            # knows; where that is out of reach, port 0 marks a replaced client.
            transport: Any = getattr(getattr(self._receive, "__self__", None), "transport", None)
            if hasattr(transport, "get_extra_info"):
                client = transport.get_extra_info("peername")
            elif client and not client[1]:
                client = None
        return client[0] if isinstance(client, tuple | list) else ""


def exchange_of(scope: Scope) -> "Exchange":
    visit: RequestInfo | None = scope.get(SCOPE_KEY)
    if visit is None or visit.exchange is None:
        raise ConfigurationError("This route is not protected; call surefoot.install(app).")
    return visit.exchange


def _new_id() -> bytes:
    """Sorts by time, and costs a tenth of a ULID."""
    return b"%012x%b" % (time.time_ns() // 1_000_000, os.urandom(10).hex().encode())
