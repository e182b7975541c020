"""Encrypting a result into its key's record, and decrypting it again for a replay."""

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
        """`has_room` counts a large body against its caller's daily limit, and says if it fits."""
        self.objects = objects
        self._has_room = has_room
        # What `has_room` said for each attempt's key. An attempt may seal its result more than
        # once, and its bytes must be counted only once.
        self._fits_limit: WeakKeyDictionary[ScopedKey, bool] = WeakKeyDictionary()
        self._loop = asyncio.get_running_loop()
        self._warned_about: set[str] = set()

    async def seal(self, key: ScopedKey, record: Record, result: Result) -> Record:
        """Return the record with the encrypted result in it, or with the name of its object.

        The object is written here, before the row that names it can commit. A stream, or a body
        that is too large to store, leaves only its status in the record.
        """
        body, ttl = result.body, record.expires_in / 1000
        sealed = name = None
        if body is not None and (len(body) <= LARGEST_IN_ROW or await self._may_store(key, body)):
            sealed = key.cipher.seal(result.encode(), record.request_hash)
            if len(body) > LARGEST_IN_ROW and (name := await self._put(key, sealed, ttl)):
                sealed = None
        return record._replace(status=result.status, response=sealed, response_object=name)

    async def open(self, key: ScopedKey, record: Record) -> Result:
        """Return a record's result, or raise IDEMPOTENT_RESULT_UNAVAILABLE if it is lost."""
        sealed = record.response
        if record.response_object is not None:
            if self.objects is None:
                raise Outage("a stored response is in the object store; set APP_OBJECT_STORE")
            sealed = await on_loop(self._loop, self.objects.get(record.response_object))
        if sealed is not None and record.status is not None:
            # Damaged data counts as missing. It raises InvalidTag, or ValueError if it is too short
            # even to hold its nonce.
            with suppress(InvalidTag, ValueError):
                encoded = key.cipher.open(sealed, record.request_hash)
                return Result.decode(record.status, encoded)
        raise ApiError("IDEMPOTENT_RESULT_UNAVAILABLE")

    async def _may_store(self, key: ScopedKey, body: bytes) -> bool:
        if len(body) > LARGEST_STORED:
            return False
        if key not in self._fits_limit:
            caller = f"{key.scope.tenant}:{key.scope.principal}"
            self._fits_limit[key] = await on_loop(self._loop, self._has_room(caller, len(body)))
        return self._fits_limit[key]

    async def _put(self, key: ScopedKey, sealed: bytes, ttl: float) -> str | None:
        """Write to the object store and return the name. None means: keep it in the row."""
        if self.objects is not None:
            return await on_loop(self._loop, self.objects.put(sealed, ttl))
        if key.scope.use_case not in self._warned_about:
            self._warned_about.add(key.scope.use_case)
            logger.warning(
                "Responses of %s are above 8 KiB and stay in the database; set APP_OBJECT_STORE.",
                key.scope.use_case,
            )
        return None
