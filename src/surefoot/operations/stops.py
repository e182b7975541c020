"""The exceptions that stop a run of an operation, and the state that says whether it must stop."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from surefoot.core.errors import Failure

is_in_step = ContextVar("surefoot_in_step", default=False)


class Stopped(BaseException):
    """Unwinds a function that must stop. `except Exception` does not catch it."""


class Cancelled(Stopped):
    """The operation's caller, or its parent, has cancelled it."""


class Closed(Stopped):
    """An operator has ended the operation while it was running."""


class TakenOver(Stopped):
    """The operation no longer belongs to this run, so the run must commit nothing."""


class OutOfTime(Stopped):
    """The worker's own time limit, such as Celery's, has passed."""


@dataclass(eq=False)
class Paused(Stopped):
    """The operation goes back to the queue, due after `seconds` or as soon as it is woken."""

    seconds: float


@dataclass(eq=False)
class Failed(Stopped):
    """The operation's steps have been undone, and it is to end with this failure."""

    failure: Failure
    # The exception's class and attributes, from which a parent operation raises it again.
    raised: dict[str, Any] | None = None


@dataclass(eq=False)
class NeedsOperator(Stopped):
    """The operation cannot go on safely until a person has looked at it."""

    # The step that an operator can have run again, or accept as done.
    step: str | None
    reason: str
    # The type that the step's result must have, where that is known.
    returns: TypeAdapter[Any] | None = None

    def result_schema(self) -> dict[str, Any] | None:
        """Describe that type as JSON Schema, for a console that does not have the step's code."""
        try:
            return self.returns.json_schema(by_alias=False) if self.returns else None
        except PydanticUserError:
            return None


class Control:
    """Whether one run must stop, and why. A `def` function uses it from its own thread."""

    def __init__(self, *, is_cancellable: bool, may_have_acted: bool) -> None:
        # The first reason to stop is final, whatever the function does with the exception.
        self.reason: Stopped | None = None
        self.is_cancel_asked = False
        # Whether interrupting the function could leave an effect that nobody knows of.
        self.may_have_acted = may_have_acted
        # Whether an earlier run may have used the derived key longer ago than a provider keeps it.
        self.has_stale_key = False
        # Set when the worker is shutting down.
        self.is_draining = False
        self._is_cancellable = is_cancellable
        self._lock = threading.Lock()

    def stop(self, reason: Stopped) -> Stopped:
        self.reason = self.reason or reason
        return self.reason

    def check(self) -> None:
        if self.reason is not None:
            raise self.reason

    def pause_if_draining(self) -> None:
        """Leave the next step, or the next item of a batch, to another worker."""
        if self.is_draining:
            raise Paused(0)

    def begin_acting(self) -> None:
        """Note that the function may now have effects, so a cancellation must not interrupt it."""
        with self._lock:
            self.check()
            self.may_have_acted = True

    def ask_to_cancel(self) -> bool:
        """Note a cancellation, and return whether the function may be interrupted where it is."""
        with self._lock:
            self.is_cancel_asked = self._is_cancellable
            if interrupts := self.is_cancel_asked and not self.may_have_acted:
                self.stop(Cancelled())
            return interrupts
