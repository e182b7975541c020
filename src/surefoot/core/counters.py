"""The interface of a counter store, on which every kind of rate limit is built.

It is in `core` because both `db` (PostgreSQL, SQLite) and `ratelimit` (Redis) implement it.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

# For each counter, the amount to add (0 reads it) and how long it must live, in milliseconds.
Changes = Mapping[str, tuple[int, int]]

# A counter is kept for two of its windows, so this is the lifetime of a daily limit's counter.
_DURABLE_LIFETIME = 2 * 86_400_000


class CounterStore(Protocol):
    """Named counters that all workers share, and that expire."""

    async def connect(self) -> None:
        """Connect to the store. Raises `ConfigurationError` if trying again would not help."""

    async def add(self, changes: Changes) -> Mapping[str, int]:
        """Atomically add to each counter, and return the counts.

        A count stops at zero. What a request gives back may be gone from the counter already,
        after a reset or a crash, and a negative count would be free quota.
        """

    async def names(self, prefix: str) -> Sequence[str]:
        """Return the names of the counters that start with `prefix`."""

    async def reap(self) -> int:
        """Delete a batch of expired counters, and return how many."""

    async def close(self) -> None: ...


@runtime_checkable
class ShardedStore(CounterStore, Protocol):
    """A store whose counters are spread over servers that can fail one at a time."""

    def shard_of(self, name: str) -> str:
        """The address of the server that holds this counter, as far as is known."""


def durable_among(changes: Changes) -> list[str]:
    """The counters that must survive a crash: those of windows of a day or more."""
    return [name for name, (_, lifetime) in changes.items() if lifetime >= _DURABLE_LIFETIME]


def subtracts(changes: Changes) -> bool:
    """Whether any amount is negative. Only then does a store need to stop a count at zero."""
    return any(amount < 0 for amount, _ in changes.values())
