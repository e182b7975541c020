"""The rule for steps that share a name.

A step is found again by its name and its count, as in `pay#2`. A resumed operation may make its
calls in another order, as a loop over a `set` does, and only the digest of a call's data can show
that. So calls that share a name must not be able to differ in anything but their data.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from surefoot.operations.tries import Step

_LOCALS = ".<locals>."

_DIFFERENT = (
    "Two steps are named {name}, but differ in their function or in an argument that is not data, "
    "so a resumed operation could mix them up. Give each its own name=, or call one function and "
    "pass what differs as data"
)
_ALIKE = (
    "Two steps are named {name} and have the same arguments, but their function is defined inside "
    "another function, whose variables it may read. A resumed operation could therefore mix them "
    "up. Pass what differs as an argument, or give each call its own name="
)


class SharedNames:
    """The steps that one run has called, by name."""

    def __init__(self, operation: Callable[..., Any]) -> None:
        self._operation = operation
        # The function of each name's first call, and that call's arguments that are not data.
        self._first: dict[str, tuple[Callable[..., Any], dict[int, Any]]] = {}
        # The digests of the calls of inner functions.
        self._digests: defaultdict[str, set[str]] = defaultdict(set)

    def admit(self, step: Step) -> str | None:
        """Note a call. If it could be mixed up with an earlier call, return why."""
        function, objects = self._first.setdefault(step.name, (step.function, step.objects))
        if function != step.function or not _are_same_objects(objects, step.objects):
            return _DIFFERENT.format(name=step.name)
        if _is_inner(function, self._operation):
            if step.digest in (digests := self._digests[step.name]):
                return _ALIKE.format(name=step.name)
            digests.add(step.digest)
        return None


def _are_same_objects(first: dict[int, Any], second: dict[int, Any]) -> bool:
    # Methods are compared by equality, because each look-up of a method makes a new object.
    return first.keys() == second.keys() and all(
        one is second[position] or (inspect.isroutine(one) and one == second[position])
        for position, one in first.items()
    )


def _is_inner(function: Callable[..., Any], operation: Callable[..., Any]) -> bool:
    """Whether the function is defined inside the operation, or inside a helper of it.

    A function that is defined beside the operation, as in an app factory, is not inner.
    """
    scope, is_local, _ = _full_name(function).rpartition(_LOCALS)
    return bool(is_local) and not _full_name(operation).startswith(scope + _LOCALS)


def _full_name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"
