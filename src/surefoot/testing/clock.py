"""Moving a service's clock."""

from contextlib import AbstractContextManager, ExitStack

from surefoot.app import Surefoot
from surefoot.core.quantities import Duration, parse_duration


def move_clock(surefoot: Surefoot, by: Duration) -> AbstractContextManager[object]:
    """Move time on for this service's keys, rate limits, cursors and operations.

    In a `with` block it moves back at the end. The app's own clock stays as it is.
    """
    clock, undo = surefoot._service.clock, ExitStack()
    undo.callback(setattr, clock, "skew_ms", clock.skew_ms)
    clock.skew_ms += round(parse_duration(by) * 1000)
    return undo
