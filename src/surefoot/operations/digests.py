"""Digests of a step's call, by which a resumed operation notices that calls have changed places."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any
from uuid import UUID

from pydantic_core import to_json

_SCALARS = (Number, UUID, date, Enum)
_DEPTH, _MOST_MEMBERS, _LONGEST_TEXT = 2, 32, 256


class CallOrder:
    """Notices a call that an earlier run made under a count which has now gone to another."""

    def __init__(self) -> None:
        # The id of that earlier step, by its name and a digest of its call.
        self._displaced: dict[tuple[str, str], str] = {}
        self._met: set[tuple[str, ...]] = set()

    def meet(self, id: str, digests: list[str], recorded: str) -> None:
        """Note the call that now has the place of a recorded one."""
        name, earlier = id.rpartition("#")[0], recorded.split()
        if (name, *digests) in self._met:
            # Steps that are read back change no object, so its calls now all look alike.
            earlier = earlier[:1]
        self._met.add((name, *digests))
        self._displaced |= {(name, each): id for each in earlier if each not in digests}

    def made_as(self, id: str, digests: list[str]) -> str | None:
        if not self._displaced:
            return None
        name = id.rpartition("#")[0]
        return next(filter(None, (self._displaced.get((name, each)) for each in digests)), None)


def digest_call(function: Callable[..., Any], arguments: Iterable[Any]) -> list[str]:
    """One digest of its data and, if it has any, a second that adds what else it was given.

    The second stands apart because a closure or an object may also hold what differs on each run.
    """
    arguments = list(arguments)
    while isinstance(function, partial):
        arguments += [*function.args, function.keywords]
        function = function.func
    content, others = str(getattr(function, "__module__", "")).encode(), _captured(function)
    for argument in arguments:
        # Reading an iterator would use it up.
        if not isinstance(argument, Iterator):
            with suppress(ValueError):
                content += to_json(argument, bytes_mode="hex", fallback=others.append) + b","
    contents = [content]
    if others:
        # These are the app's objects, of any kind, and looking at them must not fail its step.
        with suppress(Exception):
            contents.append(content + repr([_scalars_in(other) for other in others]).encode())
    return [hashlib.blake2b(each, digest_size=8).hexdigest() for each in contents]


def _captured(function: Any) -> list[Any]:
    """Its defaults, the variables that it closes over, and the object that it belongs to."""
    values = [*(getattr(function, "__defaults__", None) or ())]
    values += (getattr(function, "__kwdefaults__", None) or {}).values()
    for cell in getattr(function, "__closure__", None) or ():
        # The variable may have no value yet.
        with suppress(ValueError):
            values.append(cell.cell_contents)
    if hasattr(function, "__self__") or not hasattr(function, "__code__"):
        values.append(getattr(function, "__self__", function))
    return values


def _scalars_in(value: Any, depth: int = _DEPTH) -> Any:
    """Not of a list or a set, which is more often what a loop runs over than what it is at."""
    if isinstance(value, str | bytes):
        return value[:_LONGEST_TEXT]
    if isinstance(value, _SCALARS):
        return value
    if not depth:
        return None
    if isinstance(value, tuple):
        members: Iterable[Any] = value
    elif isinstance(value, dict):
        members = value.values()
    else:
        fields = getattr(value, "__dict__", {})
        members = [each for name, each in fields.items() if not name.startswith("_")]
    return [_scalars_in(member, depth - 1) for member in islice(members, _MOST_MEMBERS)]
