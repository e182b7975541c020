"""The statements for child operations: starting them, reading their ends, and waking the parent.

A child's last transaction does not touch its parent's row, or a thousand children would queue for
that row's lock. Runners find the children that have ended, and wake each parent whose last child
is among them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import BatchSql, Sql
from surefoot.operations.table import (
    BY_KEY,
    ENDED,
    IS_UNFINISHED,
    MARK,
    NEVER,
    WAKE,
    join_ids,
    with_ids,
)

# A child that has ended, and that `wake_parents` has not dealt with yet.
UNREPORTED = "is_reported = 0 AND input IS NULL"


class Family(NamedTuple):
    """The children of one `call` or `map`."""

    parent: str
    step: str


class Child(NamedTuple):
    id: str
    # The index of its input in the `map`.
    position: int
    input: bytes


_OF_FAMILY = "parent = :parent AND parent_step = :step"
_START = BatchSql(
    "child text, number bigint, sealed bytea",
    f"""INSERT INTO {{own}}operations (
        id, place, input, name, tenant, principal, parent, parent_step, is_reported, cancellable,
        awaited_until, status, due_at, created_at, expires_at
    ) SELECT
        child, number, sealed, {MARK} || :name, tenant, principal, id, CAST(:step AS text), 0,
        CAST(:cancellable AS bigint),
        CASE WHEN CAST(:is_awaited AS bigint) = 1 THEN awaited_until END,
        'PENDING', {{now}}, {{now}}, {NEVER}
    FROM {{own}}operations, {{given}}
    WHERE id = :parent AND {IS_UNFINISHED} ORDER BY number ON CONFLICT DO NOTHING""",
)
_CANCEL = BatchSql(
    "target text, sealed bytea",
    f"""UPDATE {{own}}operations SET status = 'CANCELLED', outcome = sealed, {ENDED} FROM {{given}}
    WHERE id = target AND {BY_KEY} AND {IS_UNFINISHED} AND begun = 0 RETURNING id""",
)
_COUNT = Sql(f"SELECT count(*), count(input) FROM {{own}}operations WHERE {_OF_FAMILY}")
_OUTCOMES = Sql(f"""
    SELECT id, outcome FROM {{own}}operations
    WHERE {_OF_FAMILY} AND place >= :first ORDER BY place LIMIT 500
""")
_NOT_ASKED = Sql(f"""
    SELECT id FROM {{own}}operations
    WHERE {_OF_FAMILY} AND {IS_UNFINISHED} AND cancel = 0 ORDER BY place DESC
""")
_ASK_TO_CANCEL = with_ids(f"""
    UPDATE {{own}}operations SET cancel = 1, {WAKE} WHERE id IN_IDS AND {IS_UNFINISHED}
""")
_ENDED = Sql(f"SELECT id, parent FROM {{own}}operations WHERE {UNREPORTED} LIMIT 1000")
_READY = with_ids(f"""
    SELECT id FROM {{own}}operations AS waiting WHERE id IN_IDS AND (
        SELECT 1 FROM {{own}}operations WHERE parent = waiting.id AND {IS_UNFINISHED}
        ORDER BY parent, id LIMIT 1
    ) IS NULL
""")
_WAKE = with_ids(f"""
    UPDATE {{own}}operations SET {WAKE}
    WHERE id IN (SELECT id FROM {{own}}operations WHERE id IN_IDS {{skip_locked}}) RETURNING id
""")
_MARK_REPORTED = with_ids("""
    UPDATE {own}operations SET is_reported = 1
    WHERE id IN (SELECT id FROM {own}operations WHERE id IN_IDS {skip_locked})
""")


def start(
    connection: DriverConnection,
    family: Family,
    children: Sequence[Child],
    name: str,
    is_cancellable: bool,
    is_awaited: bool,
) -> None:
    """Add those of the children that do not exist yet."""
    values = {"name": name, "cancellable": int(is_cancellable), "is_awaited": int(is_awaited)}
    connection.run_batch(_START, children, **family._asdict(), **values)


def count(connection: DriverConnection, family: Family) -> tuple[int, int]:
    """Return how many of the children have been started, and how many of those have not ended."""
    started, unfinished = connection.run_with(_COUNT, family._asdict())[0]
    return started, unfinished


def outcomes(connection: DriverConnection, family: Family, first: int) -> list[tuple[str, bytes]]:
    """Return the ids and sealed outcomes of a page of children, in the order of their inputs."""
    rows = connection.run_with(_OUTCOMES, family._asdict() | {"first": first})
    return [(row[0], row[1]) for row in rows]


def not_asked_to_cancel(connection: DriverConnection, family: Family) -> list[str]:
    return [row[0] for row in connection.run_with(_NOT_ASKED, family._asdict())]


def cancel(connection: DriverConnection, outcomes: Sequence[tuple[str, bytes]]) -> list[str]:
    """End the children that have not begun, each with its outcome. Return the ids of the others."""
    ended = {row[0] for row in connection.run_batch(_CANCEL, outcomes)}
    return [id for id, _ in outcomes if id not in ended]


def ask_to_cancel(connection: DriverConnection, ids: Sequence[str]) -> None:
    connection.run(_ASK_TO_CANCEL, ids=join_ids(ids))


def wake_parents(connection: DriverConnection) -> bool:
    """Wake each parent whose children have all ended, and return whether there was one.

    A child is marked as reported last, so after a crash here its parent is woken again.
    """
    ended = connection.run(_ENDED)
    parents = join_ids({parent for _, parent in ended})
    ready = {row[0] for row in connection.run(_READY, ids=parents)}
    woken = {row[0] for row in connection.run(_WAKE, ids=join_ids(ready))} if ready else set()
    reported = [id for id, parent in ended if parent in woken or parent not in ready]
    connection.run(_MARK_REPORTED, ids=join_ids(reported))
    return bool(woken)
