"""An operation as its client sees it."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

PATH = "/v1/operations"
RETRY_AFTER = "1"


class OperationStatus(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @property
    def is_final(self) -> bool:
        return self not in (OperationStatus.PENDING, OperationStatus.RUNNING)


class Accepted(BaseModel):
    """An operation that has been started. Poll `statusUrl` until it ends."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True
    )

    # The class's docstring is sent to clients in OpenAPI, so each field has its own.
    operation_id: str
    """The operation's id."""
    status_url: str
    """The path at which the caller can poll the operation."""
    status: OperationStatus
    """The operation's status at the time of the answer."""


class OperationProgress(BaseModel):
    done: int
    total: int | None


class OperationError(BaseModel):
    code: str
    category: str
    retryable: bool
    message: str
    details: dict[str, Any]


class OperationReport(Accepted):
    """Where an operation stands."""

    progress: OperationProgress | None = Field(None, description="Only while it runs.")
    result: Any = Field(
        None,
        description="Once it has SUCCEEDED. A batch has `results` however it ends: "
        "one `{index, success, data | error}` for each item.",
    )
    error: OperationError | None = Field(None, description="Once it has FAILED or is CANCELLED.")
