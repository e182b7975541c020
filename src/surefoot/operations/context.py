"""What an operation's function can ask for and tell."""

import re
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from surefoot.core.caller import Caller
from surefoot.core.quantities import Duration, parse_delay
from surefoot.operations.files import OperationFile, Spool, refuse_in_step
from surefoot.operations.journal import Journal
from surefoot.operations.sealing import Starter
from surefoot.operations.steps import Steps, Work
from surefoot.operations.threads import WaitingThread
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


class OperationContext:
    """Given to the parameter named `context`. Only `step` and `sleep` need `await`."""

    def __init__(
        self, journal: Journal, starter: Starter, output: Output, steps: Steps | None
    ) -> None:
        self.id = journal.id
        # The item that a batch is at; 0 elsewhere.
        self.index = 0
        self._starter = starter
        self._keyring = journal.store.keyring
        self._control = journal.control
        self._output = output
        self._steps = steps

    @property
    def caller(self) -> Caller:
        """Who started it, as a plain `Caller`."""
        if self._starter.caller is None:
            raise LookupError("This operation was started anonymously; pass caller= to start().")
        return self._starter.caller

    @property
    def derived_key(self) -> str:
        """An idempotency key for outside calls: the same on every attempt, and one to an item.

        Once it is read, a cancellation no longer interrupts the function.
        """
        self._control.begin_acting()
        return self._keyring.uuid("operation key", self.id, str(self.index))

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
        """Call `function(*args)` and store its result, which a resumed operation reads back.

        It may also take `session` and `derived_key`. If the operation later fails or is cancelled,
        `undo` is called with that result. A step that has failed raises its `ApiError`.
        """
        steps = self._require_steps()
        return await steps.run(Step(steps.identify, function, args, options))

    def step_sync(
        self, function: Callable[..., T], /, *args: Any, **options: Unpack[StepOptions]
    ) -> T:
        """`step` for a `def` operation. The function runs in the calling thread."""
        steps, thread = self._require_steps(is_blocking=True), WaitingThread()
        work = partial(steps.take, Step(steps.identify, function, args, options), thread.submit)
        result: T = _wait_for(work, steps, thread)
        return result

    async def sleep(self, duration: Duration, *, name: str = "sleep") -> None:
        """Pause for at least this long, holding no worker, connection or thread."""
        steps = self._require_steps()
        work = partial(steps.sleep, steps.identify(name), parse_delay(duration))
        await steps.start(work, steps.loop.create_future())

    def sleep_sync(self, duration: Duration, *, name: str = "sleep") -> None:
        """`sleep` for a `def` operation."""
        steps = self._require_steps(is_blocking=True)
        work = partial(steps.sleep, steps.identify(name), parse_delay(duration))
        _wait_for(work, steps, WaitingThread())

    def progress(self, done: int, total: int | None = None) -> None:
        """Tell pollers how far it is. It is cheap enough to call for every row."""
        self.check_cancelled()
        self._output.progress = (int(done), None if total is None else int(total))

    def check_cancelled(self) -> None:
        """End the function here if it was cancelled, or if its worker is shutting down."""
        self._control.check()
        if self._steps is not None:
            self._steps.check_cancelled()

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

    def _require_steps(self, *, is_blocking: bool = False) -> Steps:
        if self._steps is None:
            raise TypeError(
                "An operation in steps takes no `session` of its own and is no batch. Give the "
                "session to the steps that write."
            )
        if is_blocking and threading.get_ident() == self._steps.loop_thread:
            raise TypeError("This operation is async; use `await context.step(...)` or `sleep`.")
        return self._steps


def _wait_for(work: Work, steps: Steps, thread: WaitingThread) -> Any:
    answer: Future[Any] = Future()
    steps.loop.call_soon_threadsafe(steps.start, work, answer)
    return thread.wait(answer)
