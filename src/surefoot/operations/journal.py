"""An operation's journal: the stored record of what each of its steps and pauses has done.

The journal is a list of numbered entries, each an encrypted row that is never changed. An entry
holds one or more records, and a call's latest record replaces its earlier ones.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from surefoot.core.errors import Failure
from surefoot.core.keyring import Keyring
from surefoot.db.connection import DriverConnection
from surefoot.db.joined import JoinedScope
from surefoot.operations import table
from surefoot.operations.sealing import Seal
from surefoot.operations.stops import Control, TakenOver
from surefoot.operations.store import OperationStore

# The id of the record that holds the failure or cancellation for which steps are being undone.
UNDOING = "undoing"
# An undo's id is its step's id with this added.
UNDO = ":undo"
# A result of more characters than this stays in the database until the function asks for it.
LARGE_RESULT = 4096


class StepState(StrEnum):
    # A try is under way, or was cut off.
    BEGUN = "begun"
    # The call waits for its next try, for a time, for an event or for children.
    WAITING = "waiting"
    DONE = "done"
    FAILED = "failed"
    # The operation's cancellation was raised from this call.
    CANCELLED = "cancelled"


class StepRecord(NamedTuple):
    """The state of one step or pause. It is stored as a list, so add fields only at the end.

    Times are seconds since the epoch.
    """

    # The call's name and count: `pay#1`, or `pay#1:undo`.
    id: str
    state: str
    # When the first try or the pause began, and when the next try may begin or the pause ends.
    since: float
    until: float = 0
    tries: int = 0
    # Whether a try may have acted outside, with no clear answer since.
    is_unclear: bool = False
    has_undo: bool = False
    # The result as JSON text.
    result: str | None = None
    # The fields of the last try's `Failure`.
    failure: dict[str, Any] | None = None
    last_error: str | None = None
    # Whether an operator, rather than the step, gave the result.
    is_accepted: bool = False
    # Only the steps that release 0.2.0 recorded have this digest, which is no longer compared.
    old_digest: str | None = None
    # The digest of the call's data arguments.
    digest: str | None = None
    # The class and attributes of the last try's exception.
    raised: dict[str, Any] | None = None
    # `step`, `sleep`, `event` or `children`.
    kind: str = "step"
    # The number of the event that a wait has taken.
    event: int | None = None
    saved_at: float | None = None

    @property
    def is_final(self) -> bool:
        return self.state not in (StepState.BEGUN, StepState.WAITING)

    @property
    def is_unsettled(self) -> bool:
        """Whether the call may have effects that the operation does not know of yet."""
        return self.is_unclear or (self.kind == "children" and not self.is_final)

    @property
    def must_be_reached(self) -> bool:
        """Whether the function must come to this call again before the operation can fail."""
        return self.is_unsettled or (self.has_undo and self.state == StepState.DONE)

    def tried(self, state: StepState, **changes: Any) -> "StepRecord":
        """Return a copy that counts one more try."""
        return self._replace(state=state, tries=self.tries + 1, **changes)

    def as_failure(self) -> Failure:
        return Failure(**self.failure or {})


def derived_key(keyring: Keyring, operation: str, step: str) -> str:
    return keyring.uuid("step key", operation, step)


def seal_entry(seal: Seal, number: int, records: Iterable[StepRecord]) -> bytes:
    return seal.encrypt_json(f"steps {number}", list(records))


def open_entry(seal: Seal, number: int, content: bytes) -> list[StepRecord]:
    stored = seal.decrypt_json(f"steps {number}", content)
    return [StepRecord(*fields[: len(StepRecord._fields)]) for fields in stored]


async def read_records(
    run: Callable[..., Awaitable[Any]], keyring: Keyring, id: str
) -> AsyncIterator[tuple[int, StepRecord]]:
    """Yield every record with its entry's number, in order, holding one page at a time."""
    seal, number, has_more = Seal(keyring, id), 0, True
    while has_more:
        page, has_more = await run(table.entries_from, id, number)
        while page:
            for record in open_entry(seal, number, page.pop(0)):
                yield number, record
            number += 1


class Journal:
    """The journal of the operation that one run holds.

    The next entry's number goes up only once a commit is known to have succeeded. If a commit
    went through although it raised, the next write therefore hits the same number and is refused,
    so it cannot contradict the stored entry.
    """

    def __init__(
        self, store: OperationStore, claimed: table.Claimed, seal: Seal, control: Control
    ) -> None:
        # Each call's latest record, in the order in which the calls began.
        self.records: dict[str, StepRecord] = {}
        # The crash count: how many runs in a row have finished no step, this one included.
        self.runs = claimed.runs
        self.claimed = claimed
        self.store = store
        self.control = control
        self._seal = seal
        self._length = 0
        # The entry that holds each large result, by its step's id.
        self._large: dict[str, int] = {}
        self._unsaved: list[StepRecord] = []

    async def load(self) -> None:
        async for number, record in read_records(
            self.store.run_with_retries, self.store.keyring, self.claimed.id
        ):
            self._remember(number, record)
            self._length = number + 1

    async def result_of(self, id: str) -> str:
        """Return a call's result as JSON text."""
        if (number := self._large.get(id)) is None:
            return self.records[id].result or "null"
        content = await self.store.run_with_retries(table.entry, self.claimed.id, number)
        records = open_entry(self._seal, number, content)
        return next(record.result or "null" for record in records if record.id == id)

    def save_later(self, record: StepRecord) -> None:
        """Add a record to the next `save`, which comes before the operation has another effect."""
        self.records[record.id] = record._replace(saved_at=self.store.clock.now())
        self._unsaved.append(record)

    async def flush(self) -> None:
        if self._unsaved:
            await self.save()

    async def save(self, *records: StepRecord, scope: JoinedScope | None = None) -> None:
        """Commit the records, together with the writes of the session in `scope`."""
        store, (id, _, worker, *_) = self.store, self.claimed
        now = store.clock.now()
        records = tuple(each._replace(saved_at=now) for each in (*self._unsaved, *records))
        entry = table.Entry(id, worker, self._length, seal_entry(self._seal, self._length, records))
        # A finished step resets the operation's crash count.
        resets_crashes = self.runs > 1 and any(record.state == StepState.DONE for record in records)

        def write(connection: DriverConnection) -> None:
            self._check_entry(*table.add_entries(connection, [entry]))
            if resets_crashes:
                table.reset_crash_count(connection, id, worker)

        if scope is not None:
            await scope.commit_with(write)
        elif resets_crashes or (answer := await store.try_batched(store.entries, entry)) is None:
            await store.run_with_retries(write)
        else:
            self._check_entry(answer)
        if any(record.failure for record in records):
            # An error's details may change in JSON, so keep them as a later run will read them.
            records = tuple(open_entry(self._seal, self._length, entry.content))
        for record in records:
            self._remember(self._length, record)
        self._length += 1
        self._unsaved = []
        self.runs = 1 if resets_crashes else self.runs

    def _remember(self, number: int, record: StepRecord) -> None:
        self._large.pop(record.id, None)
        if len(record.result or "") > LARGE_RESULT:
            self._large[record.id], record = number, record._replace(result=None)
        self.records[record.id] = record

    def _check_entry(self, is_asked_to_cancel: bool | None) -> None:
        """Act on what `table.add_entries` has returned for this run's entry."""
        if is_asked_to_cancel is None:
            raise TakenOver
        if is_asked_to_cancel:
            self.control.ask_to_cancel()
