"""Turning pydantic's errors into the `violations` of a 400 response.

A violation never repeats the submitted value, which may be a secret.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic_core.core_schema import ErrorType

from surefoot.core.errors import violation

_PYDANTIC_KINDS = frozenset(get_args(ErrorType))
_MAX_TRAILS = 16


def describe(fault: Mapping[str, Any], body: Any = None) -> dict[str, str]:
    """Turn one of pydantic's errors into a violation. `body` is the parsed request body.

    An error whose type is in UPPER_CASE was written for clients, so it keeps its code and message.
    """
    where, *path = fault.get("loc") or ("body",)
    if where == "body" and path:
        path = _path_in_body(body, path, fault)
    field, kind = _field_name(path), str(fault.get("type", "invalid"))
    if kind.isupper():
        return violation(str(where), field, kind, fault["msg"])
    return violation(str(where), field, kind.upper(), f"{field or where}: {_reason(kind, fault)}")


def _path_in_body(body: Any, path: list[Any], fault: Mapping[str, Any]) -> list[Any]:
    """Return pydantic's path to an error, without the steps that name a member of a union.

    Clients know only the steps that exist in the body that they sent.
    """
    # For a missing field or an invalid dict key, the path's last step leads to no value.
    absent = path[-1:] if fault.get("type") == "missing" else []
    is_key = path[-1] == "[key]"
    # A union's tag may also be a field's name, so try both following and skipping each step.
    # Each trail is a value in the body, with the steps that led to it.
    trails: list[tuple[Any, list[Any]]] = [(body, [])]
    for step in path[:-1] if absent or is_key else path:
        taken = [(node[step], [*trail, step]) for node, trail in trails if _has_step(node, step)]
        trails = (taken + trails)[:_MAX_TRAILS]
    wrong = fault.get("input")
    for node, trail in trails:
        found = trail[-1:] == [wrong] if is_key else node is wrong
        # With no body at all, every missing field's input is None, so a match proves nothing.
        if found and body is not None:
            return trail + absent
    return path


def _has_step(node: Any, step: Any) -> bool:
    if isinstance(node, list):
        return isinstance(step, int) and 0 <= step < len(node)
    return isinstance(node, dict) and step in node


def _field_name(path: Sequence[str | int]) -> str:
    # Names are cut short, because the name of an unknown field comes from the client.
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return "".join(steps).removeprefix(".")


def _reason(kind: str, fault: Mapping[str, Any]) -> str:
    """Return pydantic's message, without any part that would repeat the submitted value."""
    message, context = str(fault.get("msg", "")), fault.get("ctx", {})
    if kind == "union_tag_invalid":
        return f"The tag must be one of {context['expected_tags']}"
    # The app's own validator may have quoted the submitted value anywhere in its message.
    if kind in ("value_error", "assertion_error") or kind not in _PYDANTIC_KINDS:
        submitted = (text.strip().casefold() for text in _scalars(fault.get("input")))
        if any(len(text) > 2 and text in message.casefold() for text in submitted):
            return "Input is not valid"
        return message.removeprefix("Value error, ").removeprefix("Assertion failed, ")
    # For these errors, pydantic ends its message with details of the submitted value.
    if context.keys() & {"error", "encoding_error", "value", "tz_actual"}:
        return message.partition(", ")[0].partition(": ")[0]
    return message


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, str | int | float):
        yield str(value)
