"""The query parameters of a list endpoint: `page`, `size`, `sort` and the filters."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass, replace
from enum import Enum
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)
from pydantic_core import PydanticCustomError
from sqlalchemy import Interval, Label
from sqlalchemy.orm import QueryableAttribute

from surefoot.core.errors import ApiError, ConfigurationError, invalid, violation
from surefoot.rest.pagination.values import python_type

Declared = str | QueryableAttribute[Any] | Label[Any]

RESERVED = frozenset({"page", "size", "sort", "cursor", "order_by", "filter"})
# Matches the start of an operator after a name: `status[ne]`, `status.ne`, `status__ne`, `status!`.
_OPERATOR = re.compile(r"__|[^\w\s-]")

DEFAULT_SIZE = 20
MAX_SIZE = 100
MAX_PAGE = 2**31 - 1
# Beyond this page, clients are pointed to the cursor endpoint.
DEEP_PAGE = 10_000


def _between(name: str, least: int, most: int) -> tuple[Any, ...]:
    """Return annotations that refuse a number outside a range. The number is never clamped."""

    def check(value: int) -> int:
        if value < least:
            code, message = "BELOW_MIN", f"{name} must be at least {least}"
        elif value > most:
            code, message = "EXCEEDS_MAX", f"{name} must be at most {most}"
        else:
            return value
        raise PydanticCustomError(f"{name.upper()}_{code}", message)

    schema = {"type": "integer", "minimum": least, "maximum": most}
    return AfterValidator(check), WithJsonSchema(schema)


PageNumber = Annotated[int, *_between("page", 0, MAX_PAGE)]
PageSize = Annotated[int, *_between("size", 1, MAX_SIZE)]


class Order(NamedTuple):
    """One field of a sort, with its direction. `field` is the Python name, not the alias."""

    field: str
    descending: bool


@dataclass(frozen=True)
class Field:
    """A field that clients may sort or filter by."""

    # The name that clients use.
    alias: str
    # Its SQL expression. None means the column of the same name in the select that is paged.
    expression: Any
    annotation: Any
    validation_alias: Any = None


class Fields:
    """The fields that a `Collection` declares for sorting and filtering, by their Python names."""

    def __init__(
        self,
        model: type[BaseModel],
        sorts: Iterable[Declared],
        filters: Iterable[Declared],
        default_sort: str | Sequence[str],
    ) -> None:
        self.model = model
        self.sorts = _declare(model, sorts)
        self.filters = {
            name: _as_filter(model, name, field) for name, field in _declare(model, filters).items()
        }
        self._sort_names = {field.alias: name for name, field in self.sorts.items()}
        self._spellings = {_folded(name): field.alias for name, field in self.filters.items()}
        self._spellings |= {_folded(alias): alias for alias in self._spellings.values()}
        self.filter_aliases = {field.alias for field in self.filters.values()}
        self.default_sort: tuple[Order, ...] = ()
        try:
            self.default_sort = self.parse_sort(_listed(default_sort))
        except ApiError as error:
            raise ConfigurationError(f"default_sort is not valid: {error.message}") from None

    def parse_sort(self, written: Sequence[str]) -> tuple[Order, ...]:
        orders: dict[str, Order] = {}
        for step in written:
            alias, comma, direction = (part.strip() for part in step.partition(","))
            if (name := self._sort_names.get(alias)) is None:
                raise self.sort_error("sort", "SORT_FIELD_UNKNOWN", "sort names an unknown field")
            if comma and direction.lower() not in ("asc", "desc"):
                raise self.sort_error("sort", "SORT_DIRECTION_INVALID", "sort has a bad direction")
            if name in orders:
                raise self.sort_error("sort", "SORT_FIELD_REPEATED", "sort names a field twice")
            orders[name] = Order(name, direction.lower() == "desc")
        return tuple(orders.values()) or self.default_sort

    def misspelled(self, parameter: str) -> str | None:
        """Return the filter that a query parameter seems to misspell, if there is one."""
        name = _OPERATOR.split(parameter, maxsplit=1)[0]
        if parameter in self.filter_aliases or name in RESERVED:
            return None
        return self._spellings.get(_folded(parameter)) or self._spellings.get(_folded(name))

    def spell(self, sort: Iterable[Order]) -> list[str]:
        """Write a sort as a client would, such as `["createdAt,desc"]`."""
        return [f"{self.sorts[name].alias},{'desc' if down else 'asc'}" for name, down in sort]

    def sort_error(self, parameter: str, code: str, fault: str) -> ApiError:
        advice = f"write sort=field,asc or sort=field,desc with {', '.join(self._sort_names)}"
        message = f"{fault}; {advice if self.sorts else 'this collection has one fixed order'}"
        return invalid([violation("query", parameter, code, message)])


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) else list(given)


def _declare(model: type[BaseModel], declared: Iterable[Declared]) -> Mapping[str, Field]:
    fields = {}
    for each in _listed(declared):
        if isinstance(each, str):
            name, expression = each, None
        elif isinstance(each, Label | QueryableAttribute):
            name, expression = str(each.key), each
            refuse_query_expression(name, each)
        else:
            raise ConfigurationError(f'Give {each} the name that clients use, with .label("name").')
        if info := model.model_fields.get(name):
            rules = info.metadata
            annotation = Annotated[info.annotation, *rules] if rules else info.annotation
            alias = info.serialization_alias or name
            fields[name] = Field(alias, expression, annotation, info.validation_alias)
        elif expression is None:
            raise ConfigurationError(
                f"{model.__name__} has no field {name}; name one of "
                f"{', '.join(model.model_fields)}, or pass a column."
            )
        else:
            kind = expression.type
            kind = kind if isinstance(kind, Interval) else getattr(kind, "impl_instance", kind)
            fields[name] = Field(_alias(model, name), expression, python_type(kind))
    return fields


def refuse_query_expression(name: str, attribute: Any) -> None:
    """Raise if an ORM attribute is a `query_expression()`.

    In SQL such an attribute stands for its default, not for the value from `with_expression`.
    """
    if ("query_expression", True) in getattr(
        getattr(attribute, "property", None), "strategy_key", ()
    ):
        raise ConfigurationError(
            f"{name} is filled by with_expression, so it cannot sort or filter; declare the "
            f'expression itself, as in expression.label("{name}").'
        )


def _as_filter(model: type[BaseModel], name: str, field: Field) -> Field:
    """Copy a field, with a type that can parse any of the field's values from a query string."""
    if field.alias in RESERVED:
        raise ConfigurationError(
            f"A filter cannot be called {field.alias}; give its column another label."
        )
    if field.annotation is None:
        raise ConfigurationError(
            f"The filter {name} has no type; give its expression one with type_=."
        )
    options = list(_options(field.annotation))
    if any(map(_is_compound, options)):
        raise ConfigurationError(
            f"The filter {name} is a list or an object, and a filter takes one value; declare an "
            "expression for the part to match, with .label()."
        )
    config = ConfigDict(
        arbitrary_types_allowed=True,
        val_json_bytes=model.model_config.get("ser_json_bytes", "utf8"),
    )
    adapter: TypeAdapter[Any] = TypeAdapter(field.annotation, config=config)
    members = {str(option.value): option for option in options if isinstance(option, Enum)}

    def read(text: Any, _handler: Any) -> Any:
        try:
            return adapter.validate_python(members.get(text, text), strict=False)
        except ValidationError:
            # Some types, such as Literal[1, 2], accept no text, so try the text as a number.
            with suppress(ValueError, RecursionError):
                if isinstance(number := json.loads(text), int | float):
                    return adapter.validate_python(number, strict=False)
            raise

    return replace(field, annotation=Annotated[field.annotation, WrapValidator(read)])


def _options(annotation: Any) -> Iterator[Any]:
    """Yield the types and literal values that an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType, Literal):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _options(argument)
    else:
        yield origin or annotation


def _is_compound(kind: Any) -> bool:
    if not isinstance(kind, type) or issubclass(kind, str | bytes | Enum):
        return False
    return issubclass(kind, Collection | BaseModel) or is_dataclass(kind)


def _alias(model: type[BaseModel], name: str) -> str:
    """Apply the model's alias generator to a column that is not one of the model's fields."""
    generator = model.model_config.get("alias_generator")
    if generator is not None and not callable(generator):
        generator = generator.serialization_alias or generator.alias
    return generator(name) if generator else name
