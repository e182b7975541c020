"""Sorting by a member of a JSON column."""

import pytest
import sqlalchemy as sa
from pydantic import BaseModel
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from surefoot import Collection
from tests.rest.pagination.conftest import ids


class Base(DeclarativeBase):
    pass


class Doc(Base):
    __tablename__ = "docs"
    id: Mapped[int] = mapped_column(primary_key=True)
    binary: Mapped[dict] = mapped_column(JSONB().with_variant(sa.JSON(), "sqlite"))


class Shown(BaseModel):
    id: int


MEMBERS = [
    {"n": 10, "text": "b", "any": {"a": 1}},
    {"n": 9, "text": "a", "any": [1]},
    {"n": 10, "text": 'é"', "any": None},
    {"n": 2, "text": "10", "any": 0.1},
    {"any": True},
    {"n": None, "text": None, "any": "null"},
    {},
]
SORTS = {
    "number": Doc.binary["n"],
    "text": Doc.binary["text"],
    "any": Doc.binary["any"],
    "path": Doc.binary[("any", "a")],
    "whole": Doc.binary,
    "asInteger": Doc.binary["n"].as_integer(),
    "asString": Doc.binary["text"].as_string(),
}


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(
    "query", [sa.select(Doc), sa.select(Doc).distinct()], ids=["all", "distinct"]
)
def test_a_cursor_walks_a_sort_by_a_json_member(library, query, blocking):
    Base.metadata.create_all(library.surefoot.engine)
    library.add([{"binary": each} for each in MEMBERS], Doc)
    sorts = [expression.label(name) for name, expression in SORTS.items()]
    library.expose(Collection(Shown, sort=sorts), query, blocking=blocking)
    for sort in (f"{name},{direction}" for name in SORTS for direction in ("asc", "desc")):
        listed = ids(library.page("/v1/things", sort=sort)["data"])
        assert ids(library.walk("/v1/things", sort=sort, size=2)) == listed, sort
        assert sorted(listed) == [1, 2, 3, 4, 5, 6, 7]
        # SQLite sorts a member that is not cast by its JSON text.
        is_postgresql = library.surefoot.engine.name == "postgresql"
        if sort == "asInteger,asc" or (sort == "number,asc" and is_postgresql):
            assert [id for id in listed if id <= 4] == [4, 2, 1, 3], sort
