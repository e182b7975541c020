"""The operations that a service has registered, and the Celery task that can run them."""

import asyncio
from collections.abc import Callable
from typing import Any

from surefoot.core.errors import ConfigurationError
from surefoot.core.portal import Portal
from surefoot.operations.calls import WaitingThread
from surefoot.operations.definitions import Definition, OperationOptions
from surefoot.operations.runner import Runner, Send
from surefoot.operations.starting import RegisteredOperation, Runners
from surefoot.operations.stops import OutOfTime
from surefoot.operations.store import Hooks

CELERY_TASK = "surefoot.run_operation"


class Catalog:
    """The registered operations, which all of a service's event loops share."""

    def __init__(self, portal: Portal, runners: Runners) -> None:
        self.known: dict[str, Definition] = {}
        # Called when the first operation is registered. An app with none has no routes for them.
        self.when_needed: list[Callable[[], None]] = []
        self.hooks = Hooks()
        self.runners = runners
        self.portal = portal
        self._send: Send | None = None

    def register(
        self, name: str, function: Callable[..., Any], options: OperationOptions
    ) -> RegisteredOperation:
        definition = Definition(name, function, options)
        if name in self.known:
            raise ConfigurationError(f"The operation {name} is registered twice.")
        self.known[name] = definition
        while self.when_needed:
            self.when_needed.pop()()
        self.hooks.nudge_runners()
        return RegisteredOperation(definition, self.runners)

    def serve(self, runner: Runner) -> None:
        runner.serve(lambda: self._send)

    def use_celery(self, celery: Any, **options: Any) -> None:
        # The table, not the broker, decides what is retried, so the message needs no guarantees.
        @celery.task(name=CELERY_TASK, ignore_result=True, shared=False, lazy=False, **options)  # type: ignore[untyped-decorator]
        def run_operation(id: str) -> None:
            self._run_here(id)

        self._send = lambda id: run_operation.apply_async([id], retry=False)

    def _run_here(self, id: str) -> None:
        """Run an operation for a Celery task, and wait until the run is over.

        A `def` function runs in this thread, because that is where Celery's time limit raises.
        """
        runner, thread = self.runners.blocking(), WaitingThread()
        if (running := self.portal.call(runner.begin_for_broker(id, thread.submit))) is not None:
            work = asyncio.run_coroutine_threadsafe(asyncio.wait([running.task]), runner.loop)
            interrupt = running.job.interrupt
            thread.wait(work, lambda: runner.loop.call_soon_threadsafe(interrupt, OutOfTime()))
