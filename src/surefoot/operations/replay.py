"""Matching one run's calls to the journal's records, and choosing where a cancellation is raised.

Every run calls the function from the top. Its calls must match the records of the earlier runs,
and a cancellation must be raised from the same call in every run.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from surefoot.core.logs import logger
from surefoot.operations.journal import UNDO, UNDOING, Journal, StepRecord, StepState
from surefoot.operations.step_calls import SharedNames, Step
from surefoot.operations.stops import Cancelled, NeedsOperator, Paused, is_in_step

# The seconds for which an operation waits for a worker whose code has all of its steps.
_LONGEST_DEPLOY = 900
# When `check_cancelled` raises, that is recorded under the previous call's id plus this suffix.
_CHECK = ":check"


def is_check(id: str) -> bool:
    return id.endswith(_CHECK)


class Replay:
    """How far one run has come through the calls that earlier runs have recorded."""

    def __init__(self, journal: Journal, function: Callable[..., Any], subject: str) -> None:
        self.journal = journal
        # The ids of the calls that the function has made, and that have no answer yet.
        self.pending: set[str] = set()
        self._records = records = journal.records
        self._control = journal.control
        self._subject = subject
        # The ids of the recorded calls that the function has not made yet in this run.
        self._unreached = {id for id in records if "#" in id and not id.endswith(UNDO)}
        self._counts: dict[str, int] = {}
        self._shared_names = SharedNames(function)
        self._last_id = ""
        # A `def` function takes its ids in its own thread.
        self._lock = threading.Lock()
        self._was_cancelled = any(each.state == StepState.CANCELLED for each in records.values())
        self._has_raised_cancellation = False

    @property
    def is_cancelled(self) -> bool:
        """Whether this run or an earlier one has raised the cancellation in the function."""
        return self._was_cancelled or self._has_raised_cancellation

    @property
    def must_stop(self) -> bool:
        """Whether the operation is cancelled or being undone, so that no new call may begin."""
        is_asked = self._control.is_cancel_asked or self._was_cancelled
        return UNDOING in self._records or (is_asked and not self._has_raised_cancellation)

    def unreached_steps(self) -> list[StepRecord]:
        """Return the steps that may need an undo or an answer, and that this run has not called."""
        unreached = (self._records[id] for id in sorted(self._unreached))
        return [record for record in unreached if record.must_be_reached]

    def next_id(self, name: str, step: Step | None = None) -> str:
        """Return the id of the function's next call of this name, such as `pay#2`."""
        if is_in_step.get():
            raise TypeError("A step cannot run another step, or pause.")
        self._control.begin_acting()
        with self._lock:
            self._repeat_cancelled_check()
            count = self._counts.get(name, 0) + 1
            id = f"{name}#{count}"
            if step is not None and (reason := self._shared_names.admit(step)):
                self._refuse_shared_name(id, reason)
            self._counts[name], self._last_id = count, id
        return id

    def reach(self, id: str, digest: str | None = None) -> StepRecord | None:
        """Note that the function has made this call, and return its record if it has one."""
        self._unreached.discard(id)
        if (record := self._records.get(id)) is None:
            return None
        if record.state == StepState.CANCELLED:
            self._has_raised_cancellation = True
            raise Cancelled
        if record.digest not in (None, digest) and (record.is_final or record.is_unsettled):
            raise NeedsOperator(
                id,
                "has other arguments than in an earlier run, so its stored result may belong to "
                "another call. Either the calls have changed their order, or the code between "
                "steps reads something that changes, such as the time",
            )
        return record

    async def stop_if_cancelled(self, record: StepRecord) -> None:
        """Raise `Cancelled` if the function must stop. The call must have had no effect yet."""
        # If a deploy has put a new step before finished ones, the new step must run. Otherwise the
        # function would never reach the finished steps, and their undos would be unknown.
        if not self.must_stop or self.unreached_steps():
            return
        if UNDOING not in self._records:
            # Calls that were gathered with this one are cancelled with it.
            queued = self._cancellable(self.pending - {record.id}, record.since)
            marks = (each._replace(state=StepState.CANCELLED) for each in (record, *queued))
            await self.journal.save(*marks)
            self._has_raised_cancellation = True
        raise Cancelled

    def check_cancelled(self) -> None:
        """Raise `Cancelled` between two calls, on behalf of `context.check_cancelled`."""
        if not self._last_id or self.pending or is_in_step.get():
            return
        with self._lock:
            self._repeat_cancelled_check()
            if self.must_stop and not self._unreached and not self._has_raised_cancellation:
                id, now = self._last_id + _CHECK, self.journal.store.clock.now()
                if UNDOING not in self._records:
                    self.journal.save_later(StepRecord(id, StepState.CANCELLED, now))
                    self._has_raised_cancellation = True
                raise Cancelled

    def pause_if_deploying(self) -> None:
        """Pause an operation whose journal does not fit this worker's code.

        During a deploy, another worker may have the code that fits. Once the journal has stood
        still for longer than a deploy takes, this returns, and the caller asks for an operator.
        """
        now = self.journal.store.clock.now()
        times = (each.saved_at or max(each.since, each.until) for each in self._records.values())
        # A deploy may have begun during the operation's last pause.
        woken = (each.until for each in self._records.values() if each.until <= now)
        if now - max(*times, *woken, 0) < _LONGEST_DEPLOY:
            logger.warning("%s waits for a worker that has its other steps.", self._subject)
            raise Paused(2)

    def refuse_to_end_early(self, missed: list[StepRecord]) -> None:
        """Stop a run whose function has ended before reaching steps that it must reach."""
        self.pause_if_deploying()
        records = reversed(self._records.values())
        failed = (record.id for record in records if record.state == StepState.FAILED)
        raise NeedsOperator(
            next((id for id in failed if id != UNDOING), missed[0].id),
            f"ended the function before it came to {', '.join(each.id for each in missed)}",
        )

    def _refuse_shared_name(self, id: str, reason: str) -> None:
        """Refuse a call that `SharedNames` forbids, unless release 0.2.0 has recorded it."""
        record, records = self._records.get(id), self._records.values()
        if record is not None and record.old_digest:
            return
        if record is None and not any(each.old_digest for each in records):
            raise TypeError(f"{reason}.")
        # An earlier run had code in which this call was allowed. Failing now would leave its work
        # half done, so the operation is kept until the code has been corrected.
        raise self._control.stop(NeedsOperator(None, f"must not go on to step {id}. {reason}"))

    def _repeat_cancelled_check(self) -> None:
        """Raise `Cancelled` if `check_cancelled` raised it at this point in an earlier run."""
        if not self._has_raised_cancellation and (id := self._last_id + _CHECK) in self._records:
            self._unreached.discard(id)
            self._has_raised_cancellation = True
            raise Cancelled

    def _cancellable(self, ids: Iterable[str], now: float) -> list[StepRecord]:
        records = (self._records.get(id) or StepRecord(id, StepState.WAITING, now) for id in ids)
        return [record for record in records if not (record.is_final or record.is_unsettled)]
