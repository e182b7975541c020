"""What an operation's steps have done, as it is stored."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy.exc import DBAPIError

from surefoot.core.errors import Failure, Outage
from surefoot.core.keyring import Keyring
from surefoot.db.connection import DriverConnection
from surefoot.db.joined import JoinedScope
from surefoot.operations import table
from surefoot.operations.sealing import Seal
from surefoot.operations.stops import Control, TakenOver
from surefoot.operations.store import OperationStore

# The record of the failure or cancellation for which the steps are being undone.
UNDOING = "undoing"
# What the id of an undo adds to that of its step.
UNDO = ":undo"


class StepState(StrEnum):
    # A try is under way, or was cut off.
    BEGUN = "begun"
    # It waits for its next try, or sleeps.
    WAITING = "waiting"
    DONE = "done"
    FAILED = "failed"


class StepRecord(NamedTuple):
    """Times are seconds since the epoch. It is stored as a list, so add fields only at the end."""

    # The step's name and count: `pay#1`, or `pay#1:undo`.
    id: str
    state: str
    # When its first try began, and when the next may.
    since: float
    until: float = 0
    tries: int = 0
    # Whether a try may have acted outside, with no clear answer since.
    is_unclear: bool = False
    has_undo: bool = False
    # As JSON text.
    result: str | None = None
    # The fields of a `Failure`.
    failure: dict[str, Any] | None = None
    last_error: str | None = None
    # Whether an operator, rather than the step, gave the result.
    is_accepted: bool = False
    # The digests of the call by which it may have acted, with a space between.
    call: str | None = None

    @property
    def is_final(self) -> bool:
        return self.state in (StepState.DONE, StepState.FAILED)

    @property
    def binds(self) -> bool:
        """Whether the operation cannot fail without coming back to this step."""
        is_undoable = self.has_undo and self.state == StepState.DONE
        return (is_undoable or self.is_unclear) and not self.id.endswith(UNDO)

    def tried(self, state: StepState, **changes: Any) -> "StepRecord":
        return self._replace(state=state, tries=self.tries + 1, **changes)

    def as_failure(self) -> Failure:
        return Failure(**self.failure or {})


def derived_key(keyring: Keyring, operation: str, step: str) -> str:
    return keyring.uuid("step key", operation, step)


def seal_entry(seal: Seal, number: int, records: Iterable[StepRecord]) -> bytes:
    return seal.close_json(f"steps {number}", list(records))


def open_entries(seal: Seal, entries: Iterable[bytes]) -> dict[str, StepRecord]:
    """Each step's latest record, in the order in which the steps began."""
    return {
        fields[0]: StepRecord(*fields[: len(StepRecord._fields)])
        for number, entry in enumerate(entries)
        for fields in seal.open_json(f"steps {number}", entry)
    }


class Journal:
    """One run's view of it.

    An entry's number is taken again until a commit is known to have succeeded. So after a commit
    that failed only in appearance, the next write fails too, rather than contradict it.
    """

    def __init__(
        self, store: OperationStore, claimed: table.Claimed, seal: Seal, control: Control
    ) -> None:
        self.records: dict[str, StepRecord] = {}
        # The operation's runs in a row that have got no further, this one included.
        self.runs = claimed.runs
        self.id = claimed.id
        self.store = store
        self.control = control
        self._worker = claimed.worker
        self._seal = seal
        self._length = 0

    async def load(self) -> None:
        entries = await self.store.run(table.entries, self.id)
        self.records = open_entries(self._seal, entries)
        self._length = len(entries)

    async def save(self, *records: StepRecord, scope: JoinedScope | None = None) -> None:
        """Commit the records, together with the writes of the session in `scope`."""
        content = seal_entry(self._seal, self._length, records)
        entry = table.Entry(self.id, self._worker, self._length, content)
        advances = self.runs > 1 and any(record.state == StepState.DONE for record in records)

        def write(connection: DriverConnection) -> None:
            self._heed(*table.add_entries(connection, [entry]))
            if advances:
                table.advance(connection, self.id, self._worker)

        if scope is not None:
            await scope.commit_with(write)
        elif advances or not await self._save_with_others(entry):
            await self._save_alone(write)
        self._length += 1
        self.records |= {record.id: record for record in records}
        self.runs = 1 if advances else self.runs

    async def end_transactions(self) -> None:
        """Have the database end those that this run has left open, and free their locks."""
        await self.store.run(table.evict, self._worker)

    async def _save_with_others(self, entry: table.Entry) -> bool:
        """A shared trip decides no failure, as that may be another operation's."""
        with suppress(DBAPIError, Outage, OSError):
            if (is_asked_to_cancel := await self.store.entries.submit(entry)) is not None:
                self._heed(is_asked_to_cancel)
                return True
        return False

    async def _save_alone(self, write: Callable[[DriverConnection], None]) -> None:
        """A pooled connection that has died must not cost the answer of a step."""
        with suppress(DBAPIError, Outage, OSError):
            return await self.store.run_patiently(write)
        await asyncio.sleep(0.1)
        return await self.store.run_patiently(write)

    def _heed(self, is_asked_to_cancel: bool | None) -> None:
        if is_asked_to_cancel is None:
            raise TakenOver
        if is_asked_to_cancel:
            self.control.ask_to_cancel()
