"""Sharing one round trip among the requests that are ready for it together."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence, Sized
from contextvars import Context
from typing import Generic, TypeVar

from surefoot.core.blocking import is_blocking

Item = TypeVar("Item")
Result = TypeVar("Result")

_LARGEST_BATCH = 32
_LONGEST_LINGER, _LONGEST_LULL = 0.03, 0.01
# Two turns of the event loop that take less have done nothing else.
_IDLE_TURNS = 0.00015


async def linger(batch: Sized) -> None:
    """Let a batch grow while the event loop is busy, as its requests would wait for that anyway.

    They then go on together, and code that runs for each in turn stays in the processor's cache.
    """
    began = grew = now = time.monotonic()
    while (size := len(batch)) < _LARGEST_BATCH and now - began < _LONGEST_LINGER:
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        before, now = now, time.monotonic()
        grew = now if len(batch) > size else grew
        if now - before < _IDLE_TURNS or now - grew > _LONGEST_LULL:
            return


class Batcher(Generic[Item, Result]):
    """Has one trip under way at a time. What arrives meanwhile goes in the next."""

    def __init__(self, send: Callable[[list[Item]], Awaitable[Sequence[Result]]]) -> None:
        self._send = send
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._sender: asyncio.Task[None] | None = None

    async def submit(self, item: Item) -> Result:
        if is_blocking():
            return (await self._send([item]))[0]
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((item, result))
        if self._sender is None:
            # The trip serves many requests, so it runs in the context of none.
            self._sender = loop.create_task(self._send_all(), context=Context())
        return await result

    async def close(self) -> None:
        """End the trip that is under way, once nobody waits for it."""
        if self._sender is not None:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        self._sender, self._waiting = None, []

    async def _send_all(self) -> None:
        while self._waiting:
            await linger(self._waiting)
            batch = self._waiting[:_LARGEST_BATCH]
            try:
                results = await self._send([item for item, _ in batch])
            except Exception as error:
                # Those behind this batch have waited for the same outage.
                batch = self._waiting[:]
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            del self._waiting[: len(batch)]
        self._sender = None
