"""What all work on operations needs in one event loop, and how that work reaches the database."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from surefoot.core.batching import Batcher
from surefoot.core.clock import Clock
from surefoot.core.errors import Registry
from surefoot.core.keyring import Keyring
from surefoot.core.logs import logger
from surefoot.core.telemetry import Telemetry
from surefoot.db.faults import explain
from surefoot.db.pools import Pools
from surefoot.db.workers import Worker
from surefoot.operations import failures, signals, table
from surefoot.operations.calls import raise_if_cancelling
from surefoot.operations.sealing import Seal
from surefoot.operations.signals import Signal

T = TypeVar("T")

# No client waits for these statements, so they can wait longer for SQLite's writer.
WRITER_TIMEOUT = 30.0
# Runs queue here for the library's own pool, which must stay free for keys and readiness checks.
_STATEMENTS_AT_ONCE = 2


@dataclass
class Hooks:
    """What the event loops of one service share."""

    # One for each app that Surefoot is installed on.
    exception_handlers: list[failures.AskHandlers] = field(default_factory=list)
    # One for each runner. It makes the runner look for work, and any thread may call it.
    nudges: set[Callable[[], None]] = field(default_factory=set)

    def nudge_runners(self) -> None:
        for nudge in list(self.nudges):
            nudge()


@dataclass(frozen=True)
class OperationStore:
    pools: Pools
    worker: Worker
    keyring: Keyring
    errors: Registry
    telemetry: Telemetry
    clock: Clock
    hooks: Hooks

    def seal(self, id: str) -> Seal:
        return Seal(self.keyring, id)

    def run(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Run statements of the library's own. On PostgreSQL each commits by itself."""
        return self.pools.own.transact(query, *args)

    def run_aside(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        """`run` for signals, which must change while an operation has SQLite's one writer."""
        return self.pools.side.transact(query, *args)

    async def insist(self, query: Callable[..., T], *args: Any) -> T:
        """`run` until it succeeds, because an outage must not cost the answer of a step."""
        pause = 0.05
        while True:
            try:
                async with self._gate:
                    return await self._run_patiently(query, *args)
            except Exception as error:
                raise_if_cancelling()
                if not failures.is_outage(error):
                    raise
                if pause == 0.1:
                    logger.warning("An operation waits for the database: %s", explain(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause, 2)

    async def share(self, batcher: Batcher[Any, T], item: Any) -> T | None:
        """Write together with other runs. None means that the run must write by itself instead.

        A shared statement decides no failure, because the cause may be another operation's.
        """
        with suppress(Exception):
            return await batcher.submit(item)
        raise_if_cancelling()
        return None

    @cached_property
    def entries(self) -> Batcher[table.Entry, bool | None]:
        return Batcher(partial(self._run_patiently, partial(table.add_entries, skips_locked=True)))

    @cached_property
    def finishes(self) -> Batcher[table.Finish, int | None]:
        return Batcher(partial(self._run_patiently, partial(table.finish, skips_locked=True)))

    @cached_property
    def signals(self) -> Batcher[str, Signal]:
        return Batcher(partial(self.run_aside, signals.read))

    def report(self, error: BaseException, doing: str) -> Awaitable[failures.Explained]:
        return failures.report(error, self.errors, self.hooks.exception_handlers, doing)

    async def close(self) -> None:
        for batcher in (self.entries, self.finishes, self.signals):
            await batcher.close()

    async def reap(self) -> int:
        await self.run_aside(signals.reap)
        return await self.run(table.reap)

    @cached_property
    def _gate(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_STATEMENTS_AT_ONCE)

    def _run_patiently(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        return self.pools.own.transact(query, *args, patience=WRITER_TIMEOUT)
