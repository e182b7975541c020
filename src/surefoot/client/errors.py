"""What the client raises."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from httpx import Response


class GaveUp(Exception):
    """A call that ended without a final answer, so its work may or may not be done.

    To find out, send the same request again with `key` as its `Idempotency-Key`. `key` is None
    if the request had none. `response` is the last try's answer, if it got one.

    This is no httpx error, so that a loop which retries those does not do so under a new key.
    """

    def __init__(
        self, message: str, *, key: str | None = None, response: "Response | None" = None
    ) -> None:
        super().__init__(message)
        self.key = key
        self.response = response


class OperationFailed(Exception):
    """An operation that ended as FAILED or CANCELLED. `operation` is its last report."""

    def __init__(self, operation: dict[str, Any]) -> None:
        super().__init__(operation)
        self.operation = operation
        self.code: str | None = (operation.get("error") or {}).get("code")

    def __str__(self) -> str:
        return f"Operation {self.operation['operationId']} {self.operation['status']}: {self.code}"
