"""Watching one event loop's runs: storing their progress, and passing on requests to stop."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from surefoot.core.logs import logger
from surefoot.operations import signals
from surefoot.operations.job import Job
from surefoot.operations.signals import Signal
from surefoot.operations.stops import Cancelled, Closed, Stopped
from surefoot.operations.store import OperationStore

WATCH_INTERVAL = 0.2
_HUNG_AFTER = 300
# How long a cancelled function has to stop by itself, before its run ends without it.
_LONGEST_STOP = 1.0

_HUNG = (
    "Step %s of operation %s [%s] has run for 5 minutes. If it hangs, end it with "
    "`surefoot operations close %s`, and give the step a timeout=."
)


@dataclass
class Running:
    """A run that is under way, with what the runner knows about it."""

    job: Job
    task: asyncio.Task[None]
    # Whether it takes one of the worker's slots. An operation that a request waits for does not.
    has_slot: bool
    # The progress that was last stored.
    reported: tuple[int, int | None] | None = None
    interrupted_at: float | None = None
    # The try that has been logged as hung.
    hung: tuple[str, float] | None = None

    def abandon(self, reason: Stopped) -> None:
        """End the run without waiting for its function."""
        self.job.control.reason = reason
        if self.job.steps is not None:
            self.job.steps.interrupt()
        # A second cancellation would cut short the clean-up that the first began.
        if not self.task.cancelling():
            self.task.cancel()


async def watch(store: OperationStore, runs: list[Running]) -> None:
    """Look at each run once, with one statement for all their signals."""
    sent = await store.run_on_signals(signals.read, [run.job.claimed.id for run in runs])
    now = asyncio.get_running_loop().time()
    for run, signal in zip(runs, sent, strict=True):
        job = run.job
        if job.outcome is not None:
            continue
        if signal is Signal.CLOSE:
            run.abandon(Closed())
        elif run.interrupted_at is not None:
            if now - run.interrupted_at > _LONGEST_STOP:
                run.abandon(Cancelled())
        elif signal is Signal.CANCEL and job.control.ask_to_cancel():
            job.interrupt(Cancelled())
            run.interrupted_at = now
        if (progress := job.output.progress) and progress != run.reported:
            await store.run_on_signals(signals.report, job.claimed.id, *progress)
            run.reported = progress


def find_hung(runs: Iterable[Running], now: float) -> Counter[str]:
    """Count the hung steps by their operation's name, and log each of them once."""
    hung: Counter[str] = Counter()
    for run in runs:
        job = run.job
        if (current_try := job.steps and job.steps.current_try) and now - current_try[
            1
        ] > _HUNG_AFTER:
            hung[job.definition.name] += 1
            if run.hung != current_try:
                run.hung, id = current_try, job.claimed.id
                logger.warning(_HUNG, current_try[0], job.definition.name, id, id)
    return hung
