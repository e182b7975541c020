"""ULIDs in paths, models and columns. They are plain upper-case strings everywhere."""

import re
from typing import Annotated, Any

from pydantic import GetPydanticSchema
from pydantic_core import core_schema
from sqlalchemy import Dialect, String, TypeDecorator
from sqlalchemy.exc import DontWrapMixin
from sqlalchemy.sql import operators
from ulid import ULID

from surefoot.core.errors import ApiError

_SPELLING = re.compile(r"^[0-7][0-9A-HJKMNP-TV-Za-hjkmnp-tv-z]{25}$")
_MALFORMED = "An id must be a ULID: 26 letters and digits"
_TAKE_WHOLE_IDS = (operators.eq, operators.ne, operators.in_op, operators.not_in_op)


def _schema(*_: Any) -> core_schema.CoreSchema:
    text = core_schema.str_schema(
        pattern=_SPELLING.pattern, min_length=26, max_length=26, to_upper=True, to_lower=False
    )
    return core_schema.custom_error_schema(text, "ID_INVALID", custom_error_message=_MALFORMED)


Ulid = Annotated[str, GetPydanticSchema(_schema)]
"""The type of a path parameter or a model's field that holds a ULID.

It accepts either letter case, and gives an upper-case `str`. Anything else is a 400.
"""


def new_ulid() -> str:
    """Return a new ULID: a unique id of 26 characters that sorts by the time it was made."""
    return str(ULID())


class _MalformedId(ApiError, DontWrapMixin):
    """A 400 that SQLAlchemy lets through, without wrapping it in a `StatementError`."""


class UlidType(TypeDecorator[str]):
    """The SQLAlchemy type of a column of ULIDs, which are stored as upper-case `VARCHAR(26)`.

    A malformed id is answered with a 400, and never reaches the database.

    Args:
        length: The length of the `VARCHAR`.
    """

    impl = String
    cache_ok = True

    def __init__(self, length: int = 26) -> None:
        super().__init__(length)

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        """Check an id and put it in upper case. SQLAlchemy calls this before it sends the id.

        Args:
            value: The id.
            dialect: The database's dialect.
        """
        if value is None:
            return None
        if not _SPELLING.fullmatch(text := str(value)):
            raise _MalformedId("VALIDATION_FAILED", _MALFORMED)
        return text.upper()

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        """Choose the type of a value that the column is compared with. SQLAlchemy calls this.

        A range or a `LIKE` may be given part of an id, so its value is plain text.

        Args:
            op: The comparison's operator.
            value: The value that the column is compared with.
        """
        return self if op in _TAKE_WHOLE_IDS else String()
