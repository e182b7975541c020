"""`Body`, which limits the size of a request's body, and can read it before the app does."""

import hashlib
from collections.abc import AsyncGenerator
from tempfile import SpooledTemporaryFile
from typing import IO

from anyio import to_thread

from surefoot.core.errors import ApiError
from surefoot.rest.asgi import Message, Receive

_CHUNK_SIZE = 1024 * 1024


def too_large(limit: int) -> ApiError:
    return ApiError("PAYLOAD_TOO_LARGE", f"The body may have at most {limit} bytes.")


def cut_short() -> ApiError:
    """Return the error for a client that disconnects while it is sending the body."""
    return ApiError("MALFORMED_REQUEST", "The request ended before its body did.")


class Body:
    """The ASGI `receive` that the app is given. It also replays whatever was read ahead."""

    def __init__(self, receive: Receive, limit: int | None, is_expected: bool) -> None:
        self._receive = receive
        self.limit = limit
        # How many bytes have arrived so far.
        self.size = 0
        # Whether more of the body is still to come from the client.
        self.is_incomplete = is_expected
        # Whether nobody has begun to read the body.
        self.is_untouched = True
        # The body's part of a keyed request's fingerprint, once it has been computed.
        self.digest: bytes | None = None
        # The 413 for a body that is too large. It is kept because the app may catch the exception.
        self.refusal: ApiError | None = None
        self._read_ahead: bytes | None = None
        self._spool: IO[bytes] | None = None

    async def read(self) -> bytes:
        """Read the whole body into memory, and return it. The app can still read it afterwards."""
        chunks = []
        while self.is_untouched or self.is_incomplete:
            chunks.append(await self._next_chunk())
        self._read_ahead = b"".join(chunks)
        return self._read_ahead

    async def spool(self) -> bytes:
        """Read the whole body into a temporary file for the app, and return its SHA-256."""
        spool, digest = SpooledTemporaryFile(_CHUNK_SIZE), hashlib.sha256()  # noqa: SIM115
        try:
            while self.is_untouched or self.is_incomplete:
                digest.update(chunk := await self._next_chunk())
                if self.size > _CHUNK_SIZE:
                    await to_thread.run_sync(spool.write, chunk)
                else:
                    spool.write(chunk)
        finally:
            self._spool = spool
        spool.seek(0)
        return digest.digest()

    async def spooled(self) -> AsyncGenerator[bytes, None]:
        """Yield the chunks that `spool` has read. Call `rewind` afterwards, for the app's sake."""
        while chunk := await self._read_spool():
            yield chunk
        yield b""

    def rewind(self) -> None:
        if self._spool is not None:
            self._spool.seek(0)

    def close(self) -> None:
        spool, self._spool = self._spool, None
        if spool is not None:
            spool.close()

    async def __call__(self) -> Message:
        if self._read_ahead is not None:
            content, self._read_ahead = self._read_ahead, None
            return {"type": "http.request", "body": content, "more_body": False}
        if self._spool is not None:
            chunk = await self._read_spool()
            if not (more := self._spool.tell() < self.size):
                self.close()
            return {"type": "http.request", "body": chunk, "more_body": more}
        self.is_untouched = False
        message = await self._receive()
        self.size += len(message.get("body", b""))
        self.is_incomplete = bool(message.get("more_body"))
        if self.limit is not None and self.size > self.limit:
            self.refusal = too_large(self.limit)
            raise self.refusal
        return message

    async def _next_chunk(self) -> bytes:
        message = await self()
        if message["type"] != "http.request":
            raise cut_short()
        return message.get("body", b"")  # type: ignore[no-any-return]

    async def _read_spool(self) -> bytes:
        assert self._spool is not None
        if self.size > _CHUNK_SIZE:
            return await to_thread.run_sync(self._spool.read, _CHUNK_SIZE)
        return self._spool.read()
