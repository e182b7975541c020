"""What a store of counters must do. Every kind of limit is built on these few calls."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

# For each counter, the amount to add (0 reads it) and how long it must live, in milliseconds.
Changes = Mapping[str, tuple[int, int]]

# A counter lives for two windows, so this is the lifetime of a day's.
_DURABLE_LIFETIME = 2 * 86_400_000


class CounterStore(Protocol):
    async def connect(self) -> None:
        """Get ready for `add`. A `ConfigurationError` says that waiting will not help."""

    async def add(self, changes: Changes) -> Mapping[str, int]:
        """Atomically add to each counter, and return the counts."""

    async def names(self, prefix: str) -> Sequence[str]:
        """The counters whose names start so."""

    async def reap(self) -> int:
        """Delete a batch of old counters and say how many."""

    async def close(self) -> None: ...


@runtime_checkable
class ShardedStore(CounterStore, Protocol):
    """A store whose counters are spread over servers that can fail one at a time."""

    def shard_of(self, name: str) -> str:
        """The address of the server that holds this counter, as far as is known."""


def durable_among(changes: Changes) -> list[str]:
    """The counters that must survive a crash: those of windows of a day or more."""
    return [name for name, (_, lifetime) in changes.items() if lifetime >= _DURABLE_LIFETIME]
