"""How the exchange treats a request's `If-Match` and `If-None-Match`.

A read's conditions are compared here with the ETag of its response. A write's conditions are
checked by its handler through `IfMatch`, and this module makes sure that none is ignored.
"""

from surefoot.core.errors import ApiError
from surefoot.core.logs import logger
from surefoot.rest.answers import Answer
from surefoot.rest.etags import Tags, version_in
from surefoot.web.request import RequestInfo
from surefoot.web.routes import RouteInfo

_KEPT_IN_304 = (b"etag", b"cache-control", b"vary", b"expires", b"content-location", b"set-cookie")


class Conditions:
    """A request's `If-Match` and `If-None-Match`."""

    def __init__(self, request: RequestInfo) -> None:
        required, unwanted = request.header(b"if-match"), request.header(b"if-none-match")
        self.required = None if required is None else Tags(required)
        self.unwanted = Tags(unwanted) if unwanted else None
        # True until the handler calls `IfMatch.check`, if the request has a condition.
        self.is_unchecked = bool(self.required or self.unwanted)

    def refuse_if_unchecked(self, *_: object) -> None:
        """Fail the request if its handler commits or returns without having called `check`."""
        if self.is_unchecked:
            self.is_unchecked = False
            logger.error("The handler takes IfMatch but did not call check() before it finished.")
            raise ApiError("INTERNAL_ERROR")


def conditions_of_write(request: RequestInfo, route: RouteInfo) -> Conditions | None:
    """Return the conditions that a write's handler must check, or None if there are none.

    Raises 428 if a required If-Match is missing, and 412 if the route cannot evaluate a condition.
    """
    headers = request.headers
    if b"if-match" not in headers:
        only_creates = request.method == "PUT" and headers.get(b"if-none-match") == b"*"
        if only_creates and not route.evaluates_if_match:
            raise ApiError("PRECONDITION_FAILED", "This route cannot evaluate If-None-Match.")
        if not only_creates and route.requires_if_match_on(frozenset([request.method])):
            raise ApiError("PRECONDITION_REQUIRED")
        if not (route.evaluates_if_match and b"if-none-match" in headers):
            return None
    elif not route.evaluates_if_match:
        raise ApiError("PRECONDITION_FAILED", "This route cannot evaluate If-Match.")
    return Conditions(request)


def answer_read(request: RequestInfo, answer: Answer) -> Answer:
    """Evaluate a GET's conditions against its response. Return that or a 304, or raise 412."""
    is_conditional = b"if-none-match" in request.headers or b"if-match" in request.headers
    if not is_conditional or not (etag := answer.header(b"etag")):
        return answer
    conditions = Conditions(request)
    required, unwanted = conditions.required, conditions.unwanted
    tag = next(iter(Tags(etag.decode("latin-1")).values), "")
    digest, version = version_in(tag)
    if required and not (required.lists(tag) or required.match(version, lambda: [digest])):
        raise ApiError("PRECONDITION_FAILED")
    if unwanted is not None and unwanted.lists(tag):
        return Answer(304, [header for header in answer.headers if header[0] in _KEPT_IN_304])
    return answer
