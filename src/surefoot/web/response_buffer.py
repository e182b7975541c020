"""`ResponseBuffer`, which holds the app's response back until the exchange has processed it."""

from collections.abc import Awaitable, Callable

import anyio

from surefoot.rest.answers import Answer
from surefoot.rest.asgi import Message, Send

_BODILESS = (204, 205, 304)


class Stop(Exception):
    """Unwinds the app when its response is no longer wanted, so that no background task runs."""


class ResponseBuffer:
    """The ASGI `send` that the app is given.

    It passes the app's response to `respond`, which commits, stores and renders it, and then calls
    `deliver`. Of a stream, only the status and the headers are held back.
    """

    def __init__(self, send: Send, respond: Callable[[Answer], Awaitable[None]]) -> None:
        self._send = send
        self._respond = respond
        self._start: Message | None = None
        self._is_head = False
        # Whether the app's messages now go straight to the client.
        self.is_forwarding = False
        # Whether the rest of the app's response is unwanted, so that its next message raises
        # `Stop`.
        self.is_stopped = False
        # Called when a stream has ended without an error, just before its last message is sent.
        self.on_stream_end: Callable[[], Awaitable[None]] | None = None

    async def __call__(self, message: Message) -> None:
        if self.is_forwarding:
            if self.is_stopped:
                raise Stop
            return await self._pass_on(message)
        start = self._start
        if message["type"] == "http.response.start":
            self._start = start = message
            # Wait for the body, unless this is a stream, whose first chunk may be a long time
            # coming.
            if b"content-length" in dict(start.get("headers", ())) or start["status"] in _BODILESS:
                return None
        elif start is None:
            return await self._send(message)
        whole = message["type"] == "http.response.body" and not message.get("more_body")
        body = bytes(message.get("body", b"")) if whole else None
        answer = Answer(start["status"], list(start.get("headers", ())), body)
        if whole:
            await self._respond(answer)
        else:
            # Starlette sends a stream from a task that it cancels when the client disconnects. That
            # must not interrupt the commit, or the storing of the key's answer.
            with anyio.CancelScope(shield=True):
                await self._respond(answer)
        if self.is_stopped:
            raise Stop
        return None if whole or message is start else await self._pass_on(message)

    async def _pass_on(self, message: Message) -> None:
        if self.on_stream_end is not None and not message.get("more_body"):
            on_stream_end, self.on_stream_end = self.on_stream_end, None
            await on_stream_end()
        await self._send(message)
        if self._is_head and message.get("more_body") and message.get("body"):
            # A response to HEAD has no body, so end the stream now. It might otherwise never end.
            await self._send({"type": "http.response.body"})
            self.is_stopped = True
            raise Stop

    async def deliver(self, answer: Answer, method: str) -> None:
        """Send the final response. Of a stream, send only the start; the app sends the rest."""
        status, headers, body = answer.status, answer.headers, answer.body
        self._is_head = method == "HEAD"
        # Set Content-Length, unless an app's own HEAD handler has left the body out and may have
        # stated the length that it would have.
        if body is not None and status not in (204, 304) and (body or method != "HEAD"):
            headers = [*answer.without(b"content-length"), (b"content-length", b"%d" % len(body))]
        start = {"type": "http.response.start", "status": status, "headers": headers}
        if self._start is not None and self._start.get("trailers") and not self.is_stopped:
            start["trailers"] = True
        await self._send(start)
        if body is not None:
            await self._send({"type": "http.response.body", "body": body})
