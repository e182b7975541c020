"""All that pagination knows of a select's insides."""

from typing import Any

from pydantic import BaseModel
from sqlalchemy import Alias, Column, Executable, FromClause, Join, Select, Table
from sqlalchemy.orm import LoaderCriteriaOption

from surefoot.core.errors import ConfigurationError


def check(query: Any) -> None:
    if not isinstance(query, Select):
        raise ConfigurationError("Only a select can be paged; try select(query.subquery()).")
    if query._has_row_limiting_clause:
        raise ConfigurationError("A select that is paged must have no limit or offset of its own.")


def entity_of(query: Select[Any]) -> Any:
    """The mapper or alias of a `select(Entity)`; None for any other select."""
    first, *others = query._raw_columns
    is_whole = isinstance(first, FromClause) and not others
    return first._annotations.get("parententity") if is_whole else None


def may_repeat_rows(query: Select[Any]) -> bool:
    """Whether it draws on a second table, or groups its rows."""
    if query._setup_joins or query._memoized_select_entities:
        return True
    if query._group_by_clauses or query._distinct:
        return True
    parts = (*query._raw_columns, *query._from_obj, *query._where_criteria)
    tables = {table for part in parts for table in part._from_objects}
    return len(tables) > 1 or any(isinstance(table, Join) for table in tables)


def has_options(query: Select[Any]) -> bool:
    return bool(query._with_options)


def unordered(query: Select[Any]) -> Select[Any]:
    # DISTINCT ON picks its rows by the select's own order.
    picks_by_order = query._distinct_on or query._pre_columns_clause is not None
    return query.order_by(None) if query._order_by_clauses and not picks_by_order else query


def inheriting(outer: Select[Any], query: Select[Any]) -> Any:
    """Options are ignored in a subquery, and loader criteria may be all that hides a row."""
    criteria = [o for o in query._with_options if isinstance(o, LoaderCriteriaOption)]
    statement: Executable = outer.options(*criteria)
    return statement.execution_options(**query.get_execution_options())


def is_nullable(expression: Any, home: Any) -> bool:
    """Only the resource's own table is taken at its word: another may be outer-joined."""
    if not isinstance(expression, Column) or expression.table != home:
        return True
    table = home.element if isinstance(home, Alias) else home
    return bool(expression.nullable) or not isinstance(table, Table)


def plain_columns(entity: Any, model: type[BaseModel]) -> list[str] | None:
    """The attributes that `model` reads, if reading just their columns comes to the same."""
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
