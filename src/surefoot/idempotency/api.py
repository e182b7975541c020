"""`surefoot.keys`: what an app, its command line and its console can do to idempotency keys."""

import builtins
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Concatenate, ParamSpec, TypeVar

from surefoot.core.caller import Caller
from surefoot.core.clock import Clock
from surefoot.core.errors import ApiError
from surefoot.core.keyring import Keyring
from surefoot.core.portal import Portal
from surefoot.idempotency import operators
from surefoot.idempotency.keys import as_caller, check_use_case, parse_key
from surefoot.idempotency.operators import FoundKey, KeyState
from surefoot.idempotency.store import KeyStore

P = ParamSpec("P")
T = TypeVar("T")

_WHY_NOT_RELEASED = {
    KeyState.DONE: "it is done, and a retry gets its result",
    KeyState.RUNNING: "it is still running",
    KeyState.FREE: "it is free already",
    KeyState.EXPIRED: "it has expired, so it is free already",
}


@dataclass(frozen=True)
class Key:
    """A snapshot of one caller's idempotency key for one use case, from `surefoot.keys`.

    Attributes:
        id: The name by which `keys.get` finds it. The key's own text and its caller are stored
            only as digests, so they cannot be shown.
        use_case: The name that scopes the key: by default, the method and the route.
        state: One of `running`, `done`, `failed` (a failure is stored), `unknown` (its worker
            died), `committed` (its worker died after committing rows), `free` and `expired`.
        status: The HTTP status of the stored response, if there is one.
        is_committed: Whether its request has committed rows, which a rerun would write again.
        attempt: A value that differs each time that a request with this key runs.
        created_at: When the key was first used. Only `list` and `get` fill this in.
        derived_key: The key that its handler passes to providers. Only `find` fills this in,
            because it takes the key's own text to compute.
        expires_at: When the key is forgotten.
    """

    id: str
    use_case: str
    state: KeyState
    status: int | None
    is_committed: bool
    attempt: str | None
    created_at: datetime | None
    derived_key: str | None
    expires_at: datetime
    _stored: FoundKey = field(repr=False, compare=False)

    @property
    def is_releasable(self) -> bool:
        """Whether `keys.release` accepts it: its outcome is unknown, or a failure is stored."""
        return self.state not in _WHY_NOT_RELEASED


def _blocking(
    method: Callable[Concatenate["Keys", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Keys", P], T]:
    """Make the twin of a method for code that has no event loop."""

    def call(self: "Keys", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._portal.call(method(self, *args, **kwargs))

    call.__doc__ = f"`{method.__name__}` for blocking code."
    return call


class Keys:
    """`surefoot.keys`: look up and release the idempotency keys of all of a service's callers.

    It is for operators' tools, and checks nobody's access. Each method has a blocking twin whose
    name ends in `_sync`.
    """

    def __init__(
        self, open: Callable[[], Awaitable[tuple[KeyStore, Keyring]]], portal: Portal, clock: Clock
    ) -> None:
        self._open = open
        self._portal = portal
        self._clock = clock

    async def list(
        self, *, unknown: bool | None = None, offset: int = 0, limit: int = 50
    ) -> builtins.list[Key]:
        """List the keys that may need an operator.

        Args:
            unknown: `True` lists only keys whose outcome is unknown, and `False` only those that
                hold a stored 5xx. By default it lists both.
            offset: How many keys to skip.
            limit: The most keys to return.

        Returns:
            The unknown keys, oldest first, and then the keys with a stored 5xx, newest first.
        """
        if not (type(limit) is int and limit > 0 and type(offset) is int and offset >= 0):
            raise ValueError("limit must be 1 or more, and offset 0 or more.")
        store, _ = await self._open()
        unknowns = [] if unknown is False else await operators.find_unknown(store, offset + limit)
        found = unknowns[offset : offset + limit]
        if not unknown and len(found) < limit:
            skipped = max(offset - len(unknowns), 0)
            found += await operators.find_failures(store, skipped, limit - len(found))
        return [self._view(each) for each in found]

    async def get(self, id: str) -> Key | None:
        """Read again one of the keys that `list` shows.

        Args:
            id: The `id` of the `Key`.

        Returns:
            The key, or `None` if `list` would not show it.
        """
        store, _ = await self._open()
        found = await operators.find_by_id(store, id.strip().lower())
        return found and self._view(found)

    async def find(
        self, key: str, caller: Caller | str, *, use_case: str | None = None, realm: str = ""
    ) -> builtins.list[Key]:
        """Find a key in any state, by the text that a client sent.

        Args:
            key: The value of the `Idempotency-Key` header.
            caller: The caller who sent it, or that caller's id.
            use_case: Look only in this use case.
            realm: If `authenticate` has several entries, the one that the caller used.

        Returns:
            One `Key` for each use case that the key was sent to.
        """
        named = as_caller(caller), realm, parse_key([key]), use_case and check_use_case(use_case)
        store, keyring = await self._open()
        found = await operators.find_key(store, keyring, *named)
        return [self._view(each, scoped.derived()) for scoped, each in found]

    async def release(self, key: Key, *, force: bool = False) -> None:
        """Free a failed or unknown key, so that the next request with it runs the handler.

        Args:
            key: A key from `list`, `get` or `find`.
            force: Release it even if its request committed rows, which the rerun will write again.

        Raises:
            ApiError: `CONFLICT`, if the key's state does not allow a release, or has changed since
                the key was read.
        """
        store, _ = await self._open()
        if not key.is_releasable:
            reason = _WHY_NOT_RELEASED[key.state]
        elif key.is_committed and not force:
            reason = "its rows are committed, so a rerun would write them again"
        elif not await operators.release(store, key._stored):
            reason = "it changed just now; look again"
        else:
            return
        raise ApiError("CONFLICT", f"The key was not released: {reason}.")

    list_sync = _blocking(list)
    """`list` for blocking code."""
    get_sync = _blocking(get)
    """`get` for blocking code."""
    find_sync = _blocking(find)
    """`find` for blocking code."""
    release_sync = _blocking(release)
    """`release` for blocking code."""

    def _view(self, found: FoundKey, derived_key: str | None = None) -> Key:
        created_at = found.created_at / 1000
        return Key(
            id=found.id,
            use_case=found.scope.use_case,
            state=found.state,
            status=found.record.status if found.record else None,
            is_committed=bool(found.claim.committed),
            attempt=found.claim.owner,
            created_at=datetime.fromtimestamp(created_at, UTC) if created_at else None,
            derived_key=derived_key,
            expires_at=datetime.fromtimestamp(
                self._clock.now() + found.claim.expires_in / 1000, UTC
            ),
            _stored=found,
        )
