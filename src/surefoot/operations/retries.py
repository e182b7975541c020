"""The rules for trying a step again. Nothing here waits or writes."""

import random
from enum import Enum, auto
from typing import Literal

from surefoot.core.endings import Ending
from surefoot.core.quantities import Duration, parse_duration
from surefoot.operations.failures import Explained, is_outage, is_overload, least_pause
from surefoot.operations.journal import StepRecord, StepState

# Some providers forget an idempotency key after 6 hours.
KEY_LIFETIME = 5 * 3600.0
# A provider sends these statuses before it looks at the key, so they do not show whether an
# earlier try has acted.
_SETTLES_NOTHING = (401, 403, 429)
_LONGEST_PAUSE = 365 * 86400.0


class StepKind(Enum):
    """What repeating a step would do."""

    # All that the step does commits with its result.
    TRANSACTION = auto()
    # The step acts outside the database, and repeating it does no harm.
    REPEATABLE = auto()
    # The step acts outside the database, and repeating it could repeat its effect.
    NEVER_TWICE = auto()


class Retry:
    """How often, and for how long, a step is tried. Pass it as `context.step(..., retry=)`.

    With a `Retry`, a step that takes only `session` is also tried again after an error.

    Args:
        attempts: The most tries, the first included. By default there is no limit.
        within: No try begins later than this after the first. The default is 5 hours, because
            some providers forget an idempotency key after 6.
        pause: The first pause between tries. Each later pause is about twice the one before.
        max_pause: The longest pause, unless an error's `Retry-After` asks for more. The default
            is 15 minutes.
        then: What happens when the tries run out and the step may have acted. With `"unknown"`
            the operation waits for an operator. With `"fail"` the step raises its last error.
    """

    def __init__(
        self,
        *,
        attempts: int | None = None,
        within: Duration | None = None,
        pause: Duration = "1s",
        max_pause: Duration | None = None,
        then: Literal["unknown", "fail"] = "unknown",
    ) -> None:
        if attempts is not None and not (type(attempts) is int and attempts > 0):
            raise ValueError(f"Retry's attempts must be 1 or more, not {attempts!r}.")
        if then not in ("unknown", "fail"):
            raise ValueError(f'Retry\'s then must be "unknown" or "fail", not {then!r}.')
        self.attempts = attempts
        self.within = None if within is None else _seconds("within", within)
        self.pause = _seconds("pause", pause)
        self.max_pause = (
            max(self.pause, 900) if max_pause is None else _seconds("max_pause", max_pause)
        )
        self.then = then


def _seconds(name: str, duration: Duration) -> float:
    try:
        return parse_duration(duration)
    except ValueError as error:
        raise ValueError(f"Retry's {name} is {duration!r}; {error}.") from None


_DEFAULT = Retry()


def after_error(
    kind: StepKind,
    retry: Retry | None,
    before: StepRecord,
    error: BaseException,
    explained: Explained,
    now: float,
) -> StepRecord:
    """Return a step's record after a try that raised. `before` is its record before that try."""
    failure, on_purpose, raised = explained
    text = f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()
    is_outside = kind is not StepKind.TRANSACTION
    record = before.tried(StepState.WAITING, last_error=text, failure=vars(failure), raised=raised)
    if is_overload(error) and kind is not StepKind.NEVER_TWICE:
        # Overload uses up no try, although the step may have acted before it had to wait.
        delayed = record._replace(tries=before.tries, is_unclear=is_outside)
        return delayed._replace(until=now + random.uniform(0.5, 1.5))
    ending = Ending.of(failure.status, on_purpose or error, outside_effects=is_outside)
    is_refusal = ending is Ending.REFUSAL
    if is_refusal and (on_purpose or not retry):
        # This try has done nothing. If an earlier try may have acted, the step fails only on an
        # answer that rules that out too.
        settles = failure.status < 500 and failure.status not in _SETTLES_NOTHING
        is_final = not failure.retryable and (settles or not record.is_unclear)
    elif is_outside:
        # This try may have acted. `why_tries_are_over` decides whether another may follow.
        record, is_final = record._replace(is_unclear=True), False
    else:
        # All that the try did has been rolled back.
        is_final = not (retry or is_outage(error))
    if is_final:
        return record._replace(state=StepState.FAILED, is_unclear=False)
    retry = retry or _DEFAULT
    pause = retry.pause * 2 ** min(record.tries - 1, 40) * random.uniform(0.75, 1.25)
    pause = max(min(pause, retry.max_pause), least_pause(error, on_purpose))
    return record._replace(until=now + min(pause, _LONGEST_PAUSE))


def why_tries_are_over(
    kind: StepKind, retry: Retry | None, record: StepRecord, now: float
) -> str | None:
    """Return why a step that has no result must not be tried again, or None if it may be."""
    retry = retry or _DEFAULT
    if kind is StepKind.NEVER_TWICE and record.is_unclear and record.tries:
        return "may have acted, and is not safe to repeat"
    if retry.attempts is not None and record.tries >= retry.attempts:
        return (
            f"has had no clear answer in {record.tries} {'try' if record.tries == 1 else 'tries'}"
        )
    # The default limit exists because a provider forgets its keys. For a step without a key, only
    # the time at which the try was due counts, so that a long backlog does not fail the step.
    is_strict = retry.within is not None or kind is StepKind.REPEATABLE
    begins_at = max(now, record.until) if is_strict else record.until
    within = KEY_LIFETIME if retry.within is None else retry.within
    if (record.tries or record.is_unclear) and begins_at - record.since > within:
        return "has had no clear answer, and its time for tries is over"
    return None
