"""One step, and the rules for what follows a try of it. Nothing here waits or writes."""

import inspect
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import is_dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, TypedDict

from pydantic import BaseModel

from surefoot.core.endings import Ending
from surefoot.core.errors import Failure, Outage
from surefoot.core.quantities import Duration, parse_duration
from surefoot.core.signatures import Shape, shape_of
from surefoot.db.faults import explain
from surefoot.operations.calls import as_raised_on_purpose
from surefoot.operations.digests import digest_call
from surefoot.operations.journal import UNDO, StepRecord, StepState

# Providers forget a key after a day.
LONGEST_TRYING = 23 * 3600
_LONGEST_PAUSE = 900
# A provider gives these before it looks at the key, so they say nothing of an earlier try.
_SETTLES_NOTHING = (401, 403, 429)
_DATA = (dict, list, set, BaseModel)
_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_SUPPLIED = frozenset({"session", "derived_key"})


class StepOptions(TypedDict, total=False):
    name: str
    undo: Callable[..., Any]
    timeout: Duration
    rerun_safe: bool
    outside_effects: bool


class Kind(Enum):
    # All that it does commits with its result.
    TRANSACTION = auto()
    # It acts outside, and repeating it does no harm.
    REPEATABLE = auto()
    NEVER_TWICE = auto()


class Step:
    """A mistake in its options or arguments shows here, before it has done anything."""

    def __init__(
        self,
        identify: Callable[[str], str],
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: StepOptions,
    ) -> None:
        for unknown in options.keys() - StepOptions.__annotations__.keys():
            raise TypeError(f"step() has no argument named {unknown}.")
        self.id = identify(options.get("name") or _name_of(function))
        self.is_undo = self.id.endswith(UNDO)
        self.is_async = inspect.iscoroutinefunction(function)
        self.undo = options.get("undo")
        self._function = function
        self._arguments = arguments
        self._stated_timeout = timeout = options.get("timeout")
        self.timeout = None if timeout is None else parse_duration(timeout)
        if self.timeout == 0:
            raise ValueError("A step's timeout must be above 0.")
        names, self._positional, self._returns = shape = shape_of(function)
        _check_parameters(function, shape, len(arguments))
        if self.undo:
            _check_parameters(self.undo, shape_of(self.undo), 1)
        self.takes_session = "session" in names
        self.takes_key = "derived_key" in names
        if self.takes_key or options.get("rerun_safe"):
            self.kind = Kind.REPEATABLE
        elif self.takes_session and not options.get("outside_effects"):
            self.kind = Kind.TRANSACTION
        else:
            self.kind = Kind.NEVER_TWICE

    def digests(self) -> list[str]:
        return digest_call(self._function, self._arguments)

    def bind(self, supplied: dict[str, Any]) -> Callable[[], Any]:
        """It gets copies of data, as a change to it would be gone when its result is read back."""
        arguments = _arrange(self._positional, map(_copy, self._arguments), supplied)
        return partial(self._function, *arguments, **supplied)

    def undoing(self, result: str) -> "Step":
        """Of the options only the time-out carries over: the rest describe the step itself."""
        assert self.undo is not None
        options: StepOptions = {"name": self.id}
        if self._stated_timeout:
            options["timeout"] = self._stated_timeout
        return Step(lambda id: id + UNDO, self.undo, (self.decode(result),), options)

    def encode(self, value: Any) -> tuple[str, Any]:
        """Give the result as it is stored, and as it is read back from that."""
        returns = self._returns
        value = returns.validator.validate_python(value, from_attributes=True)
        result = returns.serializer.to_json(value, by_alias=False, round_trip=True).decode()
        if (decoded := self.decode(result)) != value and returns.core_schema["type"] != "any":
            raise TypeError(
                f"The result of step {self.id} changes on its way through JSON. Use no SecretStr, "
                "excluded field or validator that alters a value twice."
            )
        return result, decoded

    def decode(self, result: str) -> Any:
        return self._returns.validator.validate_json(result, by_alias=False, by_name=True)


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    if not (name := getattr(function, "__name__", "")).isidentifier():
        raise TypeError("This step has no name by which to find its result again; pass name=.")
    return name


def after_error(
    kind: Kind, record: StepRecord, error: BaseException, failure: Failure, now: float
) -> StepRecord:
    """The step's record after a try that raised. `record` is the one from before that try."""
    text = f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()
    record = record.tried(StepState.WAITING, last_error=text)
    cause = as_raised_on_purpose(error) or error
    ending = Ending.of(failure.status, cause, outside_effects=kind is not Kind.TRANSACTION)
    if kind is Kind.TRANSACTION:
        is_passing = isinstance(explain(error), Outage)
        is_final = not (is_passing or (ending is Ending.REFUSAL and failure.retryable))
    elif ending is not Ending.REFUSAL:
        record, is_final = record._replace(is_unclear=True), False
    else:
        settles = failure.status < 500 and failure.status not in _SETTLES_NOTHING
        is_final = not failure.retryable and (settles or not record.is_unclear)
    if is_final:
        return record._replace(state=StepState.FAILED, is_unclear=False, failure=vars(failure))
    pause = min(2 ** min(record.tries - 1, 20), _LONGEST_PAUSE) * random.uniform(0.75, 1.25)
    return record._replace(until=now + max(pause, _asked_for(cause)))


def why_not_again(kind: Kind, record: StepRecord, now: float) -> str | None:
    """Why a step that has no result must not be tried again, if so."""
    if record.is_unclear and kind is Kind.NEVER_TWICE:
        return "may have acted, and is not safe to repeat"
    if max(now, record.until) - record.since > LONGEST_TRYING:
        return "has had no clear answer, and its 23 hours of tries are over"
    return None


def _copy(value: Any) -> Any:
    is_model = isinstance(value, BaseModel) and not (
        value.model_extra or value.__private_attributes__
    )
    if is_model and _ATOMS.issuperset(map(type, vars(value).values())):
        # A flat model has nothing for a deep copy to go into.
        return copy(value)
    if isinstance(value, _DATA) or is_dataclass(value):
        # It may hold a client or a lock.
        with suppress(TypeError):
            return deepcopy(value)
    return value


def _asked_for(error: BaseException) -> float:
    """The seconds that the error says to wait, in its `retry_after` or its header."""
    headers = getattr(error, "headers", None)
    stated = headers.items() if isinstance(headers, dict) else ()
    header = next((value for name, value in stated if name.lower() == "retry-after"), 0)
    try:
        return min(float(getattr(error, "retry_after", None) or header), 2 * LONGEST_TRYING)
    except (TypeError, ValueError):
        return 0


def _arrange(
    positional: tuple[str, ...], data: Iterable[Any], supplied: dict[str, Any]
) -> list[Any]:
    """The arguments by position. What is supplied moves there if it comes before any data."""
    arguments = list(data)
    for place, name in enumerate(positional):
        if name in supplied and place < len(arguments):
            arguments.insert(place, supplied.pop(name))
    return arguments


def _check_parameters(function: Callable[..., Any], shape: Shape, given: int) -> None:
    data = shape.names - _SUPPLIED
    if len(data) != given or not data.issubset(shape.positional):
        # It may have defaults, or take any number.
        supplied = dict.fromkeys(shape.names & _SUPPLIED)
        arguments = _arrange(shape.positional, [None] * given, supplied)
        try:
            inspect.signature(function).bind(*arguments, **supplied)
        except TypeError as error:
            raise TypeError(
                f"{function!r} cannot be called with {given} argument(s): {error}. An undo "
                "takes one, the result of its step."
            ) from None
