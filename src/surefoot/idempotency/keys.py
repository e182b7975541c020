"""An idempotency key: its syntax, its owner, and the digests that are derived from it."""

import re
from collections.abc import Iterable

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError
from surefoot.core.keyring import Cipher, Keyring, frame
from surefoot.idempotency.records import Scope

_PRINTABLE = re.compile(r"[ -~]{1,255}")
_STRING = r'(?:[^"\\]|\\["\\])*+'
# A Structured Field string. Its parameters, as in `"abc";v=1`, are no part of the key.
_QUOTED = re.compile(
    rf'"({_STRING})"(?:; *[a-z*][a-z0-9_.*-]*+(?:=(?:"{_STRING}"|%"[^"]*+"|[^\s",;]++))?)*+'
)

# A key of this many random characters cannot be guessed: 22 of base64 hold 128 bits.
SHORTEST_GUEST_KEY = 22


def check_key(key: str) -> str:
    if not isinstance(key, str) or not _PRINTABLE.fullmatch(key) or key.isspace():
        raise ApiError("IDEMPOTENCY_KEY_INVALID")
    return key


def as_caller(principal: Caller | str | None) -> Caller:
    if isinstance(principal, Caller):
        return principal
    if not isinstance(principal, str) or not principal.strip():
        raise ApiError("IDEMPOTENCY_SCOPE_MISSING", "Pass a principal: a Caller or its id.")
    return Caller(principal)


def check_use_case(use_case: str | None) -> str:
    if not (isinstance(use_case, str) and use_case.strip() and use_case.isprintable()):
        raise ApiError("IDEMPOTENCY_SCOPE_MISSING", "Pass a use case: a short, printable name.")
    if len(use_case) > 255:
        raise ApiError("IDEMPOTENCY_SCOPE_MISSING", "A use case has at most 255 characters.")
    return use_case


def parse_key(header_values: Iterable[str]) -> str:
    """Return the key in the Idempotency-Key headers. `"abc"` and `abc` are the same key."""
    key, *others = set(map(_unquote, header_values))
    if others:
        raise ApiError("IDEMPOTENCY_KEY_INVALID")
    return check_key(key)


def _unquote(value: str) -> str:
    if not (value := value.strip(" \t")).startswith('"'):
        return value
    # An open quote, or a list of quoted keys, could mean more than one thing.
    if (quoted := _QUOTED.fullmatch(value)) is None:
        raise ApiError("IDEMPOTENCY_KEY_INVALID")
    return re.sub(r"\\(.)", r"\1", quoted[1])


class ScopedKey:
    """One caller's key for one use case. Only `scope` is stored, never the key's own text."""

    def __init__(
        self, keyring: Keyring, caller: Caller, use_case: str, key: str, realm: str = ""
    ) -> None:
        self._keyring = keyring
        self._parts = (keyring.tenant(caller), keyring.principal(caller, realm), use_case, key)
        framed = frame(*self._parts)
        self.scope = Scope(*self._parts[:3], keyring.digest_framed("key", framed))
        # The cipher is derived from the key's text, so even somebody who has both the database and
        # the service's secret cannot decrypt a response without the key.
        self.cipher = Cipher(keyring.digest_framed("response", framed))

    @classmethod
    def of_guest(cls, keyring: Keyring, use_case: str, key: str, fingerprint: bytes) -> "ScopedKey":
        """Scope an anonymous caller's key, so that only the same key and request find it again."""
        # No real key holds a line break, so a guest's scope never equals a caller's.
        return cls(keyring, Caller("guest"), use_case, f"{key}\n{fingerprint.hex()}", "(guests)")

    def derived(self) -> str:
        """Return a UUID to pass to an outside provider. Every attempt gets the same one."""
        return self._keyring.uuid("derived", *self._parts)
