"""FastAPI's own kinds of failure, as entries of the registry."""

import json
from collections.abc import Iterator, Mapping, Sequence
from traceback import walk_tb
from typing import Any, get_args

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import (
    http_exception_handler,
    request_validation_exception_handler,
)
from fastapi.exceptions import RequestValidationError
from pydantic_core.core_schema import ErrorType
from sqlalchemy.orm.exc import StaleDataError
from starlette.exceptions import HTTPException

from surefoot.core.errors import MAX_VIOLATIONS, ApiError, from_status, invalid, violation
from surefoot.db.faults import error_state, explain

_NOT_NULL_VIOLATIONS = ("23502", "SQLITE_CONSTRAINT_NOTNULL")
_PYDANTIC_KINDS = frozenset(get_args(ErrorType))
_MAX_TRAILS = 16
_PARSING_FAILED = "There was an error parsing the body"


def explain_for(error: BaseException, method: str, is_conditional: bool) -> ApiError | None:
    """What an exception means to the client of this request; None for a fault in the program."""
    # A code without a status is one that only operations report.
    if isinstance(error, ApiError) and error.entry is not None and error.entry.status is None:
        return None
    if is_conditional and isinstance(error, StaleDataError):
        return ApiError("PRECONDITION_FAILED")
    # Elsewhere the app has left a value out; in a PATCH the client has cleared one.
    if method == "PATCH" and error_state(error) in _NOT_NULL_VIOLATIONS:
        return invalid([violation("body", "", "NOT_NULLABLE", "A required field cannot be null")])
    if isinstance(error, ValueError | RecursionError) and _passed_through(
        error, "starlette.requests", "json"
    ):
        return _not_json(error)
    if isinstance(error, UnicodeEncodeError) and _passed_through(
        error, "sqlalchemy.engine.default"
    ):
        return ApiError("VALIDATION_FAILED", "A value holds a character that cannot be stored.")
    return explain(error)


def as_refusal(error: Exception) -> ApiError | None:
    """An exception that was raised on purpose, to answer with an error."""
    if isinstance(error, HTTPException) and error.status_code >= 400:
        return from_status(error.status_code, error.detail, error.headers)
    return error if isinstance(error, ApiError) else None


def _not_json(error: Exception) -> ApiError:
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
        raise _not_json(error.__cause__) from None
    # A dependency that is used twice reports its faults twice.
    described = [describe(fault, error.body) for fault in faults[: 2 * MAX_VIOLATIONS]]
    distinct = list({tuple(each.values()): each for each in described}.values())
    raise invalid(distinct) if distinct else ApiError("VALIDATION_FAILED") from None


def describe(fault: Mapping[str, Any], body: Any = None) -> dict[str, str]:
    """One of pydantic's errors as a violation. An UPPER_CASE type is already in its final form."""
    where, *path = fault.get("loc") or ("body",)
    if where == "body" and path:
        path = _place_in(body, path, fault)
    field, kind = _field_name(path), str(fault.get("type", "invalid"))
    if kind.isupper():
        return violation(str(where), field, kind, fault["msg"])
    return violation(str(where), field, kind.upper(), f"{field or where}: {_reason(kind, fault)}")


def _place_in(body: Any, path: list[Any], fault: Mapping[str, Any]) -> list[Any]:
    """pydantic's path, less the steps that name a member of a union rather than a field."""
    # These two end in a step that leads to no value: an absent field, or a key itself.
    absent = path[-1:] if fault.get("type") == "missing" else []
    is_key = path[-1] == "[key]"
    # A tag may be a field's name too, so each step is tried both taken and passed over.
    trails: list[tuple[Any, list[Any]]] = [(body, [])]
    for step in path[:-1] if absent or is_key else path:
        taken = [(node[step], [*trail, step]) for node, trail in trails if _holds(node, step)]
        trails = (taken + trails)[:_MAX_TRAILS]
    wrong = fault.get("input")
    for node, trail in trails:
        found = trail[-1:] == [wrong] if is_key else node is wrong
        # Without a body, None is the input of every field that is missing.
        if found and body is not None:
            return trail + absent
    return path


def _holds(node: Any, step: Any) -> bool:
    if isinstance(node, list):
        return isinstance(step, int) and 0 <= step < len(node)
    return isinstance(node, dict) and step in node


def _field_name(path: Sequence[str | int]) -> str:
    # The names of unknown fields are the client's text, and may be of any length.
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return "".join(steps).removeprefix(".")


def _reason(kind: str, fault: Mapping[str, Any]) -> str:
    """pydantic's message, less any part that would repeat what was submitted."""
    message, context = str(fault.get("msg", "")), fault.get("ctx", {})
    if kind == "union_tag_invalid":
        return f"The tag must be one of {context['expected_tags']}"
    # A message that the app's own validator wrote may say anything.
    if kind in ("value_error", "assertion_error") or kind not in _PYDANTIC_KINDS:
        submitted = (text.strip().casefold() for text in _scalars(fault.get("input")))
        if any(len(text) > 2 and text in message.casefold() for text in submitted):
            return "Input is not valid"
        return message.removeprefix("Value error, ").removeprefix("Assertion failed, ")
    if context.keys() & {"error", "encoding_error", "value", "tz_actual"}:
        return message.partition(", ")[0].partition(": ")[0]
    return message


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, str | int | float):
        yield str(value)
