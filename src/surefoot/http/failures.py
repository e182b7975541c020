"""What an exception means to the client of a request."""

import json
from traceback import walk_tb

from sqlalchemy.orm.exc import StaleDataError

from surefoot.core.errors import ApiError, Registry, invalid, violation
from surefoot.core.logs import log_refusal, log_unhandled
from surefoot.db.faults import error_state, explain
from surefoot.http.answers import Answer
from surefoot.http.body import cut_short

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
