"""The stages of one request, from routing to the last byte of its response.

Each request passes these stages once, in this order:

    enter     transport checks
              authenticate             (the app's own dependency)
    admit     count
              guards                   (the app's)
    claim     claim the key, or find its answer
              validate, handler        (the framework's and the app's)
    respond   render, commit, record, wait for an operation, send

`protected.py` calls `enter` before the route runs, and `gates.py` calls `admit` and `claim`.
"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from opentelemetry import trace
from sqlalchemy import event

from surefoot.core.caller import Caller, current_work
from surefoot.core.endings import Ending
from surefoot.core.errors import ApiError, ConfigurationError
from surefoot.core.items import set_item_aside
from surefoot.core.logs import log_unhandled
from surefoot.core.telemetry import server_span
from surefoot.db.commits import CommitHook
from surefoot.db.factory import sync_side
from surefoot.db.faults import explain
from surefoot.idempotency.attempt import Attempt, CommitDiscarder, CommitRefuser
from surefoot.idempotency.decision import ending_of
from surefoot.rest.answers import Answer
from surefoot.rest.asgi import App, Receive, Scope, Send
from surefoot.runtime import Runtime
from surefoot.web import keyed, preconditions, transport
from surefoot.web.accepted import RequestOperations
from surefoot.web.caching import apply_cache_policy
from surefoot.web.counting import RequestLimiter
from surefoot.web.failures import answer_failure, explain_for, is_being_answered
from surefoot.web.pending import PendingAttempt, late_ending
from surefoot.web.rendering import Renderer, render_failure
from surefoot.web.request import RequestInfo
from surefoot.web.request_body import Body
from surefoot.web.response_buffer import ResponseBuffer, Stop
from surefoot.web.routes import SAFE_METHODS, RouteInfo, RouteTable
from surefoot.web.sessions import RequestSessions
from surefoot.web.waiting import wait_for_answer

EXCHANGE_KEY = "surefoot.exchange"


class Stage(Enum):
    """How far the app has got with a request."""

    # Authentication and the guards run, and the handler has not begun.
    GATES = auto()
    HANDLER = auto()
    # An exception has unwound the app, `yield` dependencies included.
    UNWOUND = auto()


class Exchange:
    """Takes one request through its stages, and holds its limiter, sessions and attempt."""

    def __init__(
        self, runtime: Runtime, table: RouteTable, request: RequestInfo, scope: Scope, send: Send
    ) -> None:
        self.runtime = runtime
        self.table = table
        self.request = request
        self.scope = scope
        self.buffer = ResponseBuffer(send, self.respond)
        self.limiter = RequestLimiter(runtime.limiter, runtime.keyring, runtime.settings, request)
        self.sessions = RequestSessions(runtime.pools, request)
        self.renderer = Renderer(table, request, runtime.errors)
        self.body: Body | None = None
        self.attempt: Attempt | None = None
        self.conditions: preconditions.Conditions | None = None
        # Whether the handler has returned, and its `yield` dependencies are ending.
        self.is_tearing_down = False
        self._operations: RequestOperations | None = None
        self._stage = Stage.GATES
        # The answer that replaces the handler's: a stored response, or the refusal of an anonymous
        # caller's key.
        self._replay: Answer | None = None
        # This finishes the attempt if a middleware has answered without waiting for the handler.
        self._abandoned: PendingAttempt | None = None
        # The app's caller may be handling an exception already. `_render` must not mistake that
        # exception for this request's.
        self._outer_error = sys.exception()

    @property
    def operations(self) -> RequestOperations:
        if self._operations is None:
            runner, has_authentication = self.runtime.operations, self.table.has_authentication
            self._operations = RequestOperations(runner, self.request, has_authentication)
        return self._operations

    @property
    def _is_strict(self) -> bool:
        """Whether losing the handler's uncommitted changes fails the request, or only warns.

        In protection-only mode, a request without a key is answered as it would be without
        Surefoot.
        """
        return self.request.envelope or self.attempt is not None

    async def run(self, app: App, receive: Receive) -> None:
        """Call the app, answer any exception that it raises, and clean up afterwards."""
        scope = self.scope
        scope[EXCHANGE_KEY] = self
        item_token, span_token = set_item_aside.set(None), server_span.set(trace.get_current_span())
        work_token = current_work.set(self.request)
        try:
            if self.table.envelope:
                transport.check_url(scope)
            await app(scope, receive, self.buffer)
            if self.sessions.scopes and self._replay is None:
                await self.sessions.report_late_changes()
            if self._abandoned is not None:
                await self._abandoned.abandoned_request_ends(None)
        except Exception as error:
            is_answered = await self._handle(error)
            if self._abandoned is not None:
                await self._abandoned.abandoned_request_ends(error)
            if not is_answered:
                raise
        finally:
            set_item_aside.reset(item_token)
            server_span.reset(span_token)
            current_work.reset(work_token)
            scope[EXCHANGE_KEY] = None
            await self._close()

    async def enter(self, route: RouteInfo, scope: Scope, receive: Receive) -> Receive:
        """Run the checks that come before authentication, now that the route is known.

        Returns the `receive` that the route must read its body from.
        """
        request, table = self.request, self.table
        self.scope = scope
        if table.envelope and ":" in scope["path"] and not route.has_verb:
            table.refuse_if_verb(scope)
        request.route = route
        self.limiter.enter(route, table.location)
        if table.envelope:
            transport.check_accept(request.headers.get(b"accept"), route.gives)
        limit = table.body_limit(route, self.runtime.settings.max_body_size)
        self.body = transport.open_body(request, route, scope, receive, limit)
        if self.body is not None and self.body.is_incomplete and table.envelope and route.takes:
            await transport.check_body(request, route, self.body)
        if not route.has_gates:
            await self.admit(None, "")
            if keyed.read_key(request, route) is not None:
                raise ApiError("IDEMPOTENCY_SCOPE_MISSING")
        elif route.is_authenticated:
            await self.limiter.refuse_if_guessing()
        return self.body or receive

    def admit(self, caller: Caller | None, realm: str) -> Awaitable[None]:
        """Note who the caller is, and count the request against the rate limits."""
        self.request.caller = caller
        self.request.realm = realm
        return self.limiter.count()

    async def claim(self, digest_body: Callable[[], Awaitable[bytes]]) -> bool:
        """Claim the request's idempotency key, if any, and return whether the handler may run.

        False means that the request has its answer already: a replay, or the refusal of an
        anonymous caller's key. Only a 401 or 403 from an access check can still replace that
        answer. Every other refusal, such as that of a key in use, is raised.
        """
        request, route = self.request, self.request.route
        assert route is not None
        writes = request.method not in SAFE_METHODS
        self.limiter.skips_handler = True
        key = keyed.read_key(request, route) if writes else None
        if key and request.caller is None and (refusal := keyed.refusal_of_anonymous(key, route)):
            return self._answer_with(self._error_answer(refusal))
        if key is not None and self.body is not None and self.body.digest is None:
            self.body.digest = await digest_body()
        if route.sessions or self.sessions.scopes:
            scopes = [self.sessions.open(is_async, self) for is_async in route.sessions]
            self.sessions.hand_to_handler(scopes)
        if key is not None:
            self.attempt = self._make_attempt(key)
            if (stored := await self.attempt.begin()) is not None:
                return self._answer_with(Answer.replay(stored))
            self._set_hook(self.attempt)
        self._stage, self.limiter.skips_handler = Stage.HANDLER, False
        if writes:
            if route.may_accept:
                self.operations.allow_async_batch(route.response_model)
            if self.table.envelope:
                self._require_conditions(route)
        return True

    async def respond(self, original: Answer) -> None:
        """Render the app's response, commit its work, store it for the key, and send it."""
        buffer, request = self.buffer, self.request
        buffer.is_forwarding = True
        self.is_tearing_down &= original.status >= 400
        try:
            answer = await self._render(original)
            if not answer.has_failed and self.sessions.scopes and self._replay is None:
                await self._commit(answer)
        except Exception as error:
            answer, buffer.is_stopped = self._error_answer(error), True
        try:
            if self.attempt is not None or self.sessions.scopes or self._replay is not None:
                answer = await self._conclude(answer)
            if answer.status == 202:
                answer = await self._wait(answer)
            if answer.status == 200 and request.method in ("GET", "HEAD") and request.envelope:
                answer = preconditions.answer_read(request, answer)
        except Exception as error:
            answer, buffer.is_stopped = self._error_answer(error), True
        await self.limiter.answered(answer)
        if answer.body is None:
            buffer.on_stream_end = partial(self._end_stream, buffer.on_stream_end)
        buffer.is_stopped |= original.body is None and answer is not original
        if answer.failure is not None:
            render_failure(answer, answer.failure, request)
        if request.envelope and request.route is not None:
            apply_cache_policy(answer, request.route.policy.cache)
        await buffer.deliver(answer, request.method)

    def hand_over(self) -> None:
        """Pass response messages straight on, because a mounted app has its own exchange."""
        self.buffer.is_forwarding = True

    async def session(self, is_async: bool) -> Any:
        """Return the request's async or blocking session."""
        scope = self.sessions.open(is_async, self)
        # Reserve no thread while the body is still arriving, or a stalled upload would hold it.
        if not (is_async or (self.body is not None and self.body.is_incomplete)):
            await self.sessions.reserve_thread(scope)
        return scope.session

    def _answer_with(self, answer: Answer) -> bool:
        """Set the answer to send in place of the handler's, and return False for `claim`.

        The handler's access checks still run, so their commits are turned into rollbacks.
        """
        self._replay = answer
        self._set_hook(CommitDiscarder(self.runtime.keys))
        return False

    def _set_hook(self, hook: CommitHook | None) -> None:
        self.request.pending.hook = hook
        self.sessions.set_hook(hook)

    def _require_conditions(self, route: RouteInfo) -> None:
        """Refuse the commits of a handler that takes `IfMatch` until it has checked it."""
        self.conditions = conditions = preconditions.conditions_of_write(self.request, route)
        if conditions is not None:
            for scope in self.sessions.of_handler:
                session = sync_side(scope.session)
                event.listen(session, "before_commit", conditions.refuse_if_unchecked)

    def _make_attempt(self, key: str) -> Attempt:
        runtime = self.runtime
        assert self.body is not None and self.body.digest is not None
        described = keyed.describe_keyed(
            self.request,
            self.scope,
            self.table,
            runtime.keyring,
            key=key,
            body_digest=self.body.digest,
            default_ttl=runtime.settings.idempotency_ttl,
        )
        return Attempt(runtime.keys, described)

    # The steps of `respond`

    async def _render(self, answer: Answer) -> Answer:
        """Choose the answer, run the checks that may still fail it, and put it in the envelope."""
        if self._replay is not None and answer.status not in (401, 403):
            return self._replay
        if answer.failure is None and (error := sys.exception()) and error is not self._outer_error:
            # An exception handler of the app's sends its response from within the `except`.
            is_cause = explain(error) if answer.status >= 400 else is_being_answered(error)
            answer.error = error if is_cause else None
        if self.body is not None and self.body.refusal is not None:
            answer = self._error_answer(self.body.refusal)
        if answer.status == 405 and self.request.envelope and self.request.route is None:
            self.limiter.template, answer = self.renderer.wrong_method(answer, self.scope)
        if self.limiter.is_due:
            await self.limiter.count_refused(answer)
        if answer.status < 400 and answer.error is not None:
            await self.sessions.check_raised_status(answer.error, self._is_strict)
        elif answer.status < 400:
            if self._operations is not None:
                self._operations.refuse_if_items_are_lost()
            if self.conditions is not None:
                self.conditions.refuse_if_unchecked()
            for scope in self.sessions.of_handler:
                if scope.commits_on_success:
                    # Flush first, so that the ETag has the row version that will be committed.
                    await scope.flush()
            if self._operations and self._operations.started and self.request.route is not None:
                await self._operations.announce(answer, self.request.route)
        return self.renderer.render(answer, self.scope) if self.request.envelope else answer

    async def _commit(self, answer: Answer) -> None:
        """After a success, commit the sessions that have `commit_on_success`."""
        sessions, attempt, is_stream = self.sessions, self.attempt, answer.body is None
        await sessions.check_committed(self._is_strict, is_stream)
        scopes = [scope for scope in sessions.scopes.values() if scope.commits_on_success]
        if is_stream and scopes:
            self.buffer.on_stream_end = sessions.commit_stream
            # Commit now only the sessions that hold locks. For any other, a commit would save
            # nothing and would close the cursor that the stream reads from.
            scopes = [scope for scope in scopes if await scope.holds_locks()]
        for scope in scopes:
            # Store the response with this commit only if it is the request's last. Otherwise a
            # retry could replay a success whose later commit has failed.
            is_last = attempt is not None and scope is scopes[-1]
            if attempt and is_last and not self.request.pending.has_open_work(attempt, scope):
                await attempt.commit(scope, answer.result())
            else:
                await scope.commit()

    async def _conclude(self, answer: Answer) -> Answer:
        """Release the sessions and finish the attempt. Returns the answer to send."""
        sessions, has_failed = self.sessions, answer.has_failed
        attempt = self.attempt if self.attempt and self.attempt.is_open else None
        is_unwound = self._stage is Stage.UNWOUND or self.buffer.is_stopped
        if self._replay is not None:
            # The access checks are over, so stop discarding commits: the app's middleware may have
            # writes of its own.
            self._set_hook(None)
        sessions.end_work(answer.body is None and not has_failed)
        if has_failed:
            self.buffer.on_stream_end = None
        # A stream may still be reading from its connection.
        if sessions.scopes and (answer.body is not None or is_unwound):
            await sessions.release(has_failed=has_failed, is_unwound=is_unwound)
        if has_failed and attempt is None and any(s.has_committed for s in sessions.of_handler):
            answer.make_final()
        return answer if attempt is None else await self._finish(attempt, answer)

    async def _finish(self, attempt: Attempt, answer: Answer) -> Answer:
        """Store the answer or free the key, or leave that for later if the app may still commit.

        Returns the answer to send, which is another attempt's if that attempt has taken the key.
        """
        request, route, pending = self.request, self.request.route, self.request.pending
        assert route is not None
        ending = ending_of(answer.status, answer.error, bool(route.policy.outside_effects))
        if self.is_tearing_down and answer.error is not None:
            ending = late_ending(answer.error)
        if ending is not Ending.SUCCESS:
            if await attempt.will_be_stored(ending):
                answer.make_final()
            if self._stage is Stage.UNWOUND:
                # A thread that the handler has left behind must not commit beside a retry.
                self.sessions.set_hook(CommitRefuser())
        result, errors = answer.result(), self.runtime.errors
        exits_late = route.exits_late and self._stage is not Stage.UNWOUND
        # A `yield` dependency or a middleware runs after this answer, and may still commit or fail.
        if (exits_late or request.has_middleware) and not attempt.is_answered:
            if attempt.has_committed and answer.body is not None:
                await attempt.forget_reads()
            # A middleware may commit in the handler's place, before it lets the response through.
            may_commit = request.has_middleware and not attempt.has_committed
            must_wait = not attempt.is_lost and (may_commit or pending.must_wait(attempt))
            if not pending.is_too_late:
                pending.take_over(attempt, ending, result, errors, is_finished=not must_wait)
                if must_wait:
                    self.attempt = None
                    return answer
            elif must_wait:
                self._abandoned = PendingAttempt()
                self._abandoned.take_over(attempt, ending, result, errors, is_finished=False)
                return answer
        for scope in self.sessions.scopes.values():
            # The answer cannot be stored while this request holds SQLite's one writer.
            if scope.runner.writer is not None and await scope.holds_locks():
                await scope.release(drop_pending=answer.has_failed)
        if (winner := await attempt.finish(ending, result)) is not None:
            answer, self.buffer.is_stopped = Answer.replay(winner), True
        attempt.close()
        return answer

    async def _end_stream(self, commit: Callable[[], Awaitable[None]] | None) -> None:
        if commit is not None:
            await commit()
        await self.limiter.stream_ends()

    async def _wait(self, accepted: Answer) -> Answer:
        """Wait for the operation behind a 202. Returns its answer, or else the 202."""
        answer = await wait_for_answer(accepted, self.request, self.runtime.operations)
        if answer is None:
            return accepted
        self.request.pending.waited_status = answer.status
        return self.renderer.render(answer, self.scope) if self.request.envelope else answer

    # When something goes wrong

    async def _handle(self, error: Exception) -> bool:
        """Answer an exception that has come out of the app.

        Returns False if the exception must be raised again, for the server and error trackers to
        see.
        """
        ran, self._stage = self._stage is Stage.HANDLER, Stage.UNWOUND
        if self.buffer.is_forwarding:
            if self.request.route is not None and not self.request.route.exits_late:
                self.request.pending.has_failed_in_background = True
            if self.buffer.is_stopped or self._replay is not None:
                return True
            log_unhandled(error, self.request.doing)
            return False
        known = None if isinstance(error, Stop) else self._as_api_error(error)
        if self._replay is not None:
            is_denial = known and self.runtime.errors.resolve(known).status in (401, 403)
            await self.respond(self._error_answer(error) if is_denial else self._replay)
            return True
        if not (self.request.envelope or isinstance(error, ApiError)) and (ran or not self.attempt):
            # In protection-only mode the app sends its own error page, but the attempt must still
            # be finished as a failure.
            failure = self.runtime.errors.resolve(ApiError("INTERNAL_ERROR"))
            with suppress(Exception):
                await self._conclude(await self._render(Answer.of_failure(failure, error)))
            return False
        if known is None:
            self.request.announce_close(self.scope)
        await self.respond(self._error_answer(error))
        return known is not None

    def _as_api_error(self, error: Exception) -> ApiError | None:
        return explain_for(error, self.request.method, self.conditions is not None)

    def _error_answer(self, error: Exception) -> Answer:
        """Turn an exception into an error answer."""
        known = self._as_api_error(error)
        answer = answer_failure(error, known, self.runtime.errors, self.request.doing)
        if answer.status == 413:
            self.request.announce_close(self.scope)
        return answer

    async def _close(self) -> None:
        try:
            if self.attempt is not None and self.attempt.is_open:
                # The request was cancelled, and its handler's thread may run on.
                self.sessions.set_hook(CommitRefuser())
                for scope in self.sessions.scopes.values():
                    scope.is_abandoned = True
            if self.sessions.scopes:
                await self.sessions.close()
        finally:
            self.limiter.close()
            if self.attempt is not None:
                self.attempt.close()
            if self.body is not None:
                self.body.close()
            # The buffer refers back to this exchange. Break the cycle, so that the request's memory
            # is freed without waiting for the garbage collector.
            del self.buffer


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange | None = scope.get(EXCHANGE_KEY)
    if exchange is None:
        raise ConfigurationError("This route is not protected; call surefoot.install(app).")
    return exchange
