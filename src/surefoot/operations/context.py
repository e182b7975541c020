"""`OperationContext`: what an operation's function calls to take steps, pause and report."""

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
from surefoot.operations.calls import Submit, WaitingThread, in_thread
from surefoot.operations.definitions import Definition
from surefoot.operations.files import OperationFile, Spool, refuse_in_step
from surefoot.operations.journal import Journal
from surefoot.operations.sealing import Starter
from surefoot.operations.step_calls import Step, StepOptions
from surefoot.operations.steps import Steps, Work
from surefoot.operations.stops import NeedsOperator

T = TypeVar("T")

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[ -~]+", re.ASCII)


@dataclass
class Output:
    """What the function produces besides its result. A batch makes no files, so it has no spool."""

    spool: Spool | None
    files: dict[str, OperationFile] = field(default_factory=dict)
    progress: tuple[int, int | None] | None = None


class Registered(Protocol):
    """A function that `Surefoot.operation` has registered."""

    definition: Definition


class _PreparedCall(NamedTuple):
    """The arguments of `Steps.wait` and `Steps.start`."""

    id: str
    work: Work
    is_pause: bool = True


class OperationContext:
    """What a running operation uses to take steps, pause, report progress and make files.

    An operation gets it through a parameter named `context`. Each method that needs `await` has a
    twin whose name ends in `_sync`, for a `def` operation.

    Attributes:
        id (str): The operation's id.
        index (int): The position of the current item in a batch. It is 0 in any other operation.
    """

    def __init__(
        self, journal: Journal, starter: Starter, output: Output, steps: Steps | None
    ) -> None:
        self.id = journal.claimed.id
        self.index = 0
        self._starter = starter
        self._journal = journal
        self._control = journal.control
        self._output = output
        self._steps = steps

    @property
    def caller(self) -> Caller:
        """The caller who started the operation.

        This is always a plain `Caller`. Pass the fields of a subclass in the operation's input.

        Raises:
            LookupError: The operation has no caller, as when a script or a schedule started it.
        """
        if self._starter.caller is None:
            raise LookupError("This operation was started anonymously; pass caller= to start().")
        return self._starter.caller

    @property
    def derived_key(self) -> str:
        """An idempotency key to send with an outside call, for an operation without steps.

        The key is the same on every run of the operation, and each item of a batch has its own.
        Once the function has read the key, a cancellation no longer interrupts the function.
        """
        journal, control = self._journal, self._control
        # Only an operation without steps needs this check. A step's key has its own time limit.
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
        """Call `function(*args)` as a step, whose result is committed before this returns.

        When the operation resumes after a crash or a pause, a finished step is not called again,
        and its stored result is returned instead.

        Args:
            function: A `def` or `async def` function. If it has a parameter named `session`, its
                writes commit with its result. If it has one named `derived_key`, it gets an
                idempotency key for an outside call, and is tried again after an unclear error.
            *args: The function's other arguments. Data is copied, and must be the same each time
                the operation resumes.

        Keyword Args:
            name (str): The name under which the result is stored. The default is the function's.
            undo (Callable): A step that is called with this step's result if the operation later
                fails or is cancelled.
            timeout (Duration): The longest that one try may take, such as `"30s"`.
            retry (Retry): How often, and for how long, the step is tried.
            rerun_safe (bool): Whether the step may be called again when it may already have acted.
                By default it may if it takes `session` or `derived_key`.
            outside_effects (bool): Declares that the step acts outside the database. The step is
                then never called twice, unless `rerun_safe` is true.

        Returns:
            The function's result, as it is read back from storage.

        Raises:
            ApiError: The step has failed. The operation may catch this and go on.
        """
        return await self._wait(self._prepare_step, in_thread, function, args, options)

    def step_sync(
        self, function: Callable[..., T], /, *args: Any, **options: Unpack[StepOptions]
    ) -> T:
        """`step` for a `def` operation. A `def` step without a `timeout` runs in this thread."""
        thread = WaitingThread()
        result: T = self._block(
            self._prepare_step, thread.submit, function, args, options, thread=thread
        )
        return result

    async def sleep(self, duration: Duration, *, name: str = "sleep") -> None:
        """Pause the operation. The pause survives restarts, and holds no worker or connection.

        Args:
            duration: The least time to pause for, such as `"1h"`.
            name: The name under which the pause is stored.
        """
        await self._wait(self._prepare_sleep, duration, name)

    def sleep_sync(self, duration: Duration, *, name: str = "sleep") -> None:
        """`sleep` for a `def` operation."""
        self._block(self._prepare_sleep, duration, name)

    @overload
    async def wait_for(self, name: str, type: type[T], *, timeout: Duration) -> T: ...
    @overload
    async def wait_for(self, name: str, type: Any = Any, *, timeout: Duration) -> Any: ...
    async def wait_for(self, name: str, type: Any = Any, *, timeout: Duration) -> Any:
        """Pause until `surefoot.operations.send` sends the operation an event of this name.

        An event that was sent earlier is kept. Each event is taken once, in the order sent.

        Args:
            name: The event's name.
            type: The type that the event's payload is validated as.
            timeout: The longest time to wait, such as `"1h"`.

        Returns:
            The event's payload.

        Raises:
            TimeoutError: No event came in time.
            pydantic.ValidationError: The payload does not fit `type`.
        """
        return await self._wait(self._prepare_event, name, type, timeout)

    @overload
    def wait_for_sync(self, name: str, type: type[T], *, timeout: Duration) -> T: ...
    @overload
    def wait_for_sync(self, name: str, type: Any = Any, *, timeout: Duration) -> Any: ...
    def wait_for_sync(self, name: str, type: Any = Any, *, timeout: Duration) -> Any:
        """`wait_for` for a `def` operation."""
        return self._block(self._prepare_event, name, type, timeout)

    async def call(self, operation: Registered, input: Any = None) -> Any:
        """Start another operation as a child of this one, and pause until the child ends.

        The child starts once, however often this operation resumes, and is cancelled with it.

        Args:
            operation: A function that is decorated with `Surefoot.operation`.
            input: The child's input.

        Returns:
            The child's result.

        Raises:
            ApiError: The child has failed.
        """
        return (await self._wait(self._prepare_children, "call", operation, [input], False))[0]

    def call_sync(self, operation: Registered, input: Any = None) -> Any:
        """`call` for a `def` operation."""
        return self._block(self._prepare_children, "call", operation, [input], False)[0]

    async def map(
        self, operation: Registered, inputs: Iterable[Any], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Run one child operation for each input, side by side, and pause until all have ended.

        Args:
            operation: A function that is decorated with `Surefoot.operation`.
            inputs: One input for each child, and at most 10,000.
            return_exceptions: Whether to return a failed child's error in place of its result.

        Returns:
            The children's results, in the order of their inputs.

        Raises:
            ApiError: The error of the first child that failed, unless `return_exceptions` is true.
        """
        return list(
            await self._wait(self._prepare_children, "map", operation, inputs, return_exceptions)
        )

    def map_sync(
        self, operation: Registered, inputs: Iterable[Any], *, return_exceptions: bool = False
    ) -> list[Any]:
        """`map` for a `def` operation."""
        return list(
            self._block(self._prepare_children, "map", operation, inputs, return_exceptions)
        )

    def progress(self, done: int, total: int | None = None) -> None:
        """Tell polling clients how far the operation is. It is cheap enough to call for every row.

        Like `check_cancelled`, it stops the function if the operation has been cancelled.

        Args:
            done: How many units of work are finished.
            total: How many there are in all, if that is known.
        """
        self.check_cancelled()
        self._output.progress = (int(done), None if total is None else int(total))

    def check_cancelled(self) -> None:
        """Stop the function here if the operation was cancelled, or if its worker has to stop.

        Call it in the long loops of a `def` operation, whose thread cannot be interrupted. It
        raises a `BaseException`, which `except Exception` does not catch.
        """
        self._control.check()
        if self._steps is not None:
            self._steps.replay.check_cancelled()

    def file(self, name: str, media_type: str = "application/octet-stream") -> OperationFile:
        """Begin a file that the caller can download once the operation has succeeded.

        In an operation with steps, make and write the file between steps, not inside one.

        Args:
            name: The file's name, such as `report.csv`. It must be unique within the operation.
            media_type: The `Content-Type` of the download.

        Returns:
            A file to `write` to. Put its `url` in the operation's result.
        """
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

    # Each kind of call checks its arguments before it takes an id, so a refused call uses up none.

    def _prepare_step(self, steps: Steps, submit: Submit, *given: Any) -> _PreparedCall:
        step = Step(*given)
        id = steps.replay.next_id(step.name, step)
        return _PreparedCall(id, partial(steps.run_step, id, step, submit), is_pause=False)

    def _prepare_sleep(self, steps: Steps, duration: Duration, name: str) -> _PreparedCall:
        seconds, id = parse_delay(duration), steps.replay.next_id(name)
        return _PreparedCall(id, partial(pauses.sleep, steps.replay, id, seconds))

    def _prepare_event(
        self, steps: Steps, name: str, type: Any, timeout: Duration
    ) -> _PreparedCall:
        adapter, seconds = adapter_for(type), parse_delay(timeout)
        id = steps.replay.next_id(f"event:{events.check_name(name)}")
        return _PreparedCall(
            id, partial(pauses.wait_for_event, steps.replay, id, name, adapter, seconds)
        )

    def _prepare_children(
        self, steps: Steps, verb: str, operation: Registered, inputs: Any, return_exceptions: bool
    ) -> _PreparedCall:
        if not isinstance(definition := getattr(operation, "definition", None), Definition):
            raise TypeError(f"context.{verb} takes an operation; for a function, use context.step.")
        inputs = list(islice(inputs, pauses.MOST_CHILDREN + 1))
        children = pauses.Children(steps.replay, definition, inputs, self._starter)
        id = steps.replay.next_id(f"{verb}:{definition.name}")
        return _PreparedCall(id, partial(children.results, id, return_exceptions))

    async def _wait(self, prepare: Callable[..., _PreparedCall], *args: Any) -> Any:
        steps = self._require_steps()
        return await steps.wait(*prepare(steps, *args))

    def _block(
        self, prepare: Callable[..., _PreparedCall], *args: Any, thread: WaitingThread | None = None
    ) -> Any:
        """Hand a call from a `def` operation's thread to the event loop, and wait for it."""
        steps = self._require_steps()
        if threading.get_ident() == steps.loop_thread:
            raise TypeError("This operation is async; await the method without `_sync`.")
        answer: Future[Any] = Future()
        steps.loop.call_soon_threadsafe(steps.start, *prepare(steps, *args), answer)
        return (thread or WaitingThread()).wait(answer)

    def _require_steps(self) -> Steps:
        if self._steps is None:
            raise TypeError(
                "An operation that takes `session`, or is a batch, cannot take steps or pause. "
                "Give the session to the steps that write."
            )
        return self._steps
