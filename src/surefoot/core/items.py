"""An item of an async batch that is not valid, and so fails alone."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from surefoot.core.errors import ApiError


class InvalidItem:
    """Stands in the item's place. Any use but starting a batch operation raises its error."""

    def __init__(self, error: ApiError) -> None:
        self.refusal = error
        self.is_taken = False

    def take(self) -> ApiError:
        """For the operation that will report it."""
        self.is_taken = True
        return self.refusal

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self.refusal


# Set for a request whose batch is async. It is given the item's position, content and faults.
set_item_aside: ContextVar[Callable[[int, Any, list[Any]], InvalidItem] | None] = ContextVar(
    "surefoot_set_item_aside", default=None
)
