"""Whatever a GET shows can be patched back and filtered by, whichever column holds it."""

import enum
import json
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Literal
from uuid import UUID

import pytest
import sqlalchemy as sa
from fastapi import Depends
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import (
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    StrictInt,
    computed_field,
    create_model,
)
from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python
from sqlalchemy.dialects import postgresql
from sqlalchemy.orm import registry

from surefoot import ApiError, Collection, apply_patch, patch_model
from tests.rest.pagination.library import Book, Genre


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Stay(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")

    first_day: date
    room_rate: Decimal = Decimal("1.50")


class Trimmed(sa.TypeDecorator):
    impl, cache_ok = sa.Text, True

    def process_bind_param(self, value, dialect):
        return value and value.strip()


class Stays(sa.TypeDecorator):
    impl, cache_ok = sa.JSON, True

    def process_bind_param(self, value, dialect):
        return value and value.model_dump(mode="json", by_alias=True)


def on_postgresql(kind):
    return sa.JSON().with_variant(kind, "postgresql")


JSONB = on_postgresql(postgresql.JSONB())
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=5)
INTEGERS = st.integers(-(2**31), 2**31 - 1)
FLOATS = st.floats(-1e6, 1e6).map(lambda number: round(number, 3))
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=30))])
MOMENTS = st.datetimes(datetime(1971, 1, 1), datetime(2100, 1, 1), timezones=ZONES)
SECONDS = MOMENTS.map(lambda moment: moment.replace(microsecond=0))
SPANS = st.integers(0, 10**7).map(lambda seconds: timedelta(seconds=seconds))
PRICES = st.decimals(-1000, 1000, places=2)
URLS = st.sampled_from(["https://example.com", "http://example.org/a b?c=é"])
GENRES = st.sampled_from(Genre)
STAYS = st.builds(Stay, firstDay=st.dates())

# A field's type, its values, and the types of column that may hold it.
SCALARS = [
    (str, TEXT, [sa.Text, sa.JSON, JSONB]),
    (int, INTEGERS, [sa.Integer, sa.BigInteger, sa.Text, sa.Numeric(12, 0), sa.Double, sa.JSON]),
    (StrictInt, INTEGERS, [sa.Integer]),
    (int | str, INTEGERS, [sa.Integer]),
    (bool, st.booleans(), [sa.Boolean, sa.Integer, sa.Text, sa.JSON]),
    (float, FLOATS, [sa.Float, sa.REAL, sa.Double, sa.Numeric(12, 3), sa.Text]),
    (Decimal, PRICES, [sa.Numeric(10, 2), sa.Numeric(10, 1), sa.Numeric, sa.Double, sa.Text]),
    (UUID, st.uuids(), [sa.Uuid, sa.Uuid(as_uuid=False), sa.String(36), Trimmed, sa.JSON]),
    (date, st.dates(date(1900, 1, 1)), [sa.Date, sa.DateTime, sa.Text, sa.JSON]),
    (datetime, MOMENTS, [sa.DateTime, sa.DateTime(timezone=True), sa.Text, sa.JSON]),
    (datetime, SECONDS, [sa.DateTime, sa.BigInteger]),
    (time, st.times(), [sa.Time, sa.Text]),
    (timedelta, SPANS, [sa.Interval, sa.Integer, sa.Double, sa.Text]),
    (bytes, TEXT, [sa.LargeBinary, sa.Text]),
    (HttpUrl, URLS, [sa.Text, Trimmed, sa.JSON]),
    (
        IPv4Address,
        st.ip_addresses(v=4),
        [sa.Text, sa.Text().with_variant(postgresql.INET(), "postgresql")],
    ),
    (PurePosixPath, st.sampled_from(["/a/b", "c"]), [sa.Text]),
    (Genre, GENRES, [sa.Enum(Genre), sa.Text, Trimmed, sa.JSON]),
    (Genre, GENRES, [sa.Enum(*(genre.value for genre in Genre), name="labels")]),
    (Level, st.sampled_from(Level), [sa.Enum(Level), sa.Integer, sa.Text]),
    (Size, st.sampled_from(Size), [sa.Enum(Size), sa.Integer]),
    (Literal[1, 2, 3], st.integers(1, 3), [sa.Integer]),
    (Literal[True], st.just(True), [sa.Boolean]),
    (Literal["a", "1"], st.sampled_from(["a", "1"]), [sa.Text, sa.Enum("a", "1", name="marks")]),
]
COMPOUNDS = [
    (Stay, STAYS, [sa.JSON, JSONB, Stays]),
    (list[Stay], st.lists(STAYS, max_size=2), [sa.JSON]),
    (dict[UUID, Stay], st.dictionaries(st.uuids(), STAYS, max_size=2), [sa.JSON]),
    (set[int], st.sets(st.integers(0, 7)), [sa.JSON, on_postgresql(sa.ARRAY(sa.Integer))]),
    (tuple[date, Genre], st.tuples(st.dates(), GENRES), [sa.JSON, sa.PickleType]),
    (list[HttpUrl], st.lists(URLS, max_size=2), [sa.JSON, on_postgresql(sa.ARRAY(sa.Text))]),
]


def named(prefix, rows):
    return {
        f"{prefix}_{number}_{index}": (annotation, values, column)
        for number, (annotation, values, columns) in enumerate(rows)
        for index, column in enumerate(columns)
    }


FILTERS = named("scalar", SCALARS)
FIELDS = FILTERS | named("compound", COMPOUNDS)
Shown = create_model("Shown", **{name: (field[0] | None, None) for name, field in FIELDS.items()})
ShownPatch = patch_model(Shown)


@pytest.mark.parametrize("blocking", [False, True])
def test_whatever_a_get_shows_can_be_patched_back_and_filtered_by(library, blocking):
    class Thing:
        pass

    columns = [sa.Column(name, field[2]) for name, field in FIELDS.items()]
    table = sa.Table(
        "things", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), *columns
    )
    registry().map_imperatively(Thing, table)
    table.metadata.create_all(library.surefoot.engine)
    library.add([{}, {}], Thing)
    library.expose(Collection(Shown, filter=FILTERS), sa.select(Thing), blocking=blocking)

    def write(session, patch):
        apply_patch(session.get(Thing, 2), patch)
        session.commit()

    @library.app.patch("/async")
    async def update(patch: ShownPatch, session=Depends(library.surefoot.session)):
        await session.run_sync(write, patch)

    @library.app.patch("/blocking")
    def update_blocking(patch: ShownPatch, session=Depends(library.surefoot.sync_session)):
        write(session, patch)

    def patch(document):
        response = library.client.patch("/blocking" if blocking else "/async", json=document)
        assert response.status_code == 200, response.text
        return library.page("/v1/things")["data"][1]

    def finds(query, shown):
        return library.page("/v1/things", **query)["data"] == [shown]

    @settings(max_examples=12, phases=[Phase.generate])
    @given(st.fixed_dictionaries({name: field[1] for name, field in FIELDS.items()}))
    def check(values):
        shown = patch(to_jsonable_python(values, fallback=str))
        sent = Shown.model_validate(to_jsonable_python(values, fallback=str))
        for name, kept in Shown.model_validate(shown):
            # A column may round a number, and drops a time's offset.
            if not isinstance(kept, float | Decimal | datetime):
                assert kept == getattr(sent, name), name
        assert patch(shown) == shown
        query = {n: v if isinstance(v := shown[n], str) else json.dumps(v) for n in FILTERS}
        assert finds(query, shown), [n for n in query if not finds({n: query[n]}, shown)]

    check()


def test_a_time_that_the_database_filled_in_can_be_filtered_by(library):
    library.add([{}, {"added_at": datetime(2020, 1, 1, 0, 0, 0, 1, UTC)}])
    book = library.page()["data"][0]
    assert library.page(addedAt=book["addedAt"])["data"] == [book]
    assert library.page(addedAt="2020-01-01T00:00:00")["data"] == []


def test_a_decimal_filter_matches_no_neighbour(library):
    library.add([{"price": Decimal(price)} for price in ("9.89", "9.90", "9.91")])
    assert [len(library.page(price=p)["data"]) for p in ("9.9", "9.901", "1e40")] == [1, 0, 0]


def test_a_patched_time_keeps_its_instant():
    book = Book()
    model = patch_model(create_model("Dated", added_at=datetime))
    apply_patch(book, model(added_at="2030-01-01T12:00:00+02:00"))
    assert book.added_at.isoformat() == "2030-01-01T10:00:00+00:00"


def test_a_nested_model_is_stored_as_it_is_read_not_as_it_is_shown():
    class Login(BaseModel):
        user: str = Field(validation_alias=AliasPath("who", "name"), serialization_alias="login")
        password: SecretStr
        pin: int = Field(exclude=True)

        @computed_field
        def initial(self) -> str:
            return self.user[0]

    book, sent = Book(), {"who": {"name": "ana"}, "password": "hunter2", "pin": 7}
    apply_patch(book, patch_model(create_model("Noted", notes=Login))(notes=sent))
    assert book.notes == sent


@pytest.mark.parametrize("sent", [{"pages": 1.5}, {"genre": "cookery"}, {"serial": "x"}])
def test_a_value_that_its_column_cannot_hold_is_refused_and_nothing_is_set(sent):
    book = Book(title="kept")
    model = patch_model(create_model("Loose", title=str, pages=float, genre=str, serial=str))
    with pytest.raises(ApiError) as refused:
        apply_patch(book, model(title="lost", **sent))
    assert (refused.value.details["field"], book.title) == (*sent, "kept")
