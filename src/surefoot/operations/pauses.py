"""The calls that pause an operation: for a time, for an event, or for child operations.

All three work alike. The call records that it waits, and ends the run. When the operation is woken,
the next run comes back to the call, which either finds what it waits for or pauses again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from surefoot.core.errors import ApiError, Failure
from surefoot.core.signatures import shape_of
from surefoot.operations import children, defaults, events, signals, values
from surefoot.operations.children import Child, Family
from surefoot.operations.definitions import Definition
from surefoot.operations.failures import PUBLIC_MESSAGE, rebuild
from surefoot.operations.journal import StepRecord, StepState
from surefoot.operations.replay import Replay
from surefoot.operations.sealing import Starter, failure_in, new_id, outcome_of
from surefoot.operations.steps import CallFailed
from surefoot.operations.stops import NeedsOperator, Paused

T = TypeVar("T")

MOST_CHILDREN = 10_000
_ROWS_IN_STATEMENT = 100


async def sleep(replay: Replay, id: str, seconds: float) -> None:
    record = await _record_of(replay, id, "sleep", seconds)
    if not record.is_final:
        await _pause_until_due(replay, record)
        replay.journal.save_later(record._replace(state=StepState.DONE))


async def wait_for_event(
    replay: Replay, id: str, name: str, adapter: TypeAdapter[Any], seconds: float
) -> Any:
    """Return the next event's payload. A stored event is taken even if the timeout has passed."""
    journal, store = replay.journal, replay.journal.store
    record = await _record_of(replay, id, "event", seconds)
    if not record.is_final:
        waits = (each for each in journal.records.values() if _name(each.id) == _name(id))
        taken = max((each.event or 0 for each in waits), default=0)
        event = await store.run_with_retries(
            events.next_after, store.keyring, journal.claimed.id, name, taken
        )
        if event is None:
            await _pause_until_due(replay, record)
            record = record._replace(state=StepState.FAILED, last_error="No event came in time.")
            await journal.save(record)
        else:
            record = record._replace(state=StepState.DONE, result=event.payload, event=event.number)
            if isinstance(value := _read_event(adapter, event.payload), _InvalidEvent):
                record = record._replace(last_error=value.describe())
            # This needs no commit of its own, as a run after a crash would take the same event.
            journal.save_later(record)
    if record.state == StepState.FAILED:
        raise CallFailed(TimeoutError(f"No event named {name} came in time."))
    value = _read_event(adapter, await journal.result_of(id))
    # A deploy may have changed the event's type. The wait must still return or raise as it did
    # when it took the event, or the function would take another branch than before.
    if isinstance(value, _InvalidEvent) != bool(record.last_error):
        replay.pause_if_deploying()
        raise NeedsOperator(id, "took an event that this code reads differently")
    if isinstance(value, _InvalidEvent):
        vars(value.error)[PUBLIC_MESSAGE] = "The operation was sent an event of the wrong type."
        raise CallFailed(value.error)
    return value


class _InvalidEvent(NamedTuple):
    error: ValidationError

    def describe(self) -> str:
        fault = self.error.errors()[0]
        place = f" at {'.'.join(map(str, fault['loc']))}" if fault["loc"] else ""
        return f"The event does not fit its type{place}: {fault['msg']}."[:500]


def _read_event(adapter: TypeAdapter[Any], payload: str) -> Any:
    try:
        return adapter.validator.validate_json(payload, by_alias=True, by_name=True)
    except ValidationError as error:
        return _InvalidEvent(error)


class Children:
    """One `call` or `map`. Inputs that cannot be stored raise here, before any child starts."""

    def __init__(
        self, replay: Replay, definition: Definition, inputs: Sequence[Any], starter: Starter
    ) -> None:
        if definition.is_batch:
            raise TypeError(f"{definition.name} is a batch, which cannot be a child.")
        if len(inputs) > MOST_CHILDREN:
            raise ValueError(
                f"One map takes at most {MOST_CHILDREN:,} inputs. Map over them in parts."
            )
        self._replay = replay
        self._store = store = replay.journal.store
        self._definition = definition
        self._starter = starter
        self._returns = shape_of(definition.function).returns
        self._inputs = [definition.encode_input(each, store.errors)[0] for each in inputs]
        self._digest, objects = values.digest_arguments([definition.name, *inputs])
        for each in inputs:
            defaults.refuse_generated(each, f"An input of {definition.name}")
        if objects:
            kind = type(objects[min(objects)]).__name__
            raise TypeError(
                f"A child's input must be data, such as a list or a model, and a {kind} is not. "
                "Otherwise its calls cannot be told apart."
            )

    async def results(self, id: str, return_exceptions: bool) -> list[Any]:
        """Return the children's results in order, once all have ended."""
        replay, journal = self._replay, self._replay.journal
        if (record := replay.reach(id, self._digest)) is None:
            now = self._store.clock.now()
            record = StepRecord(id, StepState.WAITING, now, kind="children", digest=self._digest)
            await replay.stop_if_cancelled(record)
            journal.control.pause_if_draining()
            await journal.save(record)
        if not record.is_final:
            await self._wait(record)
        outcomes = from_json(await journal.result_of(id))
        codes = {outcome["failure"]["code"] for outcome in outcomes if "failure" in outcome}
        if "IDEMPOTENT_OUTCOME_UNKNOWN" in codes and not (return_exceptions or record.is_accepted):
            # That child may have acted, so only a person can say that the parent should undo.
            raise NeedsOperator(id, "has a child that was closed with its outcome unknown")
        results = [self._read(id, outcome) for outcome in outcomes]
        for failed, error in results:
            if failed and not return_exceptions:
                raise CallFailed(error)
        return [result for _, result in results]

    async def _wait(self, record: StepRecord) -> None:
        """Start or cancel the children, and pause. Once all have ended, record their outcomes."""
        replay, store = self._replay, self._store
        family = Family(replay.journal.claimed.id, record.id)
        started, unfinished = await store.run_with_retries(children.count, family)
        is_cancelled = replay.must_stop and not replay.unreached_steps()
        if is_cancelled and unfinished and self._definition.is_cancellable:
            await self._cancel(family)
        elif not is_cancelled and started < len(self._inputs):
            await self._start(family, started)
            raise Paused(math.inf)
        if unfinished:
            raise Paused(math.inf)
        if is_cancelled:
            await replay.stop_if_cancelled(record)
        outcomes: list[dict[str, Any]] = []
        while len(outcomes) < started:
            for child, sealed in await store.run_with_retries(
                children.outcomes, family, len(outcomes)
            ):
                outcome = store.seal(child).decrypt_json("outcome", sealed)
                if "error" in outcome:
                    outcomes.append(
                        {"failure": failure_in(outcome), "raised": outcome.get("raised")}
                    )
                else:
                    outcomes.append({"value": outcome["value"]})
        done = record._replace(state=StepState.DONE, result=to_json(outcomes).decode())
        await replay.journal.save(done)

    async def _start(self, family: Family, first: int) -> None:
        store, definition = self._store, self._definition
        # If a request waits for the parent, an only child skips the queue just as the parent does.
        options = definition.name, definition.is_cancellable, len(self._inputs) == 1
        for positions in _in_chunks(range(first, len(self._inputs))):
            rows = []
            for position in positions:
                seal = store.seal(id := new_id())
                rows.append(
                    Child(id, position, seal.encrypt_input(self._starter, self._inputs[position]))
                )
            await store.run_with_retries(children.start, family, rows, *options)
            store.hooks.nudge_runners()

    async def _cancel(self, family: Family) -> None:
        store = self._store
        outcome = outcome_of(store.errors.resolve(ApiError("OPERATION_CANCELLED")))
        for ids in _in_chunks(await store.run_with_retries(children.not_asked_to_cancel, family)):
            sealed = [(id, store.seal(id).encrypt_json("outcome", outcome)) for id in ids]
            begun = await store.run_with_retries(children.cancel, sealed)
            for _ in range(len(ids) - len(begun)):
                labels = {"operation": self._definition.name, "status": "CANCELLED"}
                store.telemetry.count("operations.finished", **labels)
            for id in begun:
                await store.run_on_signals(signals.send, id, signals.Signal.CANCEL)
            await store.run_with_retries(children.ask_to_cancel, begun)
        store.hooks.nudge_runners()

    def _read(self, id: str, outcome: dict[str, Any]) -> tuple[bool, Any]:
        """Return whether a child has failed, and its error or its result."""
        if "failure" in outcome:
            return True, rebuild(Failure(**outcome["failure"]), outcome["raised"])
        try:
            return False, values.decode(self._returns, outcome["value"])
        except ValidationError:
            self._replay.pause_if_deploying()
            raise NeedsOperator(id, "has a stored result that is not of its type") from None


async def _record_of(replay: Replay, id: str, kind: str, seconds: float) -> StepRecord:
    """Return the pause's record, which is not saved yet if it is new."""
    now = replay.journal.store.clock.now()
    record = replay.reach(id) or StepRecord(id, StepState.WAITING, now, now + seconds, kind=kind)
    if not record.is_final:
        await replay.stop_if_cancelled(record)
    return record


async def _pause_until_due(replay: Replay, record: StepRecord) -> None:
    journal = replay.journal
    # If the operation must stop and yet gets here, a deploy has put this pause before steps that
    # need undoing. Skip the pause, so that the function reaches those steps.
    if record.until > journal.store.clock.now() and not replay.must_stop:
        if record.id not in journal.records:
            await journal.save(record)
        raise Paused(max(record.until - journal.store.clock.now(), 0))


def _name(id: str) -> str:
    return id.rpartition("#")[0]


def _in_chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    for first in range(0, len(items), _ROWS_IN_STATEMENT):
        yield items[first : first + _ROWS_IN_STATEMENT]
