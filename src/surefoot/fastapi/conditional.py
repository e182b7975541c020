"""Conditional requests: a write's preconditions are checked by its handler, a read's after it."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import Depends, Request
from fastapi.encoders import jsonable_encoder
from pydantic_core import to_json
from sqlalchemy import Column, event, inspect, select
from sqlalchemy.orm import InstanceState, Session
from starlette.responses import JSONResponse

from surefoot.core.errors import ApiError
from surefoot.core.logs import logger
from surefoot.http.answers import Answer, envelop
from surefoot.http.etags import Tags, hash_body, version_in, version_key, version_of
from surefoot.http.request import RequestInfo, exchange_of
from surefoot.http.sets import with_sorted_sets

if TYPE_CHECKING:
    from surefoot.fastapi.routes import ApiPlan
    from surefoot.http.exchange import Exchange

_KEPT_IN_304 = (b"etag", b"cache-control", b"vary", b"expires", b"content-location", b"set-cookie")
_DUMP_OPTIONS = (
    *("include", "exclude", "by_alias"),
    *("exclude_unset", "exclude_defaults", "exclude_none"),
)


class Precondition:
    """A write's `If-Match`. Load the resource, answer 404 if it is missing, then `check` it."""

    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        self._required, self._unwanted = _conditions(exchange.visit)
        self._is_unchecked = bool(self._required or self._unwanted)

    def check(self, resource: Any) -> None:
        """Answer 412 unless `resource`, a row or what GET returns for it, is as the client saw it.

        For a row the check holds until the commit, so of two racing writers one gets 412.
        A PUT that may create passes None where there is no resource yet.
        """
        self._is_unchecked = False
        required, unwanted = self._required, self._unwanted
        if resource is None:
            if required is not None:
                raise ApiError("RESOURCE_NOT_FOUND")
            return
        state = inspect(resource, raiseerr=False)
        is_row = isinstance(state, InstanceState)
        version = version_of(resource) if is_row else None

        def current_hashes() -> Iterator[str]:
            return _hashes(resource, self._read_route())

        if unwanted is not None and unwanted.match(version, current_hashes):
            raise ApiError("PRECONDITION_FAILED", "The resource matches If-None-Match.")
        if required is not None and not required.match(version, current_hashes):
            raise ApiError("PRECONDITION_FAILED")
        if is_row and required is not None and not required.is_wildcard:
            _hold_until_commit(state)

    def refuse_if_unchecked(self, *_: Any) -> None:
        if self._is_unchecked:
            self._is_unchecked = False
            logger.error("The handler takes IfMatch but did not call check() before it finished.")
            raise ApiError("INTERNAL_ERROR")

    def _read_route(self) -> Any:
        exchange = self._exchange
        assert exchange.plan is not None
        return exchange.site.read_route(exchange.scope) or exchange.plan.route


def _hashes(resource: Any, route: Any) -> Iterator[str]:
    """The hash of each body that `route` may have given for the resource.

    Encoders spell one number differently, and a handler may pick any of them.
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
            # Raised for a NaN, which this encoder then cannot have sent.
            with suppress(ValueError):
                bodies.append(bytes(encoder(content).body))
    for body in map(envelop, bodies):
        yield hash_body(body)
        yield hash_body(with_sorted_sets(body, route.response_model))


async def read_if_match(request: Request) -> Precondition:
    exchange = exchange_of(request.scope)
    return exchange.precondition or Precondition(exchange)


IfMatch = Annotated[Precondition, Depends(read_if_match)]


def require_precondition(exchange: "Exchange", plan: "ApiPlan") -> Precondition | None:
    """Before a write's handler: `If-Match` is there if required, and is never ignored."""
    headers = exchange.visit.headers
    if b"if-match" not in headers:
        only_creates = exchange.method == "PUT" and headers.get(b"if-none-match") == b"*"
        if only_creates and not plan.evaluates_if_match:
            raise ApiError("PRECONDITION_FAILED", "This route cannot evaluate If-None-Match.")
        if not only_creates and plan.requires_if_match_on(frozenset([exchange.method])):
            raise ApiError("PRECONDITION_REQUIRED")
        if not (plan.evaluates_if_match and b"if-none-match" in headers):
            return None
    elif not plan.evaluates_if_match:
        raise ApiError("PRECONDITION_FAILED", "This route cannot evaluate If-Match.")
    precondition = Precondition(exchange)
    for unit in exchange.handler_units:
        session = getattr(unit.session, "sync_session", unit.session)
        event.listen(session, "before_commit", precondition.refuse_if_unchecked)
    return precondition


def answer_read(visit: RequestInfo, answer: Answer) -> Answer:
    """Evaluate a GET's preconditions against the response that it would get."""
    is_conditional = b"if-none-match" in visit.headers or b"if-match" in visit.headers
    if not is_conditional or not (etag := answer.header(b"etag")):
        return answer
    required, unwanted = _conditions(visit)
    tag = next(iter(Tags(etag.decode("latin-1")).values), "")
    digest, version = version_in(tag)
    if required and not (required.lists(tag) or required.match(version, lambda: [digest])):
        raise ApiError("PRECONDITION_FAILED")
    if unwanted is not None and unwanted.lists(tag):
        return Answer(304, [header for header in answer.headers if header[0] in _KEPT_IN_304])
    return answer


def _conditions(visit: RequestInfo) -> tuple[Tags | None, Tags | None]:
    required, unwanted = visit.header(b"if-match"), visit.header(b"if-none-match")
    return None if required is None else Tags(required), Tags(unwanted) if unwanted else None


def _hold_until_commit(state: InstanceState[Any]) -> None:
    row, key, next_version = state.obj(), version_key(state), state.mapper.version_id_generator
    if key is not None and callable(next_version):
        # The UPDATE that compares the version must run even if only related rows change.
        setattr(row, key, next_version(getattr(row, key)))
    elif state.session is not None:
        _lock_before_writing(state.session, state)


def _lock_before_writing(session: Session, state: InstanceState[Any]) -> None:
    """A row without a version is locked and read again just before the session next acts.

    Not at once, because `check` cannot await.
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
