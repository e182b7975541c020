"""Finishing a keyed request whose app can still commit, or fail, after the handler returns.

Storing a success at once would promise a write that a middleware or a `yield` dependency has yet
to commit. Freeing the key at once would let a retry repeat a write that one of them goes on to
commit. So the exchange hands its attempt over, and the outermost middleware finishes it.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.endings import Ending
from surefoot.core.errors import ApiError, Outage, Registry, general_code
from surefoot.db.commits import HookHolder
from surefoot.db.factory import has_unflushed_changes, sync_side
from surefoot.db.faults import explain
from surefoot.db.scope import SessionScope
from surefoot.idempotency.attempt import Attempt
from surefoot.idempotency.decision import frees_key
from surefoot.idempotency.result import Result


class PendingAttempt(HookHolder):
    """A request's attempt at its idempotency key, as the outermost middleware sees it.

    Every request has one. It stays empty unless the exchange calls `take_over`.
    """

    # The attempt, once the exchange has handed it over.
    attempt: Attempt | None = None
    # Whether the response has started or the request has ended, so that `take_over` comes too late.
    is_too_late = False
    # Whether a `yield` dependency is still open that might hold a session without yielding it.
    has_hidden_work = False
    # The sessions that the route's `yield` dependencies have yielded.
    sessions: tuple[Session, ...] = ()
    # Whether the request's exception came from a stream or a background task.
    has_failed_in_background = False
    # An exception from the app's middleware. Starlette sends its response before it re-raises it.
    middleware_error: Exception | None = None
    # The status sent after waiting for an operation. It may be an error, but it is no failure of
    # the request, whose stored answer stays the 202.
    waited_status: int | None = None
    _is_finished = False

    def note_dependencies(self, given: Iterable[Any], are_all: bool) -> None:
        """Note what the `yield` dependencies gave. `are_all` is false if `given` lacks some."""
        values = list(given)
        self.sessions = tuple(sync_side(v) for v in values if isinstance(v, Session | AsyncSession))
        self.has_hidden_work = not are_all or len(self.sessions) < len(values)

    def has_open_work(self, attempt: Attempt, besides: SessionScope | None = None) -> bool:
        """Whether the app may have uncommitted writes, apart from those in the scope `besides`."""
        own = besides and besides.sync_session
        for session in self.sessions:
            # Surefoot sees the commits of another engine but not its writes, so any open
            # transaction there may hold some.
            is_elsewhere = session.bind is None or not attempt.is_ours(session.bind.dialect)
            may_hide = is_elsewhere and session.in_transaction() and not attempt.has_committed
            if session is not own and (may_hide or has_unflushed_changes(session)):
                return True
        open_ones = (each for each in [*attempt.transactions] if each.may_have_written)
        return any(besides is None or each.owner is not besides for each in open_ones)

    def must_wait(self, attempt: Attempt) -> bool:
        """Whether the app may still commit, so that the key's answer cannot be stored yet."""
        return self.has_open_work(attempt) or (self.has_hidden_work and not attempt.has_committed)

    def take_over(
        self,
        attempt: Attempt,
        ending: Ending,
        result: Result,
        errors: Registry,
        *,
        is_finished: bool,
    ) -> None:
        """Take on the job of finishing the attempt, with this ending and result.

        With `is_finished`, the exchange stores the answer itself, and all that is left to do here
        is to replace it should the app fail afterwards.
        """
        self.attempt, self._is_finished = attempt, is_finished
        self._ending, self._result, self._errors = ending, result, errors

    def will_store(self, error: Exception) -> bool:
        """Whether this error from a middleware will be stored, so that a retry gets it too."""
        if self.attempt is None:
            return False
        ending = late_ending(error) if self._ending is Ending.SUCCESS else self._ending
        return not frees_key(ending, self.attempt.request.rerun, self.attempt.has_committed)

    async def response_starts(self, status: int) -> None:
        """Store the answer before its first byte is sent, unless the app may still commit."""
        if (attempt := self.attempt) is None:
            return
        if status >= 400 and status != self.waited_status and self._ending is Ending.SUCCESS:
            await self._fail(attempt, self.middleware_error or ApiError(general_code(status)))
        # A middleware may still commit after the response, so a key is freed only at the end.
        is_freed = frees_key(self._ending, attempt.request.rerun, attempt.has_committed)
        if not (self._is_finished or is_freed or self.must_wait(attempt)):
            await self._finish(attempt)

    async def request_ends(self, error: Exception | None) -> None:
        """Finish the attempt, now that the app has returned or has raised `error`."""
        if (attempt := self.attempt) is None:
            return
        if error is not None and self._ending is Ending.SUCCESS:
            # Once a success is stored, an error replaces it only if the error may have come from
            # the request's first commit, in which case the rows were never written.
            may_be_commit = not (attempt.has_committed or self.has_failed_in_background)
            if not self._is_finished or may_be_commit:
                await self._fail(attempt, error)
        if not self._is_finished:
            await self._finish(attempt)

    async def abandoned_request_ends(self, error: Exception | None) -> None:
        """Finish an attempt whose middleware has answered without waiting for the handler.

        If nothing is committed by now, the middleware never will commit it, so a success is a
        failure.
        """
        if error is None and self.attempt is not None and not self.attempt.has_committed:
            error = ApiError("INTERNAL_ERROR")
        await self.request_ends(error)

    async def _fail(self, attempt: Attempt, error: Exception) -> None:
        """Record that the app has turned the handler's success into a failure."""
        failure = self._errors.resolve(explain(error) or ApiError("INTERNAL_ERROR")).final()
        self._ending, self._result = late_ending(error), Result(failure.status, failure=failure)
        if self._is_finished and attempt.is_answered:
            # The stored success may promise rows that will now never be committed, so replace it.
            with suppress(Exception):
                await attempt.replace_answer(self._result)

    async def _finish(self, attempt: Attempt) -> None:
        self._is_finished = True
        # The response is already being sent, so neither an error nor the answer of another attempt
        # that has taken the key can be sent in its place.
        with suppress(Exception):
            await attempt.finish(self._ending, self._result)
        attempt.close()


def late_ending(error: BaseException) -> Ending:
    """Return the ending for an error that came after the handler had succeeded.

    It is never a refusal, whatever its status, because the handler may already have had effects.
    """
    return Ending.OUTAGE if isinstance(explain(error), Outage) else Ending.FAULT
