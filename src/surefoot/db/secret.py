"""The root secret. It is random and never changes; `APP_SECRET` only seals it in its row."""

import hashlib
import os

from cryptography.exceptions import InvalidTag

from surefoot.core.errors import ConfigurationError
from surefoot.core.keyring import seal, unseal
from surefoot.db.connection import ManagedConnection
from surefoot.db.sql import Sql

_READ = Sql("SELECT root, sealed FROM {own}secret")
_CREATE = Sql("INSERT INTO {own}secret VALUES (1, :root, :sealed) ON CONFLICT DO NOTHING")
_RESEAL = Sql("UPDATE {own}secret SET root = :root, sealed = :sealed")
_SALT_SIZE = 16


def load_root(connection: ManagedConnection, secret: str | None, previous: str | None) -> bytes:
    if not connection.run(_READ):
        connection.run(_CREATE, root=_wrap(os.urandom(32), secret), sealed=secret is not None)
    ((stored, sealed),) = connection.run(_READ)
    if root := _unwrap(bytes(stored), sealed, secret):
        return root
    if previous is not None:
        earlier = None if previous.strip().lower() == "generated" else previous.strip()
        if root := _unwrap(bytes(stored), sealed, earlier):
            connection.run(_RESEAL, root=_wrap(root, secret), sealed=secret is not None)
            return root
    raise ConfigurationError(
        "APP_SECRET is not the one that this database was set up with. To change it, start once "
        f"with APP_SECRET_PREVIOUS set to {'the old one' if sealed else '`generated`'}."
    )


def _wrap(root: bytes, secret: str | None) -> bytes:
    salt = os.urandom(_SALT_SIZE)
    return root if secret is None else salt + seal(_stretch(secret, salt), root)


def _unwrap(stored: bytes, sealed: bool, secret: str | None) -> bytes | None:
    if secret is None or not sealed:
        return stored if secret is None and not sealed else None
    try:
        return unseal(_stretch(secret, stored[:_SALT_SIZE]), stored[_SALT_SIZE:])
    except InvalidTag:
        return None


def _stretch(secret: str, salt: bytes) -> bytes:
    # People choose this secret, so each guess against a dump is made to cost something.
    return hashlib.scrypt(os.fsencode(secret), salt=salt, n=2**13, r=8, p=1, dklen=32)
