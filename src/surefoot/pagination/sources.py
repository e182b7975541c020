"""From the app's select to one that has a row for each resource, with the keys of its order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum as PythonEnum
from functools import cached_property, lru_cache
from typing import Any

from sqlalchemy import DateTime, Enum, Label, Row, Select, false, func, select, tuple_
from sqlalchemy.orm import Session

from surefoot.core.errors import ConfigurationError
from surefoot.pagination import shapes
from surefoot.pagination.fields import Field, Fields, Order
from surefoot.pagination.keyset import Key

Rows = Sequence[Row[Any]]


@dataclass(frozen=True)
class Ordering:
    """The keys of a sort. The last `identity` of them are the primary key."""

    keys: list[Key]
    identity: int

    @cached_property
    def clauses(self) -> list[Any]:
        return [key.ordering() for key in self.keys]

    @cached_property
    def position(self) -> list[Any]:
        return [key.stored.label(f"surefoot_at_{n}") for n, key in enumerate(self.keys)]


class Source:
    """Columns may be added to `rows`, after those that `items` reads."""

    rows: Select[Any]
    ordering: Ordering

    def count(self) -> Select[Any]:
        raise NotImplementedError

    def items(self, session: Session, rows: Rows) -> list[Any]:
        """What the resource's model is validated from."""
        raise NotImplementedError

    def read(self, session: Session, statement: Select[Any]) -> Rows:
        return execute(session, statement).all()  # type: ignore[no-any-return]


def execute(session: Session, statement: Select[Any]) -> Any:
    # SQLModel's session deprecates its own `execute`.
    return Session.execute(session, statement)


class Sources:
    """Makes the sources of one collection, and remembers what depends only on the sort."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.entity_ordering = lru_cache(256)(self._entity_ordering)
        self.plain_columns = lru_cache(16)(self._plain_columns)

    def of(self, query: Any, sort: tuple[Order, ...], filters: Mapping[str, Any]) -> Source:
        shapes.check(query)
        query, entity = shapes.unordered(query), shapes.entity_of(query)
        if entity is None or shapes.may_repeat_rows(query):
            return _Wrapped(self.fields, query, entity, sort, filters)
        for name, value in filters.items():
            query = query.where(_matches(_column(name, self.fields.filters, entity), value))
        columns = None if shapes.has_options(query) else self.plain_columns(entity)
        return _Direct(query, self.entity_ordering(entity, sort), columns)

    def _entity_ordering(self, entity: Any, sort: tuple[Order, ...]) -> Ordering:
        columns = [_column(order.field, self.fields.sorts, entity) for order in sort]
        return _ordering(columns, sort, _primary_key(entity))

    def _plain_columns(self, entity: Any) -> dict[str, Any] | None:
        names = shapes.plain_columns(entity, self.fields.model)
        return {name: getattr(entity.entity, name).expression for name in names} if names else None


class _Direct(Source):
    """One entity from one table. Objects are not built where their columns are all it takes."""

    def __init__(
        self, query: Select[Any], ordering: Ordering, columns: Mapping[str, Any] | None
    ) -> None:
        self._query, self._columns, self.ordering = query, columns, ordering
        self.rows = query.with_only_columns(*columns.values()) if columns else query

    def count(self) -> Select[Any]:
        return self._query.with_only_columns(func.count(), maintain_column_froms=True)

    def read(self, session: Session, statement: Select[Any]) -> Rows:
        if self._columns:
            return super().read(session, statement)
        # A joined eager load repeats an object for each of its children.
        return list(execute(session, statement).unique(lambda row: id(row[0])))

    def items(self, session: Session, rows: Rows) -> list[Any]:
        if names := self._columns:
            return [dict(zip(names, row, strict=False)) for row in rows]
        return [row[0] for row in rows]


class _Wrapped(Source):
    """Joins, groups or plain columns: the distinct rows of a subquery.

    Entities are loaded afterwards, by key, so that no limit cuts their joined children short.
    """

    def __init__(
        self,
        fields: Fields,
        query: Select[Any],
        entity: Any,
        sort: tuple[Order, ...],
        filters: Mapping[str, Any],
    ) -> None:
        self._query, self._is_entity = query, entity is not None
        owner = query.selected_columns if entity is None else entity
        self._identity = _selected_key(query) if entity is None else _primary_key(entity)
        sorted_by = [_column(order.field, fields.sorts, owner) for order in sort]
        inside = _ordering(sorted_by, sort, self._identity)
        needed = [key.column for key in inside.keys]
        needed += [_column(name, fields.filters, owner) for name in filters]
        labels = [column.label(f"surefoot_{n}") for n, column in enumerate(needed)]
        inner = query.add_columns(*labels) if entity is None else query.with_only_columns(*labels)
        outside = list(inner.subquery().c)
        shown, added = outside[: -len(labels)], outside[-len(labels) :]

        keys = zip(added, inside.keys, strict=False)
        self.ordering = Ordering(
            [Key(c, k.descending, k.nullable) for c, k in keys], inside.identity
        )
        ordered_by, filtered_by = added[: len(inside.keys)], added[len(inside.keys) :]
        self._names = [column.key for column in shown]
        self._distinct = select(*shown, *ordered_by).where(
            *map(_matches, filtered_by, filters.values())
        )
        if shapes.may_repeat_rows(query):
            self._distinct = self._distinct.distinct()
        self.rows = shapes.inheriting(self._distinct, query)

    def count(self) -> Select[Any]:
        counting = select(func.count()).select_from(self._distinct.subquery())
        return shapes.inheriting(counting, self._query)  # type: ignore[no-any-return]

    def read(self, session: Session, statement: Select[Any]) -> Rows:
        rows = super().read(session, statement)
        if len({self._identify(row) for row in rows}) < len(rows):
            raise ConfigurationError(
                "The select gives one resource several rows. A column that is shown or sorted by "
                "must have one value for each; aggregate a column of the many side."
            )
        return rows

    def items(self, session: Session, rows: Rows) -> list[Any]:
        if not (self._is_entity and rows):
            return [dict(zip(self._names, row, strict=False)) for row in rows]
        wanted = [self._identify(row) for row in rows]
        if len(self._identity) == 1:
            among = self._identity[0].in_([value for (value,) in wanted])
        else:
            among = tuple_(*self._identity).in_(wanted)
        loading = self._query.add_columns(*self._identity).where(among)
        result = execute(session, loading).unique(lambda row: id(row[0]))
        found = {tuple(row[1:]): row[0] for row in result}
        # A row may have been deleted between the two statements.
        return [found[identity] for identity in wanted if identity in found]

    def _identify(self, row: Row[Any]) -> tuple[Any, ...]:
        end = len(self._names) + len(self.ordering.keys)
        return tuple(row[end - self.ordering.identity : end])


def _ordering(columns: list[Any], sort: Sequence[Order], identity: list[Any]) -> Ordering:
    home, keys, descending = identity[0].table, [], False
    for column, (_, descending) in zip(columns, sort, strict=True):
        if len(identity) == 1 and column.shares_lineage(identity[0]) and column.table == home:
            break
        keys.append(Key(column, descending, shapes.is_nullable(column, home)))
    # Ties break in the direction of the last field, so that one index serves both directions.
    keys += [Key(column, descending, shapes.is_nullable(column, home)) for column in identity]
    return Ordering(keys, len(identity))


def _primary_key(entity: Any) -> list[Any]:
    mapper = entity.mapper
    names = [mapper.get_property_by_column(column).key for column in mapper.primary_key]
    return [getattr(entity.entity, name).expression for name in names]


def _selected_key(query: Select[Any]) -> list[Any]:
    columns = [_unlabelled(column) for column in query.selected_columns]
    if key := [column for column in columns if column.primary_key]:
        return key
    raise ConfigurationError("A select that is paged must include its resource's primary key.")


def _column(name: str, fields: Mapping[str, Field], owner: Any) -> Any:
    """`owner` is the select's entity, or else its columns."""
    column = fields[name].expression
    # In the order that pydantic tries them.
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


def _matches(column: Any, value: Any) -> Any:
    kind = column.type
    if isinstance(kind, Enum) and not isinstance(value, PythonEnum) and value not in kind.enums:
        # PostgreSQL would fail on a label that its type lacks.
        members = [member for member in kind.enum_class or () if member.value == value]
        return column == members[0] if members else false()
    if isinstance(value, datetime):
        # SQLite would drop the offset and compare the rest. No offset means UTC.
        try:
            value = value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
        except OverflowError:
            return false()
        if isinstance(kind, DateTime) and not kind.timezone:
            value = value.replace(tzinfo=None)
    return column == value
