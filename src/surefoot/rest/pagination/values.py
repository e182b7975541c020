"""Converting the value of a pydantic field to what its column takes, such as a URL to text."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, lru_cache
from typing import Any

import sqlalchemy as sa
from pydantic import AliasChoices, AliasPath, BaseModel, RootModel, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from sqlalchemy.engine.default import DefaultDialect

_adapter = cache(TypeAdapter)
_COLLECTIONS = (list, tuple, set, frozenset)
_SCALARS = frozenset({str, int, float, bool, type(None)})


def plain(value: Any) -> Any:
    """Turn any pydantic models in a value into dicts, as `Row(**new.model_dump())` would."""
    return _adapter(Any).dump_python(value)


def storable(value: Any, kind: Any) -> Any:
    """Convert a value for a column of the type `kind`, or raise ValueError if it does not fit."""
    if value is None:
        return None
    if isinstance(kind, sa.TypeDecorator) and not isinstance(kind, sa.Interval):
        return _for_decorator(value, kind)
    if isinstance(kind, sa.JSON):
        return _as_json(value)
    if isinstance(kind, sa.ARRAY) and isinstance(value, _COLLECTIONS):
        return [storable(v, kind if isinstance(v, list) else kind.item_type) for v in value]
    if isinstance(kind, sa.Enum):
        return _enum_member(value, kind)
    value, wanted = _unwrapped(value), python_type(kind)
    if wanted is None or wanted.__module__ not in ("builtins", "datetime", "decimal", "uuid"):
        return plain(value)
    if wanted is str:
        text = _as_json(value)
        return text if isinstance(text, str) else json.dumps(text)
    if wanted in (int, float, Decimal) and isinstance(value, datetime | timedelta):
        value = value.total_seconds() if isinstance(value, timedelta) else _utc(value).timestamp()
    value = _adapter(wanted).validate_python(value)
    if isinstance(value, datetime):
        # Convert to UTC, because SQLite would drop the offset and store the local time.
        return _utc(value) if kind.timezone else _utc(value).replace(tzinfo=None)
    return value


def matches(column: Any, value: Any) -> Any:
    """Return a filter's SQL condition: true for the rows in which a client would see `value`."""
    kind = column.type
    try:
        if isinstance(value, datetime) and not isinstance(kind, sa.JSON):
            if isinstance(storable(value, kind), str):
                return column.in_([_as_json(value), value.isoformat(), str(value)])
            value = _utc(value)
        value = storable(value, kind)
        if isinstance(value, datetime) and not value.microsecond:
            # SQLite compares text, and CURRENT_TIMESTAMP leaves the fraction out.
            return sa.and_(column > value - timedelta(microseconds=1), column <= value)
        if isinstance(value, Decimal) and (scale := getattr(kind, "scale", None)) is not None:
            if value != round(value, scale):
                return sa.false()
            # SQLite keeps the digits beyond the scale, which are rounded only as they are read.
            half = Decimal(5).scaleb(-scale - 1)
            return column.between(*(sa.literal(value + d, sa.Numeric()) for d in (-half, half)))
    except (ValueError, ArithmeticError):
        return sa.false()
    if isinstance(kind, sa.JSON):
        # PostgreSQL's `json` type has no `=` operator, so compare the text.
        return sa.cast(column, sa.Text).in_(
            [json.dumps(value, ensure_ascii=a) for a in (True, False)]
        )
    # Cast a float to the column's type, because 0.1 as a REAL does not equal 0.1 as a double.
    return column == (sa.cast(value, kind) if isinstance(kind, sa.Float) else value)


def python_type(kind: Any) -> type | None:
    with suppress(NotImplementedError):
        return None if kind.python_type is object else kind.python_type
    return None


def input_paths(field: FieldInfo) -> list[list[Any]]:
    """Return the paths in the input at which a field's validation aliases look for its value."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias] if alias else []
    return [each.path if isinstance(each, AliasPath) else [each] for each in choices]


def _for_decorator(value: Any, kind: Any) -> Any:
    """Convert a value for a column whose type is a `TypeDecorator`.

    Only the decorator's own code knows what it accepts, so try the value as plain data, unchanged,
    and as JSON.
    """
    own, base = type(kind), sa.TypeDecorator
    if own.bind_processor is not base.bind_processor:
        return plain(value)
    if own.process_bind_param is base.process_bind_param:
        return storable(value, kind.impl_instance)
    if type(value) not in (str, int, float, bool):
        for form in (plain, lambda same: same, _as_json):
            with suppress(Exception):
                bound = kind.process_bind_param(form(value), DefaultDialect())
                if storable(bound, kind.impl_instance) == bound or isinstance(bound, datetime):
                    return form(value)
    return plain(value)


def _enum_member(value: Any, kind: sa.Enum) -> Any:
    members: Any = kind.enum_class or ()
    for member in members:
        if member is value or member.value == _unwrapped(value):
            return member
    for label in (str(_unwrapped(value)), getattr(value, "name", None)):
        if label in kind.enums:
            return label
    raise ValueError("The column's enum has no such member.")


def _unwrapped(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return _unwrapped(value.root) if isinstance(value, RootModel) else value
    if hasattr(value, "get_secret_value"):
        return value.get_secret_value()
    return value.value if isinstance(value, Enum) else value


def _utc(moment: datetime) -> datetime:
    """Convert a time to UTC. A time without an offset is taken to be in UTC already."""
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("The time is out of range.") from None


def _as_json(value: Any) -> Any:
    return to_jsonable_python(_as_input(value), inf_nan_mode="strings", fallback=str)


def _as_input(value: Any) -> Any:
    """Dump the models in a value so that they can be validated again from the result.

    Unlike `model_dump`, this uses validation aliases, keeps excluded fields, and leaves out
    computed fields.
    """
    if type(value) in _SCALARS:
        return value
    value = _unwrapped(value)
    if isinstance(value, Mapping):
        return {key: _as_input(each) for key, each in value.items()}
    if isinstance(value, _COLLECTIONS):
        return [_as_input(each) for each in value]
    if not isinstance(value, BaseModel):
        return value
    dumped = value.model_dump(round_trip=True, by_alias=False)
    if not isinstance(dumped, dict):
        return dumped
    aliases = _alias_paths(type(value))
    document: dict[str, Any] = {}
    for name, held in value:
        *parents, key = aliases.get(name) or (name,)
        place = document
        for parent in parents:
            place = place.setdefault(parent, {})
        # If the field's serializer gives a scalar, keep it: the field's validator expects that.
        shown = dumped.get(name, held)
        place[key] = _as_input(held if _is_nested(shown) and _is_nested(held) else shown)
    return document


def _is_nested(value: Any) -> bool:
    return type(value) not in _SCALARS and isinstance(value, (BaseModel, Mapping, *_COLLECTIONS))


@lru_cache(maxsize=1024)
def _alias_paths(model: type[BaseModel]) -> dict[str, list[str] | None]:
    """Return, by field, the keys under which the model reads it. None means its own name."""
    if model.model_config.get("validate_by_name") or model.model_config.get("populate_by_name"):
        return {}
    return {
        name: next((p for p in input_paths(field) if all(isinstance(s, str) for s in p)), None)
        for name, field in model.model_fields.items()
    }
