"""Keeping Python's cycle collector away from requests that are only waiting."""

import gc

# CPython's own first thresholds: up to 3.12, and from 3.13.
_DEFAULTS = (700, 2000)
_ROOM_FOR_WAITING_REQUESTS = 20_000


def make_room_for_requests() -> None:
    """Let more objects build up between collections, unless the app has chosen a threshold.

    Every request waits for its counter, and a dozen waiting ones are enough to start a collection.
    They survive it, age, and so bring on full collections that stall the process for nothing.
    """
    youngest, *older = gc.get_threshold()
    if youngest in _DEFAULTS:
        gc.set_threshold(_ROOM_FOR_WAITING_REQUESTS, *older)
