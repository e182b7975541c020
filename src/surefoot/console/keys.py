"""The page of idempotency keys, and releasing one.

A key's text decrypts its stored response. So it travels only in the body of a POST, and never in a
URL, which access logs and the browser's history would keep.
"""

import re

from fastapi import HTTPException, Request
from starlette.responses import Response

from surefoot.console import pages
from surefoot.console.pages import CALLER_FIELDS, PAGE_SIZE, api_of, page
from surefoot.core.errors import ApiError
from surefoot.idempotency.api import Key

# For each value of `?state=`, the `unknown` argument of `Keys.list`.
_SELECTIONS = {"": None, "unknown": True, "failed": False}


async def show(request: Request) -> Response:
    query = pages.query_of(request, "state", "page")
    state, number = query.get("state", ""), query.get("page", "1")
    if state not in _SELECTIONS or not re.fullmatch("[1-9][0-9]{0,5}", number):
        raise HTTPException(400, "The state must be unknown or failed, and the page 1 or more.")
    found = await api_of(request).keys.list(
        unknown=_SELECTIONS[state], offset=(int(number) - 1) * PAGE_SIZE, limit=PAGE_SIZE + 1
    )
    listing = {"state": state, "number": int(number), "more": len(found) > PAGE_SIZE}
    return page(request, "keys", search={}, keys=found[:PAGE_SIZE], **listing)


async def look_up(request: Request) -> Response:
    if not (search := pages.filled_in(await pages.form_of(request), "key", *CALLER_FIELDS)):
        return pages.redirect(request, "/keys")
    try:
        return page(request, "keys", search=search, keys=await _find(request, search))
    except ValueError as error:
        return page(request, "keys", 400, search=search, keys=[], problem=error)


async def release(request: Request, id: str) -> Response:
    keys, form = api_of(request).keys, await pages.form_of(request)
    search = pages.filled_in(form, "key", *CALLER_FIELDS)
    try:
        found = await _find(request, search) if search else [await keys.get(id)]
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
    if (key := next((each for each in found if each and each.id == id), None)) is None:
        raise HTTPException(404, "There is no such key. It has been released, or it has expired.")
    if not key.is_releasable:
        raise HTTPException(409, f"The key is {key.state} now, so there is nothing to release.")
    # The form records the attempt and state that the operator saw. If the key has changed since,
    # the release is refused. A POST without that record comes from a search, and only asks.
    seen = f"{key.attempt} {key.state}"
    if request.method != "POST" or "seen" not in form:
        return page(request, "release", key=key, search=search, seen=seen)
    if form["seen"] != seen:
        raise HTTPException(409, "The key has changed since you opened the page. Look at it again.")
    await keys.release(key, force="force" in form)
    pages.log_action(request, f"released the key {key.id} of {key.use_case!r}")
    return pages.redirect(request, "/keys", done="release")


async def _find(request: Request, search: dict[str, str]) -> list[Key]:
    if (caller := pages.caller_in(search)) is None or "key" not in search:
        raise ValueError("Fill in both the key and the caller who sent it.")
    try:
        return await api_of(request).keys.find(search["key"], caller, realm=search.get("realm", ""))
    except ApiError as error:
        if error.code != "IDEMPOTENCY_KEY_INVALID":
            raise
        raise ValueError("A key has 1 to 255 printable ASCII characters.") from None
