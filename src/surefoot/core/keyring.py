"""The keys that the service's one root secret derives. Stored data depends on these recipes."""

import os
from functools import cache, lru_cache
from uuid import UUID

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from surefoot.core.caller import Caller

_NONCE_SIZE = 12


def frame(*parts: str | bytes) -> bytes:
    """Join parts so that no two sequences give the same bytes."""
    framed = b""
    for part in parts:
        encoded = part if isinstance(part, bytes) else part.encode("utf-8", "surrogatepass")
        framed += b"%d:%b" % (len(encoded), encoded)
    return framed


_frame_purpose = cache(frame)


class Cipher:
    """AES-GCM under one key. Sealed bytes begin with their nonce."""

    def __init__(self, key: bytes) -> None:
        self._aes = AESGCM(key)

    def seal(self, plain: bytes, context: bytes = b"") -> bytes:
        nonce = os.urandom(_NONCE_SIZE)
        return nonce + self._aes.encrypt(nonce, plain, context)

    def open(self, sealed: bytes, context: bytes = b"") -> bytes:
        """Raises `InvalidTag` unless both the key and the context are the ones that sealed it."""
        return self._aes.decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], context)


class Keyring:
    def __init__(self, root: bytes) -> None:
        self._keyed = HMAC(root, SHA256())
        # The same few callers and addresses come again and again.
        self.pseudonym = lru_cache(maxsize=4096)(self._pseudonym)

    def digest(self, purpose: str, *parts: str | bytes) -> bytes:
        """HMAC-SHA256. The purpose keeps digests made for different uses apart."""
        return self.digest_framed(purpose, frame(*parts))

    def digest_framed(self, purpose: str, framed: bytes) -> bytes:
        """For parts that several digests share."""
        mac = self._keyed.copy()
        mac.update(_frame_purpose(purpose) + framed)
        return mac.finalize()

    def uuid(self, purpose: str, *parts: str) -> str:
        """A digest shaped as a UUID, which every provider takes as an idempotency key."""
        return str(UUID(bytes=self.digest(purpose, *parts)[:16], version=4))

    def _pseudonym(self, purpose: str, *parts: str) -> str:
        return self.digest(purpose, *parts)[:16].hex()

    def tenant(self, caller: Caller) -> str:
        return self.pseudonym("tenant", caller.tenant) if caller.tenant else ""

    def principal(self, caller: Caller, realm: str = "") -> str:
        """`realm` names the way the caller authenticated: customer 7 is not admin 7."""
        return self.pseudonym("principal", realm, caller.kind, caller.id)
