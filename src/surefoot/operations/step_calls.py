"""The calls of `context.step`: what their options mean, and when two may share a name."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, TypedDict

from surefoot.core.quantities import Duration, parse_duration
from surefoot.core.signatures import Shape, is_async, shape_of
from surefoot.operations.retries import Retry, StepKind
from surefoot.operations.values import digest_arguments

# The parameters of a step that the engine fills in.
_SUPPLIED = frozenset({"session", "derived_key"})
_LOCALS = ".<locals>."

_DIFFERENT_FUNCTIONS = (
    "Two steps are named {name}, but differ in their function or in an argument that is not data, "
    "so a resumed operation could mix them up. Give each its own name=, or call one function and "
    "pass what differs as data"
)
_SAME_ARGUMENTS = (
    "Two steps are named {name} and have the same arguments, but their function is defined inside "
    "another function, whose variables it may read. A resumed operation could therefore mix them "
    "up. Pass what differs as an argument, or give each call its own name="
)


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
        # The step gets copies of its data arguments. If it could change the originals, a later
        # run, which skips the finished step, would go on with different values.
        self._arguments = [
            each if position in self.objects else _copy(each)
            for position, each in enumerate(arguments)
        ]

    @property
    def waits_for_operator(self) -> bool:
        """Whether an operator must decide if the tries run out and the step may have acted."""
        matters = self.takes_key or self.undo is not None or self.kind is StepKind.NEVER_TWICE
        return matters and not (self.retry and self.retry.then == "fail")

    def bind(self, supplied: dict[str, Any]) -> Callable[[], Any]:
        arguments = _arrange(self._positional, self._arguments, supplied)
        return partial(self._callable, *arguments, **supplied)

    def _kind(self, rerun_safe: bool | None, outside_effects: bool | None) -> StepKind:
        if rerun_safe is not None:
            return StepKind.REPEATABLE if rerun_safe else StepKind.NEVER_TWICE
        if outside_effects:
            return StepKind.NEVER_TWICE
        if self.takes_key:
            return StepKind.REPEATABLE
        return StepKind.TRANSACTION if self.takes_session else StepKind.NEVER_TWICE


class SharedNames:
    """The rule for steps that share a name, applied to the calls of one run.

    A step is found again by its name and its count, as in `pay#2`. A resumed operation may make
    its calls in another order, as a loop over a `set` does, and only the digest of a call's data
    can show that. So calls that share a name must not be able to differ in anything but their data.
    """

    def __init__(self, operation: Callable[..., Any]) -> None:
        self._operation, _ = _without_partial(operation, ())
        # The function of each name's first call, and that call's arguments that are not data.
        self._first: dict[str, tuple[Callable[..., Any], dict[int, Any]]] = {}
        # The digests of the calls of inner functions.
        self._digests: defaultdict[str, set[str]] = defaultdict(set)

    def admit(self, step: Step) -> str | None:
        """Note a call. If it could be mixed up with an earlier call, return why."""
        function, objects = self._first.setdefault(step.name, (step.function, step.objects))
        if function != step.function or not _are_same_objects(objects, step.objects):
            return _DIFFERENT_FUNCTIONS.format(name=step.name)
        if _is_inner(function, self._operation):
            if step.digest in (digests := self._digests[step.name]):
                return _SAME_ARGUMENTS.format(name=step.name)
            digests.add(step.digest)
        return None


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
    """Return the positional arguments of a call.

    If `session` or `derived_key` is declared before a data parameter, it cannot be passed by
    keyword, so it is moved out of `supplied` and into its position.
    """
    arguments = list(data)
    for position, name in enumerate(positional):
        if name in supplied and position < len(arguments):
            arguments.insert(position, supplied.pop(name))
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


def _are_same_objects(first: dict[int, Any], second: dict[int, Any]) -> bool:
    # Methods are compared by equality, because each look-up of a method makes a new object.
    return first.keys() == second.keys() and all(
        one is second[position] or (inspect.isroutine(one) and one == second[position])
        for position, one in first.items()
    )


def _is_inner(function: Callable[..., Any], operation: Callable[..., Any]) -> bool:
    """Whether the function is defined inside the operation, or inside a helper of it.

    A function that is defined beside the operation, as in an app factory, is not inner. Nor is one
    that a factory has made for a global variable of the operation's module.
    """
    # `functools.wraps` gives a function another's name, but its code keeps the true one.
    true_name = function.__code__.co_qualname if inspect.isfunction(function) else ""
    if true_name.startswith(f"{getattr(operation, '__qualname__', '')}{_LOCALS}"):
        return True
    scope, is_local, _ = _full_name(function).rpartition(_LOCALS)
    if not is_local or _full_name(operation).startswith(scope + _LOCALS):
        return False
    module = sys.modules.get(getattr(operation, "__module__", ""))
    return not (module and any(value is function for value in [*vars(module).values()]))


def _full_name(function: Callable[..., Any]) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"
