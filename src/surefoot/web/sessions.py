"""The library's sessions in one request: at most an async one and a blocking one."""

import threading
from collections.abc import Hashable
from typing import Any

from surefoot.core.errors import Overload
from surefoot.core.logs import logger
from surefoot.core.semaphore import Permit
from surefoot.db.commits import CommitHook
from surefoot.db.pools import Pools
from surefoot.db.scope import (
    SessionScope,
    refuse_lost_changes,
    report_lost_changes,
    too_many_waiting,
)
from surefoot.web.request import RequestInfo
from surefoot.web.routes import SAFE_METHODS

_RAISED_SUCCESS = (
    "The handler changed rows and then raised a status below 400. Return the response instead, "
    "or call commit() or rollback() first."
)
_DROPPED_LATE = (
    "%s ended with uncommitted changes after its response was sent, and they are lost. Call "
    "commit() in the background task, stream or dependency that made them."
)


class RequestSessions:
    """Opens, checks and closes the session scopes of one request."""

    def __init__(self, pools: Pools, request: RequestInfo) -> None:
        self._pools = pools
        self._request = request
        # The key is True for the async session, and False for the blocking one.
        self.scopes: dict[bool, SessionScope] = {}
        # The scopes that the handler uses, rather than only authentication or a guard.
        self.of_handler: list[SessionScope] = []
        self._hook: CommitHook | None = None
        self._thread: Permit | None = None
        # Whether the handler has succeeded, and changes that are dropped after that are an error.
        self._reports_late_changes = False

    def open(self, is_async: bool, origin: Any) -> SessionScope:
        """Return the request's scope of this kind. It takes no connection."""
        if (scope := self.scopes.get(is_async)) is None:
            route = self._request.route
            assert route is not None
            scope = self._pools.open_scope(is_async)
            scope.origin, scope.caller, scope.hook = origin, self._caller(), self._hook
            scope.is_managed = scope.sheds_load = True
            scope.commits_on_success = route.commits_on_success
            scope.isolation = route.policy.isolation
            if self._request.method not in SAFE_METHODS:
                scope.limits_idling = True
            if not is_async:
                scope.loop_thread = threading.get_ident()
            if not self.scopes:
                # Refuse now if at all: the request has not yet claimed a key or done any work.
                scope.refuse_if_overloaded()
            self.scopes[is_async] = scope
        return scope

    async def reserve_thread(self, scope: SessionScope) -> None:
        """Wait for one of the threads that handlers with a blocking session may use.

        Otherwise handlers that wait for a connection could take every thread, and the handlers that
        hold the connections could never finish.
        """
        if self._thread is None and not scope.is_in_transaction:
            threads, caller = self._pools.threads, self._caller()
            if threads.turns_away(caller):
                raise too_many_waiting()
            self._thread = await threads.acquire(caller, scope.runner.acquire_timeout)
            if self._thread is None:
                raise Overload("no thread came free for a blocking session", nothing_happened=True)

    def hand_to_handler(self, scopes: list[SessionScope]) -> None:
        """Mark these scopes as the handler's, now that the caller is known."""
        self.of_handler, caller = scopes, self._caller()
        for scope in self.scopes.values():
            scope.caller = caller
        for scope in scopes:
            scope.guards_changes = self._expects_writes(scope)
            # A commit made during authentication does not count as the handler's.
            scope.has_committed = False

    def set_hook(self, hook: CommitHook | None) -> None:
        """Set the hook that sees the sessions' commits, whichever thread makes them."""
        self._hook = hook
        for scope in self.scopes.values():
            scope.hook = hook

    async def check_committed(self, is_strict: bool, is_stream: bool) -> None:
        """Report any changes that a successful handler has left uncommitted."""
        route = self._request.route
        assert route is not None
        for scope in self.of_handler:
            if self._expects_writes(scope):
                # A `yield` dependency may be there to commit what follows the handler's own commit.
                is_due = not (route.may_commit_late and scope.has_committed)
            else:
                goes_on = route.may_commit_late or route.has_background_tasks or is_stream
                is_due = not goes_on and await scope.has_changed_rows()
            if is_due:
                await refuse_lost_changes(scope, is_strict=is_strict)
        self._reports_late_changes = is_strict

    async def check_raised_status(self, error: BaseException, is_strict: bool) -> None:
        """Report the changes that are lost when a handler raises a status below 400.

        An exception rolls the work back, yet a raised 303, say, tells the client that it succeeded.
        """
        if getattr(error, "status_code", None) not in range(400):
            return
        for scope in self.of_handler:
            if scope.was_closed_on_changes or await scope.has_changes():
                refuses = is_strict or scope.commits_on_success
                report_lost_changes(_RAISED_SUCCESS, is_strict=refuses)

    def end_work(self, is_stream: bool) -> None:
        """Stop the handler's checks. Later code, such as a background task, commits for itself."""
        for scope in self.scopes.values():
            scope.loop_thread, scope.guards_changes = None, False
            scope.is_managed = is_stream and scope.commits_on_success

    async def release(self, *, has_failed: bool, is_unwound: bool) -> None:
        """Give the connections back, so that a slow client or a background task holds none."""
        route = self._request.route
        assert route is not None
        for scope in self.scopes.values():
            # A `yield` dependency or a background task may go on with the same transaction.
            may_go_on = route.exits_late or (route.has_background_tasks and not scope.has_only_read)
            if is_unwound or not may_go_on or (has_failed and scope.commits_on_success):
                await scope.release(drop_pending=has_failed)
        self._release_thread()

    async def commit_stream(self) -> None:
        """Commit what a stream has written, now that it has ended well."""
        for scope in self.scopes.values():
            if scope.commits_on_success:
                await scope.commit()
                scope.is_managed = False

    async def report_late_changes(self) -> None:
        """Log what the app has left uncommitted after the response, now that it has returned."""
        for scope in self.scopes.values():
            if scope.owes_commit or (self._reports_late_changes and scope in self.of_handler):
                counts_objects = self._expects_writes(scope)
                if await (scope.has_changes() if counts_objects else scope.has_changed_rows()):
                    logger.error(_DROPPED_LATE, self._request.doing)

    async def close(self) -> None:
        self._release_thread()
        scopes = list(self.scopes.values())
        if (blocking := self.scopes.get(False)) is not None:
            blocking.may_be_in_use = True
        try:
            await scopes[0].close()
        finally:
            for scope in scopes[1:]:
                await scope.close()

    def _expects_writes(self, scope: SessionScope) -> bool:
        """Whether a changed object is meant to be saved. A GET may change one just to show it."""
        return scope.commits_on_success or self._request.method not in SAFE_METHODS

    def _release_thread(self) -> None:
        if self._thread is not None:
            self._thread.release()

    def _caller(self) -> Hashable:
        """Return whose share of the connection pool the request uses.

        Without an authenticated caller, the request's address or credential stands in.
        """
        request = self._request
        if (caller := request.caller) is not None:
            return caller.tenant, request.realm, caller.kind, caller.id
        return request.address or request.credential_header()
