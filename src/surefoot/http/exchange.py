"""One request, from its route to its last byte.

Each request passes these stages once, in this order:

    enter     transport checks
              authenticate             (the app's own dependency)
    admit     count
              guards                   (the app's)
    claim     claim or replay
              validate, handler        (FastAPI's and the app's)
    respond   render, record, commit, send

`wiring.py` places `admit` and `claim` among the route's dependencies.
"""

from collections.abc import Awaitable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError, Outage
from surefoot.core.logs import log_refusal, log_unhandled
from surefoot.db.unit import Unit
from surefoot.fastapi import compat, conditional
from surefoot.fastapi.failures import explain_for
from surefoot.fastapi.routes import SAFE_METHODS, ApiPlan, Plan
from surefoot.http import keyed, rendering, transport
from surefoot.http.accepted import announce
from surefoot.http.answers import Answer, render_failure
from surefoot.http.buffer import ResponseBuffer, Stop
from surefoot.http.caching import apply_cache_policy
from surefoot.http.counting import Counting
from surefoot.http.request import RequestInfo
from surefoot.idempotency.attempt import Attempt, Ending, Leased
from surefoot.idempotency.result import Result
from surefoot.runtime import Runtime

if TYPE_CHECKING:
    from surefoot.fastapi.app import InstalledApp


class Exchange:
    runtime: Runtime

    def __init__(self, site: "InstalledApp", visit: RequestInfo, scope: Scope, send: Send) -> None:
        self.site, self.setup, self.visit, self.scope = site, site.setup, visit, scope
        self.method: str = scope["method"]
        self.outlet = ResponseBuffer(send, self.respond)
        self.counting = Counting(self)
        self.plan: Plan | None = None
        self.body: transport.Body | None = None
        self.caller: Caller | None = None
        # Which of the service's ways to authenticate the caller used.
        self.realm = ""
        self.attempt: Attempt | None = None
        self.precondition: conditional.Precondition | None = None
        # Set where a handler returns a `WithMeta` model without declaring it.
        self.has_meta = False
        # The ids of the operations that the handler started.
        self.started: tuple[str, ...] = ()
        self.handler_units: list[Unit] = []
        self.versioned_rows: list[Any] = []
        self._units: dict[bool, Unit] = {}
        self._replay: Answer | None = None
        self._unrecorded: tuple[Ending, Result] | None = None
        self._handler_runs = self._background_failed = self._app_has_ended = False

    async def run(self, app: ASGIApp, receive: Receive) -> None:
        try:
            self.runtime = self.site.serving_runtime() or await self.site.runtime()
            self.counting.is_due = self.runtime.settings.rate_limit_enabled
            if self.setup.envelope:
                transport.check_url(self.scope)
            await app(self.scope, receive, self.outlet)
            if self._unrecorded is not None:
                await self._record_late(*self._unrecorded)
        except Exception as error:
            if not await self._handle(error):
                raise
        finally:
            try:
                if self._units:
                    await _close_all(*self._units.values())
            finally:
                self._end()

    # The stages

    async def enter(self, plan: Plan, scope: Scope, receive: Receive) -> Receive:
        self.scope, counting = scope, self.counting
        if self.setup.envelope and ":" in scope["path"] and not plan.has_verb:
            self.site.refuse_if_verb(scope)
        self.plan = plan
        counting.template = plan.template
        counting.is_due = counting.is_due and plan.policy.rate_limited is not False
        if (lobby := self.runtime.lobby) and self.method not in SAFE_METHODS and plan.has_session:
            await lobby.pass_through()
        receive = await transport.check_request(self, plan, receive)
        if plan.wiring is None:
            await self.admit(None, "")
            keyed.read_key(self, plan)
        elif counting.is_due and plan.wiring.authenticators:
            await counting.refuse_if_guessing()
        return receive

    def admit(self, caller: Caller | None, realm: str) -> Awaitable[None]:
        self.caller, self.realm = caller, realm
        return self.counting.count(caller, realm)

    async def claim(self, request: Request) -> None:
        plan, writes = self.plan, self.method not in SAFE_METHODS
        assert isinstance(plan, ApiPlan)
        if not (writes or self._units or plan.wiring.sessions):
            self._handler_runs = True
            return
        for is_async, unit in self._units.items():
            if is_async not in plan.wiring.sessions:
                await unit.step_aside()
        self.handler_units = [self.unit(is_async) for is_async in plan.wiring.sessions]
        if writes and (key := keyed.read_key(self, plan)) is not None:
            self.attempt = await keyed.make_attempt(self, plan, key, request)
            if (stored := await self.attempt.begin()) is not None:
                self._replay = Answer.replay(stored)
                raise Stop
            if isinstance(self.attempt, Leased):
                self.attempt.witness.watch()
        for unit in self.handler_units:
            unit.hand_to_handler(eager=writes and plan.is_transactional)
            if plan.is_transactional and plan.is_keyed(self.method):
                unit.hold()
        try:
            for unit in self.handler_units:
                if unit.state.held or not unit.lane.is_async:
                    await unit.reserve()
        except Outage:
            if self.attempt is not None:
                await self.attempt.withdraw()
            raise
        self._handler_runs = True
        if writes and self.setup.envelope:
            self.precondition = conditional.require_precondition(self, plan)

    async def respond(self, original: Answer) -> None:
        outlet = self.outlet
        outlet.is_open = True
        try:
            answer = self._replay or await self._render(original)
        except Exception as error:
            answer, outlet.is_stopped = self._explain(error), True
        try:
            if self._units:
                answer = await self._record_and_commit(answer)
            if self.method in ("GET", "HEAD") and answer.status == 200 and self.setup.envelope:
                answer = conditional.answer_read(self.visit, answer)
        except Exception as error:
            answer, outlet.is_stopped = self._explain(error), True
        outlet.is_stopped |= original.body is None and answer is not original
        await self._send(answer)

    # Sessions

    def unit(self, is_async: bool) -> Unit:
        if (unit := self._units.get(is_async)) is None:
            unit = self._units[is_async] = Unit(self.runtime.session_lane(is_async))
            unit.origin, unit.versioned_rows = self, self.versioned_rows
        return unit

    async def session(self, is_async: bool) -> Any:
        unit = self.unit(is_async)
        if not (is_async or self._handler_runs):
            await unit.reserve()
        return unit.session

    # The steps of `respond`

    async def _render(self, answer: Answer) -> Answer:
        if self.body is not None and self.body.refusal is not None:
            answer = self._explain(self.body.refusal)
        if answer.status == 405 and self.setup.envelope and self.plan is None:
            answer = rendering.answer_wrong_method(self, answer)
        if self.counting.is_due:
            await self.counting.count_refused(
                answer.status, answer.failure.code if answer.failure else None
            )
        if answer.status < 400:
            if self.precondition is not None:
                self.precondition.refuse_if_unchecked()
            commit = self.setup.service.commit_on_success
            if commit or self.method not in SAFE_METHODS:
                for unit in self._units.values() if commit else self.handler_units:
                    await unit.settle_changes(commit)
            if self.started:
                announce(self, answer)
        return rendering.render(self, answer) if self.setup.envelope else answer

    async def _record_and_commit(self, answer: Answer) -> Answer:
        attempt = self.attempt if self._handler_runs else None
        outside_effects = bool(self.plan and self.plan.policy.outside_effects)
        ending = Ending.of(answer.status, answer.on_purpose, outside_effects)
        if answer.status >= 400 and self._handler_runs:
            kept = any(unit.state.committed for unit in self.handler_units)
            if kept or (attempt and attempt.will_store(ending)):
                answer.failure = answer.failure and answer.failure.final()
                answer.headers = answer.without(b"retry-after")
            elif attempt and self._app_has_ended:
                # A retry may run at once, so a thread that the handler left behind must not write.
                for unit in self.handler_units:
                    unit.state.closed = True
        if attempt is None:
            for unit in self.handler_units:
                if unit.state.held and self._handler_runs:
                    await unit.commit()
        elif self._may_commit_later(attempt, ending):
            self._unrecorded = (ending, answer.result())
        else:
            if isinstance(attempt, Leased):
                compat.before_teardown(self.scope, self._note_background_failure)
            if (winner := await attempt.finish(ending, answer.result())) is not None:
                answer, self.outlet.is_stopped = Answer.replay(winner), True
            attempt.close()
        for unit in self._units.values():
            # A slow client must not hold a connection, but a stream may still be reading from it.
            if answer.body is not None or unit.state.eager:
                await unit.release()
        return answer

    def _send(self, answer: Answer) -> Awaitable[None]:
        if answer.failure is not None:
            render_failure(answer, answer.failure, self.visit, self.setup.envelope)
        if self.setup.envelope and self.plan is not None:
            apply_cache_policy(answer, self.plan.policy.cache)
        return self.outlet.deliver(answer, self.method)

    def _may_commit_later(self, attempt: Attempt, ending: Ending) -> bool:
        """Whether the app's own `yield` dependency may do the committing, after the response.

        Recording first would promise, across a crash, a write that never happened, and
        freeing the key first would let a write that did happen repeat.
        """
        if not isinstance(attempt, Leased) or ending is Ending.FAULT or self._app_has_ended:
            return False
        wiring = self.plan and self.plan.wiring
        return bool(wiring and wiring.exits_late and not attempt.witness.saw_commit)

    async def _record_late(self, ending: Ending, result: Result) -> None:
        assert self.attempt is not None
        with suppress(ApiError):
            await self.attempt.finish(ending, result)

    # When something goes wrong

    async def _handle(self, error: Exception) -> bool:
        """False means that the exception must go on, to the server and to error trackers."""
        self._app_has_ended = True
        if self.outlet.is_open and self.outlet.is_stopped and self._unrecorded is not None:
            # Our own refusal unwound the app, so its dependencies have committed nothing since.
            await self._record_late(*self._unrecorded)
        if self.outlet.is_open:
            return self.outlet.is_stopped or bool(self._replay) or await self._handle_late(error)
        if self._replay is not None:
            await self.respond(self._replay)
            return True
        if isinstance(error, ClientDisconnect):
            error = ApiError("MALFORMED_REQUEST", "The request ended before its body did.")
        apps_own = not isinstance(error, ApiError) and (self.attempt is None or self._handler_runs)
        if apps_own and not self.setup.envelope:
            # The app's own error page follows, but what its handler committed must be kept.
            failure = self.setup.service.errors.resolve(ApiError("INTERNAL_ERROR"))
            with suppress(Exception):
                await self._record_and_commit(await self._render(Answer.of_failure(failure, False)))
            return False
        expected = self._as_refusal(error) is not None
        if not expected:
            self.visit.announce_close(self.scope)
        await self.respond(self._explain(error))
        return expected

    async def _handle_late(self, error: Exception) -> bool:
        """The response is on its way, so all that can change is what a retry is told."""
        if self.visit.exchange is not self:
            return False
        if self._unrecorded is not None:
            await self._record_late(Ending.FAULT, self._unrecorded[1])
        elif isinstance(self.attempt, Leased) and not self._background_failed:
            with suppress(Exception):
                await self.attempt.doubt()
        log_unhandled(error, self._doing())
        return False

    def _note_background_failure(self, error: BaseException | None) -> None:
        self._background_failed = error is not None

    def _explain(self, error: Exception) -> Answer:
        known, errors = self._as_refusal(error), self.setup.service.errors
        if known is None:
            log_unhandled(error, self._doing())
        else:
            log_refusal(known, errors.entry(known), self._doing())
        failure = errors.resolve(known or ApiError("INTERNAL_ERROR"))
        if failure.status == 413:
            self.visit.announce_close(self.scope)
        return Answer.of_failure(failure, known is error and not isinstance(error, Outage))

    def _as_refusal(self, error: Exception) -> ApiError | None:
        return explain_for(error, self.method, self.precondition is not None)

    def _doing(self) -> str:
        """The template, never the path, which is the client's text."""
        return f"{self.method} {self.plan.template}" if self.plan else "a request"

    def _end(self) -> None:
        if self.attempt is not None:
            self.attempt.close()
        self._units.clear()
        # These point back here, and a cycle would leave each request to the garbage collector.
        del self.outlet, self.counting
        self.precondition = None


async def _close_all(unit: Unit, other: Unit | None = None) -> None:
    """There are two at most: an async one and a blocking one."""
    try:
        await unit.close()
    finally:
        if other is not None:
            await other.close()
