"""The error registry, and the exceptions that the library raises."""

import difflib
import logging
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from http import HTTPStatus
from importlib import import_module
from types import ModuleType
from typing import Any

from pydantic_core import to_json

from surefoot.core.quantities import parse_retry_after

MAX_VIOLATIONS = 100

_ILLEGAL_IN_HEADER_NAME = re.compile(r"[^!#-'*+.0-9^-z|~-]")
_ILLEGAL_IN_HEADER_VALUE = re.compile(r"[^\t -~\x80-\xff]")
_MAX_DETAIL_DEPTH = 16


class ConfigurationError(Exception):
    """Raised when the service is set up wrongly. Its message is one line on what to change."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, name the extra that installs it."""
    try:
        return import_module(module)
    except ImportError:
        raise ConfigurationError(f"{module} is missing; install surefoot[{extra}].") from None


@dataclass(frozen=True)
class ErrorCode:
    """An error code with its status and default message. Register it in `Surefoot(errors=...)`.

    Args:
        code: The name that clients see, written `LIKE_THIS`.
        status: The HTTP status, from 400 to 599, or `None` for a code that only operations report.
        category: The broad kind of error that clients see, such as `"CONFLICT"`.
        message: The message for an `ApiError` that gives none.
        retryable: Whether the same request may succeed later. The response then has `Retry-After`.
        log_level: The `logging` level at which the error is logged.
        runbook: Where an operator can read what to do about it, such as a URL.
    """

    code: str
    status: int | None
    category: str
    message: str
    retryable: bool = False
    log_level: int = logging.INFO
    runbook: str | None = None


class ApiError(Exception):
    """The exception that a handler raises to answer with an error.

    The status comes from the registered code, so one code always has one status.

    Args:
        code: A built-in or registered code, as its name or its `ErrorCode`.
        message: The message for the client, in place of the code's default.
        details: More facts for the client, sent as `error.details`.
        headers: Headers to add to the response.
        retry_after: When the client may try again: seconds, a `timedelta`, or the value of
            another service's `Retry-After` header.
        nothing_happened: A promise that the work had no effect anywhere, so that a retry with the
            same idempotency key may run it again. Most 4xx errors imply this. It does not free a
            key whose request has already committed.
    """

    def __init__(
        self,
        code: str | ErrorCode,
        message: str | None = None,
        *,
        details: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        retry_after: float | timedelta | str | None = None,
        nothing_happened: bool = False,
    ) -> None:
        self.entry = BUILT_IN.get(code) if isinstance(code, str) else code
        self.code = code if isinstance(code, str) else code.code
        self.message = message or (self.entry.message if self.entry else None)
        self.details = dict(details or {})
        self.headers = dict(headers or {})
        if isinstance(retry_after, str):
            retry_after = parse_retry_after(retry_after)
        elif isinstance(retry_after, timedelta):
            retry_after = retry_after.total_seconds()
        self.retry_after = retry_after
        self.nothing_happened = nothing_happened
        super().__init__(self.code)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else self.code


class Outage(ApiError):
    """A 503 that the library raises, rather than the app. `cause` goes only to the log."""

    def __init__(self, cause: str, *, nothing_happened: bool = False) -> None:
        super().__init__("DEPENDENCY_UNAVAILABLE", nothing_happened=nothing_happened)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.code}: {self.cause}"


class Overload(Outage):
    """A 503 for work that found a queue full, or waited too long for a connection or a thread.

    A time-out in the wait for SQLite's writer is a `WriterBusy` instead, and one in the pool of an
    engine that the app uses directly is a plain `Outage`.

    Its Retry-After is long, and differs between clients. Thousands that came back every second
    would keep the worker busy with refusing them, and the queue would never drain.
    """

    def __init__(self, cause: str, *, nothing_happened: bool = False) -> None:
        super().__init__(cause, nothing_happened=nothing_happened)
        self.retry_after = random.uniform(5, 20)


class WriterBusy(Outage):
    """The wait for SQLite's write lock has timed out."""

    def __init__(self) -> None:
        super().__init__("SQLite's writer stayed busy")


def violation(where: str, field: str, code: str, message: str) -> dict[str, str]:
    """One validation error, as `details.violations` lists it. `where` is a part of the request."""
    return {"in": where, "field": field, "code": code, "message": message}


def invalid(violations: Sequence[Mapping[str, str]]) -> ApiError:
    """Make the VALIDATION_FAILED error for these violations."""
    first = violations[0]
    details = {
        "field": first["field"],
        "code": first["code"],
        "violations": list(violations[:MAX_VIOLATIONS]),
    }
    return ApiError("VALIDATION_FAILED", first["message"], details=details)


@dataclass(frozen=True)
class Failure:
    """An `ApiError` completed from the registry, in the form that a client is sent."""

    status: int
    code: str
    category: str
    retryable: bool
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

    def final(self) -> "Failure":
        """The same failure, but not retryable. It is for a failure that is stored and replayed."""
        headers = {name: value for name, value in self.headers.items() if name != "retry-after"}
        return replace(self, retryable=False, headers=headers)

    def members(self) -> dict[str, Any]:
        """The fields of the `error` object in a response."""
        return {
            "code": self.code,
            "category": self.category,
            "retryable": self.retryable,
            "message": self.message,
            "details": self.details,
        }

    def as_error(self) -> ApiError:
        entry = ErrorCode(self.code, self.status, self.category, self.message, self.retryable)
        return ApiError(entry, details=self.details, headers=self.headers)


class Registry:
    """Every code that a service can answer with: the library's and the app's own."""

    def __init__(self, own: Iterable[ErrorCode] = ()) -> None:
        self._entries = {**BUILT_IN, **STATUS_CODES}
        for entry in own:
            known = self._entries.get(entry.code)
            # An app may redefine a status's general code, such as GONE, if it keeps the status.
            if known is not None and known is not STATUS_CODES.get(entry.code):
                raise ConfigurationError(f"The error code {entry.code} is registered twice.")
            if known is not None and known.status != entry.status:
                raise ConfigurationError(
                    f"The error code {entry.code} is the general code of status {known.status}; "
                    "give yours that status, or another name."
                )
            if not re.fullmatch(r"[A-Z][A-Z0-9_]*", entry.code):
                raise ConfigurationError(
                    f"The error code {entry.code!r} must be written LIKE_THIS."
                )
            if entry.status is not None and not 400 <= entry.status <= 599:
                raise ConfigurationError(f"The status of {entry.code} must be 400 to 599.")
            self._entries[entry.code] = entry

    def __iter__(self) -> Iterator[ErrorCode]:
        return iter(self._entries.values())

    def entry(self, error: ApiError) -> ErrorCode | None:
        """The entry for an error: its own, unless its code is registered with another status."""
        given, registered = error.entry, self._entries.get(error.code)
        disagrees = given and registered and given.status != registered.status
        return registered if disagrees else given or registered

    def resolve(self, error: ApiError) -> Failure:
        """Make the `Failure` to send for an error. An unregistered code becomes a 500."""
        entry = self.entry(error)
        if entry is None:
            similar = difflib.get_close_matches(error.code, self._entries, n=1)
            logging.getLogger("surefoot").error(
                "The error code %s is not registered; pass it in Surefoot(errors=[...]).%s",
                error.code,
                f" Or did you mean {similar[0]}?" if similar else "",
            )
            return self.resolve(ApiError("INTERNAL_ERROR"))
        headers = {
            _ILLEGAL_IN_HEADER_NAME.sub("", name.lower()): _ILLEGAL_IN_HEADER_VALUE.sub(
                "?", str(value)
            )
            for name, value in error.headers.items()
        }
        if error.retry_after is not None:
            headers["retry-after"] = str(max(1, math.ceil(error.retry_after)))
        if entry.retryable and not re.fullmatch(r"[1-9][0-9]*", headers.get("retry-after", "")):
            headers["retry-after"] = "1"
        return Failure(
            entry.status or 500,
            entry.code,
            entry.category,
            entry.retryable,
            _encodable(str(error.message or entry.message)),
            _encodable(error.details),
            headers,
        )


def _encodable(value: Any, depth: int = 0) -> Any:
    """Replace what JSON cannot hold in a value, so that rendering an error never fails."""
    with suppress(Exception):
        to_json(value, fallback=str)
        return value
    if depth == _MAX_DETAIL_DEPTH:
        return None
    if isinstance(value, Mapping):
        return {_encodable(str(name)): _encodable(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_encodable(item, depth + 1) for item in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def from_status(status: int, detail: Any, headers: Mapping[str, str] | None = None) -> ApiError:
    """Convert an `HTTPException`, or an error body that the app built, to an `ApiError`."""
    if isinstance(detail, str):
        return ApiError(general_code(status), detail, headers=headers)
    if not isinstance(detail, dict):
        detail = {} if detail is None else {"detail": detail}
    details, name = dict(detail), "message" if "message" in detail else "detail"
    message = details.pop(name) if isinstance(details.get(name), str) else None
    return ApiError(general_code(status), message, details=details, headers=headers)


def general_code(status: int) -> ErrorCode:
    """The code for a failure that names only its status."""
    if status in _GENERAL:
        return _GENERAL[status]
    phrase = status_phrase(status)
    category = "VALIDATION" if status < 500 else "INTERNAL"
    return ErrorCode(re.sub(r"\W+", "_", phrase).upper(), status, category, f"{phrase}.")


def status_phrase(status: int) -> str:
    # Python 3.13 renamed these phrases. Codes are made from them, and must not vary with Python.
    renamed = {
        413: "Content Too Large",
        414: "URI Too Long",
        416: "Range Not Satisfiable",
        422: "Unprocessable Content",
    }
    try:
        return renamed.get(status) or HTTPStatus(status).phrase
    except ValueError:
        return f"Status {status}"


def _with_runbook(
    code: str, status: int, category: str, message: str, level: int, retryable: bool = False
) -> ErrorCode:
    runbook = f"`surefoot runbook {code}`"
    return ErrorCode(code, status, category, message, retryable, level, runbook)


# Of the codes that share a status, the first is its general code, which an `HTTPException` gets.
_ENTRIES = (
    ErrorCode("VALIDATION_FAILED", 400, "VALIDATION", "The request is not valid."),
    ErrorCode("MALFORMED_REQUEST", 400, "VALIDATION", "The request body cannot be parsed."),
    ErrorCode(
        "IDEMPOTENCY_KEY_INVALID",
        400,
        "VALIDATION",
        "Idempotency-Key must be one value of 1 to 255 printable ASCII characters.",
    ),
    ErrorCode("IDEMPOTENCY_KEY_REQUIRED", 400, "VALIDATION", "Send an Idempotency-Key header."),
    ErrorCode(
        "IDEMPOTENCY_SCOPE_MISSING",
        400,
        "VALIDATION",
        "An Idempotency-Key needs an authenticated caller.",
    ),
    ErrorCode("UNAUTHENTICATED", 401, "AUTHENTICATION", "Authentication is required."),
    ErrorCode("FORBIDDEN", 403, "AUTHORIZATION", "The caller may not do this."),
    ErrorCode("RESOURCE_NOT_FOUND", 404, "NOT_FOUND", "There is no such resource."),
    ErrorCode("METHOD_NOT_ALLOWED", 405, "VALIDATION", "This path does not take that method."),
    ErrorCode("NOT_ACCEPTABLE", 406, "VALIDATION", "Accept excludes what this route produces."),
    ErrorCode("CONFLICT", 409, "CONFLICT", "The request conflicts with the current state."),
    ErrorCode(
        "IDEMPOTENT_IN_FLIGHT",
        409,
        "CONFLICT",
        "A request with this key is still running. Poll by sending the same request again.",
    ),
    _with_runbook(
        "IDEMPOTENT_OUTCOME_UNKNOWN",
        409,
        "CONFLICT",
        "An earlier request with this key may or may not have taken effect, so it is not repeated.",
        logging.ERROR,
    ),
    _with_runbook(
        "IDEMPOTENT_RESULT_UNAVAILABLE",
        409,
        "CONFLICT",
        "The request with this key was carried out, but its response was not stored.",
        logging.WARNING,
    ),
    ErrorCode("PRECONDITION_FAILED", 412, "CONFLICT", "The resource has changed; read it again."),
    ErrorCode("PAYLOAD_TOO_LARGE", 413, "VALIDATION", "The request body is too large."),
    ErrorCode("URI_TOO_LONG", 414, "VALIDATION", "The URL is longer than 8192 bytes."),
    ErrorCode(
        "UNSUPPORTED_MEDIA_TYPE", 415, "VALIDATION", "This route does not take that media type."
    ),
    ErrorCode(
        "IDEMPOTENT_REQUEST_MISMATCH",
        422,
        "VALIDATION",
        "This key was used for a different request. Use a new key for a new request.",
    ),
    ErrorCode("PRECONDITION_REQUIRED", 428, "VALIDATION", "Send an If-Match header."),
    # Refusals are logged only at DEBUG, because the limiter warns once for each caller and window.
    _with_runbook(
        "RATE_LIMIT_EXCEEDED", 429, "RATE_LIMIT", "Too many requests.", logging.DEBUG, True
    ),
    _with_runbook(
        "QUOTA_EXCEEDED", 429, "RATE_LIMIT", "The quota for this month is used up.", logging.DEBUG
    ),
    _with_runbook("INTERNAL_ERROR", 500, "INTERNAL", "Something went wrong.", logging.ERROR),
    _with_runbook(
        "DEPENDENCY_UNAVAILABLE",
        503,
        "DEPENDENCY",
        "The service is briefly unavailable.",
        logging.WARNING,
        True,
    ),
    ErrorCode("OPERATION_CANCELLED", None, "CONFLICT", "The operation was cancelled."),
    ErrorCode(
        "BATCH_PARTIAL_FAILURE", None, "BATCH_PARTIAL_FAILURE", "Some items of the batch failed."
    ),
)
BUILT_IN: Mapping[str, ErrorCode] = {entry.code: entry for entry in _ENTRIES}
# 422 is left out, because an app's `HTTPException(422)` has nothing to do with idempotency keys.
_GENERAL = {entry.status: entry for entry in reversed(_ENTRIES) if entry.status != 422}
# The general codes of the other error statuses, which are named after the status, such as GONE.
STATUS_CODES: Mapping[str, ErrorCode] = {
    general_code(status).code: general_code(status)
    for status in map(int, HTTPStatus)
    if status >= 400 and status not in _GENERAL
}
