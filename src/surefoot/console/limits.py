"""The page that shows a caller's or an address's rate-limit counts, and resetting them."""

from fastapi import HTTPException, Request
from starlette.responses import Response

from surefoot.console import pages
from surefoot.console.pages import CALLER_FIELDS, api_of, page
from surefoot.ratelimit.usage import Usage

_FIELDS = (*CALLER_FIELDS, "org", "address", "route", "name")


async def show(request: Request) -> Response:
    query = pages.query_of(request, *_FIELDS)
    try:
        usages = await _read(request, query) if query else []
    except ValueError as error:
        return page(request, "limits", 400, query=query, usages=[], problem=error)
    return page(request, "limits", query=query, usages=usages)


async def reset(request: Request) -> Response:
    query, is_post = pages.query_of(request, *_FIELDS), request.method == "POST"
    try:
        usages = await _read(request, query, reset=is_post)
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
    if not usages:
        raise HTTPException(409, "Nothing is counted for them now, so there is nothing to reset.")
    if not is_post:
        return page(request, "reset", query=query, usages=usages)
    pages.log_action(request, f"reset the limits of {query!r}")
    return pages.redirect(request, "/limits", **query, done="reset")


async def _read(request: Request, query: dict[str, str], *, reset: bool = False) -> list[Usage]:
    selection = {name: query.get(name) for name in ("address", "route", "name")}
    caller, realm = pages.caller_in(query), query.get("realm", "")
    return await api_of(request).usage(caller, reset=reset, realm=realm, **selection)
