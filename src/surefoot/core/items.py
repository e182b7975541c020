"""Invalid items in an async batch. Each fails by itself, while the valid items are processed.

`rest` finds these items, `web` keeps track of them, and `operations` reports them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from surefoot.core.errors import ApiError


class InvalidItem:
    """A placeholder for a batch item that failed validation.

    The handler can pass it on to a batch operation, which reports the item's error. Reading any of
    the item's fields raises that error instead.
    """

    def __init__(self, error: ApiError) -> None:
        self.refusal = error
        self.is_taken = False

    def take(self) -> ApiError:
        """Return the item's error, and note that a batch operation will report it."""
        self.is_taken = True
        return self.refusal

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self.refusal


# Makes the placeholder from an item's index, content and validation errors. It is set only during a
# request that may start an async batch; otherwise one invalid item fails the whole request.
set_item_aside: ContextVar[Callable[[int, Any, list[Any]], InvalidItem] | None] = ContextVar(
    "surefoot_set_item_aside", default=None
)
