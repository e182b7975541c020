"""Waiting for an operation to end, wherever it runs."""

import asyncio
from contextlib import suppress
from typing import Any

from surefoot.operations import table
from surefoot.operations.runner import Runner
from surefoot.operations.sealing import Seal

_LONGEST_POLL_INTERVAL = 0.25


async def wait_for_outcome(runner: Runner, id: str, seconds: float) -> dict[str, Any] | None:
    """None means that it has not ended in time, or that the database cannot say."""
    loop, store = runner.loop, runner.store
    deadline, interval = loop.time() + seconds, 0.01
    # Lets an operation begin whose commit has just returned.
    await asyncio.sleep(0)
    with suppress(Exception):
        while (left := deadline - loop.time()) > 0:
            if (running := runner.running.get(id)) is not None:
                await asyncio.wait([running.task], timeout=left)
                if running.job.outcome is not None:
                    return running.job.outcome
            if (stored := await store.run(table.find, id)) is None:
                break
            if stored.outcome is not None:
                return dict(Seal(store.keyring, id).open_json("outcome", stored.outcome))
            interval = min(interval * 1.5, _LONGEST_POLL_INTERVAL)
            await asyncio.sleep(min(interval, deadline - loop.time()))
    return None
