"""What the client raises."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from httpx import Response


class GaveUp(Exception):
    """Raised when a call ends without a final response, so its work may or may not be done.

    To find out which, send the same request again with `key` as its `Idempotency-Key`.

    It is deliberately not an httpx exception: a loop that retries on those would send the request
    again under a new key, and the work could be done twice.

    Args:
        message: Why the client gave up.
        key: The request's idempotency key, or `None` if it had none. Also an attribute.
        response: The response to the last try, if there was one. Also an attribute.
    """

    def __init__(
        self, message: str, *, key: str | None = None, response: "Response | None" = None
    ) -> None:
        super().__init__(message)
        self.key = key
        self.response = response


class OperationFailed(Exception):
    """Raised by `wait_for_result` when the operation ends as FAILED or CANCELLED.

    Args:
        operation: The `data` of the operation's last status response. Also an attribute.

    Attributes:
        code: The code of the operation's error, if it has one.
    """

    def __init__(self, operation: dict[str, Any]) -> None:
        super().__init__(operation)
        self.operation = operation
        self.code: str | None = (operation.get("error") or {}).get("code")

    def __str__(self) -> str:
        return f"Operation {self.operation['operationId']} {self.operation['status']}: {self.code}"
