"""A crash within the test's own process: from one moment on, the service can store nothing."""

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

# The tables whose rows say what has been done. Counters and signs of life are left alone.
_TABLES = frozenset({"claims", "idempotency_keys", "operations", "operation_steps"})


class Cutter:
    """Counts the moments just before and just after each commit, and crashes at one of them."""

    def __init__(self, moment: int) -> None:
        self.moments: list[str] = []
        self.has_crashed = False
        self._moment = moment

    @contextmanager
    def watching(self, runners: Iterable[EngineRunner], own: list[EngineRunner]) -> Iterator[None]:
        """`own` are the runners of the library's single statements; the rest serve sessions."""
        # A copy of an engine shares its listeners.
        heard: list[object] = []
        with ExitStack() as undo:
            for runner in runners:
                if runner in own:
                    tapped = partial(self._transact, runner.transact_on)
                    undo.enter_context(patch.object(runner, "transact_on", tapped))
                elif runner.engine.dispatch not in heard:
                    heard.append(runner.engine.dispatch)
                    event.listen(runner.engine, "commit", self._before_commit)
                    undo.callback(event.remove, runner.engine, "commit", self._before_commit)
            yield

    def _pass(self, moment: str) -> None:
        if not self.has_crashed:
            self.has_crashed = len(self.moments) == self._moment
            self.moments.append(moment)
        self._refuse_if_crashed()

    def _refuse_if_crashed(self) -> None:
        if self.has_crashed:
            raise Outage("the test has cut it off")

    def _transact(
        self, transact: Any, connection: Any, function: Callable[..., Any], *args: Any, **more: Any
    ) -> Any:
        has_written = False

        def run(run_with: Any, sql: Sql, parameters: dict[str, Any]) -> Any:
            nonlocal has_written
            if not sql.tables.isdisjoint(_TABLES):
                if sql.writes and not has_written:
                    has_written = True
                    self._pass("before Surefoot's record of a key or a step")
                elif request_id.get() != "-":
                    # The runner's own polling goes on, as another process's would.
                    self._refuse_if_crashed()
            return run_with(sql, parameters)

        def tapped(driver: DriverConnection, *args: Any) -> Any:
            vars(driver)["run_with"] = partial(run, driver.run_with)
            return function(driver, *args)

        result = transact(connection, tapped, *args, **more)
        if has_written:
            self._pass("after Surefoot's record of a key or a step")
        return result

    def _before_commit(self, connection: Connection) -> None:
        transaction = last_transaction(connection)
        if transaction is None:
            return
        try:
            self._pass("before a session's commit")
        except Outage:
            transaction.is_committing = False
            transaction.connection.roll_back()
            raise
        # The session does not hear of this crash, but whatever it does next can store nothing.
        transaction.on_commit = (self._note_commit, *transaction.on_commit)

    def _note_commit(self) -> None:
        with suppress(Outage):
            self._pass("after a session's commit")
