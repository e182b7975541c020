"""What an operator can do: list operations, look into one, and resume or close it."""

from typing import Any, NamedTuple

from surefoot.core.keyring import Keyring
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations import table
from surefoot.operations.journal import StepRecord, StepState, open_entries, seal_entry
from surefoot.operations.sealing import Seal, Starter
from surefoot.operations.table import ENDED, IS_UNKNOWN, NAME


class Summary(NamedTuple):
    """Times are milliseconds since the epoch."""

    id: str
    name: str
    status: str
    is_unknown: int
    created_at: int
    wake_at: int | None


class Details(NamedTuple):
    summary: Summary
    # Who started it and with what; neither is kept once it has ended.
    starter: Starter | None
    input: bytes | None
    outcome: dict[str, Any]
    steps: dict[str, StepRecord]
    # The length of its journal, and its outcome as it is stored.
    entries: int
    sealed_outcome: bytes | None


_SUMMARY = f"id, {NAME}, status, {IS_UNKNOWN}, created_at, wake_at"
_LIST = f"""
    SELECT {_SUMMARY} FROM {{own}}operations
    WHERE CAST(:name AS text) IN ('', {NAME}) AND %s ORDER BY created_at DESC, id LIMIT :most
"""
_LIST_BY_STATUS = Sql(_LIST % "CAST(:status AS text) IN ('', status)")
_LIST_UNKNOWN = Sql(_LIST % IS_UNKNOWN)
_READ = Sql(f"SELECT input, outcome, {_SUMMARY} FROM {{own}}operations WHERE id = :id")
# The outcome tells this wait for an operator from a later one.
_UNCHANGED = f"id = :id AND {IS_UNKNOWN} AND outcome = :outcome RETURNING 1"
_RESUME = Sql(f"""
    UPDATE {{own}}operations SET status = 'PENDING', outcome = NULL, runs = 0, due_at = {{now}}
    WHERE {_UNCHANGED}
""")
_CLOSE = Sql(f"UPDATE {{own}}operations SET {ENDED} WHERE {_UNCHANGED}")
_ADD_ENTRY = Sql("INSERT INTO {own}operation_steps VALUES (:id, :number, :content)")


def list_newest(
    connection: DriverConnection, name: str, status: str, only_unknown: bool, most: int
) -> list[Summary]:
    sql = _LIST_UNKNOWN if only_unknown else _LIST_BY_STATUS
    return [Summary(*row) for row in connection.run(sql, name=name, status=status, most=most)]


def read(connection: DriverConnection, keyring: Keyring, id: str) -> Details | None:
    if not (rows := connection.run(_READ, id=id)):
        return None
    (sealed_input, sealed_outcome, *summary), seal = rows[0], Seal(keyring, id)
    starter, input = seal.open_input(sealed_input) if sealed_input else (None, None)
    outcome = seal.open_json("outcome", sealed_outcome) if sealed_outcome else {}
    entries = table.entries(connection, id)
    steps = open_entries(seal, entries)
    if last := outcome.get("last_step"):
        steps[last[0]] = StepRecord(*last)
    return Details(Summary(*summary), starter, input, outcome, steps, len(entries), sealed_outcome)


def resume(
    connection: DriverConnection,
    keyring: Keyring,
    details: Details,
    result: str | None,
    now: float,
) -> bool:
    """With a `result`, its unknown step counts as done. False means that it has changed since."""
    id = details.summary.id
    if not connection.run(_RESUME, id=id, outcome=details.sealed_outcome):
        return False
    if (record := details.steps.get(details.outcome["need"][0])) is None:
        return True
    record = record._replace(since=now, until=0, failure=None)
    if result is not None:
        accepted: dict[str, Any] = {"result": result, "is_accepted": True, "is_unclear": False}
        record = record._replace(state=StepState.DONE, **accepted)
    elif record.state != StepState.DONE:
        record = record._replace(state=StepState.WAITING, tries=0)
    entry = seal_entry(Seal(keyring, id), details.entries, [record])
    connection.run(_ADD_ENTRY, id=id, number=details.entries, content=entry)
    return True


def close(connection: DriverConnection, details: Details) -> bool:
    """Leave it FAILED, to expire like any other. False means that it has changed since."""
    return bool(connection.run(_CLOSE, id=details.summary.id, outcome=details.sealed_outcome))
