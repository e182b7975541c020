"""Sealing a result into its record, and opening it again."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from cryptography.exceptions import InvalidTag

from surefoot.core.blocking import on_loop
from surefoot.core.errors import ApiError, Outage
from surefoot.core.logs import logger
from surefoot.idempotency.keys import ScopedKey
from surefoot.idempotency.object_store import ObjectStore
from surefoot.idempotency.records import Record
from surefoot.idempotency.result import Result

LARGEST_IN_ROW = 8 * 1024
LARGEST_STORED = 10 * 1024 * 1024


class ResultCodec:
    """Encrypts results, and keeps large ones in the object store."""

    def __init__(
        self, objects: ObjectStore | None, has_room: Callable[[str, int], Coroutine[Any, Any, bool]]
    ) -> None:
        """`has_room` counts the bytes of a large response against its caller's limit."""
        self.objects = objects
        self._has_room = has_room
        # An attempt may seal its result more than once, and is counted only the first time.
        self._verdicts: WeakKeyDictionary[ScopedKey, bool] = WeakKeyDictionary()
        self._loop = asyncio.get_running_loop()
        self._warned_about: set[str] = set()

    async def seal(self, key: ScopedKey, claim: Record, result: Result) -> Record:
        """A large result's object is written here, before the row that names it can commit."""
        body, ttl = result.body, claim.expires_in / 1000
        sealed = name = None
        if body is not None and (len(body) <= LARGEST_IN_ROW or await self._may_store(key, body)):
            sealed = key.cipher.seal(result.encode(), claim.request_hash)
            if len(body) > LARGEST_IN_ROW and (name := await self._put(key, sealed, ttl)):
                sealed = None
        return claim._replace(status=result.status, response=sealed, response_object=name)

    async def open(self, key: ScopedKey, record: Record) -> Result:
        sealed = record.response
        if record.response_object is not None:
            if self.objects is None:
                raise Outage("a stored response is in the object store; set APP_OBJECT_STORE")
            sealed = await on_loop(self._loop, self.objects.get(record.response_object))
        if sealed is not None and record.status is not None:
            # A damaged copy is as good as none. Too short a one lacks even its nonce.
            with suppress(InvalidTag, ValueError):
                encoded = key.cipher.open(sealed, record.request_hash)
                return Result.decode(record.status, encoded)
        raise ApiError("IDEMPOTENT_RESULT_UNAVAILABLE")

    async def _may_store(self, key: ScopedKey, body: bytes) -> bool:
        if len(body) > LARGEST_STORED:
            return False
        if key not in self._verdicts:
            caller = f"{key.scope.tenant}:{key.scope.principal}"
            self._verdicts[key] = await on_loop(self._loop, self._has_room(caller, len(body)))
        return self._verdicts[key]

    async def _put(self, key: ScopedKey, sealed: bytes, ttl: float) -> str | None:
        if self.objects is not None:
            return await on_loop(self._loop, self.objects.put(sealed, ttl))
        if key.scope.use_case not in self._warned_about:
            self._warned_about.add(key.scope.use_case)
            logger.warning(
                "Responses of %s are above 8 KiB and stay in the database; set APP_OBJECT_STORE.",
                key.scope.use_case,
            )
        return None
