"""Access to the console: the check against cross-site requests, and the token guard."""

from collections.abc import Callable
from secrets import compare_digest
from typing import Any

from fastapi import HTTPException, Request

Guard = Callable[..., Any]


async def refuse_other_sites(request: Request) -> None:
    """Refuse a POST from another origin, to prevent cross-site request forgery."""
    if request.method != "POST":
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    # Browsers send Origin everywhere, but Sec-Fetch-Site only to HTTPS and to loopback. Prefer
    # Sec-Fetch-Site, because Origin is compared with Host, which a proxy may have changed.
    if site is not None:
        is_own = site == "same-origin"
    else:
        is_own = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not is_own:
        raise HTTPException(403, "This request came from another site.")


def token_guard(token: str) -> Guard:
    """Make the guard for a console on loopback. It exchanges the URL's `?token=` for a cookie."""

    def is_right(given: str | None) -> bool:
        return compare_digest((given or "").encode(), token.encode())

    async def require_token(request: Request) -> None:
        # Check Host against DNS rebinding: a site that points its own name at 127.0.0.1 would count
        # as the same origin.
        if request.headers.get("host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            raise HTTPException(403, "This console answers only at 127.0.0.1 and localhost.")
        # Browsers share cookies among ports, so each console's cookie has a name of its own.
        name = f"surefoot_console_{request.scope['server'][1]}"
        if request.method == "GET" and is_right(request.query_params.get("token")):
            path = request.scope.get("root_path") or "/"
            headers = {
                "Location": str(request.url.remove_query_params("token")),
                "Set-Cookie": f"{name}={token}; Path={path}; HttpOnly; SameSite=Lax",
            }
            raise HTTPException(303, "You are signed in.", headers)
        if not is_right(request.cookies.get(name)):
            raise HTTPException(403, "Open the URL that the command printed. It holds the token.")

    return require_token
