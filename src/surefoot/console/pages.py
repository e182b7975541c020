"""What every page shares: reading its request, rendering its template, and logging its action."""

import json
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from fastapi import HTTPException, Request
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse, RedirectResponse, Response

from surefoot.core.caller import Caller
from surefoot.core.logs import logger
from surefoot.idempotency.api import Keys
from surefoot.operations.api import Operations
from surefoot.ratelimit.usage import Usage

PAGE_SIZE = 25
CALLER_FIELDS = ("caller", "tenant", "kind", "realm")

# The stylesheet is inlined, because the guard would refuse a separate request for it from the page
# that says "access denied".
_STYLE = files("surefoot.console").joinpath("templates/style.css").read_text("utf-8")
_STYLE_HASH = b64encode(sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; "
    "img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Api(NamedTuple):
    """The parts of the public API that the console uses."""

    operations: Operations
    keys: Keys
    # `Surefoot.usage`, or with `reset=True`, `Surefoot.reset_usage`.
    usage: Callable[..., Awaitable[list[Usage]]]


def api_of(request: Request) -> Api:
    api: Api = request.app.state.api
    return api


def query_of(request: Request, *names: str) -> dict[str, str]:
    """Return those of the named query parameters that are filled in."""
    return filled_in(request.query_params, *names)


def filled_in(fields: Mapping[str, str], *names: str) -> dict[str, str]:
    given = {name: fields.get(name, "").strip() for name in names}
    if any("\0" in value for value in given.values()):
        raise HTTPException(400, "A field holds a NUL character.")
    return {name: value for name, value in given.items() if value}


async def form_of(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


def caller_in(query: Mapping[str, str]) -> Caller | None:
    """Return the caller that a search form names, or None if it names none."""
    if "caller" in query:
        kind = query.get("kind", "user")
        return Caller(query["caller"], query.get("tenant"), kind, query.get("org"))
    if query.keys() & {"tenant", "kind", "org", "realm"}:
        raise ValueError("Fill in the caller too. The other fields only complete a caller's id.")
    return None


def page(
    request: Request,
    template: str,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    /,
    **values: Any,
) -> Response:
    """Render a template as a response, with the console's security headers."""
    shared = {
        "link": lambda path, **query: _link(request, path, query),
        "is_post": request.method == "POST",
        "done": request.query_params.get("done"),
        "now": datetime.now(UTC),
        "status": status,
        "problem": None,
    }
    html = _templates.get_template(f"{template}.html").render(shared | values)
    return HTMLResponse(html, status, {**(headers or {}), **_HEADERS})


def log_action(request: Request, action: str) -> None:
    """Log who has done what in the console.

    The operator is named only if the guard returned a `Caller`. Any other value may hold a secret.
    """
    operator = request.state.console_operator
    who = repr(operator.id) if isinstance(operator, Caller) else "An operator"
    address = request.client.host if request.client else "an unknown address"
    logger.warning("Console: %s at %s %s.", who, address, action)


def redirect(request: Request, path: str, **query: str) -> Response:
    """Redirect with a 303, so that reloading the page after a POST does not repeat the action."""
    return RedirectResponse(_link(request, path, query), 303)


def _link(request: Request, path: str, query: Mapping[str, Any]) -> str:
    filled = urlencode({name: value for name, value in query.items() if value})
    return f"{request.scope.get('root_path', '')}{path}{'?' if filled else ''}{filled}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if abs(seconds) >= 2 * size:
            return f"{abs(seconds) // size:,.0f} {unit}"
    return f"{abs(seconds):.0f} s"


def _json(value: Any) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False, default=str)
    return text if len(text) <= 20_000 else f"{text[:20_000]}\n… ({len(text):,} characters in all)"


_templates = Environment(
    loader=PackageLoader("surefoot.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["style"] = _STYLE
_templates.filters.update(
    duration=_duration,
    json=_json,
    number="{:,}".format,
    utc=lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
)
