"""The range of `page` and `size`. A value outside it is refused, never clamped."""

from typing import Annotated, Any

from pydantic import AfterValidator, WithJsonSchema
from pydantic_core import PydanticCustomError

DEFAULT_SIZE = 20
MAX_SIZE = 100
MAX_PAGE = 2**31 - 1
# Beyond this page, clients are pointed to the cursor endpoint.
DEEP_PAGE = 10_000


def _between(name: str, least: int, most: int) -> tuple[Any, ...]:
    def check(value: int) -> int:
        if value < least:
            code, message = "BELOW_MIN", f"{name} must be at least {least}"
        elif value > most:
            code, message = "EXCEEDS_MAX", f"{name} must be at most {most}"
        else:
            return value
        raise PydanticCustomError(f"{name.upper()}_{code}", message)

    schema = {"type": "integer", "minimum": least, "maximum": most}
    return AfterValidator(check), WithJsonSchema(schema)


PageNumber = Annotated[int, *_between("page", 0, MAX_PAGE)]
PageSize = Annotated[int, *_between("size", 1, MAX_SIZE)]
