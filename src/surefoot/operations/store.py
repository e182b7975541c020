"""`OperationStore`: the database, the keys and the telemetry that one event loop's runs share."""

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

# The seconds for which a run waits for SQLite's write lock. It can wait longer than a request.
WRITER_TIMEOUT = 30.0
# Runs may use this many connections of the library's own pool at once. The other connections stay
# free for idempotency keys and readiness checks.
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
    """Runs statements for operations. A `query` is a function that takes a connection first."""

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
        """Run a query on the library's own pool. On PostgreSQL each statement commits by itself."""
        return self.pools.own.transact(query, *args)

    def run_on_signals(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        """`run` for a query from `signals`, whose table is in a file of its own on SQLite."""
        return self.pools.side.transact(query, *args)

    async def run_with_retries(self, query: Callable[..., T], *args: Any) -> T:
        """`run`, repeated for as long as an outage lasts, so that no step's result is lost."""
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

    async def try_batched(self, batcher: Batcher[Any, T], item: Any) -> T | None:
        """Send an item in one statement with other runs' items, or return None if that fails.

        The caller must then send the item by itself, because another item may have been the cause.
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
        return Batcher(partial(self.run_on_signals, signals.read))

    def report(self, error: BaseException, subject: str) -> Awaitable[failures.Explained]:
        return failures.report(error, self.errors, self.hooks.exception_handlers, subject)

    async def close(self) -> None:
        for batcher in (self.entries, self.finishes, self.signals):
            await batcher.close()

    async def reap(self) -> int:
        await self.run_on_signals(signals.reap)
        return await self.run(table.reap)

    @cached_property
    def _gate(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_STATEMENTS_AT_ONCE)

    def _run_patiently(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        return self.pools.own.transact(query, *args, patience=WRITER_TIMEOUT)
