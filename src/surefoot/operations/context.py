"""What an operation's function can ask for and tell."""

import re
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar, Unpack, overload

from surefoot.core.caller import Caller
from surefoot.core.quantities import Duration, parse_delay
from surefoot.core.signatures import adapter_for
from surefoot.operations import events, pauses
from surefoot.operations.definitions import Definition
from surefoot.operations.files import OperationFile, Spool, refuse_in_step
from surefoot.operations.journal import Journal
from surefoot.operations.sealing import Starter
from surefoot.operations.steps import Steps, Work
from surefoot.operations.stops import NeedsOperator
from surefoot.operations.threads import Submit, WaitingThread, in_thread
from surefoot.operations.tries import Step, StepOptions

T = TypeVar("T")

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[ -~]+", re.ASCII)


@dataclass
class Output:
    """What the function gives besides its result. A batch has no spool."""

    spool: Spool | None
    files: dict[str, OperationFile] = field(default_factory=dict)
    progress: tuple[int, int | None] | None = None


class Registered(Protocol):
    """A function that `Surefoot.operation` has registered."""

    definition: Definition


class _Call(NamedTuple):
    id: str
    work: Work
    is_pause: bool = True


class OperationContext:
    """Given to an operation's parameter named `context`.

    Each method that needs `await` has a twin, ending in `_sync`, for a `def` operation.
    """

    def __init__(
        self, journal: Journal, starter: Starter, output: Output, steps: Steps | None
    ) -> None:
        self.id = journal.claimed.id
        # The position of the item that a batch is at. It is 0 in any other operation.
        self.index = 0
        self._starter = starter
        self._journal = journal
        self._control = journal.control
        self._output = output
        self._steps = steps

    @property
    def caller(self) -> Caller:
        """Who started the operation, as a plain `Caller`."""
        if self._starter.caller is None:
            raise LookupError("This operation was started anonymously; pass caller= to start().")
        return self._starter.caller

    @property
    def derived_key(self) -> str:
        """An idempotency key for outside calls: the same on every run, and one for each item.

        Once it is read, a cancellation no longer interrupts the function.
        """
        journal, control = self._journal, self._control
        # Each step has a key and a time limit of its own, so this is for a plain operation.
        if control.has_stale_key and not journal.records:
            reason = "may have used its derived key so long ago that the provider has forgotten it"
            raise control.stop(NeedsOperator(None, reason))
        control.begin_acting()
        return journal.store.keyring.uuid("operation key", self.id, str(self.index))

    @overload
    async def step(
        self, function: Callable[..., Awaitable[T]], /, *args: Any, **options: Unpack[StepOptions]
    ) -> T: ...
    @overload
    async def step(
        self, function: Callable[..., T], /, *args: Any, **options: Unpack[StepOptions]
    ) -> T: ...
    async def step(
        self, function: Callable[..., Any], /, *args: Any, **options: Unpack[StepOptions]
    ) -> Any:
        """Call `function(*args)` and commit its result, which a resumed operation reads back.

        The function may also take `session` and `derived_key`. If the operation later fails or is
        cancelled, `undo` is called with the result. A step that has failed raises its `ApiError`.
        """
        return await self._wait(self._step, in_thread, function, args, options)

    def step_sync(
        self, function: Callable[..., T], /, *args: Any, **options: Unpack[StepOptions]
    ) -> T:
        """`step` for a `def` operation. A `def` step runs in the calling thread."""
        thread = WaitingThread()
        result: T = self._block(self._step, thread.submit, function, args, options, thread=thread)
        return result

    async def sleep(self, duration: Duration, *, name: str = "sleep") -> None:
        """Pause for at least this long, holding no worker, connection or thread."""
        await self._wait(self._sleep, duration, name)

    def sleep_sync(self, duration: Duration, *, name: str = "sleep") -> None:
        self._block(self._sleep, duration, name)

    @overload
    async def wait_for(self, name: str, type: type[T], *, timeout: Duration) -> T: ...
    @overload
    async def wait_for(self, name: str, type: Any = Any, *, timeout: Duration) -> Any: ...
    async def wait_for(self, name: str, type: Any = Any, *, timeout: Duration) -> Any:
        """Pause until an event of this name is sent, and return its payload as a `type`.

        Raises `TimeoutError` if none comes in time, and `ValidationError` if it does not fit.
        """
        return await self._wait(self._event, name, type, timeout)

    @overload
    def wait_for_sync(self, name: str, type: type[T], *, timeout: Duration) -> T: ...
    @overload
    def wait_for_sync(self, name: str, type: Any = Any, *, timeout: Duration) -> Any: ...
    def wait_for_sync(self, name: str, type: Any = Any, *, timeout: Duration) -> Any:
        return self._block(self._event, name, type, timeout)

    async def call(self, operation: Registered, input: Any = None) -> Any:
        """Start another operation as a child, pause until it ends, and return its result."""
        return (await self._wait(self._children, "call", operation, [input], False))[0]

    def call_sync(self, operation: Registered, input: Any = None) -> Any:
        return self._block(self._children, "call", operation, [input], False)[0]

    async def map(
        self, operation: Registered, inputs: Iterable[Any], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Start one child for each input, pause until all have ended, and return their results.

        The first failure is then raised, unless `return_exceptions` puts each in its child's place.
        """
        return list(await self._wait(self._children, "map", operation, inputs, return_exceptions))

    def map_sync(
        self, operation: Registered, inputs: Iterable[Any], *, return_exceptions: bool = False
    ) -> list[Any]:
        return list(self._block(self._children, "map", operation, inputs, return_exceptions))

    def progress(self, done: int, total: int | None = None) -> None:
        """Tell pollers how far the operation is. It is cheap enough to call for every row."""
        self.check_cancelled()
        self._output.progress = (int(done), None if total is None else int(total))

    def check_cancelled(self) -> None:
        """End the function here if it was cancelled, or if its worker has to stop now."""
        self._control.check()
        if self._steps is not None:
            self._steps.replay.check_cancelled()

    def file(self, name: str, media_type: str = "application/octet-stream") -> OperationFile:
        """Begin a file that the caller can download once the operation has succeeded."""
        spool, files = self._output.spool, self._output.files
        refuse_in_step()
        if spool is None:
            raise TypeError("An item of a batch cannot make a file.")
        if not _FILE_NAME.fullmatch(name) or name in files:
            raise ValueError(f"A file needs a name of its own, such as report.csv, not {name!r}.")
        if not _MEDIA_TYPE.fullmatch(media_type):
            raise ValueError(f"{media_type!r} is not a media type, such as text/csv.")
        url = f"{self._starter.status_url(self.id)}/files/{name}"
        files[name] = OperationFile(spool, url, media_type)
        return files[name]

    # Each kind of call checks its arguments, and only then takes its id.

    def _step(self, steps: Steps, submit: Submit, *given: Any) -> _Call:
        step = Step(*given)
        id = steps.replay.identify(step.name, step.callee)
        return _Call(id, partial(steps.take, id, step, submit), is_pause=False)

    def _sleep(self, steps: Steps, duration: Duration, name: str) -> _Call:
        seconds, id = parse_delay(duration), steps.replay.identify(name)
        return _Call(id, partial(pauses.sleep, steps.replay, id, seconds))

    def _event(self, steps: Steps, name: str, type: Any, timeout: Duration) -> _Call:
        adapter, seconds = adapter_for(type), parse_delay(timeout)
        id = steps.replay.identify(f"event:{events.check_name(name)}")
        return _Call(id, partial(pauses.wait_for_event, steps.replay, id, name, adapter, seconds))

    def _children(
        self, steps: Steps, verb: str, operation: Registered, inputs: Any, return_exceptions: bool
    ) -> _Call:
        if not isinstance(definition := getattr(operation, "definition", None), Definition):
            raise TypeError(f"context.{verb} takes an operation; for a function, use context.step.")
        inputs = list(islice(inputs, pauses.MOST_CHILDREN + 1))
        children = pauses.Children(steps.replay, definition, inputs, self._starter)
        id = steps.replay.identify(f"{verb}:{definition.name}")
        return _Call(id, partial(children.results, id, return_exceptions))

    async def _wait(self, prepare: Callable[..., _Call], *args: Any) -> Any:
        steps = self._require_steps()
        return await steps.wait(*prepare(steps, *args))

    def _block(
        self, prepare: Callable[..., _Call], *args: Any, thread: WaitingThread | None = None
    ) -> Any:
        steps = self._require_steps()
        if threading.get_ident() == steps.loop_thread:
            raise TypeError("This operation is async; await the method without `_sync`.")
        answer: Future[Any] = Future()
        steps.loop.call_soon_threadsafe(steps.start, *prepare(steps, *args), answer)
        return (thread or WaitingThread()).wait(answer)

    def _require_steps(self) -> Steps:
        if self._steps is None:
            raise TypeError(
                "An operation in steps takes no `session` of its own and is no batch. Give the "
                "session to the steps that write."
            )
        return self._steps
