"""Turning the app's `select` into a `Source`: a filtered query with one row for each resource."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import eq
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Label, Row, Select, func, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.errors import ConfigurationError
from surefoot.rest.pagination import shapes
from surefoot.rest.pagination.fields import Field, Fields, Order, refuse_query_expression
from surefoot.rest.pagination.keyset import Key
from surefoot.rest.pagination.values import matches

Rows = Sequence[Row[Any]]

_COUNT = func.count()
# The column types whose values are always short enough to go in a cursor.
_SHORT = (sa.Enum, sa.Integer, sa.Boolean, sa.Uuid, sa.Date, sa.DateTime, sa.Time)
_COMPARABLE = (*_SHORT, sa.String, sa.Numeric, sa.Float, sa.LargeBinary)


@dataclass(frozen=True)
class Ordering:
    """A sort order in which no two resources tie."""

    keys: list[Key]
    # How many keys, at the end of `keys`, together identify a resource.
    identity: int
    # How many of those keys come after the primary key. A union needs them, as its ids may repeat.
    extra: int = 0

    @cached_property
    def clauses(self) -> list[Any]:
        return [key.ordering() for key in self.keys]

    @cached_property
    def position(self) -> list[Any]:
        return [key.position.label(f"surefoot_at_{n}") for n, key in enumerate(self.keys)]


class Source:
    """A query from which pages are read, with its sort order.

    `rows` selects one row for each resource, and is not yet sorted or limited. A reader may append
    columns to it, which `items` ignores.
    """

    rows: Select[Any]
    ordering: Ordering

    def count(self) -> Select[Any]:
        raise NotImplementedError

    def items(self, session: Session, rows: Rows) -> list[Any]:
        """Turn result rows into the objects or dicts from which the response model is validated."""
        raise NotImplementedError

    def read(self, session: Session, statement: Select[Any]) -> Rows:
        return execute(session, statement).all()  # type: ignore[no-any-return]


def execute(session: Session, statement: Select[Any]) -> Any:
    # Call SQLAlchemy's method directly, because SQLModel's override warns that it is deprecated.
    return Session.execute(session, statement)


class Sources:
    """Makes a `Source` for each request to one collection, and caches what requests share."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.entity_ordering = lru_cache(256)(self._entity_ordering)
        self.check_entity = lru_cache(16)(self._check_entity)
        self.plain_columns = lru_cache(16)(self._plain_columns)

    def of(self, query: Any, sort: tuple[Order, ...], filters: Mapping[str, Any]) -> Source:
        shape = shapes.Shape(query)
        entity, *others = shape.entities
        if entity is not None:
            self.check_entity(entity)
        if entity is None or others or not shape.is_plain:
            return _SubquerySource(self.fields, shape, sort, filters)
        query = shape.query
        for name, value in filters.items():
            query = query.where(matches(_column(name, self.fields.filters, entity), value))
        columns = None if shape.options else self.plain_columns(entity)
        return _DirectSource(query, self.entity_ordering(entity, sort), columns)

    def _check_entity(self, entity: Any) -> None:
        for name, field in (*self.fields.sorts.items(), *self.fields.filters.items()):
            if field.expression is None:
                refuse_query_expression(name, getattr(entity.entity, name, None))

    def _entity_ordering(self, entity: Any, sort: tuple[Order, ...]) -> Ordering:
        columns = [_column(order.field, self.fields.sorts, entity) for order in sort]
        return _ordering(columns, sort, _primary_key(entity))

    def _plain_columns(self, entity: Any) -> dict[str, Any] | None:
        names = shapes.plain_columns(entity, self.fields.model)
        return {name: getattr(entity.entity, name).expression for name in names} if names else None


class _DirectSource(Source):
    """The source for a select of one ORM entity from one table, which can be paged as it is.

    If the response model needs only plain `columns`, it reads those and builds no ORM objects.
    """

    def __init__(
        self, query: Select[Any], ordering: Ordering, columns: Mapping[str, Any] | None
    ) -> None:
        self._query, self._columns, self.ordering = query, columns, ordering
        self.rows = query.with_only_columns(*columns.values()) if columns else query

    def count(self) -> Select[Any]:
        return self._query.with_only_columns(_COUNT, maintain_column_froms=True)

    def read(self, session: Session, statement: Select[Any]) -> Rows:
        if self._columns:
            return super().read(session, statement)
        # A joined eager load repeats an object for each of its children.
        return list(execute(session, statement).unique(lambda row: id(row[0])))

    def items(self, session: Session, rows: Rows) -> list[Any]:
        if names := self._columns:
            # Passing `strict=` to `zip`, even as False, makes this loop about 50% slower.
            return [dict(zip(names, row)) for row in rows]  # noqa: B905
        return [row[0] for row in rows]


class _SubquerySource(Source):
    """The source for a select with joins, groups or plain columns.

    It wraps the select in a subquery, and pages through that subquery's distinct rows. ORM objects
    are loaded afterwards by primary key, so that the page's LIMIT cuts off no joined children.
    """

    def __init__(
        self,
        fields: Fields,
        shape: shapes.Shape,
        sort: tuple[Order, ...],
        filters: Mapping[str, Any],
    ) -> None:
        self._shape, self._model, query = shape, fields.model, shape.query
        entity = shape.entities[0] if len(shape.entities) == 1 else None
        owner = query.selected_columns if entity is None else entity
        self._identity = _selected_key(query) if entity is None else _primary_key(entity)
        extra = _union_key(query) if entity is None else []
        sorted_by = [_column(order.field, fields.sorts, owner) for order in sort]
        inside = _ordering(sorted_by, sort, self._identity, extra)
        needed = [key.column for key in inside.keys]
        needed += [_column(name, fields.filters, owner) for name in filters]
        labels = [column.label(f"surefoot_{n}") for n, column in enumerate(needed)]
        inner = query.add_columns(*labels) if entity is None else query.with_only_columns(*labels)
        outside = list(inner.subquery().c)
        shown, added = outside[: -len(labels)], outside[-len(labels) :]
        ordered_by, filtered_by = added[: len(inside.keys)], added[len(inside.keys) :]

        rows = select(*shown, *ordered_by).where(*map(matches, filtered_by, filters.values()))
        self._distinct = rows if shape.is_plain else _distinct(rows)
        self._names = [column.key for column in shown]
        self.rows = shape.around(self._distinct)
        keys = zip(list(self.rows.selected_columns)[len(shown) :], inside.keys, strict=True)
        self.ordering = Ordering(
            [Key(c, k.descending, k.nullable) for c, k in keys], inside.identity, inside.extra
        )

    def count(self) -> Select[Any]:
        return self._shape.around(select(_COUNT).select_from(self._distinct.subquery()))

    def read(self, session: Session, statement: Select[Any]) -> Rows:
        rows = super().read(session, statement)
        if len({self._identify(row) for row in rows}) < len(rows):
            raise ConfigurationError(
                "The select gives one resource several rows. A column that is shown or sorted by "
                "must have one value for each; aggregate a column of the many side."
            )
        return rows

    def items(self, session: Session, rows: Rows) -> list[Any]:
        if not self._names:
            return [loaded[0] for _, loaded in self._load(session, rows)]
        # A field that has no selected column, such as a relationship, is read from an ORM object.
        lacking = {
            name: index
            for index, entity in reversed(list(enumerate(self._shape.entities)))
            for name in shapes.names_lacking(self._model, self._names)
            if entity is not None and hasattr(entity.class_, name)
        }
        return [
            dict(zip(self._names, row, strict=False))
            | {name: getattr(loaded[index], name, None) for name, index in lacking.items()}
            for row, loaded in (
                self._load(session, rows) if lacking else zip(rows, rows, strict=True)
            )
        ]

    def _load(self, session: Session, rows: Rows) -> list[tuple[Row[Any], Row[Any]]]:
        """Pair each row of the page with the row that the app's own select returns for it."""
        if not rows:
            return []
        size = len(self._identity)
        wanted = [self._identify(row)[:size] for row in rows]
        among = sa.or_(*(sa.and_(*map(eq, self._identity, key)) for key in wanted))
        loading = self._shape.query.add_columns(*self._identity).where(among)
        result = execute(session, loading).unique(lambda row: tuple(row[-size:]))
        found = {tuple(row[-size:]): row for row in result}
        # A row may have been deleted between the two statements.
        return [(row, found[key]) for row, key in zip(rows, wanted, strict=True) if key in found]

    def _identify(self, row: Row[Any]) -> tuple[Any, ...]:
        end = len(self._names) + len(self.ordering.keys)
        return tuple(row[end - self.ordering.identity : end])


def _distinct(rows: Select[Any]) -> Select[Any]:
    columns = list(rows.selected_columns)
    if all(_has_type(column, _COMPARABLE) for column in columns):
        return rows.distinct()
    # DISTINCT needs `=`, which PostgreSQL's json, xml and point types lack, so compare their text.
    alike = [c if _has_type(c, _COMPARABLE) else sa.cast(c, sa.Text) for c in columns]
    *same, copy = rows.add_columns(func.row_number().over(partition_by=alike)).subquery().c
    return select(*same).where(copy == 1)


def _has_type(column: Any, kinds: Any) -> bool:
    return isinstance(getattr(column.type, "impl_instance", column.type), kinds)


def _ordering(
    columns: list[Any], sort: Sequence[Order], identity: list[Any], extra: Sequence[Any] = ()
) -> Ordering:
    """Build the requested sort order, followed by the `identity` columns, which break ties."""
    keys: list[Key] = []
    own_table, descending = identity[0].table, False
    for column, (_, descending) in zip(columns, sort, strict=True):
        is_key = (
            len(identity) == 1 and column.shares_lineage(identity[0]) and column.table == own_table
        )
        if is_key and (not extra or len(keys) == len(sort) - 1):
            break
        keys.append(Key(column, descending, shapes.is_nullable(column, own_table)))
    # Ties break in the direction of the last field, so that one index serves both directions.
    keys += [
        Key(column, descending, shapes.is_nullable(column, own_table))
        for column in (*identity, *extra)
    ]
    return Ordering(keys, len(identity) + len(extra), len(extra))


def _primary_key(entity: Any) -> list[Any]:
    mapper = entity.mapper
    names = [mapper.get_property_by_column(column).key for column in mapper.primary_key]
    return [getattr(entity.entity, name).expression for name in names]


def _selected_key(query: Select[Any]) -> list[Any]:
    columns = [_unlabelled(column) for column in query.selected_columns]
    if key := [column for column in columns if column.primary_key]:
        return key
    raise ConfigurationError("A select that is paged must include its resource's primary key.")


def _union_key(query: Select[Any]) -> list[Any]:
    """Return the columns that tell apart the rows of a union that have the same id.

    These are its constant columns, such as `literal("order")`, or else its other values.
    """
    columns = [_unlabelled(column) for column in query.selected_columns]
    if all(len(column.base_columns) == 1 for column in columns):
        return []
    others = [column for column in columns if not column.primary_key]
    return [column for column in others if shapes.is_constant(column)] or [
        # These values go in a cursor, so long text is cut short.
        column if _has_type(column, _SHORT) else func.substr(sa.cast(column, sa.Text), 1, 40)
        for column in others
        if _has_type(column, (*_SHORT, sa.String))
    ]


def _column(name: str, fields: Mapping[str, Field], owner: Any) -> Any:
    """Return a field's SQL expression. `owner` is the select's entity, or else its columns."""
    column = fields[name].expression
    # Try the alias before the name, as pydantic does.
    for key in (fields[name].validation_alias, name):
        if column is None and isinstance(key, str):
            column = owner.get(key) if hasattr(owner, "get") else getattr(owner.entity, key, None)
    if not hasattr(column, "expression"):
        raise ConfigurationError(
            f"The select has no column {name}; declare the field with its column instead, "
            f'as in Table.column.label("{name}").'
        )
    return _unlabelled(column.expression)


def _unlabelled(column: Any) -> Any:
    return column.element if isinstance(column, Label) else column


def run_in(session: Session | AsyncSession, work: Callable[..., Any], *args: Any) -> Any:
    """Call `work(session, *args)`, so that one blocking function serves both kinds of session.

    For an async session, the result must be awaited.
    """
    if isinstance(session, AsyncSession):
        return session.run_sync(work, *args)
    return work(session, *args)
