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
    """One caller's idempotency key for one use case, as it was when it was read."""

    # The key's own text and its caller are stored only as digests, so this id names it.
    id: str
    use_case: str
    state: KeyState
    # The HTTP status of its stored answer.
    status: int | None
    # Whether its request has committed rows, which a rerun would write again.
    is_committed: bool
    # Differs each time that a request with this key runs.
    attempt: str | None
    # `list` and `get` give the first, and only `find`, which has the key's text, gives the second.
    created_at: datetime | None
    derived_key: str | None
    expires_at: datetime
    _stored: FoundKey = field(repr=False, compare=False)

    @property
    def is_releasable(self) -> bool:
        """Whether its outcome is unknown, or its stored answer is a failure."""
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
    """All of a service's idempotency keys, whoever sent them. It checks no caller's access.

    Every method has a twin ending in `_sync`.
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
        """Return the keys whose outcome is unknown, oldest first, then stored 5xx, newest first.

        `unknown=True` selects only the first kind, and `unknown=False` only the second.
        """
        if not (type(limit) is int and limit > 0 and type(offset) is int and offset >= 0):
            raise ValueError("limit must be 1 or more, and offset 0 or more.")
        store, _ = await self._open()
        unknowns = [] if unknown is False else await operators.find_unknown(store)
        found = unknowns[offset : offset + limit]
        if not unknown and len(found) < limit:
            skipped = max(offset - len(unknowns), 0)
            found += await operators.find_failures(store, skipped, limit - len(found))
        return [self._view(each) for each in found]

    async def get(self, id: str) -> Key | None:
        """Return the key that `list` shows under this id, or None if it shows none."""
        store, _ = await self._open()
        found = await operators.find_by_id(store, id.strip().lower())
        return found and self._view(found)

    async def find(
        self, key: str, caller: Caller | str, *, use_case: str | None = None, realm: str = ""
    ) -> builtins.list[Key]:
        """Return a caller's key in any state, once for each use case that it was sent to.

        `realm` names the caller's entry of `authenticate`.
        """
        named = as_caller(caller), realm, parse_key([key]), use_case and check_use_case(use_case)
        store, keyring = await self._open()
        found = await operators.find_key(store, keyring, *named)
        return [self._view(each, scoped.derived()) for scoped, each in found]

    async def release(self, key: Key, *, force: bool = False) -> None:
        """Let the next request with this key run. A key with committed rows needs `force`.

        Raises CONFLICT if the key's state does not allow it, or has changed since it was read.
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
    get_sync = _blocking(get)
    find_sync = _blocking(find)
    release_sync = _blocking(release)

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
