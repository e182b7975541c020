"""The connection pools that one event loop uses. Each is opened when it is first needed."""

import asyncio
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial

from anyio import to_thread

from surefoot.core.counters import CounterStore
from surefoot.core.errors import Outage
from surefoot.core.semaphore import FairSemaphore
from surefoot.db.database import Database
from surefoot.db.factory import SessionFactory
from surefoot.db.joined import JoinedScope
from surefoot.db.runner import EngineRunner
from surefoot.db.scope import SessionScope
from surefoot.db.sql import Sql

# The readiness probe. On PostgreSQL it is a write of no rows: a read-only server refuses it, and
# that error also discards the connection.
_READY = Sql("SELECT 1 FROM {own}secret", postgresql="DELETE FROM {own}workers WHERE false")
_READY_TIMEOUT = 2.0


class Pools:
    """The engine runners of one event loop, one for each kind of work."""

    def __init__(self, database: Database, *, blocking: bool) -> None:
        """`blocking` is true for Surefoot's private loop, which serves code that has no loop."""
        self.database = database
        # An async driver's connections belong to one event loop.
        self._async_runners: dict[str, EngineRunner] = {}
        self._is_async = database.prefers_async and not blocking
        # `main` runs Surefoot's own transactions of several statements.
        self.main = self.for_requests(self._is_async)
        # `own` runs Surefoot's single statements, which must not queue behind handlers.
        self.own = self._get("own", self._is_async, database.make_own)
        # These two can write while a handler holds SQLite's one writer: `side` for progress and
        # counters, `claims` for claims and workers. On PostgreSQL both are `own`.
        self.side = self._side("side", for_claims=False)
        self.claims = self._side("claims", for_claims=True)
        if not blocking:
            database.log_budget()

    def for_requests(self, is_async: bool) -> EngineRunner:
        return self._get("requests", is_async, self.database.make_for_requests)

    def for_operations(self, is_async: bool) -> EngineRunner:
        """Return the runner for operations, whose long transactions must not starve requests."""
        return self._get("operations", is_async, self.database.make_for_operations)

    def make_counters(self) -> CounterStore:
        """Make the store of rate-limit counters.

        On PostgreSQL it keeps a connection of its own, so it works even when the server has no more
        to give.
        """
        make = partial(self.database.make_own, pool_size=1)
        counting = partial(self._get, "counting", self._is_async, make)
        return self.database.make_counters(self.side, counting)

    @cached_property
    def threads(self) -> FairSemaphore:
        """Limits blocking handlers to 80% of the event loop's threads, so that some stay free."""
        threads = min(to_thread.current_default_thread_limiter().total_tokens, 10_000)
        return FairSemaphore(max(1, int(threads * 0.8)))

    def open_scope(self, is_async: bool) -> SessionScope:
        self.database.check_session_kind(is_async)
        return SessionScope(self.for_requests(is_async), self.database.factories[is_async])

    def open_joined_scope(
        self,
        is_async: bool,
        lock: int,
        *,
        origin: object,
        for_request: bool,
        caller: Hashable,
        patience: float,
    ) -> JoinedScope:
        """Open the scope for an operation's session.

        If a request is waiting for the operation (`for_request`), the scope uses the pool of
        requests, to which that request has returned its connection.
        """
        self.database.check_session_kind(is_async)
        runner = self.for_requests(is_async) if for_request else self.for_operations(is_async)
        scope = JoinedScope(runner, self._joined_factories[is_async], lock)
        scope.origin, scope.caller, scope.patience = origin, caller, patience
        return scope

    @cached_property
    def _joined_factories(self) -> Mapping[bool, SessionFactory]:
        return {
            kind: JoinedScope.adapt(factory) for kind, factory in self.database.factories.items()
        }

    async def check_ready(self) -> None:
        """Raise `Outage` unless the database answers and accepts writes.

        The probe uses Surefoot's own pool, so a service that is only busy still counts as ready.
        """
        # The probe is not cancelled when it times out, because a driver may need an answer from the
        # hung server in order to cancel.
        probe = asyncio.ensure_future(self.own.transact(lambda connection: connection.run(_READY)))
        probe.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        await asyncio.wait([probe], timeout=_READY_TIMEOUT)
        if not probe.done() or probe.exception():
            raise Outage("the database is away, or read-only")

    async def keep_watching(self) -> None:
        database = self.database
        await asyncio.gather(
            database.backend.watch_server(self.runners),
            database.backend.watch_clients(self.own, database.idle_limit_ms),
        )

    async def close(self) -> None:
        for runner in self.runners():
            # The app disposes of any engine that it has supplied.
            if runner.engine is not self.database.given_engine(runner.is_async):
                await runner.dispose()

    def runners(self) -> list[EngineRunner]:
        return [*self._async_runners.values(), *self.database.shared_runners.values()]

    def _side(self, name: str, *, for_claims: bool) -> EngineRunner:
        shared = self.database.shared_runners
        if name not in shared and (runner := self.database.make_side(for_claims=for_claims)):
            shared.setdefault(name, runner)
        return shared.get(name, self.own)

    def _get(self, name: str, is_async: bool, make: Callable[[bool], EngineRunner]) -> EngineRunner:
        runners = self._async_runners if is_async else self.database.shared_runners
        return runners.get(name) or runners.setdefault(name, make(is_async))
