"""The defaults that a `default_factory` generates for an input, such as today's date or a new id.

These values are stored with the input, so that every run sees the same ones. Their fields still
read as unset, so that an operation which applies a patch changes no more than the client sent.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from surefoot.operations.values import UnstorableValue

# The number of a model within the input, and the name of its field.
FieldPath = tuple[int, str]

# An input with such defaults is stored as `{"surefoot:drawn":[fields],"input":...}`.
_WRAPPER_START, _WRAPPER_MIDDLE = b'{"surefoot:drawn":', b',"input":'


def has_generated(input: Any) -> bool:
    return any(_generated_in(model) for model in _models(input))


def mark_as_set(input: Any) -> list[FieldPath]:
    """Mark the generated fields as set, so that they are stored, and return which they are."""
    fields = []
    for number, model in enumerate(_models(input)):
        generated = _generated_in(model)
        fields += [(number, name) for name in generated]
        model.model_fields_set.update(generated)
    return fields


def mark_as_unset(input: Any, fields: list[FieldPath]) -> None:
    models = dict(enumerate(_models(input)))
    for number, name in fields:
        if number in models:
            models[number].model_fields_set.discard(name)


def unwrap(encoded: bytes) -> tuple[bytes, list[FieldPath]]:
    if not encoded.startswith(_WRAPPER_START):
        return encoded, []
    fields, _, encoded = encoded[len(_WRAPPER_START) : -1].partition(_WRAPPER_MIDDLE)
    return encoded, from_json(fields)


def wrap(encoded: bytes, fields: list[FieldPath]) -> bytes:
    """Add the list of generated fields to an encoded input, if it has any."""
    # An input that only looks wrapped is wrapped too, because it may be a client's own JSON.
    if not (fields or encoded.startswith(_WRAPPER_START)):
        return encoded
    return _WRAPPER_START + to_json(fields) + _WRAPPER_MIDDLE + encoded + b"}"


def refuse_generated(value: Any, what: str) -> None:
    """Refuse a child's input that has a generated default, which would differ in each run."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            is_generated = field.default_factory not in (None, list, dict, set)
            if is_generated and name not in value.model_fields_set:
                raise UnstorableValue(
                    f"{what} leaves {name} to its default_factory, which may give another value "
                    "when the operation resumes. Set it, or make the input in a step."
                )


def _generated_in(model: BaseModel) -> list[str]:
    return [
        name
        for name, field in type(model).model_fields.items()
        if field.default_factory not in (None, list, dict, set, tuple)
        and name not in model.model_fields_set
    ]


def _models(value: Any) -> Iterator[BaseModel]:
    """Yield the models that are stored of a value, in an order that a deploy does not change."""
    if isinstance(value, BaseModel):
        yield value
        value = [getattr(value, name, None) for name in sorted(value.model_fields_set)]
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _models(member)
