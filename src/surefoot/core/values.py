"""Looking inside the app's values, which may be models, dataclasses or collections of them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

_COLLECTIONS = (list, tuple, set, frozenset)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a model or a dataclass, or None for any other value."""
    if isinstance(value, BaseModel):
        return {name: each for name, each in value if name in type(value).model_fields} | (
            value.model_extra or {}
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def leaves(value: Any) -> Iterator[Any]:
    """Yield every value inside this one that holds no others."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    elif (fields := fields_of(value)) is not None:
        value = list(fields.values())
    if isinstance(value, _COLLECTIONS):
        for member in value:
            yield from leaves(member)
    else:
        yield value


def holds_secret(value: Any) -> bool:
    """Whether the value holds a secret, such as a `SecretStr`, which JSON turns into asterisks."""
    return any(hasattr(each, "get_secret_value") for each in leaves(value))


def may_mask_secrets(encoded: bytes) -> bool:
    """Whether JSON has pydantic's mask in it. This is much faster than `holds_secret`."""
    return b'"**********"' in encoded


def secrets_in(value: Any, path: str = "") -> Iterator[str]:
    """Yield the content of each secret in the value, together with where it is."""
    if hasattr(value, "get_secret_value"):
        yield f"{path} {value.get_secret_value()!r}"
    members = value if isinstance(value, dict) else fields_of(value)
    if isinstance(value, list | tuple):
        members = dict(enumerate(value))
    for name, member in (members or {}).items():
        yield from secrets_in(member, f"{path}/{name!r}")
