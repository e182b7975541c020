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
    """Groups concurrent calls into batches, and sends one batch at a time.

    A batch holds the items that are waiting when the previous batch ends, so no item waits for a
    timer.
    """

    def __init__(self, send: Callable[[list[Item]], Awaitable[Sequence[Result]]]) -> None:
        self._send = send
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._sender: asyncio.Task[None] | None = None

    async def submit(self, item: Item) -> Result:
        """Send the item with the next batch, and return its result."""
        if is_blocking():
            return (await self._send([item]))[0]
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((item, result))
        if self._sender is None:
            # The task serves many requests, so it must not inherit this request's context.
            self._sender = loop.create_task(self._send_all(), context=Context())
        return await result

    async def wait_until_sent(self) -> None:
        """Wait until every item submitted so far is sent, even if its submitter was cancelled."""
        earlier = self._waiting[-1:]
        while earlier and any(each is earlier[0] for each in self._waiting):
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        """Cancel the batch that is being sent. Call this only once nobody is waiting for it."""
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
                # Fail the items queued behind this batch too: they have been waiting on the same
                # outage.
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
