"""The statements that search the operations table for work. None walks a backlog or a sleeper."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Rows, Sql
from surefoot.operations.table import DUE_TIME, IS_UNKNOWN, KEPT, NAME


class Due(NamedTuple):
    id: str
    name: str
    caller: str
    runs: int
    is_awaited: bool


class Backlog(NamedTuple):
    due: int = 0
    oldest_ms: int = 0
    unknown: int = 0


# As a subquery the clock is read once, so PostgreSQL can use it to search an index.
_NOW = "(SELECT {now})"
_CALLER = "(tenant || principal)"
_OVERSLEPT = f"SELECT id FROM {{own}}operations WHERE wake_at <= {_NOW} ORDER BY wake_at"

_WAKE = Sql(f"""
    UPDATE {{own}}operations SET due_at = wake_at, wake_at = NULL
    WHERE id IN ({_OVERSLEPT} LIMIT 500 {{skip_locked}})
""")
# The wait doubles with each offer, so that a slow broker is not flooded with repeats.
_OFFER = Sql(f"""
    UPDATE {{own}}operations SET due_at = {{now}} + :wait
        + CASE WHEN {{now}} - due_at < 600000 THEN {{now}} - due_at ELSE 600000 END
    WHERE id = :id AND {DUE_TIME} <= {{now}} RETURNING 1
""")
# With two bounds, PostgreSQL expects few rows and uses the index.
_OFFERED = Sql(f"""
    SELECT {NAME} FROM {{own}}operations WHERE due_at > {_NOW} AND due_at < (SELECT {KEPT})
""")
_SLOTS = Sql("""
    SELECT slot FROM {own}operations
    WHERE name = '+' || :name AND slot IS NOT NULL AND status = 'RUNNING'
""")
_LAPSED = Sql(f"SELECT id, {NAME}, worker FROM {{own}}operations WHERE lease_until <= {_NOW}")
_BACKLOG = Sql(f"""
    SELECT {NAME}, count(*), {{now}} - min(due_at) FROM {{own}}operations
    WHERE due_at IS NOT NULL GROUP BY 1
""")
_UNKNOWN = Sql(f"SELECT {NAME}, count(*) FROM {{own}}operations WHERE {IS_UNKNOWN} GROUP BY 1")


def look(connection: DriverConnection, turns: Mapping[str, str], most_runs: int) -> list[Due]:
    """What to run next: those that a request waits for, and one more of each name.

    `turns` has each name's last caller. The next caller's oldest comes next, so that callers take
    turns however many each has queued. Those whose pause is over join the queue for the next look.
    """
    values = {"most_runs": most_runs} | {
        f"{column}{n}": value
        for n, turn in enumerate(turns.items())
        for column, value in zip(("name", "caller"), turn, strict=True)
    }
    found: dict[str, Due] = {}
    for part, facts in connection.run(_looking(len(turns)), **values):
        if facts and part == "overslept":
            connection.run(_WAKE)
        elif facts:
            id, name, caller, runs = facts.split(" ")
            if part == "awaited" or id not in found:
                found[id] = Due(id, name, caller, int(runs), part == "awaited")
    return list(found.values())


def offer(connection: DriverConnection, id: str, wait_ms: int) -> bool:
    """Take it for a broker. It falls due again unless a worker claims it."""
    return bool(connection.run(_OFFER, id=id, wait=wait_ms))


def count_offered(connection: DriverConnection, name: str) -> int:
    return sum(row[0] == name for row in connection.run(_OFFERED))


def taken_slots(connection: DriverConnection, name: str) -> set[int]:
    return {row[0] for row in connection.run(_SLOTS, name=name)}


def lapsed(connection: DriverConnection) -> Rows:
    """The id, name and worker of those whose first lease has run out. It may have been renewed."""
    return connection.run(_LAPSED)


def backlog(connection: DriverConnection, names: Iterable[str]) -> dict[str, Backlog]:
    found = dict.fromkeys(names, Backlog())
    for name, due, oldest_ms in connection.run(_BACKLOG):
        found[name] = Backlog(due, max(oldest_ms, 0))
    for name, unknown in connection.run(_UNKNOWN):
        found[name] = found.get(name, Backlog())._replace(unknown=unknown)
    return found


@cache
def _looking(count: int) -> Sql:
    """Each part has one index that can serve it, and no join for a planner to get wrong."""
    turns = ", ".join(f"(:name{n} || '', :caller{n} || '')" for n in range(count))
    names = ", ".join(f":name{n}" for n in range(count))
    facts = f"id || ' ' || {NAME} || ' ' || {_CALLER} || ' ' || runs"
    is_due = f"status = 'PENDING' AND {DUE_TIME} <= {_NOW}"
    of_name = f"""SELECT {facts} FROM {{own}}operations
        WHERE {NAME} = turns.column1 AND {is_due} AND wake_at IS NULL AND runs <= :most_runs"""
    first = f"ORDER BY {_CALLER}, due_at LIMIT 1"
    return Sql(f"""
        SELECT 'turn', coalesce(
            ({of_name} AND {_CALLER} > turns.column2 {first}), ({of_name} {first})
        ) FROM (VALUES {turns}) AS turns
        UNION ALL SELECT 'awaited', facts FROM (
            SELECT {facts} AS facts FROM {{own}}operations
            WHERE awaited_until > {_NOW} AND {is_due} AND {NAME} IN ({names})
            ORDER BY awaited_until LIMIT 32
        ) AS awaited
        UNION ALL SELECT 'overslept', ({_OVERSLEPT} LIMIT 1)
    """)
