"""Defaults that a `default_factory` drew for an input, such as today's date or a new id.

They are stored, so that every run sees the same ones. Their fields still read as unset, so that an
operation which applies a patch changes no more than the client sent.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

# The number of a model within the input, and the name of its field.
Place = tuple[int, str]


def has_drawn(input: Any) -> bool:
    return any(_drawn_in(model) for model in _models(input))


def mark_as_set(input: Any) -> list[Place]:
    places = []
    for number, model in enumerate(_models(input)):
        drawn = _drawn_in(model)
        places += [(number, name) for name in drawn]
        model.model_fields_set.update(drawn)
    return places


def mark_as_unset(input: Any, places: list[Place]) -> None:
    models = dict(enumerate(_models(input)))
    for number, name in places:
        if number in models:
            models[number].model_fields_set.discard(name)


def _drawn_in(model: BaseModel) -> list[str]:
    return [
        name
        for name, field in type(model).model_fields.items()
        if field.default_factory not in (None, list, dict, set, tuple)
        and name not in model.model_fields_set
    ]


def _models(value: Any) -> Iterator[BaseModel]:
    """Those that are stored, in an order that a deploy does not change."""
    if isinstance(value, BaseModel):
        yield value
        value = [getattr(value, name, None) for name in sorted(value.model_fields_set)]
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _models(member)
