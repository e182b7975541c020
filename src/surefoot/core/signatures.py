"""What a function of the app's asks for, and the type in which its result is stored."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter


class Shape(NamedTuple):
    # The names of its parameters, and of those that can be given by position.
    names: frozenset[str]
    positional: tuple[str, ...]
    returns: TypeAdapter[Any]


_adapter = lru_cache(maxsize=256)(TypeAdapter)
# Weak, as a function made for one call may hold that call's message.
_shapes: WeakKeyDictionary[Callable[..., Any], Shape] = WeakKeyDictionary()


def shape_of(function: Callable[..., Any]) -> Shape:
    is_plain = inspect.isfunction(function)
    if is_plain and (known := _shapes.get(function)):
        return known
    signature = inspect.signature(function)
    returns = Any if signature.return_annotation is signature.empty else signature.return_annotation
    if isinstance(returns, str):
        returns = _evaluate(returns, function)
    names = outer = signature.parameters
    # A decorator's wrapper may take by name what the function takes by position.
    with suppress(ValueError):
        outer = inspect.signature(function, follow_wrapped=False).parameters
    kinds = {name: outer.get(name, each).kind for name, each in names.items()}
    positional = (name for name in names if kinds[name] < inspect.Parameter.VAR_POSITIONAL)
    shape = Shape(frozenset(names), tuple(positional), _adapter(returns))
    if is_plain:
        _shapes[function] = shape
    return shape


def _evaluate(annotation: str, function: Any) -> Any:
    """This one alone: the others may name types that are imported only for type checking."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    names = getattr(function, "__globals__", None) or vars(inspect.getmodule(function))
    holder = SimpleNamespace(__annotations__={"return": annotation})
    return get_type_hints(holder, names, include_extras=True)["return"]
