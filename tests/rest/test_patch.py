from datetime import date
from types import SimpleNamespace
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from sqlmodel import Field as Column
from sqlmodel import SQLModel

from surefoot import ApiError, ConfigurationError, apply_patch, patch_model
from surefoot.rest.patching import MISSING
from tests.web.shop import Note, add, details, refusal, texts


class Address(BaseModel):
    city: str


class Trip(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")

    trip_name: str = Field(min_length=1, max_length=10, description="What it is called.")
    remark: str | None = "none yet"
    code: str = "x"
    tags: list[str] = Field(default_factory=list)
    address: Address | None = None
    first_day: date
    last_day: date

    @field_validator("code")
    @classmethod
    def prefix(cls, value):
        return f"T-{value}"

    @model_validator(mode="after")
    def in_order(self):
        if self.last_day < self.first_day:
            raise ValueError("it ends before it starts")
        if self.address and self.address.city == "Oslo" and self.remark == "beach":
            raise ValueError("no swimming there")
        return self


TripPatch = patch_model(Trip)
STORED = {
    "trip_name": "Alps",
    "remark": "cold",
    "code": "T-1",
    "tags": ["ski"],
    "address": {"city": "Oslo"},
    "first_day": date(2030, 1, 10),
    "last_day": date(2030, 1, 20),
}


@pytest.fixture
def trip(app):
    trip = SimpleNamespace(**STORED)

    @app.patch("/trip")
    def update(patch: TripPatch):
        apply_patch(trip, patch)

    return vars(trip)


def patched(model, stored, sent, **options):
    target = dict(stored)
    apply_patch(target, patch_model(model, **options).model_validate(sent))
    return target


@pytest.mark.parametrize(
    ("sent", "changed"),
    [
        ({}, {}),
        ({"remark": None}, {"remark": None}),
        ({"tripName": "Andes"}, {"trip_name": "Andes"}),
        ({"code": "2"}, {"code": "T-2"}),
        ({"address": {"city": "Rome"}}, {"address": {"city": "Rome"}}),
        (
            {"firstDay": "2031-01-01", "lastDay": "2031-01-02"},
            {"first_day": date(2031, 1, 1), "last_day": date(2031, 1, 2)},
        ),
    ],
)
def test_absent_is_left_alone_null_clears_and_a_value_sets(client, trip, sent, changed):
    assert client.patch("/trip", json=sent).status_code == 200
    assert trip == STORED | changed


@pytest.mark.parametrize(
    ("sent", "field", "code"),
    [
        ({"tripName": None}, "tripName", "STRING_TYPE"),
        ({"tags": None}, "tags", "LIST_TYPE"),
        ({"tripName": "x" * 11}, "tripName", "STRING_TOO_LONG"),
        ({"trip_name": "Andes"}, "trip_name", "EXTRA_FORBIDDEN"),
        ({"address": {}}, "address.city", "MISSING"),
        ({"remark": None, "firstDay": "2030-02-01"}, "", "VALUE_ERROR"),
        ({"lastDay": "2030-01-01"}, "", "VALUE_ERROR"),
        ({"remark": "beach"}, "", "VALUE_ERROR"),
        ([], "", "MODEL_ATTRIBUTES_TYPE"),
    ],
)
def test_a_patch_that_breaks_a_rule_of_the_model_changes_nothing(client, trip, sent, field, code):
    found = details(client.patch("/trip", json=sent))
    assert (found["field"], found["code"]) == (field, code)
    assert trip == STORED


@pytest.mark.parametrize("kind", ["merge-patch+json", "json-patch+json", "vnd.api+json", "xml"])
def test_only_plain_json_is_taken(client, trip, kind):
    headers = {"Content-Type": f"application/{kind}"}
    response = client.patch("/trip", content='{"remark":null}', headers=headers)
    assert refusal(response) == (415, "UNSUPPORTED_MEDIA_TYPE")
    assert response.headers["accept-patch"] == "application/json"
    assert trip == STORED


def test_a_handler_can_tell_the_three_states_apart():
    patch = TripPatch.model_validate({"remark": None, "code": "7"})
    assert (patch.trip_name, patch.remark, patch.code) == (MISSING, None, "T-7")
    assert patch.model_dump(exclude_unset=True) == {"remark": None, "code": "T-7"}


def test_the_schema_requires_nothing_and_promises_no_default():
    schema = TripPatch.model_json_schema()
    assert schema["title"] == "TripPatch"
    assert "required" not in schema
    assert not any("default" in field for field in schema["properties"].values())
    name = schema["properties"]["tripName"]
    assert (name["type"], name["maxLength"], name["description"]) == (
        *("string", 10, "What it is called."),
    )


def test_a_stored_value_that_todays_rules_refuse_blocks_no_other_change():
    stored = STORED | {"trip_name": "From before there was a limit"}
    assert patched(Trip, stored, {"remark": None}) == stored | {"remark": None}


def above_low(value, info):
    if value < info.data["low"]:
        raise ValueError("it is below the lower bound")
    return value


class Decorated(BaseModel):
    low: int
    high: int
    _check = field_validator("high")(above_low)


class WithAnnotation(BaseModel):
    low: int
    high: Annotated[int, AfterValidator(above_low)]


class Before(BaseModel):
    low: int
    high: int

    @model_validator(mode="before")
    @classmethod
    def check(cls, data):
        assert data["low"] <= data["high"]
        return data


class Wrapped(BaseModel):
    low: int
    high: int

    @model_validator(mode="wrap")
    @classmethod
    def check(cls, data, handler):
        model = handler(data)
        assert model.low <= model.high
        return model


@pytest.mark.parametrize("model", [Decorated, WithAnnotation, Before, Wrapped])
def test_every_kind_of_rule_that_spans_fields_sees_the_whole_resource(model):
    stored = {"low": 3, "high": 5}
    assert patched(model, stored, {"high": 4}) == {"low": 3, "high": 4}
    assert patched(model, stored, {"low": 8, "high": 9}) == {"low": 8, "high": 9}
    for sent in ({"low": 6}, {"high": 2}):
        with pytest.raises(ApiError, match="VALIDATION_FAILED"):
            patched(model, stored, sent)


def test_a_before_validator_that_takes_info_never_meets_the_sentinel():
    class Model(BaseModel):
        low: int
        high: int
        _check = field_validator("high", mode="before")(above_low)

    assert patched(Model, {"low": 3, "high": 5}, {"high": 4}) == {"low": 3, "high": 4}
    for sent in ({"low": 6}, {"high": 2}):
        with pytest.raises(ApiError, match="VALIDATION_FAILED"):
            patched(Model, {"low": 3, "high": 5}, sent)


class Post(BaseModel):
    title: str = Field(validation_alias=AliasChoices("title", "heading"))
    slug: str = ""
    state: str = "draft"
    views: int | None = None
    owner: str = Field("nobody", frozen=True, validation_alias=AliasChoices("by", "owner"))
    password: str

    @model_validator(mode="before")
    @classmethod
    def tidy(cls, data):
        return {"state": "new"} | {k: None if v == "" else v for k, v in data.items()}

    @model_validator(mode="after")
    def derive(self):
        self.slug = self.title.lower()
        return self


POST = {"title": "A", "slug": "a", "state": "live", "views": 3, "owner": "ana"}


def test_model_validators_reshape_and_derive_but_fill_in_no_default():
    result = patched(Post, POST, {"heading": "B", "views": ""})
    assert result == POST | {"title": "B", "slug": "b", "views": None}


def test_frozen_and_excluded_fields_cannot_be_set_under_any_name():
    sent = {"by": "eve", "owner": "eve", "state": "gone"}
    assert patched(Post, POST, sent, exclude=["state"]) == POST
    with pytest.raises(ConfigurationError, match="Post has no field 'stat'"):
        patch_model(Post, exclude=["stat"])


def test_what_a_handler_changes_in_the_patch_is_what_is_applied():
    patch, target = TripPatch.model_validate({"remark": "a", "code": "2"}), dict(STORED)
    patch.remark, patch.code, patch.tags = "b", "final", ["sun"]
    apply_patch(target, patch)
    assert target == STORED | {"remark": "b", "code": "final", "tags": ["sun"]}


def test_a_model_that_validates_assignment_can_move_two_fields_at_once():
    class Guarded(Trip):
        model_config = ConfigDict(validate_assignment=True, validate_by_name=True)

    trip = Guarded(**STORED)
    apply_patch(trip, TripPatch(firstDay="2031-01-01", lastDay="2031-01-02"))
    assert (trip.first_day.year, trip.last_day.year) == (2031, 2031)


def test_a_sqlmodel_table_can_be_the_model_and_the_target():
    class PatchedHero(SQLModel, table=True):
        id: int | None = Column(default=None, primary_key=True)
        name: str = Column(max_length=3)
        age: int | None = None

    model, hero = patch_model(PatchedHero, exclude=["id"]), PatchedHero(name="Ada", age=3)
    apply_patch(hero, model.model_validate({"age": None}))
    assert (hero.name, hero.age) == ("Ada", None)
    with pytest.raises(ValidationError):
        model.model_validate({"name": "Grace"})


def test_a_whole_model_is_no_patch():
    with pytest.raises(TypeError, match="patch_model"):
        apply_patch({}, Address(city="Rome"))


@pytest.mark.parametrize("by_hand", [False, True])
def test_null_for_a_not_null_column_is_400(make_surefoot, database_url, serve, by_hand):
    class Loose(BaseModel):
        text: str | None

    surefoot, app = make_surefoot(database_url), FastAPI()
    surefoot.install(app)
    add(surefoot, Note(id=1, text="kept"))

    @app.patch("/note")
    async def update(
        patch: patch_model(Loose), session: Annotated[object, Depends(surefoot.session)]
    ):
        note = await session.get(Note, 1)
        if by_hand:
            note.text = patch.text
        else:
            apply_patch(note, patch)
        await session.commit()

    found = details(serve(app).patch("/note", json={"text": None}))
    assert (found["field"], found["code"]) == ("" if by_hand else "text", "NOT_NULLABLE")
    assert texts(surefoot) == ["kept"]


@pytest.mark.parametrize("is_table", [False, True])
def test_the_rules_of_a_sqlmodel_span_fields_too(is_table):
    class Span(SQLModel, table=is_table):
        id: int | None = Column(default=None, primary_key=True)
        low: int
        high: int
        width: int = 0
        _check = field_validator("high")(above_low)

        @model_validator(mode="after")
        def measure(self):
            self.width = self.high - self.low
            return self

    span = Span(low=3, high=5)
    apply_patch(span, patch_model(Span).model_validate({"low": 4}))
    assert span.model_dump() == {"id": None, "low": 4, "high": 5, "width": 1}
    assert patched(Span, {"low": 3, "high": 5}, {"low": 4}) == {"low": 4, "high": 5, "width": 1}
    with pytest.raises(ApiError, match="VALIDATION_FAILED"):
        patched(Span, {"low": 3, "high": 5}, {"low": 6})
