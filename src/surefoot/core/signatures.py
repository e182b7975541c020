"""Inspecting the app's functions: parameters, return type, and whether they are async."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter


class Shape(NamedTuple):
    """What the library needs to know in order to call a function and store its result."""

    # The names of the function's parameters, and of those that can be given by position.
    names: frozenset[str]
    positional: tuple[str, ...]
    # Converts the function's result to and from JSON.
    returns: TypeAdapter[Any]


# The cache's keys are weak, because a closure that was made for one call may hold that call's data.
_shapes: WeakKeyDictionary[Callable[..., Any], Shape] = WeakKeyDictionary()


def shape_of(function: Callable[..., Any]) -> Shape:
    """Read a function's signature.

    Raises `TypeError` if the return type cannot be resolved. Call this before the function, so that
    the function never has an effect whose result cannot be stored.
    """
    is_cacheable = inspect.isfunction(function)
    if is_cacheable and (known := _shapes.get(function)):
        return known
    signature = inspect.signature(function)
    returns = Any if signature.return_annotation is signature.empty else signature.return_annotation
    try:
        adapter = adapter_for(
            returns if isinstance(returns, type) else _resolve_return_type(returns, function)
        )
    except NameError as error:
        raise TypeError(
            f"The return type of {function!r} cannot be resolved, so its result could not be "
            f"stored: {str(error).splitlines()[0]}. Import or define that name at run time."
        ) from None
    names = outer = signature.parameters
    # A decorator's wrapper may take by name what the function takes by position.
    with suppress(ValueError):
        outer = inspect.signature(function, follow_wrapped=False).parameters
    kinds = {name: outer.get(name, each).kind for name, each in names.items()}
    positional = (name for name in names if kinds[name] < inspect.Parameter.VAR_POSITIONAL)
    shape = Shape(frozenset(names), tuple(positional), adapter)
    if is_cacheable:
        _shapes[function] = shape
    return shape


def is_async(function: Callable[..., Any]) -> bool:
    """Whether a function is async, also behind a decorator, a `partial` or `__call__`."""
    return any(map(inspect.iscoroutinefunction, _unwrap_all(function)))


def _unwrap_all(function: Any) -> list[Any]:
    """Return a callable and each callable inside it, outermost first."""
    if isinstance(function, partial):
        return [function, *_unwrap_all(function.func)]
    if hasattr(function, "__wrapped__"):
        return [function, *_unwrap_all(function.__wrapped__)]
    if inspect.isfunction(call := type(function).__call__):
        return [function, *_unwrap_all(call)]
    return [function]


@lru_cache(maxsize=256)
def adapter_for(annotation: Any) -> TypeAdapter[Any]:
    adapter = TypeAdapter(annotation)
    if not adapter.pydantic_complete:
        # pydantic puts off a forward reference until the first use. This raises a `NameError` now.
        adapter.rebuild()
    return adapter


def _resolve_return_type(annotation: Any, function: Any) -> Any:
    """Resolve only the return annotation. Others may name types imported just for type checking."""
    inner = _unwrap_all(function)[-1]
    names = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    holder = SimpleNamespace(__annotations__={"return": annotation})
    return get_type_hints(holder, names, include_extras=True)["return"]
