"""Reading the responses of a service, or of a gateway in front of it."""

from typing import TYPE_CHECKING, Any, NamedTuple

from surefoot.core.quantities import parse_retry_after

if TYPE_CHECKING:
    from httpx import Response


class Error(NamedTuple):
    """The error that a Surefoot service has put in a response's body."""

    code: str
    retryable: bool


def error_of(response: "Response") -> Error | None:
    """Return the error in an envelope or an RFC 9457 problem, or None for any other body."""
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
    """Return the body of a successful response, without the envelope if it has one."""
    match body := response.json() if response.content else None:
        case {"success": True, "data": data, "meta": _}:
            return data
    return body


def retry_after(response: "Response") -> float:
    """Return the seconds that `Retry-After` asks for, or 0 if it is absent or unreadable."""
    headers = response.headers
    return parse_retry_after(headers.get("Retry-After", ""), headers.get("Date", ""))


def retry_hint(response: "Response") -> bool | None:
    """Read the should-retry header of Stripe, OpenAI or Anthropic. Return None without one."""
    headers = response.headers
    hint = headers.get("Stripe-Should-Retry", headers.get("X-Should-Retry", ""))
    return {"true": True, "false": False}.get(hint.lower())
