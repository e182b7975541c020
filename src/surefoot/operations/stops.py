"""The reasons for which an operation's function is stopped, and who may stop it when."""

import threading
import time
from contextvars import ContextVar
from dataclasses import dataclass

from surefoot.core.errors import Failure

# How long a function has to stop before it is left behind.
_GRACE = 3.0

is_in_step = ContextVar("surefoot_in_step", default=False)


class Stopped(BaseException):
    """Unwinds a function that must stop. Like a cancellation, `except Exception` lets it by."""


class Cancelled(Stopped):
    pass


class TakenOver(Stopped):
    """Its lease lapsed, and another worker has it."""


class OutOfTime(Stopped):
    """Its worker's own time limit has passed."""


@dataclass(eq=False)
class Paused(Stopped):
    """It is to be run again later, by any worker."""

    seconds: float


@dataclass(eq=False)
class Failed(Stopped):
    """Its steps, if any, are undone, and it is to end with this failure."""

    failure: Failure


@dataclass(eq=False)
class NeedsOperator(Stopped):
    # The step that an operator can have run again, or accept as done.
    step: str | None
    reason: str


class Control:
    """Shared by one run's function, steps and watcher. A `def` function uses it from its thread."""

    def __init__(self, *, is_cancellable: bool, may_have_acted: bool) -> None:
        # The first reason stands, whatever the function does with the exception.
        self.reason: Stopped | None = None
        self.is_cancel_asked = False
        # Whether stopping it at any point might leave an effect that nobody knows of.
        self.may_have_acted = may_have_acted
        self._is_cancellable = is_cancellable
        self._deadline: float | None = None
        self._lock = threading.Lock()

    def stop(self, reason: Stopped) -> Stopped:
        self.reason = self.reason or reason
        return self.reason

    def check(self) -> None:
        if self.reason is not None:
            raise self.reason

    def begin_acting(self) -> None:
        with self._lock:
            self.check()
            self.may_have_acted = True

    def ask_to_cancel(self) -> bool:
        """Give whether the function is to be interrupted where it is."""
        with self._lock:
            self.is_cancel_asked = self._is_cancellable
            if interrupts := self.is_cancel_asked and not self.may_have_acted:
                self.stop(Cancelled())
            return interrupts

    def grace_left(self) -> float:
        """It begins at the first call, so a function and its step share it."""
        self._deadline = self._deadline or time.monotonic() + _GRACE
        return max(self._deadline - time.monotonic(), 0.05)
