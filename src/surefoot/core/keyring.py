"""Digests and encryption, keyed by the service's root secret.

Stored data depends on the exact bytes that these functions produce, so they must never change.
"""

import os
from functools import cache, lru_cache
from uuid import UUID

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from surefoot.core.caller import Caller

_NONCE_SIZE = 12


def frame(*parts: str | bytes) -> bytes:
    """Join parts, each prefixed with its length, so that different parts never give equal bytes."""
    framed = b""
    for part in parts:
        encoded = part if isinstance(part, bytes) else part.encode("utf-8", "surrogatepass")
        framed += b"%d:%b" % (len(encoded), encoded)
    return framed


_frame_purpose = cache(frame)


class Cipher:
    """AES-GCM under one key. To seal is to encrypt and authenticate; the nonce comes first."""

    def __init__(self, key: bytes) -> None:
        self._aes = AESGCM(key)

    def seal(self, plain: bytes, context: bytes = b"") -> bytes:
        nonce = os.urandom(_NONCE_SIZE)
        return nonce + self._aes.encrypt(nonce, plain, context)

    def open(self, sealed: bytes, context: bytes = b"") -> bytes:
        """Decrypt. Raises `InvalidTag` unless the key and the context are those given to `seal`."""
        return self._aes.decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], context)


class Keyring:
    """Derives digests and pseudonyms from the root secret."""

    def __init__(self, root: bytes) -> None:
        self._keyed = HMAC(root, SHA256())
        # Pseudonyms are cached, because most requests come from a few callers and addresses.
        self.pseudonym = lru_cache(maxsize=4096)(self._pseudonym)

    def digest(self, purpose: str, *parts: str | bytes) -> bytes:
        """HMAC-SHA256. The purpose keeps digests made for different uses apart."""
        return self.digest_framed(purpose, frame(*parts))

    def digest_framed(self, purpose: str, framed: bytes) -> bytes:
        """Like `digest`, for parts that are framed already, so several digests can reuse them."""
        mac = self._keyed.copy()
        mac.update(_frame_purpose(purpose) + framed)
        return mac.finalize()

    def uuid(self, purpose: str, *parts: str) -> str:
        """A digest shaped as a UUID, a form that outside APIs accept as an idempotency key."""
        return str(UUID(bytes=self.digest(purpose, *parts)[:16], version=4))

    def _pseudonym(self, purpose: str, *parts: str) -> str:
        return self.digest(purpose, *parts)[:16].hex()

    def tenant(self, caller: Caller) -> str:
        """The pseudonym of the caller's tenant, or "" if the caller has none."""
        return self.pseudonym("tenant", caller.tenant) if caller.tenant else ""

    def principal(self, caller: Caller, realm: str = "") -> str:
        """The pseudonym of the caller.

        `realm` names the authenticator that identified the caller, so that customer 7 and admin 7
        get different pseudonyms.
        """
        return self.pseudonym("principal", realm, caller.kind, caller.id)
