"""The facts about a request that Surefoot's middleware and dependencies share."""

import os
import re
import time
from typing import Any
from urllib.parse import parse_qs

from surefoot.core.caller import Caller
from surefoot.ratelimit.addresses import PeerSource
from surefoot.rest.asgi import Receive, Scope
from surefoot.web.pending import PendingAttempt
from surefoot.web.routes import Credential, RouteInfo, RouteTable

REQUEST_KEY = "surefoot"

_USUAL_CREDENTIALS = frozenset({b"authorization", b"x-api-key"})
_REQUEST_ID = re.compile(rb"[A-Za-z0-9._-]{1,128}")


class RequestInfo:
    """One request's id, headers, route and caller. The outermost middleware creates it."""

    def __init__(self, scope: Scope, receive: Receive, envelope: bool) -> None:
        self._receive = receive
        self.method: str = scope["method"]
        self._read(scope)
        offered = self.headers.get(b"x-request-id")
        self.id = offered if offered and _REQUEST_ID.fullmatch(offered) else _new_id()
        # These headers are added to the response, whether the app or a middleware sends it.
        self.reply_headers = [(b"x-request-id", self.id)]
        # False in protection-only mode.
        self.envelope = envelope
        # Where the app that Surefoot was installed on is served; None until it is reached.
        self.root_path: str | None = None
        # Whether the request has passed through middleware that might commit after the handler.
        self.has_middleware = False
        self.route: RouteInfo | None = None
        self.caller: Caller | None = None
        # Which of the service's ways to authenticate the caller used.
        self.realm = ""
        # The address that an anonymous request was counted against, or "" if many clients share it.
        self.address = ""
        self.pending = PendingAttempt()
        # The exception with which the app's middleware refused the request, once it is answered.
        self.refusal: Exception | None = None

    def arrive(self, scope: Scope, table: RouteTable, is_outermost: bool) -> None:
        """Note that the request has passed the app's middleware, which may have rewritten it."""
        self.envelope = table.envelope
        self.has_middleware |= table.has_middleware
        if is_outermost or self.root_path is None:
            self.root_path = scope.get("root_path", "")
        if scope["headers"] != self.raw_headers or scope.get("client") != self.client:
            self._read(scope)

    def _read(self, scope: Scope) -> None:
        self.client: Any = scope.get("client")
        self._query: bytes = scope.get("query_string") or b""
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
        """Add `Connection: close`, so that the client does not reuse a closing connection."""
        closing = (b"connection", b"close")
        if scope["http_version"] == "1.1" and closing not in self.reply_headers:
            self.reply_headers.append(closing)

    def offers_credentials(self, *, or_any_usual: bool = False) -> bool:
        """Whether the request has a credential in a place where the route's authentication looks.

        With `or_any_usual`, an Authorization or X-API-Key header also counts.
        """
        if or_any_usual and not _USUAL_CREDENTIALS.isdisjoint(self.headers):
            return True
        return self.route is not None and any(map(self._has, self.route.credentials))

    def credential_header(self) -> bytes:
        """Return a value that tells clients apart before authentication, such as their token."""
        headers = self.headers
        usual = headers.get(b"authorization") or headers.get(b"x-api-key") or headers.get(b"cookie")
        return usual or headers.get(b"x-forwarded-for") or self.peer()[0].encode()

    @property
    def doing(self) -> str:
        """The method and route template, for logs. The path is left out: the client chooses it."""
        return f"{self.method} {self.route.template}" if self.route else "a request"

    def _has(self, credential: Credential) -> bool:
        place, name = credential
        if place == "header":
            return name.lower().encode() in self.headers
        if place == "query":
            return name in parse_qs(self._query.decode("latin-1"))
        cookies = self.headers.get(b"cookie", b"").split(b";")
        return any(cookie.partition(b"=")[0].strip() == name.encode() for cookie in cookies)

    def peer(self) -> tuple[str, PeerSource]:
        """Return the peer's address, or "" if it has none, and where that address came from."""
        client = self.client
        if (forwarded_for := self.header(b"x-forwarded-for")) is None:
            return host_of(client), PeerSource.SOCKET
        # The server may have replaced the client with what that header claims. uvicorn's socket
        # still knows, unless something around the app has wrapped `receive`.
        transport: Any = getattr(getattr(self._receive, "__self__", None), "transport", None)
        if hasattr(transport, "get_extra_info"):
            return host_of(transport.get_extra_info("peername")), PeerSource.SOCKET
        if (host := host_of(client)) and not int(client[1] or 0):
            return host, PeerSource.HEADER
        is_named = host and (f"{host}:" in forwarded_for or f"{host}]:" in forwarded_for)
        return host, PeerSource.UNKNOWN if is_named else PeerSource.SOCKET


def host_of(client: Any) -> str:
    return client[0] if isinstance(client, tuple | list) else ""


def _new_id() -> bytes:
    """Make a request id that sorts by time, as a ULID does, at a tenth of the cost."""
    return b"%012x%b" % (time.time_ns() // 1_000_000, os.urandom(10).hex().encode())
