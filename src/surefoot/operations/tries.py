"""One call of `context.step`: its function, its arguments and what its options mean."""

import inspect
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, TypedDict

from surefoot.core.quantities import Duration, parse_duration
from surefoot.core.signatures import Shape, is_async, shape_of
from surefoot.operations.retries import Kind, Retry
from surefoot.operations.values import digest_arguments

_SUPPLIED = frozenset({"session", "derived_key"})


class StepOptions(TypedDict, total=False):
    name: str
    undo: Callable[..., Any]
    timeout: Duration
    retry: Retry
    rerun_safe: bool
    outside_effects: bool


class Step:
    """A step that is about to run. A mistake in its options or arguments raises here."""

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: StepOptions
    ) -> None:
        for unknown in options.keys() - StepOptions.__annotations__.keys():
            raise TypeError(f"step() has no argument named {unknown}.")
        inner, given = _without_partial(function, arguments)
        self.name = options.get("name") or _name_of(inner)
        self.undo = options.get("undo")
        self.retry = options.get("retry")
        if not isinstance(self.retry, Retry | None):
            raise TypeError(f"A step's retry must be a Retry(...), not {self.retry!r}.")
        timeout = options.get("timeout")
        self.timeout = None if timeout is None else parse_duration(timeout)
        if self.timeout == 0:
            raise ValueError("A step's timeout must be above 0.")
        names, self._positional, self.returns = shape = shape_of(function)
        _check_parameters(function, shape, len(arguments))
        if self.undo:
            _check_parameters(self.undo, shape_of(self.undo), 1)
        self.is_async = is_async(function)
        self.takes_session = "session" in names
        self.takes_key = "derived_key" in names
        self.kind = self._kind(options.get("rerun_safe"), options.get("outside_effects"))
        # `objects` holds the arguments that are not data, such as an HTTP client, by position.
        self.digest, self.objects = digest_arguments(given)
        # The function itself, without any `partial` around it.
        self.function = inner
        self._callable = function
        # The step gets copies of data. A change to the original would be missing in a later run,
        # which reads the step's result back and does not call it.
        self._arguments = [
            each if place in self.objects else _copy(each) for place, each in enumerate(arguments)
        ]

    @property
    def waits_for_operator(self) -> bool:
        """Whether a person must settle the step if its tries run out after an unclear one."""
        matters = self.takes_key or self.undo is not None or self.kind is Kind.NEVER_TWICE
        return matters and not (self.retry and self.retry.then == "fail")

    def bind(self, supplied: dict[str, Any]) -> Callable[[], Any]:
        arguments = _arrange(self._positional, self._arguments, supplied)
        return partial(self._callable, *arguments, **supplied)

    def _kind(self, rerun_safe: bool | None, outside_effects: bool | None) -> Kind:
        if rerun_safe is not None:
            return Kind.REPEATABLE if rerun_safe else Kind.NEVER_TWICE
        if outside_effects:
            return Kind.NEVER_TWICE
        if self.takes_key:
            return Kind.REPEATABLE
        return Kind.TRANSACTION if self.takes_session else Kind.NEVER_TWICE


def _copy(data: Any) -> Any:
    try:
        return deepcopy(data)
    except TypeError:
        # A model's private attribute may hold a client or a lock.
        return data


def _without_partial(
    function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Callable[..., Any], list[Any]]:
    """Return the function inside any `partial`, and the arguments followed by the partial's."""
    given = list(arguments)
    while isinstance(function, partial):
        given += [*function.args, *function.keywords, *function.keywords.values()]
        function = function.func
    return function, given


def _name_of(function: Callable[..., Any]) -> str:
    if not (name := getattr(function, "__name__", type(function).__name__)).isidentifier():
        raise TypeError("This step has no name by which to find its result again; pass name=.")
    return name


def _arrange(
    positional: tuple[str, ...], data: Iterable[Any], supplied: dict[str, Any]
) -> list[Any]:
    """Return the positional arguments. A supplied one joins them if it comes before any data."""
    arguments = list(data)
    for place, name in enumerate(positional):
        if name in supplied and place < len(arguments):
            arguments.insert(place, supplied.pop(name))
    return arguments


def _check_parameters(function: Callable[..., Any], shape: Shape, given: int) -> None:
    data = shape.names - _SUPPLIED
    if len(data) != given or not data.issubset(shape.positional):
        # The function may still fit, if it has defaults or takes `*args`.
        supplied = dict.fromkeys(shape.names & _SUPPLIED)
        arguments = _arrange(shape.positional, [None] * given, supplied)
        try:
            inspect.signature(function).bind(*arguments, **supplied)
        except TypeError as error:
            raise TypeError(
                f"{function!r} cannot be called with {given} argument(s): {error}. An undo "
                "takes one, the result of its step."
            ) from None
