"""The object store for large responses: S3-compatible storage or a folder.

Objects are filed under the hour by which they will have expired. So the reaper can find an object
whose record never committed, without listing the objects that are still needed.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import unquote

from surefoot.core.clock import Clock
from surefoot.core.errors import ConfigurationError, Outage, import_extra
from surefoot.core.logs import logger
from surefoot.core.quantities import has_stray_text
from surefoot.core.telemetry import Telemetry

_FOLDER = "surefoot-responses"
_OWN_NAME = re.compile(_FOLDER + r"/[0-9]+/[0-9a-f]{32}")
_WRITE_TIMEOUT, _READ_TIMEOUT, _SKIP_AFTER_FAILURE = 1.5, 5.0, 10.0
_DELETES_AT_ONCE = 20


class ObjectStore:
    """Stores encrypted responses that are too large for a row, at `APP_OBJECT_STORE`."""

    def __init__(self, url: str, clock: Clock, telemetry: Telemetry) -> None:
        self._clock, self._telemetry = clock, telemetry
        self._skip_until = 0.0
        self._folder: Path | None = None
        if has_stray_text(url):
            raise ConfigurationError("APP_OBJECT_STORE has a comment or a line break in it.")
        stores = import_extra("obstore.store", "s3")
        try:
            if url.startswith("file://"):
                # Not parsed as a URL, where `file://var/objects` would name a host.
                folder = Path(unquote(url.removeprefix("file://"))).expanduser().absolute()
                self._folder = folder
                self._store = stores.LocalStore(folder, mkdir=True, automatic_cleanup=True)
            else:
                retries = {"max_retries": 1, "retry_timeout": timedelta(seconds=2)}
                self._store = stores.from_url(url, retry_config=retries)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise ConfigurationError(f"APP_OBJECT_STORE cannot be opened: {reason}") from None

    async def put(self, content: bytes, ttl: float) -> str | None:
        """Store an object and return its name. None means that the store is failing."""
        # The caller may hold a transaction that other writers are waiting for. So after a failure
        # the store is skipped for a while, rather than making each request wait for the time-out.
        if time.monotonic() < self._skip_until:
            return None
        # One hour is added to round up, and one in case this host's clock differs from the
        # database's.
        name = f"{_FOLDER}/{int((self._clock.now() + ttl) // 3600) + 2}/{secrets.token_hex(16)}"
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                await self._store.put_async(name, content, use_multipart=False)
        except Exception as error:
            self._skip_until = time.monotonic() + _SKIP_AFTER_FAILURE
            self._telemetry.count("store.outages", store="objects")
            logger.warning(
                "The object store failed (%s); large responses stay in the database for now.",
                type(error).__name__,
            )
            return None
        return name

    async def get(self, name: str) -> bytes | None:
        """Return an object's content, or None if it is gone. A failing store raises Outage."""
        try:
            async with asyncio.timeout(_READ_TIMEOUT):
                return bytes(await (await self._store.get_async(name)).bytes_async())
        except FileNotFoundError as error:
            # A missing bucket or folder, or a proxy's 404, does not prove that the object is gone.
            if self._folder.is_dir() if self._folder else "NoSuchKey" in str(error):
                return None
            raise Outage("the object store's bucket or folder is missing") from error
        except Exception as error:
            raise Outage(f"the object store failed with {type(error).__name__}") from error

    async def delete(self, names: Sequence[str]) -> bool:
        """Delete objects. Returns False if the store failed; `reap` deletes what is left later."""
        for first in range(0, len(names), _DELETES_AT_ONCE):
            if time.monotonic() < self._skip_until:
                return False
            try:
                async with asyncio.timeout(_READ_TIMEOUT), asyncio.TaskGroup() as group:
                    for name in names[first : first + _DELETES_AT_ONCE]:
                        group.create_task(self._delete(name))
            except Exception:
                logger.warning("The object store failed to delete; the reaper will try again.")
                return False
        return True

    async def reap(self) -> int:
        """Delete a batch of expired objects, and return how many there were."""
        async with asyncio.timeout(_READ_TIMEOUT):
            names = await self._expired()
        return len(names) if await self.delete(names) else 0

    async def _expired(self) -> list[str]:
        listing = await self._store.list_with_delimiter_async(_FOLDER)
        for folder in listing["common_prefixes"]:
            hour = folder.rpartition("/")[2]
            if hour.isdecimal() and int(hour) * 3600 <= self._clock.now():
                async for batch in self._store.list(folder, chunk_size=500):
                    if own := [o["path"] for o in batch if _OWN_NAME.fullmatch(o["path"])]:
                        return own
        return []

    async def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            await self._store.delete_async(name)
