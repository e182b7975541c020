"""Refusals that need nothing but the request line, its headers and the size of its body."""

from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from surefoot.core.errors import ApiError
from surefoot.fastapi import compat
from surefoot.http import media
from surefoot.http.fingerprint import FORM_TYPES
from surefoot.http.jsoncheck import check_json
from surefoot.http.request import RequestInfo
from surefoot.idempotency.fingerprint import digest_json

if TYPE_CHECKING:
    from surefoot.fastapi.routes import Plan
    from surefoot.http.exchange import Exchange

MAX_URL_SIZE = 8192


def check_url(scope: Scope) -> None:
    query = scope["query_string"]
    size = len(scope.get("raw_path") or scope["path"]) + (len(query) + 1 if query else 0)
    if size > MAX_URL_SIZE and size - len(scope.get("root_path", "")) > MAX_URL_SIZE:
        raise ApiError("URI_TOO_LONG")


async def check_request(exchange: "Exchange", plan: "Plan", receive: Receive) -> Receive:
    """Give the `receive` that the route is to read its body from."""
    visit, method, envelope = exchange.visit, exchange.method, exchange.setup.envelope
    if envelope:
        check_accept(visit, plan.gives)
    declared = visit.headers.get(b"content-length")
    # HTTP/2 announces a body in no other way than by describing it.
    sign = b"content-type" if exchange.scope["http_version"] > "1.1" else b"transfer-encoding"
    chunked = declared is None and sign in visit.headers
    if declared is None and not chunked and method == "GET":
        return receive
    limit = exchange.site.body_limit(plan)
    exchange.body = body = Body(receive, limit if envelope else None)
    size = int(declared) if declared and declared.isdigit() and len(declared) < 20 else None
    if envelope and size is not None and size > limit:
        raise too_large(limit)
    if not (envelope and plan.takes and (size or chunked)):
        return body
    check_content(visit, plan, method)
    media_type, _ = media.content_type(visit.header(b"content-type") or media.JSON)
    coded = visit.headers.get(b"content-encoding", b"identity").lower() != b"identity"
    if media.is_json(media_type) and not coded:
        content = await body.read()
        check_json(content)
        # Before FastAPI parses it, so that the two parsed copies never exist together.
        if b"idempotency-key" in visit.headers and plan.is_keyed(method):
            body.digest = digest_json(content)
    return body


def check_accept(visit: RequestInfo, gives: tuple[str, ...]) -> None:
    if gives and (accept := visit.header(b"accept")) and not media.accepts(accept, gives):
        raise ApiError("NOT_ACCEPTABLE", f"This route produces {' or '.join(gives)}.")


def check_content(visit: RequestInfo, plan: "Plan", method: str) -> None:
    """For a request that has a body, on a route that declares one."""
    coding = (visit.header(b"content-encoding") or "").strip().lower()
    if coding not in ("", "identity") and not getattr(plan, "has_own_decoding", False):
        raise ApiError(
            "UNSUPPORTED_MEDIA_TYPE",
            "This route takes no Content-Encoding.",
            headers={"accept-encoding": "identity"},
        )
    header = visit.header(b"content-type")
    media_type, charset = media.content_type(header or "")
    if header is None and not compat.needs_content_type(plan.route):
        return
    taken = media_type in plan.takes or (
        # A patch format is JSON too, but means something else than PATCH does here.
        media.JSON in plan.takes
        and media.is_json(media_type)
        and method != "PATCH"
        and "-patch+" not in media_type
    )
    if not taken or not _is_readable(media_type, charset):
        raise ApiError(
            "UNSUPPORTED_MEDIA_TYPE",
            f"Send Content-Type: {' or '.join(plan.takes)}, in UTF-8.",
            headers={"accept-patch": ", ".join(plan.takes)} if method == "PATCH" else {},
        )


def _is_readable(media_type: str, charset: str) -> bool:
    if charset in ("", "utf-8", "utf8", "us-ascii"):
        return True
    if media_type in FORM_TYPES:
        # Java's clients say so by default. Starlette would use any codec named, even UTF-7.
        return charset == "iso-8859-1"
    return not media.is_json(media_type)


def too_large(limit: int) -> ApiError:
    return ApiError("PAYLOAD_TOO_LARGE", f"The body may have at most {limit} bytes.")


class Body:
    """A request's body on its way to the app: measured, and read ahead where it must be seen."""

    def __init__(self, receive: Receive, limit: int | None) -> None:
        self._receive = receive
        self.limit = limit
        self.digest: bytes | None = None
        self._size = 0
        self._read_ahead: bytes | None = None
        # The app may swallow the exception, so the refusal is remembered too.
        self.refusal: ApiError | None = None

    async def read(self) -> bytes:
        chunks = []
        while True:
            message = await self()
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                self._read_ahead = b"".join(chunks)
                return self._read_ahead

    async def __call__(self) -> Message:
        if self._read_ahead is not None:
            content, self._read_ahead = self._read_ahead, None
            return {"type": "http.request", "body": content, "more_body": False}
        message = await self._receive()
        self._size += len(message.get("body", b""))
        if self.limit is not None and self._size > self.limit:
            self.refusal = too_large(self.limit)
            raise self.refusal
        return message
