"""Sharing one round trip among the requests that are ready for it together."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Generic, TypeVar

from surefoot.core.blocking import is_blocking

Item = TypeVar("Item")
Result = TypeVar("Result")

_LARGEST_BATCH = 32


class Batcher(Generic[Item, Result]):
    """Sends one batch at a time. A batch is whatever is waiting when the last one has ended."""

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

    async def wait_until_sent(self) -> None:
        """Wait until all that was submitted so far is sent, even if its sender was cancelled."""
        earlier = self._waiting[-1:]
        while earlier and any(each is earlier[0] for each in self._waiting):
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        """End the trip that is under way, once nobody waits for it."""
        if self._sender is not None:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        self._sender, self._waiting = None, []

    async def _send_all(self) -> None:
        while self._waiting:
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
