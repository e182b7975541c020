"""Noting the versioned rows that a unit loads or inserts. Its session holds them only weakly."""

from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import Mapper, object_session
from sqlalchemy.orm.mapper import _all_registries

from surefoot.db.unit import unit_of

_MOST_NOTED = 16


def note_versioned_rows() -> None:
    """The listeners go on versioned models alone, so that loading any other costs nothing."""
    if not event.contains(Mapper, "mapper_configured", _watch):
        event.listen(Mapper, "mapper_configured", _watch)
        for registry in _all_registries():
            for mapper in registry.mappers:
                if mapper.configured:
                    _watch(mapper)


def _watch(mapper: Mapper[Any], *_: Any) -> None:
    if mapper.version_id_col is not None:
        event.listen(mapper, "load", _note)
        event.listen(mapper, "after_insert", lambda _mapper, _connection, row: _note(row))


def _note(row: object, *_: Any) -> None:
    session = object_session(row)
    unit = unit_of(session) if session else None
    noted = unit.versioned_rows if unit else None
    if noted is not None and len(noted) < _MOST_NOTED:
        noted.append(row)
