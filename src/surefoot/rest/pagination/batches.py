"""The body of a `:batchCreate`, and the insert that keeps all of its items or none."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, overload

from pydantic import (
    BaseModel,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticCustomError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.errors import ApiError, Outage, violation
from surefoot.core.items import InvalidItem, set_item_aside
from surefoot.db.faults import error_state, explain
from surefoot.rest.pagination.sources import run_in

MAX_BATCH = 1000

Item = TypeVar("Item")
Row = TypeVar("Row")

# The error codes of a broken CHECK or NOT NULL constraint, on PostgreSQL and on SQLite.
_CHECK_FAILED = ("23514", "23502", "SQLITE_CONSTRAINT_CHECK", "SQLITE_CONSTRAINT_NOTNULL")


class Batch(BaseModel, Generic[Item]):
    """The request body of a `:batchCreate` route: annotate the parameter with `Batch[Model]`.

    Attributes:
        requests: The items to create, from 1 to 1,000 of them.
    """

    requests: list[Item] = Field(min_length=1, max_length=MAX_BATCH)

    @property
    def is_async(self) -> bool:
        """Whether to answer with a 202: the client asked for one, or the route has no other answer.

        If so, start a batch operation with `requests`. An item that is not valid then fails on its
        own, and the others go ahead.
        """
        return set_item_aside.get() is not None

    @field_validator("requests", mode="wrap")
    @classmethod
    def _validate(cls, requests: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Check the number of items first, so that an oversized batch is not validated at all.

        In an async batch, an invalid item is replaced by an `InvalidItem` and fails on its own.
        """
        if not isinstance(requests, list):
            return validate(requests)
        if not requests:
            raise PydanticCustomError("BATCH_BELOW_MIN", "requests must hold at least 1 item")
        if len(requests) > MAX_BATCH:
            raise PydanticCustomError(
                "BATCH_EXCEEDS_MAX", "requests must hold at most {most} items", {"most": MAX_BATCH}
            )
        if (set_aside := set_item_aside.get()) is None:
            return validate(requests)
        items = []
        for index, content in enumerate(requests):
            try:
                items += validate([content])
            except ValidationError as error:
                faults = [{**fault, "loc": fault["loc"][1:]} for fault in error.errors()]
                items.append(set_aside(index, content, faults))
        return items

    @overload
    def insert(
        self, session: AsyncSession, make: Callable[[Item], Row]
    ) -> Awaitable[list[Row]]: ...
    @overload
    def insert(self, session: Session, make: Callable[[Item], Row]) -> list[Row]: ...
    def insert(self, session: Session | AsyncSession, make: Callable[[Item], Row]) -> Any:
        """Insert a row for every item, or none at all. It does not commit.

        Args:
            session: The session to insert with. If it is an `AsyncSession`, await the result.
            make: A function that builds the ORM row for one item. It should do nothing else,
                because after a failure it is called again to find the item that is to blame.

        Returns:
            The rows, in the order of the request.

        Raises:
            ApiError: An error that names the item, if one breaks a constraint or `make` refuses it.
        """
        for item in self.requests:
            if isinstance(item, InvalidItem):
                raise item.refusal
        return run_in(session, self._insert, make)

    def _insert(self, session: Session, make: Callable[[Item], Row]) -> list[Row]:
        def attempt(indexes: range) -> list[Row]:
            rows = []
            for index in indexes:
                try:
                    rows.append(make(self.requests[index]))
                except ApiError as error:
                    raise _with_index(index, error) from error
            session.add_all(rows)
            session.flush()
            return rows

        def find_culprit(indexes: range) -> None:
            """Bisect the items, and raise an error that names the first to fail.

            A half that succeeds stays inserted, so that of two duplicates the second one fails.
            """
            try:
                with session.begin_nested():
                    attempt(indexes)
            except Exception as error:
                if (refusal := _client_error(error)) is None:
                    raise
                if len(indexes) == 1:
                    raise _with_index(indexes[0], refusal) from error
            else:
                return
            find_culprit(indexes[: len(indexes) // 2])
            find_culprit(indexes[len(indexes) // 2 :])

        # Flush the handler's earlier changes, so that an error in them is not blamed on an item.
        session.flush()
        everything = range(len(self.requests))
        try:
            with session.begin_nested():
                return attempt(everything)
        except Exception as error:
            if _client_error(error) is None:
                raise
            with session.begin_nested():
                find_culprit(everything)
                # No item failed this time, so the conflicting row has gone. Raise the first error.
                raise


class _ItemError(ApiError):
    """An error that already names the item that caused it."""


def _client_error(error: Exception) -> ApiError | None:
    """Return the error for the client if one item's values may have caused it, or else None."""
    if error_state(error) in _CHECK_FAILED:
        return ApiError("VALIDATION_FAILED", "A value is missing or is not allowed.")
    known = explain(error)
    return None if isinstance(known, Outage | _ItemError) else known


def _with_index(index: int, error: ApiError) -> ApiError:
    """Copy an error, with the item's index in its message, its details and its violations."""
    item = f"requests[{index}]"
    message = f"{item}: {error.message or error.code}"
    violations = [
        {**each, "field": f"{item}.{each['field']}"} for each in error.details.get("violations", ())
    ] or [violation("body", item, error.code, message)]
    first = violations[0]
    named = {"field": first["field"], "code": first["code"], "violations": violations}
    return _ItemError(
        error.entry or error.code,
        message,
        details={**error.details, **named, "index": index},
        headers=error.headers,
        retry_after=error.retry_after,
    )
