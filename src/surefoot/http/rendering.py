"""From what the app answered to what the client gets: the envelope, `ETag` and `Allow`."""

import json
from typing import TYPE_CHECKING

from surefoot.core.errors import from_status
from surefoot.fastapi.routes import SAFE_METHODS
from surefoot.http import media, transport
from surefoot.http.answers import Answer, envelop
from surefoot.http.etags import make_tag

if TYPE_CHECKING:
    from surefoot.http.exchange import Exchange


def render(exchange: "Exchange", answer: Answer) -> Answer:
    plan, reads = exchange.plan, exchange.method in SAFE_METHODS
    if plan is not None and not plan.wraps_responses:
        return answer
    if answer.status == 405 and plan is not None:
        _add_allow(exchange, answer)
    if answer.status >= 400:
        return _envelop_own_error(exchange, answer)
    if plan is None or answer.status >= 300:
        return answer
    if answer.status == 204:
        # FastAPI labels the body that is not there.
        answer.headers = answer.without(b"content-type")
    if reads and not plan.gives and (produced := answer.header(b"content-type")):
        media_type, _ = media.content_type(produced.decode("latin-1"))
        transport.check_accept(exchange.visit, (media_type,) if media_type else ())
    if answer.body and answer.is_json_document():
        shows_resource = answer.status != 202 and (reads or answer.body != b"null")
        has_meta = (plan.has_meta or exchange.has_meta) and answer.body.startswith(b'{"data":')
        answer.body = envelop(answer.body, has_meta)
        if shows_resource and answer.header(b"etag") is None:
            answer.headers.append((b"etag", make_tag(answer.body, exchange.versioned_rows)))
    return answer


def answer_wrong_method(exchange: "Exchange", answer: Answer) -> Answer:
    """The router knows only the first handler of a path, and nothing of OPTIONS."""
    template, methods = exchange.site.methods_at(exchange.scope)
    if not methods:
        return answer
    exchange.counting.template = template
    allow = (b"allow", ", ".join(methods).encode())
    if exchange.method == "OPTIONS":
        body = envelop(json.dumps({"methods": methods}, separators=(",", ":")).encode())
        return Answer(200, [allow, (b"content-type", media.JSON.encode())], body)
    if answer.failure is not None:
        answer.failure.headers.pop("allow", None)
    answer.headers = [*answer.without(b"allow"), allow]
    return answer


def _add_allow(exchange: "Exchange", answer: Answer) -> None:
    """A handler that refuses its own method leaves the path's others."""
    if answer.header(b"allow") is None and not (
        answer.failure and "allow" in answer.failure.headers
    ):
        others = [m for m in exchange.site.methods_at(exchange.scope)[1] if m != exchange.method]
        answer.headers.append((b"allow", ", ".join(others).encode()))


def _envelop_own_error(exchange: "Exchange", answer: Answer) -> Answer:
    """A JSON or empty error that the app built itself keeps its status, headers and content."""
    if answer.failure is not None or (answer.body != b"" and not answer.is_json_document()):
        return answer
    try:
        content = json.loads(answer.body or b"null")
    except ValueError:
        content = None
    retry_after = answer.header(b"retry-after")
    headers = {"retry-after": retry_after.decode("latin-1")} if retry_after else {}
    failure = exchange.setup.service.errors.resolve(from_status(answer.status, content, headers))
    return Answer(answer.status, answer.without(b"content-type", b"retry-after"), b"", failure)
