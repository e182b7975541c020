"""The object store for large responses: S3-compatible storage or a folder.

An object's name starts with the hour by which it has expired. That alone lets the reaper find
orphans, whose row never committed, without listing what is still live.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from surefoot.clock import Clock
from surefoot.errors import ConfigurationError, Outage, import_extra
from surefoot.logs import logger
from surefoot.telemetry import Telemetry

_FOLDER = "surefoot-responses"
_OWN_NAME = re.compile(_FOLDER + r"/[0-9]+/[0-9a-f]{32}")
_WRITE_TIMEOUT, _READ_TIMEOUT, _REST_AFTER_FAILURE = 1.5, 5.0, 10.0


class ObjectStore:
    def __init__(self, url: str, clock: Clock, telemetry: Telemetry) -> None:
        self._clock, self._telemetry = clock, telemetry
        self._resting_until = 0.0
        stores = import_extra("obstore.store", "s3")
        options: dict[str, Any] = {"mkdir": True, "automatic_cleanup": True}
        if url.startswith("s3:"):
            options = {"retry_config": {"max_retries": 1, "retry_timeout": timedelta(seconds=2)}}
        try:
            self._store = stores.from_url(url, **options)
        except Exception as error:
            reason = str(error).splitlines()[0]
            raise ConfigurationError(f"APP_OBJECT_STORE cannot be opened: {reason}") from None

    async def put(self, content: bytes, ttl: float) -> str | None:
        """Give the new object's name, or None where the content must stay in the row."""
        # Writers may be queueing behind this one, so a failing store is not tried for each.
        if time.monotonic() < self._resting_until:
            return None
        # The spare hour covers a host whose clock differs from the database's.
        name = f"{_FOLDER}/{int((self._clock.now() + ttl) // 3600) + 2}/{secrets.token_hex(16)}"
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                await self._store.put_async(name, content, use_multipart=False)
        except Exception as error:
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE
            self._telemetry.count("store.outages", store="objects")
            logger.warning(
                "The object store failed (%s); large responses stay in the database for now.",
                type(error).__name__,
            )
            return None
        return name

    async def get(self, name: str) -> bytes | None:
        """None means that the store answered and has no such object."""
        try:
            async with asyncio.timeout(_READ_TIMEOUT):
                return bytes(await (await self._store.get_async(name)).bytes_async())
        except FileNotFoundError:
            return None
        except Exception as error:
            raise Outage(f"the object store failed with {type(error).__name__}") from error

    async def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                await self._store.delete_async(name)

    async def reap(self) -> int:
        """Delete a batch of the objects whose hour has passed, and say how many."""
        listing = await self._store.list_with_delimiter_async(_FOLDER)
        for folder in listing["common_prefixes"]:
            hour = folder.rpartition("/")[2]
            if hour.isdecimal() and int(hour) * 3600 <= self._clock.now():
                async for batch in self._store.list(folder, chunk_size=100):
                    if own := [o["path"] for o in batch if _OWN_NAME.fullmatch(o["path"])]:
                        await self.delete(own)
                        return len(own)
        return 0
