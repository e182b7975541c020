"""What a dump of the database is worth to somebody who guesses at `APP_SECRET`."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlalchemy import create_engine, make_url, text

from surefoot import Surefoot
from tests.idempotency.test_settings import OLD, remembered


def on_secret(url, statement, **values):
    engine = Surefoot(url).engine
    table = "surefoot_secret" if engine.name == "sqlite" else "surefoot.secret"
    with engine.begin() as connection:
        result = connection.execute(text(statement.format(table)), values)
        found = result.scalar() if result.returns_rows else None
    engine.dispose()
    return found


def cipher(salt, n, p):
    return AESGCM(hashlib.scrypt(OLD.encode(), salt=salt, n=n, r=8, p=p, dklen=32))


def seal_as_the_first_release_did(url):
    root, salt, nonce = on_secret(url, "SELECT root FROM {}"), os.urandom(16), os.urandom(12)
    sealed = salt + nonce + cipher(salt, 2**13, 1).encrypt(nonce, root, b"")
    on_secret(url, "UPDATE {} SET root = :sealed, sealed = true", sealed=sealed)
    return root


def test_a_root_from_the_first_release_opens_and_is_sealed_again_at_owasps_cost(database_url):
    remembered(database_url, "first")
    root = seal_as_the_first_release_did(database_url)
    assert remembered(database_url, "second", secret=OLD) == "first"
    stored = on_secret(database_url, "SELECT root FROM {}")
    salt, nonce, sealed = stored[1:17], stored[17:29], stored[29:]
    assert cipher(salt, 2**14, 5).decrypt(nonce, sealed, b"") == root
    assert remembered(database_url, "third", secret=OLD) == "first"
    assert on_secret(database_url, "SELECT root FROM {}") == stored


def test_workers_that_seal_it_again_together_all_start(postgres_url):
    remembered(postgres_url, "first")
    seal_as_the_first_release_did(postgres_url)
    url = make_url(postgres_url).set(drivername="postgresql+psycopg")
    engines = [create_engine(url, isolation_level="SERIALIZABLE") for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        answers = threads.map(lambda engine: remembered(engine, "second", secret=OLD), engines)
        assert list(answers) == ["first"] * 3
    for engine in engines:
        engine.dispose()
