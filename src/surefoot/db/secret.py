"""The root secret, from which the keyring derives every digest and encryption key.

The root is random, is stored in the database, and never changes. `APP_SECRET` only encrypts
("seals") it there, so `APP_SECRET` can be replaced without touching any other row.
"""

import hashlib
import os

from cryptography.exceptions import InvalidTag

from surefoot.core.errors import ConfigurationError
from surefoot.core.keyring import Cipher
from surefoot.core.quantities import bare
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql

# Workers that start together must see each other's commits, whatever the engine's isolation level.
_BEGIN = Sql("SELECT 1", postgresql="SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
_READ = Sql("SELECT root, sealed FROM {own}secret")
_CREATE = Sql("INSERT INTO {own}secret VALUES (1, :root, :sealed) ON CONFLICT DO NOTHING")
_RESEAL = Sql(
    "UPDATE {own}secret SET root = :root, sealed = :sealed WHERE root = :stored RETURNING 1"
)

_SALT_SIZE = 16
# A sealed root is stored as a cost marker, a salt, a nonce, the encrypted root and a tag. This is
# the size of all but the marker, which is empty in the oldest format.
_SEALED_SIZE = _SALT_SIZE + 12 + 32 + 16
# `_COSTS` gives scrypt's N and p for each marker. The current pair is the one among OWASP's
# recommended minimums that needs 16 MiB of memory.
_CURRENT_COST = b"2"
_COSTS = {b"": (2**13, 1), _CURRENT_COST: (2**14, 5)}


def load_root(
    connection: DriverConnection,
    secret: str | None,
    previous: str | None,
    default: bytes | None = None,
) -> bytes:
    """Return the root secret. If the database has none yet, store `default` or a random one.

    A root that was sealed with the `previous` secret, or at an older cost, is sealed again with
    `secret` at the current cost.
    """
    connection.run(_BEGIN)
    if not connection.run(_READ):
        new = default or os.urandom(32)
        connection.run(_CREATE, root=_seal(new, secret), sealed=secret is not None)
    while True:
        ((stored, sealed),) = connection.run(_READ)
        stored = bytes(stored)
        root = _unseal(stored, sealed, secret)
        if root and (not sealed or stored[:-_SEALED_SIZE] == _CURRENT_COST):
            return root
        if root is None and previous is not None:
            earlier = None if bare(previous).lower() == "generated" else previous.strip()
            root = _unseal(stored, sealed, earlier)
        if root is None:
            wanted = "the old one" if sealed else "`generated`"
            raise ConfigurationError(
                "APP_SECRET is not the one that this database was set up with. To change it, start "
                f"once with APP_SECRET_PREVIOUS set to {wanted}."
            )
        # The update matches only the value that was read, so it cannot undo another worker's change
        # of the secret. If it matches nothing, read the row again.
        resealed = _seal(root, secret)
        if connection.run(_RESEAL, root=resealed, sealed=secret is not None, stored=stored):
            return root


def _seal(root: bytes, secret: str | None) -> bytes:
    if secret is None:
        return root
    salt = os.urandom(_SALT_SIZE)
    return _CURRENT_COST + salt + Cipher(_derive_key(secret, salt, _CURRENT_COST)).seal(root)


def _unseal(stored: bytes, sealed: bool, secret: str | None) -> bytes | None:
    """Return the root, or None if it was not stored under this secret."""
    if secret is None or not sealed:
        return stored if secret is None and not sealed else None
    cost, rest = stored[:-_SEALED_SIZE], stored[-_SEALED_SIZE:]
    try:
        return Cipher(_derive_key(secret, rest[:_SALT_SIZE], cost)).open(rest[_SALT_SIZE:])
    except InvalidTag:
        return None


def _derive_key(secret: str, salt: bytes, cost: bytes) -> bytes:
    # A person may have chosen a weak secret, so scrypt slows down guessing it from a database dump.
    n, p = _COSTS[cost]
    return hashlib.scrypt(os.fsencode(secret), salt=salt, n=n, r=8, p=p, dklen=32)
