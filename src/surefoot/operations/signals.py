"""Progress and requests to cancel. They live on the side, as they must move while the work runs."""

from collections.abc import Sequence
from functools import cache

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql, numbered
from surefoot.operations.table import RETENTION_MS

_PROGRESS = Sql("""
    SELECT done, total FROM {own}operation_signals WHERE operation = :id AND done IS NOT NULL
""")
_REPORT = Sql(f"""
    INSERT INTO {{own}}operation_signals VALUES (:id, 0, :done, :total, {{now}} + {RETENTION_MS})
    ON CONFLICT (operation) DO UPDATE SET done = excluded.done, total = excluded.total
""")
_CANCEL = Sql(f"""
    INSERT INTO {{own}}operation_signals VALUES (:id, 1, NULL, NULL, {{now}} + {RETENTION_MS})
    ON CONFLICT (operation) DO UPDATE SET cancel = 1, expires_at = excluded.expires_at
""")
_REAP = Sql("DELETE FROM {own}operation_signals WHERE expires_at <= {now}")


def progress(connection: DriverConnection, id: str) -> dict[str, int | None] | None:
    rows = connection.run(_PROGRESS, id=id)
    return {"done": rows[0][0], "total": rows[0][1]} if rows else None


def are_asked_to_cancel(connection: DriverConnection, ids: Sequence[str]) -> list[bool]:
    rows = connection.run_with(_asked(len(ids)), numbered(("id",), [(id,) for id in ids]))
    asked = {row[0] for row in rows}
    return [id in asked for id in ids]


def report(connection: DriverConnection, id: str, done: int, total: int | None) -> None:
    connection.run(_REPORT, id=id, done=done, total=total)


def ask_to_cancel(connection: DriverConnection, id: str) -> None:
    connection.run(_CANCEL, id=id)


def reap(connection: DriverConnection) -> None:
    connection.run(_REAP)


@cache
def _asked(count: int) -> Sql:
    ids = ", ".join(f":n{n}_id" for n in range(count))
    return Sql(
        f"SELECT operation FROM {{own}}operation_signals WHERE operation IN ({ids}) AND cancel = 1"
    )
