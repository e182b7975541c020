"""`If-Match` on writes, and `If-None-Match` on reads."""

from typing import TYPE_CHECKING, Annotated, Any

from fastapi import Depends, Request
from fastapi.encoders import jsonable_encoder
from sqlalchemy import event, inspect, select
from sqlalchemy.orm import InstanceState, Session
from starlette.responses import JSONResponse

from surefoot.errors import ApiError
from surefoot.logs import logger
from surefoot.web.answers import Answer, envelop
from surefoot.web.etags import Version, hash_body, parse_tags, version_key, version_of
from surefoot.web.visit import Visit, exchange_of

if TYPE_CHECKING:
    from surefoot.web.exchange import Exchange
    from surefoot.web.plan import ApiPlan

_KEPT_IN_304 = (b"etag", b"cache-control", b"vary", b"expires", b"content-location", b"set-cookie")


class Precondition:
    """A write's `If-Match`. Load the resource, answer 404 if it is missing, then `check` it."""

    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        header = exchange.visit.header(b"if-match")
        self._tags = None if header is None else parse_tags(header)
        self.is_pending = header is not None

    def check(self, resource: Any) -> None:
        """Answer 412 unless `resource`, a row or what GET returns for it, is as the client saw it.

        For a row the check holds until the commit, so of two racing writers one gets 412.
        """
        self.is_pending = False
        if self._exchange.visit.headers.get(b"if-none-match") == b"*":
            raise ApiError("PRECONDITION_FAILED", "The resource exists already.")
        if self._tags is None or "*" in self._tags:
            return
        state = inspect(resource, raiseerr=False)
        is_row = isinstance(state, InstanceState)
        version = version_of(resource) if is_row else None
        if not _any_matches(self._tags, version, lambda: hash_body(self._represent(resource))):
            raise ApiError("PRECONDITION_FAILED")
        if version is not None and callable(next_version := state.mapper.version_id_generator):
            # The UPDATE that compares the version must run even if only related rows change.
            key = str(version_key(state))
            setattr(resource, key, next_version(getattr(resource, key)))
        elif is_row and state.session is not None:
            _lock_before_writing(state.session, state)

    def refuse_if_unchecked(self, *_: Any) -> None:
        if self.is_pending:
            self.is_pending = False
            logger.error("The handler takes IfMatch but did not call check() before it finished.")
            raise ApiError("INTERNAL_ERROR")

    def _represent(self, resource: Any) -> bytes:
        """The body that a GET of this URL would have."""
        exchange = self._exchange
        assert exchange.plan is not None
        route = exchange.site.read_route(exchange.scope) or exchange.plan.route
        if (field := route.response_field) is None:
            return envelop(bytes(JSONResponse(jsonable_encoder(resource)).body))
        value, errors = field.validate(resource, {}, loc=("response",))
        if errors:
            raise TypeError("check() needs a versioned row, or what the GET handler returns.")
        options = ("include", "exclude", "by_alias", "exclude_unset", "exclude_defaults")
        chosen = {o: getattr(route, f"response_model_{o}") for o in (*options, "exclude_none")}
        return envelop(field.serialize_json(value, **chosen))


def require_precondition(exchange: "Exchange", plan: "ApiPlan") -> Precondition | None:
    """Before a write's handler: `If-Match` is there if required, and is never ignored."""
    if b"if-match" not in exchange.visit.headers:
        if plan.policy.if_match and plan.requires_if_match_on(frozenset([exchange.method])):
            raise ApiError("PRECONDITION_REQUIRED")
        return None
    if not plan.evaluates_if_match:
        raise ApiError("PRECONDITION_FAILED", "This route cannot evaluate If-Match.")
    precondition = Precondition(exchange)
    for unit in exchange.handler_units:
        event.listen(exchange.open_session(unit), "before_commit", precondition.refuse_if_unchecked)
    return precondition


async def read_if_match(request: Request) -> Precondition:
    return exchange_of(request.scope).precondition or Precondition(exchange_of(request.scope))


IfMatch = Annotated[Precondition, Depends(read_if_match)]


def answer_read(visit: Visit, answer: Answer) -> Answer:
    """Evaluate a GET's preconditions against the response that it would get."""
    required, unwanted = visit.header(b"if-match"), visit.header(b"if-none-match")
    if (required is None and unwanted is None) or not (etag := answer.header(b"etag")):
        return answer
    tag = "".join(parse_tags(etag.decode("latin-1")))
    if required is not None and "*" not in (tags := parse_tags(required)) and tag not in tags:
        digest, *version = tag.split(".")
        current = Version(*version) if len(version) == 2 else None
        if not _any_matches(tags, current, lambda: digest):
            raise ApiError("PRECONDITION_FAILED")
    if unwanted is not None and {"*", tag} & set(parse_tags(unwanted)):
        return Answer(304, [header for header in answer.headers if header[0] in _KEPT_IN_304])
    return answer


def _any_matches(tags: list[str], version: Version | None, current_hash: Any) -> bool:
    """Compare the version where a tag has one for this row, and the hash otherwise."""
    hashes = []
    for digest, *stated in (tag.split(".") for tag in tags):
        if version is None or stated[:1] != [version.row]:
            hashes.append(digest)
        elif stated[1:] == [version.number]:
            return True
    return any(len(digest) == 24 for digest in hashes) and current_hash() in hashes


def _lock_before_writing(session: Session, state: InstanceState[Any]) -> None:
    """A row without a version is locked and read again just before the session next acts.

    Not at once, because `check` cannot await.
    """
    mapper = state.mapper
    seen = {a: state.attrs[a.key].history for a in mapper.column_attrs if a.key in state.dict}
    loaded = {a: [*h.deleted, *h.unchanged][0] for a, h in seen.items() if h.deleted or h.unchanged}
    is_this_row = [c == v for c, v in zip(mapper.primary_key, state.identity or (), strict=True)]
    reread = select(*(attribute.class_attribute for attribute in loaded)).where(*is_this_row)
    pending = [reread.with_for_update()]

    def compare(*_: Any) -> None:
        if pending:
            current = session.connection().execute(pending.pop()).one_or_none()
            if current is None or list(current) != list(loaded.values()):
                raise ApiError("PRECONDITION_FAILED")

    for moment in ("before_flush", "before_commit", "do_orm_execute"):
        event.listen(session, moment, compare)
