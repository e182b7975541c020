"""What all work on operations needs in one event loop."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from surefoot.core.batching import Batcher
from surefoot.core.clock import Clock
from surefoot.core.errors import Registry
from surefoot.core.keyring import Keyring
from surefoot.core.telemetry import Telemetry
from surefoot.db.leases import Leases
from surefoot.db.pools import Pools
from surefoot.operations import signals, table

T = TypeVar("T")

# Nobody is on the line, so an operation can wait longer for SQLite's writer.
WRITER_TIMEOUT = 30.0


@dataclass(frozen=True)
class OperationStore:
    pools: Pools
    leases: Leases
    keyring: Keyring
    errors: Registry
    telemetry: Telemetry
    clock: Clock

    def run(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        return self.pools.own.transact(query, *args)

    def run_patiently(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        return self.pools.own.transact(query, *args, patience=WRITER_TIMEOUT)

    @cached_property
    def entries(self) -> Batcher[table.Entry, bool | None]:
        """Those that are ready together share a commit, which waits for no operation's lock."""
        return Batcher(partial(self.run_patiently, partial(table.add_entries, skips_locked=True)))

    @cached_property
    def cancellations(self) -> Batcher[str, bool]:
        """`is_asked_to_cancel`, for the many that keep asking and may stop at any moment.

        A statement of their own would then be interrupted, and its connection lost.
        """
        return Batcher(partial(self.run_aside, signals.are_asked_to_cancel))

    async def is_asked_to_cancel(self, id: str) -> bool:
        return (await self.run_aside(signals.are_asked_to_cancel, [id]))[0]

    def run_aside(self, query: Callable[..., T], *args: Any) -> Awaitable[T]:
        """For signals, which must move while an operation has SQLite's one writer."""
        return self.pools.side.transact(query, *args)

    async def close(self) -> None:
        await self.entries.close()
        await self.cancellations.close()

    async def reap(self) -> int:
        await self.run_aside(signals.reap)
        return await self.run(table.reap)
