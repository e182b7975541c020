"""Finding out what kind of `select` the app has written, through SQLAlchemy's public API."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from sqlalchemy import (
    Alias,
    BindParameter,
    ClauseElement,
    Column,
    ColumnElement,
    ColumnOperators,
    CompoundSelect,
    FromClause,
    Join,
    Select,
    Table,
    TextClause,
    inspect,
    select,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import CompileError
from sqlalchemy.orm import LoaderCriteriaOption, Mapper
from sqlalchemy.orm.util import AliasedInsp
from sqlalchemy.sql.base import ExecutableOption
from sqlalchemy.sql.visitors import replacement_traverse

from surefoot.core.errors import ConfigurationError
from surefoot.rest.pagination.values import input_paths


class Shape:
    """The app's select, with the facts about it that decide how it is paged."""

    def __init__(self, query: Any) -> None:
        if isinstance(query, CompoundSelect):
            query = _copy_options(select(query.subquery()), query, _options(query))
        if not isinstance(query, Select):
            raise ConfigurationError("Only a select or a union can be paged.")
        selected = [each["expr"] for each in query.column_descriptions]
        found = [inspect(each, raiseerr=False) for each in selected]
        # The mapper or alias of each selected ORM entity, and None for each selected column.
        self.entities: list[Any] = [
            e if isinstance(e, Mapper | AliasedInsp) else None for e in found
        ]
        self.options = _options(query)
        self.query: Select[Any] = query.order_by(None)
        # Whether the select only filters the rows of one table, so that no row can appear twice.
        self.is_plain = _is_plain(self.query, selected, self.options)
        if not self.is_plain:
            if not query.compare(query.limit(None).offset(None)):
                raise ConfigurationError(
                    "A select that is paged must have no limit or offset of its own."
                )
            if not query.compare(self.query) and _has_distinct_on(query):
                # Keep the app's ORDER BY, because it decides which rows DISTINCT ON picks.
                self.query = query

    def around(self, outer: Select[Any]) -> Select[Any]:
        """Copy this select's options to `outer`, which has this select as a subquery."""
        return _copy_options(outer, self.query, self.options)


def _copy_options(outer: Select[Any], query: Any, options: list[Any]) -> Select[Any]:
    """Copy a subquery's loader criteria and execution options to the select around it.

    SQLAlchemy ignores them in a subquery, and they may be all that hides another tenant's rows.
    """
    criteria = [option for option in options if isinstance(option, LoaderCriteriaOption)]
    return outer.options(*criteria).execution_options(**query.get_execution_options())


def _options(query: Any) -> list[Any]:
    """Return what was passed to a select's `options()`.

    SQLAlchemy has no getter for options, but shows them to a visitor that copies the select.
    """
    found = []

    def visit(element: Any, **kw: Any) -> Any:
        if isinstance(element, ExecutableOption):
            found.append(element)
        # Returning an element stops the traversal from descending into it.
        is_leaf = isinstance(element, ExecutableOption | ClauseElement) and element is not query
        return element if is_leaf else None

    replacement_traverse(query, {}, visit)
    return found


def _is_plain(query: Select[Any], selected: list[Any], options: list[Any]) -> bool:
    """Whether a select only filters one table, with no join, grouping, DISTINCT or limit.

    To find out, rebuild the select from just its columns, conditions and options, and compare.
    """
    parts: list[Any] = list(query.get_children())
    tables = list({part for part in parts if isinstance(part, FromClause)})
    if len(tables) != 1 or isinstance(tables[0], Join):
        return False
    expressions = [part for part in parts if not isinstance(part, FromClause)]
    conditions = expressions[sum(isinstance(s, ColumnOperators) for s in selected) :]
    guesses = (
        (selected, (), conditions),
        (selected, tables, conditions),
        (tables, (), expressions),
    )
    return any(
        query.compare(select(*columns).select_from(*froms).where(*criteria).options(*options))
        for columns, froms, criteria in guesses
        if all(isinstance(each, ColumnElement | TextClause) for each in criteria)
    )


def _has_distinct_on(query: Select[Any]) -> bool:
    with suppress(CompileError):
        return "DISTINCT ON" in str(query.compile(dialect=postgresql.dialect()))  # type: ignore[no-untyped-call]
    return False


def is_nullable(expression: Any, own_table: Any) -> bool:
    """Whether an expression may be NULL in the select's rows.

    NOT NULL is trusted only in the resource's own table, because others may be outer-joined.
    """
    if not isinstance(expression, Column) or expression.table != own_table:
        return True
    table = own_table.element if isinstance(own_table, Alias) else own_table
    return bool(expression.nullable) or not isinstance(table, Table)


def is_constant(column: Any) -> bool:
    """Whether each select of a union gives this column a fixed value."""
    return all(
        isinstance(base, BindParameter) or getattr(base, "is_literal", False)
        for base in column.base_columns
    )


def names_lacking(model: type[BaseModel], given: list[str]) -> Iterator[str]:
    """Yield the name and the aliases of each field of `model` that no name in `given` supplies."""
    for name, field in model.model_fields.items():
        names = {name, *(str(path[0]) for path in input_paths(field))}
        if names.isdisjoint(given):
            yield from names


def plain_columns(entity: Any, model: type[BaseModel]) -> list[str] | None:
    """Return the column attributes that `model` reads, or None if it needs a whole ORM object."""
    mapper, decorators = entity.mapper, model.__pydantic_decorators__
    if mapper.inherits or mapper.polymorphic_on is not None or mapper.class_ is model:
        return None
    if mapper.class_manager.dispatch.load:
        return None
    if any(validator.info.mode != "after" for validator in decorators.model_validators.values()):
        return None
    names = []
    for name, field in model.model_fields.items():
        alias = field.validation_alias or name
        if not isinstance(alias, str):
            return None
        names.append(alias if hasattr(mapper.class_, alias) else name)
    return names if all(name in mapper.column_attrs for name in names) else None
