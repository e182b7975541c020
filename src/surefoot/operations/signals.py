"""The messages between a running operation and others: its progress, and requests that it stop.

On SQLite their table is in a file of its own, so that they can be written while the operation
holds the main file's write lock.
"""

from collections.abc import Sequence
from enum import IntEnum

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations.table import RETENTION_MS, join_ids, with_ids


class Signal(IntEnum):
    NONE = 0
    CANCEL = 1
    CLOSE = 2


_READ = with_ids(
    "SELECT operation, cancel FROM {own}operation_signals WHERE operation IN_IDS AND cancel > 0"
)
_PROGRESS = Sql("""
    SELECT done, total FROM {own}operation_signals WHERE operation = :id AND done IS NOT NULL
""")
_REPORT = Sql(f"""
    INSERT INTO {{own}}operation_signals VALUES (:id, 0, :done, :total, {{now}} + {RETENTION_MS})
    ON CONFLICT (operation) DO UPDATE SET done = excluded.done, total = excluded.total
""")
_SEND = Sql(f"""
    INSERT INTO {{own}}operation_signals AS sent
    VALUES (:id, :signal, NULL, NULL, {{now}} + {RETENTION_MS})
    ON CONFLICT (operation) DO UPDATE SET cancel = excluded.cancel, expires_at = excluded.expires_at
    WHERE sent.cancel <= excluded.cancel
""")
_REAP = Sql("DELETE FROM {own}operation_signals WHERE expires_at <= {now}")


def progress(connection: DriverConnection, id: str) -> dict[str, int | None] | None:
    rows = connection.run(_PROGRESS, id=id)
    return {"done": rows[0][0], "total": rows[0][1]} if rows else None


def report(connection: DriverConnection, id: str, done: int, total: int | None) -> None:
    connection.run(_REPORT, id=id, done=done, total=total)


def read(connection: DriverConnection, ids: Sequence[str]) -> list[Signal]:
    sent = {row[0]: row[1] for row in connection.run(_READ, ids=join_ids(ids))}
    return [Signal(sent.get(id, 0)) for id in ids]


def send(connection: DriverConnection, id: str, signal: Signal) -> None:
    connection.run(_SEND, id=id, signal=int(signal))


def reap(connection: DriverConnection) -> None:
    connection.run(_REAP)
