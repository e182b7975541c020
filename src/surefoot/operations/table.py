"""The statements that read or change operations by their ids. `queue` has those that search.

A `worker` here is the token of one run. The table `operation_steps` holds each journal's entries,
and `operation_parts` holds the chunks of files and the results of a batch's items.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.postgresql.connection import end_labelled
from surefoot.db.sql import BatchSql, Sql

RETENTION_MS = 7 * 24 * 3600 * 1000
# A time that never comes: the expiry of an unfinished operation, and the end of an open pause.
NEVER = 2**62

# A name is stored after a mark of the storage version that last wrote the row: none, `+` or `*`.
# A worker of an earlier release does not know the marked name, and so leaves the operation alone.
MARK = "'*'"
NAME = "ltrim(name, '+*')"
# When an operation ends, its input moves to `kept_input`. One that waits for an operator has
# FAILED, but has not ended.
IS_UNFINISHED = "input IS NOT NULL"
IS_UNKNOWN = f"status = 'FAILED' AND {IS_UNFINISHED}"
# `due_at`, written so that its index cannot be used. A planner whose statistics say that the index
# is empty would choose it, and then read the whole backlog.
DUE_TIME = f"coalesce(due_at, {NEVER})"

# This is true for every given id, but PostgreSQL expects only one to pass, and so looks each up by
# its key. Otherwise it keeps a plan from when the table was small, which reads the whole table.
BY_KEY = "target || '' = target"

# The bytes of a journal that are read at a time.
_PAGE_SIZE = 1024 * 1024


class Claimed(NamedTuple):
    """An operation that this worker has taken. `worker` is a token for this one run."""

    id: str
    name: str
    worker: str
    input: bytes
    # The crash count: how many runs in a row have finished no step, this one included.
    runs: int = 1
    # How many runs may have had an effect, this one included.
    begun: int = 1
    # Whether a cancellation has been asked for.
    cancel: int = 0
    age_ms: int = 0
    # The time since the first run that may have acted.
    acting_ms: int = 0
    # How often an event, a child or a parent has woken the operation.
    wakeups: int = 0
    parent: str | None = None
    # Whether the transaction that started and claimed it may have rolled back to a savepoint. The
    # operation's row may then be gone, although that transaction has committed.
    may_be_rolled_back: bool = False


class Claim(NamedTuple):
    """A request to take a queued operation for one run."""

    id: str
    worker: str
    # If the operation's name has a `concurrency`, a number below it that no running one has.
    slot: int | None


class Entry(NamedTuple):
    """An entry for an operation's journal, from the worker that runs the operation."""

    id: str
    worker: str
    number: int
    content: bytes


class Finish(NamedTuple):
    """An operation's end, from the worker that runs the operation."""

    id: str
    worker: str
    status: str
    outcome: bytes


class Stored(NamedTuple):
    """The columns that the routes of an operation need."""

    status: str
    items: int | None
    outcome: bytes | None
    cancellable: int
    tenant: str
    principal: str
    parent: str | None


def with_ids(statement: str) -> Sql:
    """Make a statement in which `IN_IDS` tests for any number of ids, as `join_ids` gives them."""
    ids = """unnest(string_to_array(translate(:ids, '["]', ''), ',')) AS target"""
    return Sql(
        statement.replace("IN_IDS", "IN (SELECT value FROM json_each(:ids))"),
        postgresql=statement.replace("IN_IDS", f"IN (SELECT target FROM {ids} WHERE {BY_KEY})"),
    )


def join_ids(ids: Iterable[str]) -> str:
    return '["' + '","'.join(ids) + '"]'


# Only the run that holds an operation passes this test, so a late or repeated run commits nothing.
_FENCE = "id = :id AND worker = :worker AND status = 'RUNNING'"
_IS_OPEN = "status IN ('PENDING', 'RUNNING')"
_NO_WORKER = "worker = NULL, claimed_at = NULL, lease_until = NULL"
_STOPPED = f"{_NO_WORKER}, due_at = NULL, wake_at = NULL"
ENDED = f"{_STOPPED}, kept_input = input, input = NULL, expires_at = {{now}} + {RETENTION_MS}"
# Ends a pause early, but not the delay of a start. If the operation is running, `release` sees the
# higher `wakeups`, and does not let it fall asleep.
WAKE = """wakeups = wakeups + 1,
    due_at = CASE WHEN begun > 0 AND wake_at IS NOT NULL THEN {now} ELSE due_at END,
    wake_at = CASE WHEN begun = 0 THEN wake_at END"""

_INSERT = f"""
    INSERT INTO {{own}}operations (
        id, name, tenant, principal, input, items, cancellable, unique_key, awaited_until,
        created_at, expires_at, status, %s
    ) VALUES (
        :id, {MARK} || :name, :tenant, :principal, :input, :items, :cancellable, :unique_key,
        {{now}} + :wait_ms, {{now}}, {NEVER}, %s
    ) ON CONFLICT DO NOTHING RETURNING 1
"""
_INSERT_PENDING = Sql(
    _INSERT
    % (
        "due_at, wake_at",
        """'PENDING', CASE WHEN CAST(:after_ms AS bigint) = 0 THEN {now} END,
        CASE WHEN CAST(:after_ms AS bigint) > 0 THEN {now} + :after_ms END""",
    )
)
_INSERT_CLAIMED = Sql(
    _INSERT
    % (
        "worker, claimed_at, runs, begun, began_at",
        "'RUNNING', :worker, {now}, 1, 1, {now}",
    )
)
_FIND_UNIQUE = Sql(f"""
    SELECT id, status FROM {{own}}operations WHERE unique_key = :unique_key AND {IS_UNFINISHED}
""")
_FIND = Sql("""
    SELECT status, items, outcome, cancellable, tenant, principal, parent FROM {own}operations
    WHERE id = :id AND (expires_at IS NULL OR expires_at > {now})
""")
_OUTCOMES = with_ids(
    "SELECT id, outcome FROM {own}operations WHERE id IN_IDS AND outcome IS NOT NULL"
)
_NAME_OF = Sql(f"SELECT {NAME} FROM {{own}}operations WHERE id = :id AND status = 'PENDING'")
# `attempts` is where storage version 1 counted runs.
_CLAIM = BatchSql(
    "target text, token text, free_slot bigint",
    f"""UPDATE {{own}}operations SET status = 'RUNNING', name = {MARK} || {NAME}, due_at = NULL,
        worker = token, slot = free_slot, claimed_at = {{now}}, expires_at = {NEVER},
        runs = runs + attempts + 1, begun = begun + attempts + 1, attempts = 0,
        began_at = CASE WHEN begun + attempts = 0 THEN {{now}} ELSE began_at END
    FROM (
        SELECT given.* FROM {{given}} JOIN {{own}}operations ON id = target
        WHERE {BY_KEY} AND {DUE_TIME} < {NEVER} {{skip_locked}}
    ) AS taken WHERE id = target
    RETURNING id, {NAME}, worker, input, runs, begun, cancel,
        {{now}} - created_at, {{now}} - coalesce(began_at, created_at), wakeups, parent""",
)


def _fenced(columns: str, statement: str) -> dict[bool, BatchSql]:
    """Make a statement in which `HELD` is the given rows that pass the fence, with a lock on each.

    The form under the key True skips an operation that another transaction has locked, so that one
    operation cannot hold up a batch. The form under False waits for the lock.
    """
    held = f"""SELECT given.* FROM {{given}} JOIN {{own}}operations ON id = target
        WHERE {BY_KEY} AND worker = token AND status = 'RUNNING' """
    return {
        skips: BatchSql(
            f"target text, token text, {columns}",
            statement.replace("HELD", held),
            postgresql=statement.replace("HELD", held + locks),
        )
        for skips, locks in ((False, "FOR UPDATE"), (True, "{skip_locked}"))
    }


_ADD_ENTRIES = _fenced(
    "number bigint, content bytea",
    """INSERT INTO {own}operation_steps SELECT target, number, content FROM (HELD) AS held
    WHERE true ON CONFLICT DO NOTHING RETURNING
        (SELECT worker FROM {own}operations WHERE id = operation),
        (SELECT cancel FROM {own}operations WHERE id = operation)""",
)
_FINISH = _fenced(
    "ending text, sealed bytea",
    f"""UPDATE {{own}}operations SET status = ending, outcome = sealed, {ENDED}
    FROM (HELD) AS held WHERE id = target RETURNING id, outcome, wakeups""",
)
_HOLD_FOR_OPERATOR = Sql(f"""
    UPDATE {{own}}operations SET status = 'FAILED', outcome = :outcome, {_STOPPED}
    WHERE {_FENCE} RETURNING 1
""")
_CANCEL = Sql(f"""
    UPDATE {{own}}operations SET status = 'CANCELLED', outcome = :outcome, {ENDED}
    WHERE id = (
        SELECT id FROM {{own}}operations WHERE id = :id AND {_IS_OPEN} AND begun = 0 {{skip_locked}}
    ) RETURNING {NAME}
""")
# Skip a running operation's row if it is locked, perhaps by a frozen worker. The cancellation still
# reaches that operation, as a signal.
_ASK_TO_CANCEL = Sql(f"""
    UPDATE {{own}}operations SET cancel = 1, wake_at = NULL,
        due_at = CASE WHEN wake_at IS NULL THEN due_at ELSE {{now}} END
    WHERE id = :id AND {_IS_OPEN} AND (status = 'PENDING' OR id = (
        SELECT id FROM {{own}}operations WHERE id = :id {{skip_locked}}
    ))
""")
_SLEEPS = "CAST(:after_ms AS bigint) > 0 AND wakeups = :wakeups"
_RELEASE = Sql(f"""
    UPDATE {{own}}operations SET status = 'PENDING', {_NO_WORKER},
        runs = coalesce(:runs, runs), begun = coalesce(:begun, begun),
        due_at = CASE WHEN {_SLEEPS} THEN NULL ELSE {{now}} END,
        wake_at = CASE WHEN {_SLEEPS}
            THEN coalesce(CAST(:wake_at AS bigint), {{now}} + :after_ms) END
    WHERE {_FENCE} RETURNING 1
""")
_RESET_CRASH_COUNT = Sql(f"""
    UPDATE {{own}}operations SET runs = 1, began_at = {{now}} WHERE {_FENCE} RETURNING 1
""")
# Entries beyond the page come without their content, which shows that another page follows.
_ENTRIES = Sql(f"""
    SELECT CASE WHEN sum(length(content)) OVER (ORDER BY number) - length(content) < {_PAGE_SIZE}
        AND number < CAST(:first AS bigint) + 1000 THEN content END
    FROM {{own}}operation_steps
    WHERE operation = :id AND number BETWEEN :first AND CAST(:first AS bigint) + 1000
    ORDER BY number
""")
_ENTRY = Sql("SELECT content FROM {own}operation_steps WHERE operation = :id AND number = :number")
_ADD_PART = Sql("INSERT INTO {own}operation_parts VALUES (:id, :number, :content)")
_PARTS = Sql("""
    SELECT content FROM {own}operation_parts
    WHERE operation = :id AND number >= :first AND number < :stop ORDER BY number
""")
# A child is kept for as long as its parent may still read its result.
_EXPIRED = Sql(f"""
    SELECT id FROM {{own}}operations AS expired WHERE expires_at <= (SELECT {{now}}) AND (
        SELECT 1 FROM {{own}}operations WHERE id = expired.parent AND {IS_UNFINISHED}
    ) IS NULL ORDER BY expires_at LIMIT 100
""")
_DROPS = (
    with_ids("DELETE FROM {own}operation_parts WHERE operation IN_IDS"),
    with_ids("DELETE FROM {own}operation_steps WHERE operation IN_IDS"),
    with_ids("DELETE FROM {own}operation_events WHERE operation IN_IDS"),
    with_ids("DELETE FROM {own}operations WHERE id IN_IDS"),
)
_UNSET = dict.fromkeys(["items", "unique_key", "wait_ms"]) | {"after_ms": 0}


def insert(connection: DriverConnection, **values: Any) -> tuple[str, str] | None:
    """Add an operation, claimed from the start if it has a `worker`.

    If an unfinished operation has the same `unique_key`, return its id and status instead.
    """
    values = _UNSET | values
    sql = _INSERT_CLAIMED if values.get("worker") else _INSERT_PENDING
    while not connection.run_with(sql, values):
        # The other operation may end between the two statements.
        for id, status in connection.run(_FIND_UNIQUE, unique_key=values["unique_key"]):
            return id, status
    return None


def find(connection: DriverConnection, id: str) -> Stored | None:
    rows = connection.run(_FIND, id=id)
    return Stored(*rows[0]) if rows else None


def outcomes(connection: DriverConnection, ids: Iterable[str]) -> dict[str, bytes]:
    """Return the encrypted outcome of each operation that has ended or waits for an operator."""
    return {row[0]: row[1] for row in connection.run(_OUTCOMES, ids=join_ids(ids))}


def name_if_pending(connection: DriverConnection, id: str) -> str | None:
    rows = connection.run(_NAME_OF, id=id)
    return rows[0][0] if rows else None


def claim(connection: DriverConnection, claims: Sequence[Claim]) -> list[Claimed]:
    """Take those of the operations that are still queued."""
    return [Claimed(*row) for row in connection.run_batch(_CLAIM, claims)]


def add_entries(
    connection: DriverConnection, entries: Sequence[Entry], *, skips_locked: bool = False
) -> list[bool | None]:
    """Return whether each operation has been asked to cancel, or None if its entry was refused."""
    added = connection.run_batch(_ADD_ENTRIES[skips_locked], entries)
    is_asked = {row[0]: bool(row[1]) for row in added}
    return [is_asked.get(entry.worker) for entry in entries]


def finish(
    connection: DriverConnection, finishes: Sequence[Finish], *, skips_locked: bool = False
) -> list[int | None]:
    """Return how often each operation was woken, or None if the run may not end it."""
    rows = connection.run_batch(_FINISH[skips_locked], finishes)
    # A run that was taken over may share the statement with its successor.
    wakeups = {(id, bytes(outcome)): count for id, outcome, count in rows}
    return [wakeups.get((each.id, each.outcome)) for each in finishes]


def hold_for_operator(connection: DriverConnection, id: str, worker: str, outcome: bytes) -> bool:
    """Mark the operation FAILED, but keep all that an operator needs to resume it."""
    return bool(connection.run(_HOLD_FOR_OPERATOR, id=id, worker=worker, outcome=outcome))


def reset_crash_count(connection: DriverConnection, id: str, worker: str) -> bool:
    """Note that a step or an item has finished. False means that the run has been taken over."""
    return bool(connection.run(_RESET_CRASH_COUNT, id=id, worker=worker))


def cancel(connection: DriverConnection, id: str, outcome: bytes) -> str | None:
    """End an operation that has not begun, and return its name. Otherwise ask it to stop."""
    if rows := connection.run(_CANCEL, id=id, outcome=outcome):
        return str(rows[0][0])
    ask_to_cancel(connection, id)
    return None


def ask_to_cancel(connection: DriverConnection, id: str) -> None:
    connection.run(_ASK_TO_CANCEL, id=id)


def release(
    connection: DriverConnection,
    id: str,
    worker: str,
    seconds: float = 0,
    wakeups: int = 0,
    runs: int | None = None,
    begun: int | None = None,
) -> bool:
    """Make a running operation PENDING again, due after `seconds`, which may be infinite.

    It is due at once if it has been woken since the run read `wakeups`.
    """
    after_ms = int(min(seconds * 1000 + 0.999, NEVER // 2))
    wake_at = NEVER if after_ms == NEVER // 2 else None
    values = {"after_ms": after_ms, "wake_at": wake_at, "wakeups": wakeups}
    return bool(connection.run(_RELEASE, id=id, worker=worker, runs=runs, begun=begun, **values))


def transaction_label(worker: str) -> int:
    """Return the number with which a run labels its transactions, for `end_transaction`."""
    return int.from_bytes(hashlib.blake2b(worker.encode(), digest_size=7).digest())


def end_transaction(connection: DriverConnection, worker: str) -> None:
    """End a run's transaction, and free its row locks."""
    end_labelled(connection, transaction_label(worker))


def entries_from(connection: DriverConnection, id: str, first: int) -> tuple[list[bytes], bool]:
    """Return about 1 MiB of a journal's entries, at least one, and whether more follow."""
    rows = connection.run(_ENTRIES, id=id, first=first)
    page = [row[0] for row in rows if row[0] is not None]
    return page, len(page) < len(rows)


def entry(connection: DriverConnection, id: str, number: int) -> bytes:
    return bytes(connection.run(_ENTRY, id=id, number=number)[0][0])


def add_part(connection: DriverConnection, id: str, number: int, content: bytes) -> None:
    connection.run(_ADD_PART, id=id, number=number, content=content)


def parts(connection: DriverConnection, id: str, first: int, stop: int) -> list[bytes]:
    return [bytes(row[0]) for row in connection.run(_PARTS, id=id, first=first, stop=stop)]


def reap(connection: DriverConnection) -> int:
    expired = [row[0] for row in connection.run(_EXPIRED)]
    for drop in _DROPS if expired else ():
        connection.run(drop, ids=join_ids(expired))
    return len(expired)
