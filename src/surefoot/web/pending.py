"""The end of a keyed request whose app can still commit, or fail, after the handler.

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
    """What a request with a key knows of its attempt, outside and inside the app's middleware."""

    # The attempt, once the exchange has handed it over.
    attempt: Attempt | None = None
    # Whether the response has started or the request has ended, so that nothing can be put off.
    is_too_late = False
    # Whether a `yield` dependency that gives no session has yet to end. It may hold one.
    has_hidden_work = False
    # The sessions that `yield` dependencies have given.
    sessions: tuple[Session, ...] = ()
    # Whether the request's exception came from a stream or a background task.
    has_failed_in_background = False
    # An exception from the app's middleware, which Starlette answers before it raises it on.
    middleware_error: Exception | None = None
    # The status in which the wait for an operation ended. The key's answer stays the 202.
    waited_status: int | None = None
    _is_finished = False

    def note_dependencies(self, given: Iterable[Any], are_all: bool) -> None:
        """Look at the values of the route's `yield` dependencies."""
        values = list(given)
        self.sessions = tuple(sync_side(v) for v in values if isinstance(v, Session | AsyncSession))
        self.has_hidden_work = not are_all or len(self.sessions) < len(values)

    def has_open_work(self, attempt: Attempt, besides: SessionScope | None = None) -> bool:
        """Whether the app has a transaction that may have written, and is still open."""
        own = besides and besides.sync_session
        for session in self.sessions:
            # What a session has written on another engine cannot be seen, only its commit.
            is_elsewhere = session.bind is None or not attempt.is_ours(session.bind.dialect)
            may_hide = is_elsewhere and session.in_transaction() and not attempt.has_committed
            if session is not own and (may_hide or has_unflushed_changes(session)):
                return True
        open_ones = (each for each in [*attempt.transactions] if each.may_have_written)
        return any(besides is None or each.owner is not besides for each in open_ones)

    def must_wait(self, attempt: Attempt) -> bool:
        """Whether the app may yet commit after the response has started."""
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
        """Finish the attempt later. If it `is_finished`, only look out for a failure of the app."""
        self.attempt, self._is_finished = attempt, is_finished
        self._ending, self._result, self._errors = ending, result, errors

    def will_store(self, error: Exception) -> bool:
        """Whether a retry will get this error of a middleware, rather than run the work again."""
        if self.attempt is None:
            return False
        ending = late_ending(error) if self._ending is Ending.SUCCESS else self._ending
        return not frees_key(ending, self.attempt.request.rerun, self.attempt.has_committed)

    async def response_starts(self, status: int) -> None:
        if (attempt := self.attempt) is None:
            return
        if status >= 400 and status != self.waited_status and self._ending is Ending.SUCCESS:
            await self._fail(attempt, self.middleware_error or ApiError(general_code(status)))
        # A middleware may still commit after the response, so a key is freed only at the end.
        is_freed = frees_key(self._ending, attempt.request.rerun, attempt.has_committed)
        if not (self._is_finished or is_freed or self.must_wait(attempt)):
            await self._finish(attempt)

    async def request_ends(self, error: Exception | None) -> None:
        if (attempt := self.attempt) is None:
            return
        if error is not None and self._ending is Ending.SUCCESS:
            # Once the answer is stored, only an error that may be the first commit's counts.
            may_be_commit = not (attempt.has_committed or self.has_failed_in_background)
            if not self._is_finished or may_be_commit:
                await self._fail(attempt, error)
        if not self._is_finished:
            await self._finish(attempt)

    async def abandoned_request_ends(self, error: Exception | None) -> None:
        """A middleware gave up on the handler, so work that it was to commit is lost."""
        if error is None and self.attempt is not None and not self.attempt.has_committed:
            error = ApiError("INTERNAL_ERROR")
        await self.request_ends(error)

    async def _fail(self, attempt: Attempt, error: Exception) -> None:
        """The app has turned the handler's success into a failure."""
        failure = self._errors.resolve(explain(error) or ApiError("INTERNAL_ERROR")).final()
        self._ending, self._result = late_ending(error), Result(failure.status, failure=failure)
        if self._is_finished and attempt.is_answered:
            # The stored success may stand for rows that were to follow it, and now never will.
            with suppress(Exception):
                await attempt.replace_answer(self._result)

    async def _finish(self, attempt: Attempt) -> None:
        self._is_finished = True
        # The response is on its way, so it is too late to send another attempt's instead.
        with suppress(Exception):
            await attempt.finish(self._ending, self._result)
        attempt.close()


def late_ending(error: BaseException) -> Ending:
    """The handler has succeeded, so whatever fails afterwards is no refusal."""
    return Ending.OUTAGE if isinstance(explain(error), Outage) else Ending.FAULT
