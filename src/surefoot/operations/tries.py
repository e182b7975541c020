"""One step, and the rules for what follows a try of it. Nothing here waits or writes."""

import hashlib
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, is_dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, TypedDict

from pydantic import BaseModel
from pydantic_core import to_json

from surefoot.core.endings import Ending
from surefoot.core.errors import Failure, Outage
from surefoot.core.quantities import Duration, parse_duration
from surefoot.core.signatures import shape_of
from surefoot.db.faults import explain
from surefoot.operations.calls import as_raised_on_purpose
from surefoot.operations.journal import StepRecord, StepState

# Providers forget a key after a day.
LONGEST_TRYING = 23 * 3600
_LONGEST_PAUSE = 900
# A provider gives these before it looks at the key, so they say nothing of an earlier try.
_SETTLES_NOTHING = (401, 403, 429)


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


@dataclass(frozen=True)
class Step:
    id: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: StepOptions

    def __post_init__(self) -> None:
        """A mistake shows before the step has done anything."""
        for unknown in self.options.keys() - StepOptions.__annotations__.keys():
            raise TypeError(f"step() has no argument named {unknown}.")
        if self.timeout == 0:
            raise ValueError("A step's timeout must be above 0.")
        _check_parameters(self.function, len(self.arguments))
        if undo := self.options.get("undo"):
            _check_parameters(undo, 1)

    @property
    def timeout(self) -> float | None:
        timeout = self.options.get("timeout")
        return None if timeout is None else parse_duration(timeout)

    @property
    def kind(self) -> Kind:
        if self.takes("derived_key") or self.options.get("rerun_safe"):
            return Kind.REPEATABLE
        if self.takes("session") and not self.options.get("outside_effects"):
            return Kind.TRANSACTION
        return Kind.NEVER_TWICE

    @cached_property
    def call(self) -> str:
        """A digest of what is called, and with which data."""
        function, arguments = self.function, [*self.arguments]
        while isinstance(function, partial):
            arguments += [*function.args, function.keywords]
            function = function.func
        digest = hashlib.sha256(str(getattr(function, "__module__", "")).encode())
        for argument in filter(_is_data, arguments):
            with suppress(ValueError):
                digest.update(to_json(argument, bytes_mode="hex", fallback=lambda _: None) + b",")
        return digest.hexdigest()[:16]

    def bind(self, supplied: dict[str, Any]) -> Callable[[], Any]:
        """It gets copies of data, as a change to it would be gone when its result is read back."""
        return partial(self.function, *map(_copy, self.arguments), **supplied)

    def takes(self, parameter: str) -> bool:
        return parameter in shape_of(self.function)[0]

    def undoing(self, result: str) -> "Step":
        """Of the options only the time-out carries over: the rest describe the step itself."""
        timeout = self.options.get("timeout")
        options: StepOptions = {"timeout": timeout} if timeout else {}
        return Step(f"{self.id}:undo", self.options["undo"], (self.decode(result),), options)

    def encode(self, value: Any) -> str:
        returns = shape_of(self.function)[1]
        value = returns.validate_python(value, from_attributes=True)
        result = returns.dump_json(value, by_alias=False, round_trip=True).decode()
        if self.decode(result) != value and returns.core_schema["type"] != "any":
            raise TypeError(
                f"The result of step {self.id} changes on its way through JSON. Use no SecretStr, "
                "excluded field or validator that alters a value twice."
            )
        return result

    def decode(self, result: str) -> Any:
        return shape_of(self.function)[1].validate_json(result, by_alias=False, by_name=True)


def name_of(function: Callable[..., Any]) -> str:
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
    record = record._replace(tries=record.tries + 1, last_error=text)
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
        return record._replace(state=StepState.FAILED, is_unclear=False, failure=asdict(failure))
    pause = min(2 ** min(record.tries - 1, 20), _LONGEST_PAUSE) * random.uniform(0.75, 1.25)
    return record._replace(state=StepState.WAITING, until=now + max(pause, _asked_for(cause)))


def why_not_again(kind: Kind, record: StepRecord, now: float) -> str | None:
    """Why a step that has no result must not be tried again, if so."""
    if record.is_unclear and kind is Kind.NEVER_TWICE:
        return "may have acted, and is not safe to repeat"
    if max(now, record.until) - record.since > LONGEST_TRYING:
        return "has had no clear answer, and its 23 hours of tries are over"
    return None


def _is_data(value: Any) -> bool:
    """Anything but an iterator, which reading would use up."""
    return not isinstance(value, Iterator)


def _copy(value: Any) -> Any:
    if isinstance(value, BaseModel | dict | list | set) or is_dataclass(value):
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


def _check_parameters(function: Callable[..., Any], given: int) -> None:
    names = shape_of(function)[0]
    if len(names - {"session", "derived_key"}) != given:
        # It may have defaults, or take any number.
        supplied = dict.fromkeys(names & {"session", "derived_key"})
        try:
            inspect.signature(function).bind(*[None] * given, **supplied)
        except TypeError as error:
            raise TypeError(
                f"{function!r} cannot be called with {given} argument(s): {error}. An undo "
                "takes one, the result of its step."
            ) from None
