"""Requests that share a round trip."""

import asyncio
import time

import pytest

from surefoot.core.batching import Batcher

pytestmark = pytest.mark.anyio


@pytest.fixture
def batches():
    return []


@pytest.fixture
def batcher(batches):
    async def send(batch):
        batches.append(batch)
        return [item * 2 for item in batch]

    return Batcher(send)


async def test_an_event_loop_that_is_never_idle_still_sends_the_batch(batcher):
    submitted = asyncio.create_task(batcher.submit(1))
    for _ in range(100):
        await asyncio.sleep(0)
        time.sleep(0.001)
    assert submitted.result() == 2


async def test_closing_ends_the_trip_that_nobody_waits_for():
    has_begun, before = asyncio.Event(), asyncio.all_tasks()

    async def hang(_items):
        has_begun.set()
        await asyncio.Future()

    batcher = Batcher(hang)
    asker = asyncio.create_task(batcher.submit(1))
    await has_begun.wait()
    asker.cancel()
    await batcher.close()
    assert asyncio.all_tasks() == before
