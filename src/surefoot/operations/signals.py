"""Progress and requests to cancel. They live on the side, as they must move while the work runs."""

from typing import NamedTuple

from surefoot.db.connection import ManagedConnection
from surefoot.db.sql import Sql
from surefoot.operations.table import RETENTION_MS


class Signals(NamedTuple):
    cancel: int = 0
    done: int | None = None
    total: int | None = None


_READ = Sql("SELECT cancel, done, total FROM {own}operation_signals WHERE operation = :id")
_REPORT = Sql(f"""
    INSERT INTO {{own}}operation_signals VALUES (:id, 0, :done, :total, {{now}} + {RETENTION_MS})
    ON CONFLICT (operation) DO UPDATE SET done = excluded.done, total = excluded.total
""")
_CANCEL = Sql(f"""
    INSERT INTO {{own}}operation_signals VALUES (:id, 1, NULL, NULL, {{now}} + {RETENTION_MS})
    ON CONFLICT (operation) DO UPDATE SET cancel = 1, expires_at = excluded.expires_at
""")
_REAP = Sql("DELETE FROM {own}operation_signals WHERE expires_at <= {now}")


def read(connection: ManagedConnection, id: str) -> Signals:
    rows = connection.run(_READ, id=id)
    return Signals(*rows[0]) if rows else Signals()


def report(connection: ManagedConnection, id: str, done: int, total: int | None) -> None:
    connection.run(_REPORT, id=id, done=done, total=total)


def ask_to_cancel(connection: ManagedConnection, id: str) -> None:
    connection.run(_CANCEL, id=id)


def reap(connection: ManagedConnection) -> None:
    connection.run(_REAP)
