"""A crash within the test's own process: from one moment on, the service can store nothing."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from sqlalchemy import event

from surefoot.core.errors import Outage
from surefoot.core.logs import request_id
from surefoot.db.connection import DriverConnection
from surefoot.db.runner import EngineRunner
from surefoot.db.statements import CHANGES_ROWS

_KEYS_OR_OPERATIONS = re.compile(r"surefoot[._](?:idempotency_keys|operations|operation_steps)\b")


class Cutter:
    """Counts the moments just before and just after each commit, and crashes at one of them."""

    def __init__(self, moment: int) -> None:
        self.moments: list[str] = []
        self.has_crashed = False
        self._moment = moment

    @contextmanager
    def watching(self, runners: Iterable[EngineRunner], own: list[EngineRunner]) -> Iterator[None]:
        """`own` are the runners of the library's single statements; the rest serve sessions."""
        with ExitStack() as patches:
            for runner in runners:
                tap = self._tap_own if runner in own else self._tap_session
                patches.enter_context(patch.object(runner, "connect", _then(runner.connect, tap)))
            yield

    def _pass(self, moment: str) -> None:
        if not self.has_crashed:
            self.has_crashed = len(self.moments) == self._moment
            self.moments.append(moment)
        self._refuse_if_crashed()

    def _refuse_if_crashed(self) -> None:
        if self.has_crashed:
            raise Outage("the test has cut it off")

    def _tap_own(self, connection: DriverConnection) -> None:
        run, commit, has_written = connection.run_text, connection.commit_on_driver, False

        def run_text(statement: str, values: Any = ()) -> Any:
            nonlocal has_written
            if _KEYS_OR_OPERATIONS.search(statement):
                if CHANGES_ROWS.match(statement) and not has_written:
                    has_written = True
                    self._pass("before Surefoot's record of a key or a step")
                elif request_id.get() != "-":
                    # The runner's own polling goes on, as another process's would.
                    self._refuse_if_crashed()
            return run(statement, values)

        def commit_on_driver() -> None:
            commit()
            if has_written:
                self._pass("after Surefoot's record of a key or a step")

        vars(connection).update(run_text=run_text, commit_on_driver=commit_on_driver)

    def _tap_session(self, connection: DriverConnection) -> None:
        end, commits = connection.ended, 0

        def ended() -> None:
            nonlocal commits
            end()
            if connection.commits > commits:
                commits = connection.commits
                self._pass("after a session's commit")

        event.listen(connection, "commit", lambda _: self._pass("before a session's commit"))
        vars(connection).update(ended=ended)


def _then(
    connect: Callable[..., DriverConnection], tap: Callable[[DriverConnection], None]
) -> Callable[..., DriverConnection]:
    def connect_and_tap(*args: Any, **kwargs: Any) -> DriverConnection:
        tap(connection := connect(*args, **kwargs))
        return connection

    return connect_and_tap
