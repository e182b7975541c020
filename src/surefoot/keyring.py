"""The keys that the service's one root secret derives. Stored data depends on these recipes."""

import hmac
import os

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from surefoot.caller import Caller

_NONCE_SIZE = 12


def frame(*parts: str | bytes) -> bytes:
    """Join parts so that no two sequences give the same bytes."""
    encoded = [p.encode(errors="surrogatepass") if isinstance(p, str) else p for p in parts]
    return b"".join([b"%d:%b" % (len(part), part) for part in encoded])


def seal(key: bytes, plain: bytes, context: bytes = b"") -> bytes:
    nonce = os.urandom(_NONCE_SIZE)
    return nonce + AESGCM(key).encrypt(nonce, plain, context)


def unseal(key: bytes, sealed: bytes, context: bytes = b"") -> bytes:
    """Raises `InvalidTag` unless both the key and the context are the ones that sealed it."""
    return AESGCM(key).decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], context)


class Keyring:
    def __init__(self, root: bytes) -> None:
        self._keyed = hmac.new(root, digestmod="sha256")

    def digest(self, purpose: str, *parts: str | bytes) -> bytes:
        """HMAC-SHA256. The purpose keeps digests made for different uses apart."""
        mac = self._keyed.copy()
        mac.update(frame(purpose, *parts))
        return mac.digest()

    def pseudonym(self, purpose: str, *parts: str) -> str:
        return self.digest(purpose, *parts)[:16].hex()

    def tenant(self, caller: Caller) -> str:
        return self.pseudonym("tenant", caller.tenant) if caller.tenant else ""

    def principal(self, caller: Caller, realm: str = "") -> str:
        """`realm` names the way the caller authenticated: customer 7 is not admin 7."""
        return self.pseudonym("principal", realm, caller.kind, caller.id)
