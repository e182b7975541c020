"""The root secret. It is random and never changes; `APP_SECRET` only seals it in its row."""

import hashlib
import os

from cryptography.exceptions import InvalidTag

from surefoot.core.errors import ConfigurationError
from surefoot.core.keyring import Cipher
from surefoot.core.quantities import bare
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql

# Workers that start together must see each other's commits, whatever the engine's level.
_BEGIN = Sql("SELECT 1", postgresql="SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
_READ = Sql("SELECT root, sealed FROM {own}secret")
_CREATE = Sql("INSERT INTO {own}secret VALUES (1, :root, :sealed) ON CONFLICT DO NOTHING")
_RESEAL = Sql(
    "UPDATE {own}secret SET root = :root, sealed = :sealed WHERE root = :stored RETURNING 1"
)

_SALT_SIZE = 16
# A salt, then a nonce, the root and a tag. Whatever comes before them names scrypt's cost.
_SEALED_SIZE = _SALT_SIZE + 12 + 32 + 16
# N and p. The present cost is the one among OWASP's minimums that needs 16 MiB.
_PRESENT = b"2"
_COSTS = {b"": (2**13, 1), _PRESENT: (2**14, 5)}


def load_root(
    connection: DriverConnection,
    secret: str | None,
    previous: str | None,
    default: bytes | None = None,
) -> bytes:
    """Read the root. Where there is none, store `default` or a new one.

    A root that an earlier secret or a lower cost sealed is sealed again.
    """
    connection.run(_BEGIN)
    if not connection.run(_READ):
        new = default or os.urandom(32)
        connection.run(_CREATE, root=_wrap(new, secret), sealed=secret is not None)
    while True:
        ((stored, sealed),) = connection.run(_READ)
        stored = bytes(stored)
        root = _unwrap(stored, sealed, secret)
        if root and (not sealed or stored[:-_SEALED_SIZE] == _PRESENT):
            return root
        if root is None and previous is not None:
            earlier = None if bare(previous).lower() == "generated" else previous.strip()
            root = _unwrap(stored, sealed, earlier)
        if root is None:
            wanted = "the old one" if sealed else "`generated`"
            raise ConfigurationError(
                "APP_SECRET is not the one that this database was set up with. To change it, start "
                f"once with APP_SECRET_PREVIOUS set to {wanted}."
            )
        # Another worker may have changed the secret meanwhile, which must not be undone.
        wrapped = _wrap(root, secret)
        if connection.run(_RESEAL, root=wrapped, sealed=secret is not None, stored=stored):
            return root


def _wrap(root: bytes, secret: str | None) -> bytes:
    if secret is None:
        return root
    salt = os.urandom(_SALT_SIZE)
    return _PRESENT + salt + Cipher(_stretch(secret, salt, _PRESENT)).seal(root)


def _unwrap(stored: bytes, sealed: bool, secret: str | None) -> bytes | None:
    if secret is None or not sealed:
        return stored if secret is None and not sealed else None
    cost, rest = stored[:-_SEALED_SIZE], stored[-_SEALED_SIZE:]
    try:
        return Cipher(_stretch(secret, rest[:_SALT_SIZE], cost)).open(rest[_SALT_SIZE:])
    except InvalidTag:
        return None


def _stretch(secret: str, salt: bytes, cost: bytes) -> bytes:
    # People choose this secret, so each guess against a dump is made to cost something.
    n, p = _COSTS[cost]
    return hashlib.scrypt(os.fsencode(secret), salt=salt, n=n, r=8, p=p, dklen=32)
