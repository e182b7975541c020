"""The ways in which a handler or a step can end, which decide whether it may run again."""

from enum import Enum, auto

from surefoot.core.errors import ApiError

# Unlike other 4xx, a time-out (408) or a failed dependency (424) may come after a side effect.
_MAY_FOLLOW_AN_EFFECT = (408, 424)


class Ending(Enum):
    """How a piece of work ended, classified by what it may have left behind."""

    SUCCESS = auto()
    # The work refused the request, and so promises that it had no effect.
    REFUSAL = auto()
    # The database has failed.
    OUTAGE = auto()
    # Any other failure, which may have left effects.
    FAULT = auto()
    # The worker process has died, or the work's task was cancelled.
    DEATH = auto()

    @classmethod
    def of(
        cls, status: int, error: BaseException | None = None, *, outside_effects: bool = False
    ) -> "Ending":
        """Classify a response's status. `error` is the exception that caused it, if any."""
        if status < 400:
            return cls.SUCCESS
        if isinstance(error, ApiError):
            if error.nothing_happened:
                return cls.REFUSAL
            if error.code.startswith("IDEMPOTENT_"):
                return cls.FAULT
        elif error is not None and outside_effects:
            # A violated constraint is sent as a 4xx, but the work may have had an outside effect
            # before it, such as charging a card.
            return cls.FAULT
        return cls.FAULT if status >= 500 or status in _MAY_FOLLOW_AN_EFFECT else cls.REFUSAL
