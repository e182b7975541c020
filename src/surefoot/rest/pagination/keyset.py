"""Keyset pagination: the SQL conditions that select the rows after a position in a sort order.

The usual condition, `a > x OR (a = x AND b > y) OR a IS NULL`, is correct, but it makes a database
read every row before the position. So this module splits the rows that follow the position into
ranges, each of which the database finds with one index seek.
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

# One row's value for each sort key.
Position = Sequence[Any]
# The WHERE conditions and the ORDER BY clauses that read one range.
Range = tuple[list[ColumnElement[bool]], list[ColumnElement[Any]]]


class _AsStored(UserDefinedType[Any]):
    """A column type that passes values to and from the driver unchanged.

    A position must compare equal to the row that it was read from, and a column's own type may
    spoil that. On SQLite it rounds decimals, and writes a timestamp unlike CURRENT_TIMESTAMP.
    """

    cache_ok = True


_AS_STORED = _AsStored()


class Key:
    """One column or expression of a sort order. Nulls sort last in both directions."""

    def __init__(self, column: ColumnElement[Any], descending: bool, nullable: bool) -> None:
        self.column, self.descending, self.nullable = column, descending, nullable
        self.stored: ColumnElement[Any] = type_coerce(column, _AS_STORED)
        self._is_json = isinstance(getattr(column.type, "impl_instance", column.type), JSON)
        # The expression that reads a row's position. JSON is read as text, because the value that
        # a driver parses cannot be sent back as JSON, and does not tell JSON's null from SQL's.
        self.position = cast(column, Text) if self._is_json else self.stored

    def bind(self, value: Any, dialect: Dialect) -> ColumnElement[Any]:
        """Turn a value that `position` has read into a parameter to compare `stored` with."""
        if self._is_json and dialect.name == "postgresql":
            return cast(literal(value, Text), JSONB)
        # psycopg sends a float as a double, which does not equal the REAL that it was read from.
        # If it is sent as text, PostgreSQL converts it to the column's own type.
        as_text = isinstance(value, float) and dialect.driver.startswith("psycopg")
        return literal(repr(value) if as_text else value, _AS_STORED)

    def ordering(self, may_be_null: bool = True) -> ColumnElement[Any]:
        # NULLS LAST can keep a database from using an index, so add it only where it matters.
        ordering = self.column.desc() if self.descending else self.column.asc()
        return ordering.nulls_last() if self.nullable and may_be_null else ordering


def equal(keys: Sequence[Key], position: Position, dialect: Dialect) -> list[ColumnElement[bool]]:
    """Return the conditions that a row has the position's values for these keys."""
    return [
        key.column.is_(None) if value is None else key.stored == key.bind(value, dialect)
        for key, value in zip(keys, position, strict=False)
    ]


def ranges(keys: Sequence[Key], after: Position | None, dialect: Dialect) -> Iterator[Range]:
    """Yield the ranges that, read one after another, hold each row after the position once."""
    if after is None:
        first = keys[0]
        yield [first.column.is_not(None)] if first.nullable else [], _ordering(keys, 0)
        if first.nullable:
            yield [first.column.is_(None)], _ordering(keys, 0)
        return
    end = len(after)
    while end:
        start = end - 1
        # Nulls sort last, so a key whose value is null has no later values.
        if after[start] is not None:
            while (
                start
                and after[start - 1] is not None
                and _can_compare_together(keys, start, dialect)
            ):
                start -= 1
            same, ordering = equal(keys[:start], after, dialect), _ordering(keys, start)
            yield [*same, _after(keys[start:end], after[start:end], dialect)], ordering
            if keys[start].nullable:
                yield [*same, keys[start].column.is_(None)], ordering
        end = start


def _can_compare_together(keys: Sequence[Key], index: int, dialect: Dialect) -> bool:
    """Whether a key and the key before it can be compared together, as `(a, b) > (x, y)`."""
    key = keys[index]
    # SQLite does not seek on a rowid in such a comparison, and scans all the tied rows instead.
    is_rowid = dialect.name == "sqlite" and isinstance(key.column.type, Integer)
    return key.descending == keys[index - 1].descending and not key.nullable and not is_rowid


def _after(keys: Sequence[Key], position: Position, dialect: Dialect) -> ColumnElement[bool]:
    row = tuple_(*(key.stored for key in keys))
    values = tuple_(*(key.bind(value, dialect) for key, value in zip(keys, position, strict=True)))
    return row < values if keys[0].descending else row > values


def _ordering(keys: Sequence[Key], settled: int) -> list[ColumnElement[Any]]:
    """Return the ORDER BY clauses of a range.

    The keys up to index `settled` need no NULLS LAST: in one range, each is all nulls or has none.
    """
    return [key.ordering(may_be_null=index > settled) for index, key in enumerate(keys)]
