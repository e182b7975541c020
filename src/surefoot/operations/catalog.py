"""A service's operations: which there are, and who runs them."""

import asyncio
from collections.abc import Callable
from typing import Any

from surefoot.core.errors import ConfigurationError
from surefoot.core.portal import Portal
from surefoot.operations.definitions import Definition, OperationOptions
from surefoot.operations.runner import Runner, Send
from surefoot.operations.starting import Operation, Runners
from surefoot.operations.threads import WaitingThread

CELERY_TASK = "surefoot.run_operation"


class Catalog:
    def __init__(self, portal: Portal, runners: Runners) -> None:
        self.known: dict[str, Definition] = {}
        # Called when the first operation is registered; an app with none has no routes for them.
        self.when_needed: list[Callable[[], None]] = []
        self._runners = runners
        self._portal = portal
        self._send: Send | None = None

    def register(
        self, name: str, function: Callable[..., Any], options: OperationOptions
    ) -> Operation:
        definition = Definition(name, function, options)
        if name in self.known:
            raise ConfigurationError(f"The operation {name} is registered twice.")
        self.known[name] = definition
        while self.when_needed:
            self.when_needed.pop()()
        return Operation(definition, self._runners)

    def serve(self, runner: Runner) -> None:
        runner.serve(lambda: self._send)

    def use_celery(self, celery: Any, **options: Any) -> None:
        # The table, not the broker, decides what is retried, so the message needs no guarantees.
        @celery.task(name=CELERY_TASK, ignore_result=True, shared=False, lazy=False, **options)  # type: ignore[untyped-decorator]
        def run_operation(id: str) -> None:
            self._run_here(id)

        self._send = lambda id: run_operation.apply_async([id], retry=False)

    def _run_here(self, id: str) -> None:
        """A time limit raises in this thread: in a `def` function, or in the wait for the job."""
        runner, thread = self._runners.blocking(), WaitingThread()
        if (job := self._portal.call(runner.claim_for_broker(id, thread.submit))) is not None:
            work = asyncio.run_coroutine_threadsafe(job.run(), runner.loop)
            thread.wait(work, on_signal=lambda: runner.loop.call_soon_threadsafe(job.time_out))
