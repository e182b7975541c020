"""Simulating a crash inside the test's own process, by making every later commit fail."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

from sqlalchemy import Connection, event

from surefoot.core.errors import Outage
from surefoot.core.logs import request_id
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql
from surefoot.db.tracking import last_transaction

# The tables that record what has been done. Rate-limit counters and heartbeats are not affected.
_TABLES = frozenset({"claims", "idempotency_keys", "operations", "operation_steps"})


class SimulatedCrash:
    """Counts the points just before and just after each commit, and crashes at one of them.

    `crash_point` is the index of that point. `points` describes each point reached so far.
    """

    def __init__(self, crash_point: int) -> None:
        self.points: list[str] = []
        self.has_happened = False
        self._crash_point = crash_point

    @contextmanager
    def watching(self, runners: Iterable[EngineRunner], own: list[EngineRunner]) -> Iterator[None]:
        """Intercept the commits of these runners until the block ends.

        The runners in `own` run Surefoot's own statements. The others serve sessions.
        """
        # Copies of an engine share their listeners, so listen to only one of them.
        listened_to: list[object] = []
        with ExitStack() as undo:
            for runner in runners:
                if runner in own:
                    watched = partial(self._transact, runner.transact_on)
                    undo.enter_context(patch.object(runner, "transact_on", watched))
                elif runner.engine.dispatch not in listened_to:
                    listened_to.append(runner.engine.dispatch)
                    event.listen(runner.engine, "commit", self._before_commit)
                    undo.callback(event.remove, runner.engine, "commit", self._before_commit)
            yield

    def _reach(self, point: str) -> None:
        """Count a point, and raise if the crash happens here or has already happened."""
        if not self.has_happened:
            self.has_happened = len(self.points) == self._crash_point
            self.points.append(point)
        self._refuse_if_crashed()

    def _refuse_if_crashed(self) -> None:
        if self.has_happened:
            raise Outage("the test is simulating a crash")

    def _transact(
        self, transact: Any, connection: Any, function: Callable[..., Any], *args: Any, **more: Any
    ) -> Any:
        """Replace `transact_on`, adding a point before and after a write to any of `_TABLES`."""
        has_written = False

        def run(run_with: Any, sql: Sql, parameters: dict[str, Any]) -> Any:
            nonlocal has_written
            if not sql.tables.isdisjoint(_TABLES):
                if sql.writes and not has_written:
                    has_written = True
                    self._reach("before Surefoot's record of a key or a step")
                elif request_id.get() != "-":
                    # After the crash, a request cannot even read. Background polling has no request
                    # id and carries on, as it would in another process.
                    self._refuse_if_crashed()
            return run_with(sql, parameters)

        def watched(driver: DriverConnection, *args: Any) -> Any:
            vars(driver)["run_with"] = partial(run, driver.run_with)
            return function(driver, *args)

        result = transact(connection, watched, *args, **more)
        if has_written:
            self._reach("after Surefoot's record of a key or a step")
        return result

    def _before_commit(self, connection: Connection) -> None:
        transaction = last_transaction(connection)
        if transaction is None:
            return
        try:
            self._reach("before a session's commit")
        except Outage:
            transaction.is_committing = False
            transaction.connection.roll_back()
            raise
        # A crash just after the commit raises nothing, but every later commit fails.
        transaction.on_commit = (self._note_commit, *transaction.on_commit)

    def _note_commit(self) -> None:
        with suppress(Outage):
            self._reach("after a session's commit")
