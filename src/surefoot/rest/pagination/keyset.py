"""The order of rows, and the conditions that seek to a position in it.

`a > x OR (a = x AND b > y) OR a IS NULL` is right, but makes a database read every row before
the position. So the rest of the order is cut into ranges that each take one index seek.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import (
    JSON,
    ColumnElement,
    Dialect,
    Integer,
    Text,
    cast,
    literal,
    tuple_,
    type_coerce,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.types import UserDefinedType

# One row's value for each key.
Position = Sequence[Any]
Range = tuple[list[ColumnElement[bool]], list[ColumnElement[Any]]]


class _AsStored(UserDefinedType[Any]):
    """Values pass as the driver gives them.

    A column's own type may not return what is stored: on SQLite it rounds decimals, and spells
    a timestamp differently from CURRENT_TIMESTAMP. A position must compare equal to its row.
    """

    cache_ok = True


_AS_STORED = _AsStored()


class Key:
    def __init__(self, column: ColumnElement[Any], descending: bool, nullable: bool) -> None:
        self.column, self.descending, self.nullable = column, descending, nullable
        self.stored: ColumnElement[Any] = type_coerce(column, _AS_STORED)
        self._is_json = isinstance(getattr(column.type, "impl_instance", column.type), JSON)
        # What to select for a position. JSON is read as text: a driver's parsed value cannot be
        # sent back as JSON, and does not tell JSON's null from SQL's.
        self.position = cast(column, Text) if self._is_json else self.stored

    def bind(self, value: Any, dialect: Dialect) -> ColumnElement[Any]:
        """A value of `position`, as a parameter to compare `stored` with."""
        if self._is_json and dialect.name == "postgresql":
            return cast(literal(value, Text), JSONB)
        # psycopg sends a float as a double, which no REAL equals. Text takes the column's type.
        as_text = isinstance(value, float) and dialect.driver.startswith("psycopg")
        return literal(repr(value) if as_text else value, _AS_STORED)

    def ordering(self, may_be_null: bool = True) -> ColumnElement[Any]:
        # NULLS LAST can keep a database from using an index, so it is said only where it counts.
        ordering = self.column.desc() if self.descending else self.column.asc()
        return ordering.nulls_last() if self.nullable and may_be_null else ordering


def equal(keys: Sequence[Key], position: Position, dialect: Dialect) -> list[ColumnElement[bool]]:
    return [
        key.column.is_(None) if value is None else key.stored == key.bind(value, dialect)
        for key, value in zip(keys, position, strict=False)
    ]


def ranges(keys: Sequence[Key], after: Position | None, dialect: Dialect) -> Iterator[Range]:
    """The conditions and ordering of each range. In turn they hold every later row, once."""
    if after is None:
        first = keys[0]
        yield [first.column.is_not(None)] if first.nullable else [], _ordering(keys, 0)
        if first.nullable:
            yield [first.column.is_(None)], _ordering(keys, 0)
        return
    end = len(after)
    while end:
        start = end - 1
        # Nulls sort last, so nothing lies beyond one.
        if after[start] is not None:
            while start and after[start - 1] is not None and _seek_as_one(keys, start, dialect):
                start -= 1
            same, ordering = equal(keys[:start], after, dialect), _ordering(keys, start)
            yield [*same, _beyond(keys[start:end], after[start:end], dialect)], ordering
            if keys[start].nullable:
                yield [*same, keys[start].column.is_(None)], ordering
        end = start


def _seek_as_one(keys: Sequence[Key], index: int, dialect: Dialect) -> bool:
    """Whether this key and the one before it can share a comparison of row values."""
    key = keys[index]
    # SQLite stops seeking at a rowid in a row value, and reads through all the ties instead.
    is_rowid = dialect.name == "sqlite" and isinstance(key.column.type, Integer)
    return key.descending == keys[index - 1].descending and not key.nullable and not is_rowid


def _beyond(keys: Sequence[Key], position: Position, dialect: Dialect) -> ColumnElement[bool]:
    row = tuple_(*(key.stored for key in keys))
    values = tuple_(*(key.bind(value, dialect) for key, value in zip(keys, position, strict=True)))
    return row < values if keys[0].descending else row > values


def _ordering(keys: Sequence[Key], settled: int) -> list[ColumnElement[Any]]:
    """Within a range, each key up to `settled` is either never null or always."""
    return [key.ordering(may_be_null=index > settled) for index, key in enumerate(keys)]
