"""`IfMatch`: a write's precondition, which its handler checks against the resource."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.encoders import jsonable_encoder
from pydantic_core import to_json
from sqlalchemy import Column, event, inspect, select
from sqlalchemy.orm import InstanceState, Session
from starlette.responses import JSONResponse

from surefoot.core.errors import ApiError
from surefoot.rest.answers import envelop
from surefoot.rest.etags import hash_body, version_key, version_of, with_sorted_sets
from surefoot.web.exchange import exchange_of
from surefoot.web.preconditions import Conditions
from surefoot.web.routes import RouteInfo

_DUMP_OPTIONS = (
    *("include", "exclude", "by_alias"),
    *("exclude_unset", "exclude_defaults", "exclude_none"),
)


class Precondition:
    """A write's `If-Match` and `If-None-Match` headers, as an `IfMatch` parameter gets them.

    Load the resource, answer 404 if it is missing, and then pass it to `check`.
    """

    def __init__(self, conditions: Conditions, read_route: Callable[[], RouteInfo]) -> None:
        self._conditions = conditions
        self._read_route = read_route

    def check(self, resource: Any) -> None:
        """Check that the resource has not changed since the client read it.

        For a row, the check holds until the commit, so one of two racing writers gets a 412.

        Args:
            resource: The ORM row, or whatever the GET handler returns for it. A PUT that may
                create the resource passes `None` if it does not exist yet.

        Raises:
            ApiError: `PRECONDITION_FAILED`, a 412, if a header's condition does not hold, or
                `RESOURCE_NOT_FOUND` if `resource` is `None` and the client sent `If-Match`.
        """
        self._conditions.is_unchecked = False
        required, unwanted = self._conditions.required, self._conditions.unwanted
        if resource is None:
            if required is not None:
                raise ApiError("RESOURCE_NOT_FOUND")
            return
        state = inspect(resource, raiseerr=False)
        is_row = isinstance(state, InstanceState)
        version = version_of(resource) if is_row else None

        def current_hashes() -> Iterator[str]:
            return _hashes(resource, self._read_route().source)

        if unwanted is not None and unwanted.match(version, current_hashes):
            raise ApiError("PRECONDITION_FAILED", "The resource matches If-None-Match.")
        if required is not None and not required.match(version, current_hashes):
            raise ApiError("PRECONDITION_FAILED")
        if is_row and required is not None and not required.is_wildcard:
            _hold_until_commit(state)


def _hashes(resource: Any, route: Any) -> Iterator[str]:
    """Yield the hash of each body that the GET route may have sent for this resource.

    There are several, because JSON encoders spell numbers differently and a handler may use any.
    """
    if (field := route.response_field) is None:
        content = jsonable_encoder(resource)
    else:
        value, errors = field.validate(resource, {}, loc=("response",))
        if errors:
            raise TypeError("check() needs a versioned row, or what the GET handler returns.")
        options = {name: getattr(route, f"response_model_{name}") for name in _DUMP_OPTIONS}
        content = field.serialize(value, **options)
    bodies = [to_json(content, inf_nan_mode="null")]
    for encoder in (JSONResponse, route.response_class):
        if isinstance(encoder, type) and issubclass(encoder, JSONResponse):
            # The encoder refuses NaN, so it cannot have produced the body that the client saw.
            with suppress(ValueError):
                bodies.append(bytes(encoder(content).body))
    for body in map(envelop, bodies):
        yield hash_body(body)
        yield hash_body(with_sorted_sets(body, route.response_model))


async def read_if_match(request: Request) -> Precondition:
    exchange = exchange_of(request.scope)
    table, own = exchange.table, exchange.request.route
    assert own is not None
    conditions = exchange.conditions or Conditions(exchange.request)
    return Precondition(conditions, lambda: table.read_route(request.scope) or own)


IfMatch = Annotated[Precondition, Depends(read_if_match)]
"""Annotate a write handler's parameter with this, and call its `check(resource)` before writing.

`check` answers 412 if the resource has changed since the client read its `ETag`.
"""


def _hold_until_commit(state: InstanceState[Any]) -> None:
    """Make the commit fail if somebody else changes the row after it was checked."""
    row, key, next_version = state.obj(), version_key(state), state.mapper.version_id_generator
    if key is not None and callable(next_version):
        # Raise the version now. That forces the UPDATE which compares it, even if the handler
        # changes only related rows.
        setattr(row, key, next_version(getattr(row, key)))
    elif state.session is not None:
        _lock_before_writing(state.session, state)


def _lock_before_writing(session: Session, state: InstanceState[Any]) -> None:
    """Lock a row that has no version, and compare it again, before the session's next statement.

    That cannot be done at once, because `check` is not async and the session may be.
    """
    mapper, loaded = state.mapper, {}
    for attribute in mapper.column_attrs:
        history = state.attrs[attribute.key].history
        as_read = history.deleted or history.unchanged
        if as_read and isinstance(attribute.expression, Column):
            # A copy, as the handler may change a list or a dict in place.
            loaded[attribute.class_attribute] = deepcopy(as_read[0])
    key = zip(mapper.primary_key, state.identity or (), strict=True)
    pending = [select(*loaded).where(*(column == value for column, value in key))]

    def compare(*_: Any) -> None:
        if pending:
            current = session.connection().execute(pending.pop().with_for_update()).one_or_none()
            if current is None or not all(map(_is_same, current, loaded.values())):
                raise ApiError("PRECONDITION_FAILED")

    for moment in ("before_flush", "before_commit", "do_orm_execute"):
        event.listen(session, moment, compare)


def _is_same(one: Any, other: Any) -> bool:
    # NaN equals nothing, not even itself.
    return bool(one == other or (one != one and other != other))
