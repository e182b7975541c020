"""FastAPI's own kinds of failure, as entries of the registry."""

import json

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import (
    http_exception_handler,
    request_validation_exception_handler,
)
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from surefoot.core.errors import MAX_VIOLATIONS, ApiError, from_status, invalid
from surefoot.http.failures import not_json
from surefoot.http.violations import describe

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
