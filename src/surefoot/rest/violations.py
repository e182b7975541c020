"""pydantic's errors as the contract's violations, which never repeat what was submitted."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic_core.core_schema import ErrorType

from surefoot.core.errors import violation

_PYDANTIC_KINDS = frozenset(get_args(ErrorType))
_MAX_TRAILS = 16


def describe(fault: Mapping[str, Any], body: Any = None) -> dict[str, str]:
    """One of pydantic's errors as a violation. An UPPER_CASE type is already in its final form."""
    where, *path = fault.get("loc") or ("body",)
    if where == "body" and path:
        path = _place_in(body, path, fault)
    field, kind = _field_name(path), str(fault.get("type", "invalid"))
    if kind.isupper():
        return violation(str(where), field, kind, fault["msg"])
    return violation(str(where), field, kind.upper(), f"{field or where}: {_reason(kind, fault)}")


def _place_in(body: Any, path: list[Any], fault: Mapping[str, Any]) -> list[Any]:
    """pydantic's path, less the steps that name a member of a union rather than a field."""
    # These two end in a step that leads to no value: an absent field, or a key itself.
    absent = path[-1:] if fault.get("type") == "missing" else []
    is_key = path[-1] == "[key]"
    # A tag may be a field's name too, so each step is tried both taken and passed over.
    trails: list[tuple[Any, list[Any]]] = [(body, [])]
    for step in path[:-1] if absent or is_key else path:
        taken = [(node[step], [*trail, step]) for node, trail in trails if _holds(node, step)]
        trails = (taken + trails)[:_MAX_TRAILS]
    wrong = fault.get("input")
    for node, trail in trails:
        found = trail[-1:] == [wrong] if is_key else node is wrong
        # Without a body, None is the input of every field that is missing.
        if found and body is not None:
            return trail + absent
    return path


def _holds(node: Any, step: Any) -> bool:
    if isinstance(node, list):
        return isinstance(step, int) and 0 <= step < len(node)
    return isinstance(node, dict) and step in node


def _field_name(path: Sequence[str | int]) -> str:
    # The names of unknown fields are the client's text, and may be of any length.
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return "".join(steps).removeprefix(".")


def _reason(kind: str, fault: Mapping[str, Any]) -> str:
    """pydantic's message, less any part that would repeat what was submitted."""
    message, context = str(fault.get("msg", "")), fault.get("ctx", {})
    if kind == "union_tag_invalid":
        return f"The tag must be one of {context['expected_tags']}"
    # A message that the app's own validator wrote may say anything.
    if kind in ("value_error", "assertion_error") or kind not in _PYDANTIC_KINDS:
        submitted = (text.strip().casefold() for text in _scalars(fault.get("input")))
        if any(len(text) > 2 and text in message.casefold() for text in submitted):
            return "Input is not valid"
        return message.removeprefix("Value error, ").removeprefix("Assertion failed, ")
    if context.keys() & {"error", "encoding_error", "value", "tz_actual"}:
        return message.partition(", ")[0].partition(": ")[0]
    return message


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, str | int | float):
        yield str(value)
