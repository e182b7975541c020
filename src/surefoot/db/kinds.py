"""Classifying the app's statements by SQLAlchemy's expression tree. SQL text is never parsed."""

from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import ColumnClause, Compiled, CompoundSelect, FunctionElement, Select, TextClause
from sqlalchemy.sql.visitors import iterate

from surefoot.core.compat import is_for_update


class Kind(Enum):
    """What a statement may do to the database."""

    # A SELECT from tables, which changes nothing.
    READ = auto()
    # A SELECT that calls a function. On PostgreSQL a function can write, or change a setting.
    CALL = auto()
    # An INSERT, UPDATE or DELETE, or a SELECT ... FOR UPDATE.
    WRITE = auto()
    # Text, DDL or a savepoint. Only the database can say what it does.
    OTHER = auto()


_kinds: WeakKeyDictionary[Compiled, Kind] = WeakKeyDictionary()


def kind_of(compiled: Compiled | None) -> Kind:
    """Classify a compiled statement. None stands for SQL that was sent straight to the driver."""
    if compiled is None:
        return Kind.OTHER
    if (kind := _kinds.get(compiled)) is None:
        kind = _kinds[compiled] = _classify(compiled.statement)
    return kind


def _classify(statement: Any) -> Kind:
    parts = []
    for part in iterate(statement):
        if getattr(part, "is_dml", False) or is_for_update(part):
            return Kind.WRITE
        parts.append(part)
    if not isinstance(statement, Select | CompoundSelect):
        return Kind.OTHER
    return Kind.CALL if any(map(_may_call, parts)) else Kind.READ


def _may_call(part: Any) -> bool:
    return isinstance(part, FunctionElement | TextClause) or (
        isinstance(part, ColumnClause) and part.is_literal
    )
