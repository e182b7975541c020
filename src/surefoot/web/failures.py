"""What an exception means to the client of a request."""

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
    """Log an exception, and give its answer. `known` is what it means, if anything."""
    if known is None:
        log_unhandled(error, doing)
    else:
        log_refusal(known, errors.entry(known), doing)
    return Answer.of_failure(errors.resolve(known or ApiError("INTERNAL_ERROR")), error)


def explain_for(error: BaseException, method: str, is_conditional: bool) -> ApiError | None:
    """What an exception means to the client of this request; None for a fault in the program."""
    # A code without a status is one that only operations report.
    if isinstance(error, ApiError) and error.entry is not None and error.entry.status is None:
        return None
    if type(error).__name__ == "ClientDisconnect":
        return cut_short()
    if is_conditional and isinstance(error, StaleDataError):
        return ApiError("PRECONDITION_FAILED")
    # Elsewhere the app has left a value out; in a PATCH the client has cleared one.
    if method == "PATCH" and error_state(error) in _NOT_NULL_VIOLATIONS:
        return invalid([violation("body", "", "NOT_NULLABLE", "A required field cannot be null")])
    if isinstance(error, ValueError | RecursionError) and _passed_through(
        error, "starlette.requests", "json"
    ):
        return not_json(error)
    if isinstance(error, UnicodeEncodeError) and _passed_through(
        error, "sqlalchemy.engine.default"
    ):
        return ApiError("VALIDATION_FAILED", "A value holds a character that cannot be stored.")
    return explain(error)


def not_json(error: Exception) -> ApiError:
    where = ""
    if isinstance(error, json.JSONDecodeError):
        where = f" at line {error.lineno}, column {error.colno}"
    return ApiError("MALFORMED_REQUEST", f"The body is not valid JSON{where}.")


def _passed_through(error: BaseException, module: str, function: str | None = None) -> bool:
    """For a handler that reads the body itself, and so gets it unchecked."""
    return any(
        frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name)
        for frame, _ in walk_tb(error.__traceback__)
    )


def is_being_answered(error: BaseException) -> bool:
    """Whether the framework has caught it for an exception handler, rather than the app's code."""
    catcher = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
    return str(catcher).startswith("starlette.")


_PARSING_FAILED = "There was an error parsing the body"


def as_refusal(error: Exception) -> ApiError | None:
    """An exception that was raised on purpose, to answer with an error."""
    if isinstance(error, HTTPException) and error.status_code >= 400:
        return from_status(error.status_code, error.detail, error.headers)
    return error if isinstance(error, ApiError) else None


def replace_default_handlers(app: FastAPI) -> None:
    """Handlers that the app added stay. What they return is enveloped afterwards."""
    handlers = app.exception_handlers
    if handlers.get(HTTPException) is http_exception_handler:
        handlers[HTTPException] = _on_http_exception
    if handlers.get(RequestValidationError) is request_validation_exception_handler:
        handlers[RequestValidationError] = _on_validation_error


async def _on_http_exception(request: Request, error: HTTPException) -> Response:
    if error.status_code < 400 or request.scope["type"] != "http":
        return await http_exception_handler(request, error)
    # Starlette's form parser raises from within its own exception's handler.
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
