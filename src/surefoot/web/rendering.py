"""Turning the app's response into the client's: the envelope, `ETag`, `Allow` and error bodies."""

import json
from typing import Any

from pydantic_core import to_json

from surefoot.core.errors import Failure, Registry, from_status, status_phrase
from surefoot.rest import media
from surefoot.rest.answers import Answer, envelop
from surefoot.rest.asgi import Scope
from surefoot.rest.etags import make_tag
from surefoot.web import transport
from surefoot.web.counting import UNKNOWN_PATHS
from surefoot.web.request import RequestInfo
from surefoot.web.routes import SAFE_METHODS, RouteTable

_MOST_VERSIONED_ROWS = 16


class Renderer:
    """Renders the response of one request."""

    def __init__(self, table: RouteTable, request: RequestInfo, errors: Registry) -> None:
        self._table = table
        self._request = request
        self._errors = errors
        # Whether the handler has returned a `WithMeta` model that its route does not declare.
        self.has_meta = False
        self._versioned_rows: list[Any] = []

    def note_versioned(self, row: object) -> None:
        """Keep a row whose version may belong in the ETag, as its session holds it only weakly."""
        if len(self._versioned_rows) < _MOST_VERSIONED_ROWS:
            self._versioned_rows.append(row)

    def render(self, answer: Answer, scope: Scope) -> Answer:
        """Put the app's response in the envelope, and add its ETag or Allow header."""
        route, reads = self._request.route, self._request.method in SAFE_METHODS
        if route is not None and not route.has_envelope:
            return answer
        if answer.status == 405 and route is not None:
            self._add_allow(answer, scope)
        if answer.status >= 400:
            return self._envelop_own_error(answer)
        if route is None or answer.status >= 300:
            return answer
        if answer.status == 204:
            # FastAPI sets Content-Type even on a 204, which has no body.
            answer.headers = answer.without(b"content-type")
        # The route's media type was not known beforehand, so Accept could not be checked until now.
        if reads and not route.gives and (produced := answer.header(b"content-type")):
            media_type, _ = media.content_type(produced.decode("latin-1"))
            accept = self._request.headers.get(b"accept")
            transport.check_accept(accept, (media_type,) if media_type else ())
        if answer.body and answer.is_json_document():
            shows_resource = answer.status != 202 and (reads or answer.body != b"null")
            has_meta = (route.has_meta or self.has_meta) and answer.body.startswith(b'{"data":')
            answer.body = envelop(answer.body, has_meta)
            if shows_resource and answer.header(b"etag") is None:
                tag = make_tag(answer.body, self._versioned_rows, route.response_model)
                answer.headers.append((b"etag", tag))
        return answer

    def wrong_method(self, answer: Answer, scope: Scope) -> tuple[str, Answer]:
        """Complete the router's 405, or answer OPTIONS. Return the path's template and the answer.

        Starlette's own Allow header lists only the methods of the first route that matches the
        path.
        """
        template, methods = self._table.methods_at(scope)
        if not methods:
            return UNKNOWN_PATHS, answer
        allow = (b"allow", ", ".join(methods).encode())
        if self._request.method == "OPTIONS":
            body = envelop(json.dumps({"methods": methods}, separators=(",", ":")).encode())
            return template, Answer(200, [allow, (b"content-type", media.JSON.encode())], body)
        if answer.failure is not None:
            answer.failure.headers.pop("allow", None)
        answer.headers = [*answer.without(b"allow"), allow]
        return template, answer

    def _add_allow(self, answer: Answer, scope: Scope) -> None:
        """List the path's other methods in Allow, for a 405 that the handler itself raised."""
        if answer.header(b"allow") is None and not (
            answer.failure and "allow" in answer.failure.headers
        ):
            others = [m for m in self._table.methods_at(scope)[1] if m != self._request.method]
            answer.headers.append((b"allow", ", ".join(others).encode()))

    def _envelop_own_error(self, answer: Answer) -> Answer:
        """Put the app's own JSON or empty error in the envelope, keeping its status and headers."""
        if answer.failure is not None or (answer.body != b"" and not answer.is_json_document()):
            return answer
        try:
            content = json.loads(answer.body or b"null")
        except ValueError:
            content = None
        retry_after = answer.header(b"retry-after")
        headers = {"retry-after": retry_after.decode("latin-1")} if retry_after else {}
        failure = self._errors.resolve(from_status(answer.status, content, headers))
        kept = answer.without(b"content-type", b"retry-after")
        return Answer(answer.status, kept, b"", failure, answer.error)


def render_failure(answer: Answer, failure: Failure, request: RequestInfo) -> None:
    """Write a failure into the answer's body, as the envelope or as RFC 9457 problem details."""
    request_id = request.id.decode()
    as_problem = not request.envelope or media.prefers_problem(request.header(b"accept") or "")
    document: dict[str, Any]
    if as_problem:
        members = failure.members()
        document = {
            "type": "about:blank",
            "title": status_phrase(failure.status),
            "status": failure.status,
            "detail": members.pop("message"),
            **members,
            "requestId": request_id,
        }
    else:
        document = {"success": False, "error": failure.members(), "meta": {"requestId": request_id}}
    answer.body = to_json(document, fallback=str, inf_nan_mode="null")
    answer.headers += [(b"content-type", (media.PROBLEM if as_problem else media.JSON).encode())]
    answer.headers += [(n.encode(), v.encode("latin-1")) for n, v in failure.headers.items()]
