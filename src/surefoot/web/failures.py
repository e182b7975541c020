"""Turning an exception into the `ApiError` that a client is answered with."""

import inspect
import json
from contextlib import suppress
from traceback import walk_tb
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import (
    http_exception_handler,
    request_validation_exception_handler,
)
from fastapi.exceptions import RequestValidationError
from pydantic_core import from_json
from sqlalchemy.orm.exc import StaleDataError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from surefoot.core.errors import MAX_VIOLATIONS, ApiError, Registry, from_status, invalid, violation
from surefoot.core.logs import log_refusal, log_unhandled, logger
from surefoot.core.signatures import is_async
from surefoot.db.faults import error_state, explain
from surefoot.operations.states import PATH
from surefoot.rest.answers import Answer
from surefoot.rest.violations import describe
from surefoot.web.request_body import cut_short

_NOT_NULL_VIOLATIONS = ("23502", "SQLITE_CONSTRAINT_NOTNULL")


def answer_failure(
    error: Exception, known: ApiError | None, errors: Registry, doing: str
) -> Answer:
    """Log an exception and return its response.

    `known` is the error that the exception stands for, or None for a 500. `doing` names the request
    in the log.
    """
    if known is None:
        log_unhandled(error, doing)
    else:
        log_refusal(known, errors.entry(known), doing)
    return Answer.of_failure(errors.resolve(known or ApiError("INTERNAL_ERROR")), error)


def explain_for(error: BaseException, method: str, is_conditional: bool) -> ApiError | None:
    """Return the error that an exception stands for, or None if it is a bug in the program."""
    # A code without a status is one that only operations report.
    if isinstance(error, ApiError) and error.entry is not None and error.entry.status is None:
        return None
    if type(error).__name__ == "ClientDisconnect":
        return cut_short()
    if is_conditional and isinstance(error, StaleDataError):
        return ApiError("PRECONDITION_FAILED")
    # In a PATCH, a NOT NULL violation means that the client has cleared a required field. In any
    # other request it means that the app has left a value out, which is a bug.
    if method == "PATCH" and error_state(error) in _NOT_NULL_VIOLATIONS:
        return invalid([violation("body", "", "NOT_NULLABLE", "A required field cannot be null")])
    # A handler that calls `request.json()` itself gets a body that nobody has checked.
    if isinstance(error, ValueError | RecursionError) and _was_raised_in(
        error, "starlette.requests", "json"
    ):
        return not_json(error)
    if isinstance(error, UnicodeEncodeError) and _was_raised_in(error, "sqlalchemy.engine.default"):
        return ApiError("VALIDATION_FAILED", "A value holds a character that cannot be stored.")
    return explain(error)


def not_json(error: Exception) -> ApiError:
    where = ""
    if isinstance(error, json.JSONDecodeError):
        where = f" at line {error.lineno}, column {error.colno}"
    return ApiError("MALFORMED_REQUEST", f"The body is not valid JSON{where}.")


def _was_raised_in(error: BaseException, module: str, function: str | None = None) -> bool:
    """Whether the exception's traceback passes through this module, and function if given."""
    return any(
        frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name)
        for frame, _ in walk_tb(error.__traceback__)
    )


def is_being_answered(error: BaseException) -> bool:
    """Whether Starlette caught the exception for an exception handler, and not the app's code."""
    catcher = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
    return str(catcher).startswith("starlette.")


_PARSING_FAILED = "There was an error parsing the body"


def as_refusal(error: Exception) -> ApiError | None:
    """Return the error of an `ApiError` or an `HTTPException` of 400 or more, or else None."""
    if isinstance(error, HTTPException) and error.status_code >= 400:
        return from_status(error.status_code, error.detail, error.headers)
    return error if isinstance(error, ApiError) else None


def replace_default_handlers(app: FastAPI) -> None:
    """Replace FastAPI's default exception handlers with ones that raise an `ApiError`.

    Handlers that the app has added stay, and their responses are put in the envelope afterwards.
    """
    handlers = app.exception_handlers
    if handlers.get(HTTPException) is http_exception_handler:
        handlers[HTTPException] = _on_http_exception
    if handlers.get(RequestValidationError) is request_validation_exception_handler:
        handlers[RequestValidationError] = _on_validation_error


async def _on_http_exception(request: Request, error: HTTPException) -> Response:
    if error.status_code < 400 or request.scope["type"] != "http":
        return await http_exception_handler(request, error)
    # Starlette raises a plain 400 for a broken form, with the parser's exception as its context.
    unparseable = error.detail == _PARSING_FAILED or "MultiPart" in type(error.__context__).__name__
    if error.status_code == 400 and unparseable:
        raise ApiError("MALFORMED_REQUEST") from None
    raise from_status(error.status_code, error.detail, error.headers) from None


async def _on_validation_error(_request: Request, error: RequestValidationError) -> Response:
    faults = error.errors()
    if isinstance(error.__cause__, json.JSONDecodeError):
        raise not_json(error.__cause__) from None
    # A dependency that is used twice reports its faults twice.
    described = [describe(fault, error.body) for fault in faults[: 2 * MAX_VIOLATIONS]]
    distinct = list({tuple(each.values()): each for each in described}.values())
    raise invalid(distinct) if distinct else ApiError("VALIDATION_FAILED") from None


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
