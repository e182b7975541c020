"""The ASGI side of a response: holding the app's back, and sending the final one."""

from collections.abc import Awaitable, Callable

import anyio

from surefoot.rest.answers import Answer
from surefoot.rest.asgi import Message, Send

_BODILESS = (204, 205, 304)


class Stop(Exception):
    """Unwinds the app when its answer is no longer wanted, so that no background task runs."""


class ResponseBuffer:
    """Stands in for `send`. The app's response goes to `respond`, which calls `deliver`."""

    def __init__(self, send: Send, respond: Callable[[Answer], Awaitable[None]]) -> None:
        self._send = send
        self._respond = respond
        self._start: Message | None = None
        self._is_head = False
        self.is_open = False
        self.is_stopped = False
        # Called when a stream has ended well, before its last message is sent.
        self.on_stream_end: Callable[[], Awaitable[None]] | None = None

    async def __call__(self, message: Message) -> None:
        if self.is_open:
            if self.is_stopped:
                raise Stop
            return await self._pass_on(message)
        start = self._start
        if message["type"] == "http.response.start":
            self._start = start = message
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
            # A stream is sent from a task that is cancelled when the client hangs up.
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
            # Nobody reads this stream, and it may never end.
            await self._send({"type": "http.response.body"})
            self.is_stopped = True
            raise Stop

    async def deliver(self, answer: Answer, method: str) -> None:
        """Send the answer. Of a stream only the start is sent; the app sends the rest."""
        status, headers, body = answer.status, answer.headers, answer.body
        self._is_head = method == "HEAD"
        # A HEAD handler of the app's own states the length of a body that it does not build.
        if body is not None and status not in (204, 304) and (body or method != "HEAD"):
            headers = [*answer.without(b"content-length"), (b"content-length", b"%d" % len(body))]
        start = {"type": "http.response.start", "status": status, "headers": headers}
        if self._start is not None and self._start.get("trailers") and not self.is_stopped:
            start["trailers"] = True
        await self._send(start)
        if body is not None:
            await self._send({"type": "http.response.body", "body": body})
