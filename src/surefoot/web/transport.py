"""Checks on a request's URL, media types and body, which run before authentication."""

from functools import lru_cache

from surefoot.core.errors import ApiError
from surefoot.idempotency.fingerprint import digest_json
from surefoot.rest import media
from surefoot.rest.asgi import Receive, Scope
from surefoot.rest.jsoncheck import check_json
from surefoot.web.request import RequestInfo
from surefoot.web.request_body import Body, too_large
from surefoot.web.routes import RouteInfo

MAX_URL_SIZE = 8192


def check_url(scope: Scope) -> None:
    query = scope["query_string"]
    size = len(scope.get("raw_path") or scope["path"]) + (len(query) + 1 if query else 0)
    if size > MAX_URL_SIZE and size - len(scope.get("root_path", "")) > MAX_URL_SIZE:
        raise ApiError("URI_TOO_LONG")


def open_body(
    request: RequestInfo, route: RouteInfo, scope: Scope, receive: Receive, limit: int
) -> Body | None:
    """Return the request's body, unread, or None for a GET without one.

    Raises if the declared length is over the limit.
    """
    declared = request.headers.get(b"content-length")
    # HTTP/2 has no Transfer-Encoding, so Content-Type is the only sign of a body of unknown length.
    sign = b"content-type" if scope["http_version"] > "1.1" else b"transfer-encoding"
    chunked = declared is None and sign in request.headers
    if declared is None and not chunked and request.method == "GET":
        return None
    size = int(declared) if declared and declared.isdigit() and len(declared) < 20 else None
    is_limited = request.envelope or route.policy.max_body_size is not None
    if is_limited and size is not None and size > limit:
        raise too_large(limit)
    if request.envelope and route.takes == media.FORM_TYPES:
        _lower_media_type(scope)
    return Body(receive, limit if is_limited else None, is_expected=bool(size or chunked))


def _lower_media_type(scope: Scope) -> None:
    """Put the request's media type in lower case, which older form parsers require."""
    scope["headers"] = headers = list(scope["headers"])
    for position, (name, value) in enumerate(headers):
        if name == b"content-type":
            media_type, separator, parameters = value.partition(b";")
            headers[position] = name, media_type.lower() + separator + parameters


async def check_body(request: RequestInfo, route: RouteInfo, body: Body) -> None:
    """Check the body's media type and, if it is JSON, its content.

    Call it only if the request has a body and the route declares one.
    """
    headers = request.headers
    described = headers.get(b"content-type"), headers.get(b"content-encoding", b"")
    if _admit_content(route, request.method, *described):
        content = await body.read()
        check_json(content)
        # Hash the body before FastAPI parses it, so that two parsed copies are never in memory
        # together.
        if b"idempotency-key" in headers and route.is_keyed(request.method):
            body.digest = digest_json(content)


@lru_cache(maxsize=256)
def check_accept(accept: bytes | None, gives: tuple[str, ...]) -> None:
    if gives and accept and not media.accepts(accept.decode("latin-1"), gives):
        raise ApiError("NOT_ACCEPTABLE", f"This route produces {' or '.join(gives)}.")


@lru_cache(maxsize=256)
def _admit_content(route: RouteInfo, method: str, header: bytes | None, coding: bytes) -> bool:
    """Refuse a media type or encoding that the route does not take.

    Returns whether the body is JSON that can be parsed without decoding it first.
    """
    is_coded = coding.strip().lower() not in (b"", b"identity")
    if is_coded and not route.has_own_decoding:
        raise ApiError(
            "UNSUPPORTED_MEDIA_TYPE",
            "This route takes no Content-Encoding.",
            headers={"accept-encoding": "identity"},
        )
    if header is None and not route.needs_content_type:
        return not is_coded
    media_type, charset = media.content_type((header or b"").decode("latin-1"))
    taken = media_type in route.takes or (
        # Any JSON type will do, except with PATCH or for a patch format. A format such as JSON
        # Patch would be misread as an ordinary body.
        media.JSON in route.takes
        and media.is_json(media_type)
        and method != "PATCH"
        and "-patch+" not in media_type
    )
    if not taken or not _is_readable(media_type, charset):
        raise ApiError(
            "UNSUPPORTED_MEDIA_TYPE",
            f"Send Content-Type: {' or '.join(route.takes)}, in UTF-8.",
            headers={"accept-patch": ", ".join(route.takes)} if method == "PATCH" else {},
        )
    return media.is_json(media_type) and not is_coded


def _is_readable(media_type: str, charset: str) -> bool:
    if charset in ("", "utf-8", "utf8", "us-ascii"):
        return True
    if media_type in media.FORM_TYPES:
        # Java clients declare ISO-8859-1 by default. Refuse other charsets, because Starlette would
        # decode with any codec that is named, even UTF-7.
        return charset == "iso-8859-1"
    return not media.is_json(media_type)
