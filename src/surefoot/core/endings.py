"""What the way in which work ended says about its effects."""

from enum import Enum, auto

from surefoot.core.errors import ApiError

# A time-out, or the failure of something that the work called, may have come after an effect.
_MAY_FOLLOW_AN_EFFECT = (408, 424)


class Ending(Enum):
    SUCCESS = auto()
    # The work says that nothing happened.
    REFUSAL = auto()
    # The database has failed.
    OUTAGE = auto()
    # Any other failure, which may have left effects.
    FAULT = auto()
    # Its worker has died, or its task was cancelled.
    DEATH = auto()

    @classmethod
    def of(
        cls, status: int, error: BaseException | None = None, *, outside_effects: bool = False
    ) -> "Ending":
        """`error` is the exception that became this status, if one did."""
        if status < 400:
            return cls.SUCCESS
        if isinstance(error, ApiError):
            if error.nothing_happened:
                return cls.REFUSAL
            if error.code.startswith("IDEMPOTENT_"):
                return cls.FAULT
        elif error is not None and outside_effects:
            # An escaped database error reads as a 4xx, yet says nothing of a card charged before.
            return cls.FAULT
        return cls.FAULT if status >= 500 or status in _MAY_FOLLOW_AN_EFFECT else cls.REFUSAL
