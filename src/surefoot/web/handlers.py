"""Asking an app's exception handlers what an exception in one of its operations means."""

import inspect
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request
from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool

from surefoot.core.errors import ApiError, from_status
from surefoot.core.logs import logger
from surefoot.core.signatures import is_async
from surefoot.operations.states import PATH


async def ask_handlers(app: FastAPI, error: Exception) -> ApiError | None:
    """Return the error that a request would be answered with, if the app has a handler for it.

    A handler for `Exception` does not count, because it answers what nobody expected.
    """
    kinds = [kind for kind in type(error).__mro__ if kind is not Exception]
    handlers = (app.exception_handlers[kind] for kind in kinds if kind in app.exception_handlers)
    if (handler := next(handlers, None)) is None:
        return None
    # An operation has no request, so the handler gets an empty one.
    scope = {"type": "http", "app": app, "method": "POST", "path": PATH}
    request = Request(scope | {"headers": [], "query_string": b""})
    try:
        answer = (
            handler(request, error)
            if is_async(handler)
            else run_in_threadpool(handler, request, error)
        )
        response: Any = await answer if inspect.isawaitable(answer) else answer
    except ApiError as raised:
        return raised
    except Exception as raised:
        if raised is not error:
            logger.warning("The handler for %s failed in an operation: %r", type(error), raised)
        return None
    if getattr(response, "status_code", 0) < 400:
        return None
    detail = None
    with suppress(AttributeError, ValueError):
        detail = from_json(bytes(response.body))
    retry_after = response.headers.get("retry-after")
    headers = {"Retry-After": retry_after} if retry_after else None
    return from_status(response.status_code, detail, headers)
