"""The library's sessions in one request: an async one and a blocking one at most."""

import threading
from collections.abc import Hashable
from typing import Any

from surefoot.core.errors import Outage
from surefoot.core.semaphore import Permit
from surefoot.db.pools import Pools
from surefoot.db.scope import FORGOTTEN_COMMIT, SessionScope, report_lost_changes
from surefoot.web.request import RequestInfo
from surefoot.web.route import SAFE_METHODS

_RAISED_SUCCESS = (
    "The handler changed rows and then raised a status below 400. Return the response instead, "
    "or call commit() or rollback() first."
)


class RequestSessions:
    def __init__(self, pools: Pools, request: RequestInfo) -> None:
        self._pools = pools
        self._request = request
        # By whether they are async.
        self.scopes: dict[bool, SessionScope] = {}
        # Those that the handler uses, rather than only authentication or a guard.
        self.of_handler: list[SessionScope] = []
        self._thread: Permit | None = None

    def open(self, is_async: bool, origin: Any) -> SessionScope:
        """It takes no connection."""
        if (scope := self.scopes.get(is_async)) is None:
            route = self._request.route
            assert route is not None
            scope, caller = self._pools.open_scope(is_async), self._caller()
            if not self.scopes:
                self._refuse_if_overloaded(scope, caller)
            self.scopes[is_async] = scope
            scope.origin = origin
            scope.state.commits_on_success = route.commits_on_success
            scope.state.isolation = route.policy.isolation
            scope.state.caller = caller
            scope.state.loop_thread = None if is_async else threading.get_ident()
        return scope

    async def reserve_thread(self, scope: SessionScope) -> None:
        """For a blocking session. Else those who wait for a connection could take every thread
        from those who hold one, and nobody would move.
        """
        if self._thread is None and not scope.state.connections:
            timeout = scope.runner.acquire_timeout
            self._thread = await self._pools.threads.acquire(self._caller(), timeout)
            if self._thread is None:
                raise Outage("no thread came free for a blocking session", nothing_happened=True)

    def hand_to_handler(self, scopes: list[SessionScope]) -> None:
        self.of_handler = scopes
        for scope in self.scopes.values():
            scope.state.caller = self._caller()
            if scope in scopes:
                scope.start_work()

    def check_committed(self, is_strict: bool) -> None:
        """After a success: rows that were changed must not vanish silently."""
        for scope in self.of_handler:
            if scope.state.commits_on_success:
                scope.refuse_if_closed_early()
            elif self._request.method not in SAFE_METHODS and scope.forgot_to_commit:
                report_lost_changes(FORGOTTEN_COMMIT, is_strict=is_strict)

    def check_raised_status(self, error: BaseException, is_strict: bool) -> None:
        """An exception drops the work, but one that stands for a 204 or a 303 says otherwise."""
        if getattr(error, "status_code", None) not in range(400):
            return
        for scope in self.of_handler:
            if scope.has_uncommitted_work:
                refuses = is_strict or scope.state.commits_on_success
                report_lost_changes(_RAISED_SUCCESS, is_strict=refuses)

    def end_work(self) -> None:
        """Whoever writes from now on, such as a background task, commits for themselves."""
        for scope in self.scopes.values():
            scope.state.loop_thread = None

    async def release(self, *, has_failed: bool, is_unwound: bool) -> None:
        """Give the connections back, so that a slow client or a background task holds none."""
        route = self._request.route
        for scope in self.scopes.values():
            if has_failed and scope.state.commits_on_success:
                await scope.release(drop_pending=True)
            # A `yield` dependency or a background task may go on with the same transaction.
            elif is_unwound or (scope.is_idle and not (route and route.exits_late)):
                await scope.release()
        self._release_thread()

    async def close(self) -> None:
        self._release_thread()
        scopes = list(self.scopes.values())
        try:
            await scopes[0].close()
        finally:
            for scope in scopes[1:]:
                await scope.close()

    def _refuse_if_overloaded(self, scope: SessionScope, caller: Hashable) -> None:
        """Here, where nothing has been done yet. A request that is let in may queue as it needs."""
        runner = scope.runner
        writer = None if self._request.method in SAFE_METHODS else runner.writer
        for queue in (runner.places, writer, None if runner.is_async else self._pools.threads):
            if (
                queue is not None
                and queue.waiting
                and queue.turns_away(caller, runner.acquire_timeout)
            ):
                raise Outage("too many requests wait for the database", nothing_happened=True)

    def _release_thread(self) -> None:
        if self._thread is not None:
            self._thread.release()

    def _caller(self) -> Hashable:
        """Whose share of the pool it uses. Before authentication, the credential stands in."""
        request = self._request
        if (caller := request.caller) is not None:
            return caller.tenant, request.realm, caller.kind, caller.id
        return request.address or request.credential_header()
