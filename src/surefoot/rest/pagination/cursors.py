"""Cursor tokens. A token is a position in a collection, encrypted and signed with Fernet."""

import base64
import json
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from cryptography.fernet import Fernet, InvalidToken

from surefoot.core.clock import Clock
from surefoot.core.errors import ApiError, invalid, violation

LIFETIME = 24 * 3600
# This keeps a URL well below the length that servers and proxies allow.
_LONGEST_TOKEN = 2800
# The bytes that Fernet adds: version, time, IV, padding and HMAC.
_OVERHEAD = 1 + 8 + 16 + 16 + 32

_MICROSECOND = timedelta(microseconds=1)
# The types that drivers return and JSON lacks, each with the functions that write and read it.
# `datetime` must come before `date`, because it is a subclass of `date`.
_KINDS: Mapping[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda span: span // _MICROSECOND, lambda count: count * _MICROSECOND),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    bytes: (bytes.hex, bytes.fromhex),
}
_READERS = {kind.__name__: read for kind, (_, read) in _KINDS.items()}


def unusable_cursor() -> ApiError:
    message = (
        "cursor is not valid for this request: it was changed, has expired, or belongs to another "
        "caller, path, sort or filter; start again without it"
    )
    return invalid([violation("query", "cursor", "CURSOR_INVALID", message)])


def encode(content: Any) -> bytes:
    return json.dumps(content, default=_write, ensure_ascii=False, separators=(",", ":")).encode()


class Tokens:
    """Writes and reads the cursor tokens of one request.

    `key` is derived from the caller, the path, the sort and the filters, so a token cannot be read
    in a request where any of them differs. `room` is how many characters the URL has left.
    """

    def __init__(self, key: bytes, clock: Clock, room: int) -> None:
        self._fernet = Fernet(base64.urlsafe_b64encode(key))
        self._clock = clock
        self._capacity = min(room, _LONGEST_TOKEN) * 3 // 4 - _OVERHEAD

    def fits(self, content: Any) -> bool:
        return len(encode(content)) <= self._capacity

    def write(self, content: Any) -> str:
        token = self._fernet.encrypt_at_time(encode(content), int(self._clock.now()))
        return token.decode().rstrip("=")

    def read(self, token: str) -> Any:
        padded = token + "=" * (-len(token) % 4)
        try:
            # Base64 has several spellings of the same bytes; accept only the one that was issued.
            spelled = base64.urlsafe_b64encode(base64.urlsafe_b64decode(padded)).decode()
            if spelled.rstrip("=") != token:
                raise InvalidToken
            plain = self._fernet.decrypt_at_time(padded, LIFETIME, int(self._clock.now()))
        except (InvalidToken, ValueError):
            raise unusable_cursor() from None
        return json.loads(plain, object_hook=_read)


def _write(value: Any) -> Any:
    for kind, (write, _) in _KINDS.items():
        if isinstance(value, kind):
            return {kind.__name__: write(value)}
    # Any other value, such as an IP address, is written as text, which every driver accepts for it.
    return str(value)


def _read(tagged: dict[str, Any]) -> Any:
    ((kind, written),) = tagged.items()
    return _READERS[kind](written)
