"""The request and response models of worklogs."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from surefoot import Ulid

from .models import Status

# PostgreSQL cannot store a NUL, so it is refused on SQLite too.
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


def only_a_number(value: object) -> object:
    """Refuse booleans and strings, which pydantic would convert: it reads `true` as 1."""
    if isinstance(value, bool | str):
        raise ValueError("Input should be a number")
    return value


class NewWorklog(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, from_attributes=True)

    title: Annotated[Text, Field(min_length=1, max_length=200, examples=["Write the report"])]
    description: Annotated[Text, Field(max_length=20_000)] | None = Field(
        None, examples=["Figures for the third quarter"]
    )
    status: Status = Status.OPEN
    minutes: Annotated[int, Field(ge=0, le=2**31 - 1), BeforeValidator(only_a_number)] | None = (
        Field(None, examples=[45])
    )
    reference: Annotated[Text, Field(max_length=200)] | None = Field(None, examples=["TICKET-7"])


class WorklogOut(NewWorklog):
    id: Ulid
    version: int
    created_at: datetime
    updated_at: datetime
