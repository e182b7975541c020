"""The records of keyed requests whose app can still commit, or fail, after the handler.

Recording a success at once would promise a write that a middleware or a `yield` dependency has yet
to commit. Freeing the key at once would let a write repeat that one of them goes on to commit.
"""

from contextlib import suppress
from dataclasses import dataclass
from traceback import walk_tb

from surefoot.core.endings import Ending
from surefoot.idempotency.attempt import Attempt, Phase
from surefoot.idempotency.result import Result


@dataclass
class Pending:
    attempt: Attempt
    ending: Ending
    result: Result
    # Whether to wait for the end of the request, rather than for the start of its response.
    waits_for_end: bool
    is_recorded: bool


class PendingRecords:
    """The outermost middleware tells it what the client is sent, and how the request ends."""

    def __init__(self) -> None:
        self.records: list[Pending] = []
        # Whether the response has started, or the request has ended.
        self.is_too_late = False

    async def defer(
        self, attempt: Attempt, ending: Ending, result: Result, exits_late: bool
    ) -> bool:
        """Take over an attempt whose work the app may have yet to commit."""
        if not (exits_late and ending is Ending.SUCCESS and await attempt.has_written()):
            if not attempt.request.is_leased or ending is Ending.FAULT or attempt.saw_commit:
                return False
            await attempt.end_work(ending, is_stream=result.body is None)
        pending = Pending(attempt, ending, result, waits_for_end=exits_late, is_recorded=False)
        if self.is_too_late:
            # A middleware has given up on the handler, and will commit nothing of it.
            await _record(pending, Ending.FAULT)
        else:
            self.records.append(pending)
        return True

    def follow(self, attempt: Attempt, ending: Ending, result: Result) -> None:
        """Withdraw the success of a finished attempt, if the app fails after all."""
        self.records.append(Pending(attempt, ending, result, waits_for_end=False, is_recorded=True))

    async def response_starts(self, status: int) -> None:
        for pending in self.records:
            if status >= 400 and status != pending.result.status:
                await _fail(pending)
            elif not pending.waits_for_end:
                await _record(pending, pending.ending)

    async def request_ends(self, error: Exception | None) -> None:
        for pending in self.records:
            # A background task says nothing of work whose commit was seen.
            if error is None or (pending.attempt.saw_commit and _is_from_background(error)):
                await _record(pending, pending.ending)
            else:
                await _fail(pending)


async def _record(pending: Pending, ending: Ending) -> None:
    if not pending.is_recorded:
        pending.is_recorded = True
        # The answer is on its way, so it is too late to send another attempt's.
        with suppress(Exception):
            await pending.attempt.finish(ending, pending.result)
        pending.attempt.let_sessions_go()
        pending.attempt.close()


async def _fail(pending: Pending) -> None:
    if not pending.is_recorded:
        await _record(pending, Ending.FAULT)
    elif pending.ending is Ending.SUCCESS and pending.attempt.phase is Phase.ANSWERED:
        pending.ending = Ending.FAULT
        with suppress(Exception):
            await pending.attempt.withdraw()


def _is_from_background(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    return "starlette.background" in modules
