"""Looking inside the app's values, which may be models, dataclasses or collections of them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

_COLLECTIONS = (list, tuple, set, frozenset)
# This is how pydantic writes a secret in JSON.
_MASKED = b'"**********"'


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


def masked_secrets(value: Any, encoded: bytes) -> list[Any]:
    """Return the secrets in a value, such as a `SecretStr`'s, if its JSON has masked any."""
    if _MASKED not in encoded:
        return []
    return [each.get_secret_value() for each in leaves(value) if hasattr(each, "get_secret_value")]
