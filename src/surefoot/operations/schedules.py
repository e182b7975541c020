"""Schedules: the times of a cron line, and starting one operation for each of those times.

The operation's id is made from the schedule's name and the time, so the table's primary key lets
only one worker start it. All of a schedule's operations share a unique key, so none starts while
another is unfinished.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic_core import to_json
from ulid import ULID

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations.cron import Cron
from surefoot.operations.definitions import Definition
from surefoot.operations.sealing import Seal, Starter
from surefoot.operations.store import OperationStore
from surefoot.operations.table import MARK, NEVER

# No caller has this principal, so no HTTP request can see a scheduled operation.
_PRINCIPAL = "schedule"

# A changed line or zone is a new schedule, which has missed no time.
_REGISTER = Sql("""
    INSERT INTO {own}schedules AS stored VALUES (:name, :line, :zone, :since)
    ON CONFLICT (name) DO UPDATE SET line = excluded.line, zone = excluded.zone, fired_until = CASE
        WHEN stored.line = excluded.line AND stored.zone = excluded.zone
            OR stored.fired_until > excluded.fired_until
        THEN stored.fired_until ELSE excluded.fired_until END
    RETURNING fired_until
""")
# The time is checked against the database's clock too, because a worker's clock may be ahead.
_START = Sql(f"""
    INSERT INTO {{own}}operations (
        id, name, tenant, principal, input, cancellable, unique_key, status, due_at, created_at,
        expires_at
    ) SELECT
        :id, {MARK} || name, '', '{_PRINCIPAL}', :input, :cancellable, :unique_key, 'PENDING',
        {{now}}, {{now}}, {NEVER}
    FROM {{own}}schedules WHERE name = :name AND fired_until < :due AND :due <= {{now}}
    ON CONFLICT DO NOTHING
""")
_NOTE_FIRED = Sql("""
    UPDATE {own}schedules SET fired_until = CASE
        WHEN fired_until < :due AND EXISTS (SELECT 1 FROM {own}operations WHERE id = :id) THEN :due
        ELSE fired_until END
    WHERE name = :name RETURNING fired_until
""")
_ALL = Sql("SELECT name, line, zone, fired_until FROM {own}schedules ORDER BY name")


class Schedule(NamedTuple):
    name: str
    line: str
    timezone: str
    # A time in the past means that the run waits for a worker, or for the last run to end.
    next_time: datetime


class Scheduler:
    """One runner's schedules. It sends no statement until one of them is due."""

    def __init__(self, store: OperationStore, known: Mapping[str, Definition]) -> None:
        self._store = store
        self._known = known
        # Each schedule's next time, in seconds since the epoch, by its name.
        self._next: dict[str, float] = {}
        # A schedule that is new to the table begins with its first time after this one.
        self._since = store.clock.now()

    def seconds_to_next(self) -> float:
        """Return the seconds until a schedule is next due, leaving out any that is overdue."""
        now = self._store.clock.now()
        return min((each - now for each in self._next.values() if each > now), default=NEVER)

    async def fire_due(self) -> bool:
        """Start the runs that are due, and return whether any schedule has moved on."""
        store, has_fired, began = self._store, False, self._store.clock.now()
        for definition in list(self._known.values()):
            name, cron = definition.name, definition.cron
            if cron is None:
                continue
            if name not in self._next:
                self._next[name] = cron.after(await store.run(_register, name, cron, self._since))
            if (first := self._next[name]) <= (now := store.clock.now()):
                due = cron.latest(first, now)
                self._next[name] = cron.after(await store.run(self._fire, definition, due))
                has_fired |= self._next[name] > first
        self._since = began
        return has_fired

    def _fire(self, connection: DriverConnection, definition: Definition, due: float) -> float:
        """Start the run for this time if it may start. Return the last time that has fired."""
        keyring, name, due_ms = self._store.keyring, definition.name, round(due * 1000)
        id = str(
            ULID.from_bytes(due_ms.to_bytes(6) + keyring.digest("run", name, str(due_ms))[:10])
        )
        encoded = to_json(datetime.fromtimestamp(due, UTC) if definition.takes_input else None)
        connection.run(
            _START,
            id=id,
            name=name,
            due=due_ms,
            input=Seal(keyring, id).encrypt_input(Starter(None), encoded),
            cancellable=int(definition.is_cancellable),
            unique_key=keyring.pseudonym("schedule", name),
        )
        return float(connection.run(_NOTE_FIRED, id=id, name=name, due=due_ms)[0][0] / 1000)


def read_all(connection: DriverConnection) -> list[Schedule]:
    schedules = []
    for name, line, zone, fired_until in connection.run(_ALL):
        cron = Cron(name, line, zone)
        next_time = datetime.fromtimestamp(cron.after(fired_until / 1000), cron.zone)
        schedules.append(Schedule(name, line, zone, next_time))
    return schedules


def _register(connection: DriverConnection, name: str, cron: Cron, since: float) -> float:
    values = {"line": cron.line, "zone": str(cron.zone), "since": int(since * 1000)}
    return float(connection.run(_REGISTER, name=name, **values)[0][0] / 1000)
