"""A service's operations: which there are, and who runs them."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from surefoot.core.caller import Caller
from surefoot.core.errors import ConfigurationError
from surefoot.operations import signals
from surefoot.operations import table as operations
from surefoot.operations.definitions import Operation, OperationOptions
from surefoot.operations.job import Job
from surefoot.operations.runner import Runner, Send
from surefoot.operations.sealing import Starter

if TYPE_CHECKING:
    from surefoot.runtime import Runtime
    from surefoot.service import Service

CELERY_TASK = "surefoot.run_operation"


class Catalog:
    # Set by `install`, without which there is no request.
    starter_of_request: Callable[[Any, Caller | None], Starter]

    def __init__(self, service: "Service") -> None:
        self.known: dict[str, Operation] = {}
        # Called when the first operation is registered; an app with none has no routes for them.
        self.when_needed: list[Callable[[], None]] = []
        self._service = service
        self._send: Send | None = None
        self._serving: WeakSet[Runtime] = WeakSet()

    def register(
        self, name: str, function: Callable[..., Any], options: OperationOptions
    ) -> Operation:
        for unknown in options.keys() - OperationOptions.__annotations__.keys():
            raise TypeError(f"operation() has no argument named {unknown}.")
        operation = Operation(self._service, name, function, options.get("batch", False))
        if operation.name in self.known:
            raise ConfigurationError(f"The operation {operation.name} is registered twice.")
        self.known[operation.name] = operation
        while self.when_needed:
            self.when_needed.pop()()
        return operation

    def starter_of(self, origin: Any, caller: Caller | None) -> Starter:
        """`origin` is what the session serves: a request, another operation, or nothing."""
        if origin is None:
            return Starter(caller)
        if isinstance(origin, Job):
            return origin.starter.on_behalf_of(caller)
        return self.starter_of_request(origin, caller)

    def use_celery(self, celery: Any, **options: Any) -> None:
        service = self._service

        # The table, not the broker, decides what is retried, so the message needs no guarantees.
        @celery.task(name=CELERY_TASK, ignore_result=True, shared=False, lazy=False, **options)  # type: ignore[untyped-decorator]
        def run_operation(id: str) -> None:
            service.portal.call(self._run(id))

        def send(ids: list[str]) -> None:
            for id in ids:
                run_operation.apply_async([id], retry=False)

        self._send = send

    def serve(self, runtime: "Runtime", *, is_worker: bool = False) -> None:
        """Begin to run operations, unless the settings leave that to a worker."""
        if runtime not in self._serving and (is_worker or runtime.settings.operations_runner):
            self._serving.add(runtime)
            runtime.spawn(self._serve(runtime), is_work=True)

    async def _serve(self, runtime: "Runtime") -> None:
        while not self.known:
            await asyncio.sleep(1)

        async def reap() -> int:
            await runtime.pools.side.transact(signals.reap)
            return await runtime.pools.own.transact(operations.reap)

        runtime.reapers.append(reap)
        runner = Runner(runtime, self.known)
        runtime.spawn(runner.keep_rescuing(), is_work=True)
        await (runner.keep_offering(self._send) if self._send else runner.keep_running())

    async def _run(self, id: str) -> None:
        await Job(await self._service.runtime(), self.known, id).run()
