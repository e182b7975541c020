"""What an exception in an operation means, and how a stored one is raised again."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import exc

from surefoot.core.errors import (
    ApiError,
    Failure,
    Outage,
    Overload,
    Registry,
    WriterBusy,
    from_status,
)
from surefoot.core.logs import log_refusal, log_unhandled
from surefoot.core.quantities import parse_retry_after
from surefoot.db.faults import error_state, explain
from surefoot.operations.values import UnstorableValue

# Asks one app's exception handlers. It returns None if none of them answers the exception.
AskHandlers = Callable[[Exception], Awaitable[ApiError | None]]

_API_ERROR_ATTRIBUTES = frozenset(vars(ApiError("CONFLICT")))
_STORED_FAILURE = "surefoot_failure"
# An exception's attribute for what the client is told if the function does not catch it.
PUBLIC_MESSAGE = "surefoot_message"


class Explained(NamedTuple):
    """An exception, as the client is told of it and as it is stored."""

    failure: Failure
    # The exception as an `ApiError`, if the app raised it on purpose.
    on_purpose: ApiError | None
    # Its class and attributes, for `rebuild`.
    raised: dict[str, Any] | None


async def report(
    error: BaseException, errors: Registry, handlers: Iterable[AskHandlers], subject: str
) -> Explained:
    """Log an exception of the app's code, and say what it means."""
    error = unwrap(error)
    on_purpose = await _as_api_error(error, handlers)
    known = on_purpose or explain(error)
    # Only the library may end a batch with this code. A function that raises it has a bug.
    if known is None or known.code == "BATCH_PARTIAL_FAILURE":
        log_unhandled(error, subject)
        internal = ApiError("INTERNAL_ERROR", vars(error).get(PUBLIC_MESSAGE))
        return Explained(errors.resolve(internal), None, None)
    log_refusal(known, errors.entry(known), subject)
    return Explained(errors.resolve(known), on_purpose, _describe(error) if on_purpose else None)


def unwrap(error: BaseException) -> BaseException:
    """Return the one exception that a `TaskGroup` has wrapped."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def rebuild(failure: Failure, raised: Mapping[str, Any] | None) -> ApiError:
    """Make the exception for a stored failure.

    It is an instance both of `ApiError` and of the class that was first raised, so that the
    function can catch it as either.
    """
    error = failure.as_error()
    if raised is None or (original := _find_class(raised["class"])) is None:
        return error
    with suppress(TypeError):
        kind = original if issubclass(original, ApiError) else _with_api_error(original)
        # The class may take any arguments, so its `__init__` is not called.
        rebuilt: ApiError = kind.__new__(kind)
        BaseException.__init__(rebuilt, *raised["args"])
        vars(rebuilt).update(vars(error), **raised["attributes"])
        if kind is not original:
            # The app's own attributes may have replaced `code` or `message`.
            vars(rebuilt)[_STORED_FAILURE] = failure
        return rebuilt
    return error


def is_overload(error: BaseException) -> bool:
    """Whether the work only waited too long for a connection or for SQLite's writer."""
    error = getattr(error, "orig", None) or error
    is_timed_out = isinstance(error, Overload | WriterBusy | exc.TimeoutError)
    return is_timed_out or error_state(error) == "SQLITE_BUSY"


def is_outage(error: BaseException) -> bool:
    """Whether the database failed in a way that is temporary."""
    return isinstance(explain(error), Outage)


def least_pause(*errors: BaseException | None) -> float:
    """Return the seconds that an error asks for in its `Retry-After`, or in its response's."""
    asked = [0.0]
    for error in errors:
        if isinstance(seconds := getattr(error, "retry_after", None), int | float):
            asked.append(seconds)
        for holder in (error, getattr(error, "response", None)):
            if items := getattr(getattr(holder, "headers", None), "items", None):
                headers = {str(name).lower(): str(value) for name, value in items()}
                value, date = headers.get("retry-after", ""), headers.get("date", "")
                asked.append(parse_retry_after(value, date))
    return max(asked)


async def _as_api_error(error: Any, handlers: Iterable[AskHandlers]) -> ApiError | None:
    """Return the `ApiError` that an exception stands for, or None if the app did not intend it."""
    if stored := vars(error).get(_STORED_FAILURE):
        return Failure.as_error(stored)
    if isinstance(error, ApiError):
        return error
    # `HTTPException` is known by its module, because a worker may not have loaded Starlette.
    if any(kind.__module__ == "starlette.exceptions" for kind in type(error).__mro__) and (
        getattr(error, "status_code", 0) >= 400
    ):
        return from_status(error.status_code, error.detail, error.headers)
    # Keep these errors from the app's handlers. A handler could turn one into a 4xx, which would
    # wrongly say that the step has done nothing.
    is_ours = isinstance(error, UnstorableValue | TimeoutError) or explain(error)
    for ask in handlers if isinstance(error, Exception) and not is_ours else ():
        if (answered := await ask(error)) is not None:
            return answered
    return None


def _describe(error: BaseException) -> dict[str, Any] | None:
    """Return the exception's class, and those of its arguments and attributes that are JSON."""
    kind = type(error)
    if _STORED_FAILURE in vars(error):
        kind = kind.__bases__[0]
    if kind is ApiError:
        return None
    skipped = _API_ERROR_ATTRIBUTES if issubclass(kind, ApiError) else ()
    attributes = {
        name: value
        for name, value in vars(error).items()
        if name not in skipped and _is_json(value)
    }
    arguments = [each if _is_json(each) else None for each in error.args]
    return {"class": _name_of(kind), "args": arguments, "attributes": attributes}


def _is_json(value: Any) -> bool:
    with suppress(Exception):
        is_plain = value is None or isinstance(value, str | int | float | list | dict)
        return is_plain and bool(from_json(to_json(value), allow_inf_nan=False) == value)
    return False


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str) -> Any:
    """Search the classes that are loaded, newest first. Stored text never causes an import."""
    unvisited: list[type] = [Exception]
    while unvisited:
        if _name_of(kind := unvisited.pop()) == name:
            return kind
        unvisited += type.__subclasses__(kind)
    return None


@cache
def _with_api_error(kind: type) -> Any:
    return type(kind.__name__, (kind, ApiError), {"__module__": __name__})
