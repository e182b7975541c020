"""Storing the app's values as JSON, and making digests of a step's arguments.

A later run gets a value only from storage, so a value that JSON would change is refused.
"""

import hashlib
import re
from collections.abc import Iterable
from datetime import datetime, time
from enum import Enum
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from surefoot.core.values import fields_of, holds_secret, leaves

# Searching the JSON for a time with an offset is much faster than walking the value.
_AWARE_TIME = re.compile(rb":\d\d(?:Z|[+-]\d\d:)")


class UnstorableValue(TypeError):
    """A value that would not come back from storage as it is."""


def encode(adapter: TypeAdapter[Any], value: Any, what: str) -> tuple[str, Any]:
    """Return a value as JSON, and as it is read back from that JSON."""
    try:
        value = adapter.validator.validate_python(value, from_attributes=True)
        encoded = adapter.serializer.to_json(value, by_alias=False, round_trip=True)
        decoded = decode(adapter, encoded)
    except ValueError as error:
        raise UnstorableValue(f"{what} cannot be stored in its declared type.") from error
    if decoded != value:
        raise UnstorableValue(
            f"{what} changes on its way through JSON. Declare its type, and use no SecretStr, "
            "excluded field or validator that alters a value twice."
        )
    refuse_lost_zones(value, encoded, decoded, what)
    return encoded.decode(), decoded


def decode(adapter: TypeAdapter[Any], encoded: str | bytes) -> Any:
    return adapter.validator.validate_json(encoded, by_alias=False, by_name=True)


def encode_untyped(value: Any, what: str) -> str:
    """Return JSON for a value whose type only its reader knows, such as an event's payload."""
    if holds_secret(value):
        raise UnstorableValue(f"{what} holds a SecretStr, which JSON would turn into asterisks.")
    encoded = to_json(value, by_alias=False, round_trip=True)
    refuse_lost_zones(value, encoded, None, what)
    return encoded.decode()


def refuse_lost_zones(value: Any, encoded: bytes, decoded: Any, what: str) -> None:
    """Refuse a time whose zone JSON would drop, as adding a day could then be off by an hour."""
    if _AWARE_TIME.search(encoded) and (lost := _zones_in(value) - _zones_in(decoded)):
        raise UnstorableValue(
            f"{what} holds a time in {min(lost)}, and JSON keeps only its offset. Convert it "
            "with astimezone(UTC), and pass the zone's name beside it if you need that."
        )


def digest_arguments(arguments: Iterable[Any]) -> tuple[str, dict[int, Any]]:
    """Return a digest of the arguments that are data, and the other arguments by position."""
    digest, objects = hashlib.blake2b(digest_size=12), {}
    for position, argument in enumerate(arguments):
        try:
            digest.update(to_json(_canonical(argument), bytes_mode="hex"))
        except (TypeError, ValueError, RecursionError):
            objects[position] = argument
    return digest.hexdigest(), objects


def _canonical(value: Any) -> Any:
    """Return a form that is the same in every process. Raise if the value is not wholly data."""
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, list | tuple):
        return [_canonical(member) for member in value]
    if isinstance(value, set | frozenset | dict):
        return sorted(
            map(_canonical, value.items() if isinstance(value, dict) else value), key=repr
        )
    if isinstance(value, Enum):
        return value.name
    if (fields := fields_of(value)) is not None:
        # Leaving defaults out lets a deploy add a field while operations are in flight.
        changed = {
            name: each for name, each in fields.items() if not _is_default(value, name, each)
        }
        return [type(value).__name__, _canonical(changed)]
    if hasattr(type(value), "get_secret_value"):
        return _canonical(value.get_secret_value())
    if isinstance(value, Iterable):
        raise TypeError("An iterable is not data, because reading it might use it up.")
    return to_jsonable_python(value)


def _is_default(owner: Any, name: str, value: Any) -> bool:
    kind = type(owner)
    field = (kind.model_fields if isinstance(owner, BaseModel) else kind.__dataclass_fields__).get(
        name
    )
    if field is not None and field.default_factory in (list, dict, set):
        return bool(value == field.default_factory())
    return field is not None and bool(value == field.default)


def _zones_in(value: Any) -> set[str]:
    times = (each for each in leaves(value) if isinstance(each, datetime | time))
    return {
        str(each.tzinfo) for each in times if each.tzinfo and each.tzinfo.utcoffset(None) is None
    }
