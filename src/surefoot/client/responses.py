"""Reading what a service, or a gateway in front of it, answers."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from httpx import Response


class Error(NamedTuple):
    """A failure in the service's own words."""

    code: str
    retryable: bool


def error_of(response: "Response") -> Error | None:
    """The error in an envelope or an RFC 9457 problem. None for any other body."""
    try:
        body = response.json()
    except ValueError:
        return None
    match body:
        case {"error": {"code": str(code), "retryable": bool(retryable)}}:
            return Error(code, retryable)
        case {"code": str(code), "retryable": bool(retryable)}:
            return Error(code, retryable)
    return None


def data_of(response: "Response") -> Any:
    """A success's body, without the envelope if it has one."""
    match body := response.json() if response.content else None:
        case {"success": True, "data": data, "meta": _}:
            return data
    return body


def retry_after(response: "Response") -> float:
    """The seconds that `Retry-After` asks for, or 0 if it is absent or unreadable."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if (until := _date(value)) is None:
        return 0
    # By the server's clock, which may differ from ours.
    now = _date(response.headers.get("Date", "")) or datetime.now(UTC)
    return max(0, (until - now).total_seconds())


def _date(value: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
