"""The statements that search the operations table for work.

A poll stays cheap however many operations are queued or asleep, because each part of it reads
only a few rows from an index.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations.children import UNREPORTED
from surefoot.operations.table import DUE_TIME, IS_UNKNOWN, NAME, NEVER


class Due(NamedTuple):
    """An operation that is ready to run. `runs` is its crash count."""

    id: str
    name: str
    caller: str
    runs: int
    is_awaited: bool = False


class Found(NamedTuple):
    """What one poll has found."""

    due: list[Due]
    # The seconds until the next pause ends. It is 0 if this poll has just ended some pauses.
    next_wake: float
    has_ended_children: bool
    has_running: bool


class Backlog(NamedTuple):
    """The operations of one name that wait for a worker, or for an operator."""

    due: int = 0
    # The seconds for which the oldest due one has waited.
    age: float = 0
    unknown: int = 0


# As a subquery the clock is read once, so PostgreSQL can use it to search an index.
_NOW = "(SELECT {now})"
_CALLER = "(tenant || principal)"
# The fields of a `Due` as one text, because a subquery can return only one column.
_DUE_FIELDS = f"id || ' ' || {NAME} || ' ' || {_CALLER} || ' ' || runs"
_IS_DUE = f"status = 'PENDING' AND {DUE_TIME} <= {_NOW}"
_IS_NEXT = f"{_IS_DUE} AND wake_at IS NULL AND runs <= :most_runs"

_WAKE = Sql(f"""
    UPDATE {{own}}operations SET due_at = wake_at, wake_at = NULL WHERE id IN (
        SELECT id FROM {{own}}operations WHERE wake_at <= {_NOW}
        ORDER BY wake_at LIMIT 500 {{skip_locked}}
    ) RETURNING 1
""")
_OF_CALLER = Sql(f"""
    SELECT {_DUE_FIELDS} FROM {{own}}operations
    WHERE {NAME} = :name AND {_CALLER} = :caller AND {_IS_NEXT} ORDER BY due_at LIMIT :most
""")
# The wait doubles with each offer, so that a slow broker is not flooded with repeats.
_OFFER = Sql(f"""
    UPDATE {{own}}operations SET due_at = {{now}} + :wait
        + CASE WHEN {{now}} - due_at < 600000 THEN {{now}} - due_at ELSE 600000 END
    WHERE id = :id AND {DUE_TIME} <= {{now}} RETURNING 1
""")
# With two bounds, PostgreSQL expects few rows and uses the index.
_OFFERED = Sql(f"""
    SELECT {NAME} FROM {{own}}operations WHERE due_at > {_NOW} AND due_at < (SELECT {NEVER})
""")
_SLOTS = Sql(f"""
    SELECT slot FROM {{own}}operations
    WHERE {NAME} = :name AND slot IS NOT NULL AND status = 'RUNNING'
""")
_BACKLOG = Sql(f"""
    SELECT {NAME}, count(*), {{now}} - min(due_at), 0 FROM (
        SELECT * FROM (
            SELECT name, due_at FROM {{own}}operations WHERE due_at IS NOT NULL
            ORDER BY due_at LIMIT :most
        ) AS queued UNION ALL SELECT * FROM (
            SELECT name, wake_at FROM {{own}}operations WHERE wake_at <= {_NOW}
            ORDER BY wake_at LIMIT :most
        ) AS overdue ORDER BY 2 LIMIT :most
    ) AS due GROUP BY 1
    UNION ALL SELECT {NAME}, 0, 0, count(*) FROM {{own}}operations WHERE {IS_UNKNOWN} GROUP BY 1
""")


def poll(connection: DriverConnection, turns: Mapping[str, str], most_runs: int) -> Found:
    """Find the operations that a request waits for, and one more of each name.

    `turns` has the caller who was served last for each name. The next caller's oldest operation
    comes next, so callers take turns however many operations each has queued.
    """
    values = {"most_runs": most_runs} | {
        f"{column}{n}": value
        for n, turn in enumerate(turns.items())
        for column, value in zip(("name", "caller"), turn, strict=True)
    }
    due: dict[str, Due] = {}
    facts: dict[str, str] = {}
    for part, text in connection.run(_poll_statement(len(turns)), **values):
        if text and part in ("turn", "awaited"):
            found = _parse_due(text, part == "awaited")
            due[found.id] = found if found.is_awaited else due.get(found.id, found)
        elif text:
            facts[part] = text
    next_wake = int(facts.get("wake", NEVER)) / 1000
    if next_wake <= 0:
        # A row that another transaction has locked is left for a later poll.
        next_wake = 0 if connection.run(_WAKE) else 0.05
    return Found(list(due.values()), next_wake, "ended" in facts, "running" in facts)


def due_of_same_caller(
    connection: DriverConnection, due: Due, most: int, most_runs: int
) -> list[Due]:
    """Return the oldest due operations of the same name and caller."""
    values = {"name": due.name, "caller": due.caller, "most": most, "most_runs": most_runs}
    return [_parse_due(row[0]) for row in connection.run_with(_OF_CALLER, values)]


def offer(connection: DriverConnection, id: str, wait_ms: int) -> bool:
    """Note that an operation is sent to a broker. It falls due again unless a worker claims it."""
    return bool(connection.run(_OFFER, id=id, wait=wait_ms))


def count_offered(connection: DriverConnection, name: str) -> int:
    return sum(row[0] == name for row in connection.run(_OFFERED))


def taken_slots(connection: DriverConnection, name: str) -> set[int]:
    return {row[0] for row in connection.run(_SLOTS, name=name)}


def backlog(
    connection: DriverConnection, names: Iterable[str], most: int = 2**31 - 1
) -> dict[str, Backlog]:
    """Return the backlog of each of these names, and of any other name that has one.

    Only the oldest `most` of the due operations are counted.
    """
    found = dict.fromkeys(names, Backlog())
    for name, due, age_ms, unknown in connection.run(_BACKLOG, most=most):
        known = found.get(name, Backlog())
        found[name] = Backlog(
            known.due + due, max(known.age, age_ms / 1000), known.unknown + unknown
        )
    return found


def _parse_due(text: str, is_awaited: bool = False) -> Due:
    id, name, caller, runs = text.split(" ")
    return Due(id, name, caller, int(runs), is_awaited)


@cache
def _poll_statement(count: int) -> Sql:
    """Make the poll's statement for `count` names. Each row is a part's name and a text.

    Each part has one index that can serve it, and no join for a planner to get wrong.
    """
    turns = ", ".join(f"(:name{n} || '', :caller{n} || '')" for n in range(count))
    names = ", ".join(f":name{n}" for n in range(count))
    of_name = (
        f"SELECT {_DUE_FIELDS} FROM {{own}}operations WHERE {NAME} = turns.column1 AND {_IS_NEXT}"
    )
    first = f"ORDER BY {_CALLER}, due_at LIMIT 1"
    return Sql(f"""
        SELECT 'turn', coalesce(
            ({of_name} AND {_CALLER} > turns.column2 {first}), ({of_name} {first})
        ) FROM (VALUES {turns}) AS turns
        UNION ALL SELECT 'awaited', facts FROM (
            SELECT {_DUE_FIELDS} AS facts FROM {{own}}operations
            WHERE awaited_until > {_NOW} AND {_IS_DUE} AND {NAME} IN ({names})
            ORDER BY awaited_until LIMIT 32
        ) AS awaited
        UNION ALL SELECT 'wake', CAST(
            (SELECT min(wake_at) FROM {{own}}operations WHERE wake_at IS NOT NULL) - {_NOW} AS text
        )
        UNION ALL SELECT 'ended', (
            SELECT min(parent) FROM {{own}}operations WHERE {UNREPORTED}
        )
        UNION ALL SELECT 'running', CAST(coalesce(
            (SELECT min(claimed_at) FROM {{own}}operations WHERE claimed_at IS NOT NULL),
            (SELECT min(lease_until) FROM {{own}}operations WHERE lease_until IS NOT NULL)
        ) AS text)
    """)
