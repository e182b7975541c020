"""Whatever the shape of the select, pages hold resources and `total` counts them."""

import pytest
import sqlalchemy as sa
import sqlmodel
from pydantic import BaseModel, Field, model_validator
from sqlalchemy.dialects import postgresql
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    aliased,
    contains_eager,
    joinedload,
    mapped_column,
    query_expression,
    selectinload,
    with_expression,
    with_loader_criteria,
)

from surefoot import Collection, ConfigurationError
from tests.rest.pagination.library import Book, Copy, Review


class Titled(BaseModel):
    title: str


class Stars(BaseModel):
    stars: int


class Reviewed(Titled):
    reviews: list[Stars]


@pytest.fixture
def reviewed(library):
    books = library.add([{"title": title, "notes": {"a": 1}} for title in "abcd"])
    stars = {books[0]: [1, 2, 3], books[1]: [5], books[2]: [4, 4]}
    library.add([{"book_id": b, "stars": s} for b, given in stars.items() for s in given], Review)
    return library


def listed(library, path="/v1/things", **query):
    """Every item, which must be the same by number and by cursor."""
    walked = library.walk(path, size=2, **query)
    pages = [library.page(path, size=2, page=number, **query) for number in range(5)]
    assert [item for page in pages for item in page["data"]] == walked
    assert {page["meta"]["page"]["total"] for page in pages} == {len(walked)}
    return walked


def titles(items):
    return "".join(item["title"] for item in items)


OTHER = aliased(Book)
NOT_B = with_loader_criteria(Book, Book.title != "b")
SHAPES = {
    "join": (sa.select(Book).join(Book.reviews), "abc"),
    "outer join": (sa.select(Book).outerjoin(Review), "abcd"),
    "implicit join": (sa.select(Book).where(Review.book_id == Book.id), "abc"),
    "select_from": (sa.select(Book).select_from(sa.join(Book, Review)), "abc"),
    "exists": (sa.select(Book).where(Book.reviews.any(Review.stars > 3)), "bc"),
    "grouped": (sa.select(Book).join(Review).group_by(Book.id).having(sa.func.count() > 1), "ac"),
    "ordered": (sa.select(Book).order_by(Book.title.desc()), "abcd"),
    "distinct": (
        sa.select(Book.id, Book.title).join(Review).distinct().order_by(Book.pages),
        "abc",
    ),
    "alias": (sa.select(OTHER).where(OTHER.title > "a"), "bcd"),
    "columns": (sa.select(Book.id, Book.title).join(Review), "abc"),
    "json columns": (sa.select(Book.id, Book.title, Book.notes).join(Review), "abc"),
    "untyped columns": (
        sa.select(Book.id, Book.title, sa.literal_column("notes")).join(Review),
        "abc",
    ),
    "entity and column": (sa.select(Book, sa.literal(1)).join(Review), "abc"),
    "text": (sa.select(Book).where(sa.text("title > 'a'")), "bcd"),
    "criteria, then columns": (
        sa.select(Book).options(NOT_B).with_only_columns(Book.id, Book.title).join(Review),
        "ac",
    ),
    "table": (sa.select(Book.__table__), "abcd"),
    "criteria": (sa.select(Book).options(NOT_B), "acd"),
    "criteria and join": (sa.select(Book).join(Review).options(NOT_B), "ac"),
    "criteria and columns": (sa.select(Book.id, Book.title).options(NOT_B), "acd"),
}


@pytest.mark.parametrize(("query", "expected"), SHAPES.values(), ids=SHAPES)
def test_each_resource_is_listed_and_counted_once(reviewed, query, expected):
    reviewed.expose(Collection(Titled, sort=["title"], filter=["title"]), query)
    assert titles(listed(reviewed, sort="title")) == expected
    assert titles(listed(reviewed, sort="title,desc")) == expected[::-1]
    assert titles(listed(reviewed, title="c")) == "c"


@pytest.mark.parametrize("query", [sa.select(Book), sa.select(Book).outerjoin(Review)])
def test_criteria_that_the_session_adds_hide_rows_from_the_total_too(reviewed, query):
    def hide(state):
        state.statement = state.statement.options(NOT_B)

    reviewed.expose(Collection(Titled, sort=["title"]), query)
    sa.event.listen(sa.orm.Session, "do_orm_execute", hide)
    try:
        assert titles(listed(reviewed, sort="title")) == "acd"
    finally:
        sa.event.remove(sa.orm.Session, "do_orm_execute", hide)


@pytest.mark.parametrize(
    "query",
    [
        sa.select(Book).options(selectinload(Book.reviews)),
        sa.select(Book).options(joinedload(Book.reviews)),
        sa.select(Book).outerjoin(Book.reviews).options(contains_eager(Book.reviews)),
    ],
    ids=["selectin", "joined", "contains"],
)
def test_no_limit_cuts_a_resources_children_short(reviewed, query):
    reviewed.expose(Collection(Reviewed, sort=["title"], default_sort="title"), query)
    assert [len(book["reviews"]) for book in listed(reviewed)] == [3, 1, 2, 0]


@pytest.mark.parametrize("loader", [selectinload, joinedload])
def test_an_entity_beside_a_column_keeps_its_children(reviewed, loader):
    class Counted(Titled):
        reviews: list[Stars] = []
        given: int
        place: int

    given = sa.func.count(Review.id).label("given")
    place = sa.func.rank().over(order_by=Book.title).label("place")
    query = sa.select(Book, given, place).outerjoin(Review).group_by(Book.id)
    reviewed.expose(Collection(Counted, sort=["given"]), query.options(loader(Book.reviews)))
    books = listed(reviewed, sort="given")
    assert [(len(b["reviews"]), b["given"], b["place"]) for b in books] == [
        *((0, 0, 4), (1, 1, 2), (2, 2, 3), (3, 3, 1))
    ]


@pytest.mark.parametrize(
    "query",
    [
        sa.select(Book).where(Book.title > "").where(Book.lent.is_(False)).order_by(Book.title),
        sa.select(Book).where(sa.text("1 = 1"), Book.reviews.any()).options(NOT_B),
        sa.select(OTHER).filter_by(lent=False),
        sa.select(Book).select_from(Book).where(Book.title > ""),
        sa.select(Book.id, Book.title).where(Book.title > ""),
        sa.select(Book.__table__).where(Book.__table__.c.title > ""),
    ],
)
def test_a_select_of_one_table_is_not_made_distinct(reviewed, query):
    reviewed.expose(Collection(Titled), query)
    with reviewed.statements() as seen:
        assert reviewed.page("/v1/things")["data"]
    ((statement, _),) = seen
    assert "DISTINCT" not in statement and "row_number" not in statement


@pytest.mark.parametrize("kind", ["bound", "written", "stored"])
@pytest.mark.parametrize("wrap", [lambda union: union, lambda union: sa.select(union.subquery())])
def test_a_union_of_tables_whose_ids_overlap_lists_every_row(library, kind, wrap):
    class Pet(Titled):
        id: int
        kind: str

    metadata, selects = sa.MetaData(), []
    for name in ("cat", "dog"):
        columns = sa.Column("title", sa.Text), sa.Column("kind", sa.String, default=name)
        table = sa.Table(name, metadata, sa.Column("id", sa.Integer, primary_key=True), *columns)
        table.create(library.surefoot.engine)
        library.execute(table.insert(), [{"id": n, "title": "Rex"} for n in (1, 2, 3)])
        kinds = {"bound": sa.literal(name), "written": sa.literal_column(f"'{name}'")}
        selects.append(
            sa.select(table.c.id, table.c.title, kinds.get(kind, table.c.kind).label("kind"))
        )
    pets = Collection(Pet, sort=["id", "title", "kind"], filter=["kind"])
    library.expose(pets, wrap(sa.union_all(*selects)))

    def found(**query):
        return " ".join(f"{pet['kind'][0]}{pet['id']}" for pet in listed(library, **query))

    assert found() == found(sort="title") == "c1 d1 c2 d2 c3 d3"
    assert found(sort="id,desc") == "d3 c3 d2 c2 d1 c1"
    assert found(sort=["id", "kind,desc"]) == "d1 c1 d2 c2 d3 c3"
    assert found(kind="dog") == "d1 d2 d3"
    assert len(library.walk("/v1/things", size=1)) == 6


def test_an_attribute_that_with_expression_fills_is_declared_by_its_expression(library):
    class Base(DeclarativeBase):
        pass

    class Word(Base):
        __tablename__ = "words"
        id: Mapped[int] = mapped_column(primary_key=True)
        title: Mapped[str]
        length: Mapped[int] = query_expression()

    class Measured(Titled):
        length: int

    Base.metadata.create_all(library.surefoot.engine)
    library.add([{"title": title} for title in ("aa", "bbb", "c")], Word)
    length = sa.func.length(Word.title)
    query = sa.select(Word).options(with_expression(Word.length, length))
    library.expose(Collection(Measured, sort=[length.label("length")]), query)
    assert [word["length"] for word in listed(library, sort="length")] == [1, 2, 3]

    with pytest.raises(ConfigurationError, match="length is filled by with_expression"):
        Collection(Measured, filter=[Word.length])
    library.expose(Collection(Measured, sort=["length"]), query, path="/v1/words")
    with pytest.raises(ConfigurationError, match="length is filled by with_expression"):
        library.get("/v1/words")


def test_an_outer_joined_entity_that_is_absent_drops_no_row(reviewed):
    query = sa.select(Book, Review).outerjoin(Review).options(selectinload(Book.reviews))
    reviewed.expose(Collection(Reviewed, sort=["title"]), query)
    assert titles(listed(reviewed, sort="title")) == "aaabccd"


def test_a_joined_column_sorts_and_filters(reviewed):
    book = Book.title.label("book")
    reviews = Collection(Stars, sort=[book, "stars"], filter=[book])
    reviewed.expose(reviews, sa.select(Review).join(Review.book))
    found = listed(reviewed, sort=["book,desc", "stars"])
    assert [review["stars"] for review in found] == [4, 4, 5, 1, 2, 3]
    assert listed(reviewed, book="b") == [{"stars": 5}]


def test_an_aggregate_sorts_and_filters(reviewed):
    class Rated(Titled):
        best: int | None

    best = sa.func.max(Review.stars).label("best")
    query = sa.select(Book.id, Book.title, best).outerjoin(Review).group_by(Book.id)
    reviewed.expose(Collection(Rated, sort=["best"], filter=["best"]), query)
    assert titles(listed(reviewed, sort="best,desc")) == "bcad"
    assert titles(listed(reviewed, best=4)) == "c"


@pytest.mark.parametrize("query", [sa.select(Copy), sa.select(Copy).distinct()])
def test_a_composite_key_breaks_ties(library, query):
    class Place(BaseModel):
        shelf: int
        slot: int

    places = [{"shelf": shelf, "slot": slot} for shelf in range(2) for slot in range(3)]
    library.add([place | {"wear": 1} for place in places], Copy)
    library.expose(Collection(Place, sort=[Copy.wear, "slot"]), query)
    assert listed(library) == places
    assert listed(library, sort="wear,desc") == places[::-1]
    assert listed(library, sort="slot") == sorted(places, key=lambda place: place["slot"])


def test_a_model_that_inspects_the_object_is_given_the_object(reviewed):
    class Signed(Titled):
        @model_validator(mode="before")
        @classmethod
        def sign(cls, book):
            return {"title": book.owner[0].upper() + book.title}

    reviewed.expose(Collection(Signed, sort=["title"], default_sort="title"), sa.select(Book))
    assert titles(listed(reviewed)) == "AaAbAcAd"


def test_a_field_may_read_a_column_of_another_name(reviewed):
    class Renamed(BaseModel):
        owner: str = Field(validation_alias="title")

    reviewed.expose(Collection(Renamed, sort=["owner"], filter=["owner"]), sa.select(Book))
    assert [item["owner"] for item in listed(reviewed, sort="owner,desc")] == list("dcba")
    assert listed(reviewed, owner="c") == [{"owner": "c"}]


@pytest.mark.parametrize(
    ("query", "sort", "complaint"),
    [
        (sa.select(Book).limit(3), "title", "no limit"),
        (sa.select(Book).offset(3), "title", "no limit"),
        (sa.select(Book).join(Review).fetch(3), "title", "no limit"),
        (sa.select(Book.title), "title", "primary key"),
        (sa.select(Book.id), "title", "no column title"),
        (sa.select(Book).join(Review), "stars", "several rows"),
    ],
)
def test_a_select_that_cannot_be_paged_says_why(reviewed, query, sort, complaint):
    reviewed.expose(Collection(Titled, sort=["title", Review.stars]), query)
    with pytest.raises(ConfigurationError, match=complaint):
        reviewed.get("/v1/things", params={"sort": sort})


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_distinct_on_still_picks_by_the_selects_own_order(reviewed):
    if hasattr(postgresql, "distinct_on"):
        best = sa.select(Review).ext(postgresql.distinct_on(Review.book_id))
    else:
        best = sa.select(Review).distinct(Review.book_id)
    best = best.order_by(Review.book_id, Review.stars.desc())
    reviewed.expose(Collection(Stars, sort=["stars"]), best)
    assert [review["stars"] for review in listed(reviewed, sort="stars")] == [3, 4, 5]


def test_an_inherited_entity_lists_only_its_own_kind(library):
    class Base(DeclarativeBase):
        pass

    class Work(Base):
        __tablename__ = "works"
        __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "work"}  # noqa: RUF012
        id: Mapped[int] = mapped_column(primary_key=True)
        kind: Mapped[str]
        title: Mapped[str]

    class Poem(Work):
        __mapper_args__ = {"polymorphic_identity": "poem"}  # noqa: RUF012

    class Play(Work):
        __tablename__ = "plays"
        __mapper_args__ = {"polymorphic_identity": "play"}  # noqa: RUF012
        id: Mapped[int] = mapped_column(sa.ForeignKey("works.id"), primary_key=True)

    Base.metadata.create_all(library.surefoot.engine)
    for kind, names in ((Work, "a"), (Poem, "bcd"), (Play, "efg")):
        library.add([{"title": title} for title in names], kind)
    for kind, expected in ((Work, "gfedcba"), (Poem, "dcb"), (Play, "gfe")):
        path = f"/v1/{kind.__name__.lower()}s"
        library.expose(Collection(Titled, sort=["title"]), sa.select(kind), path=path)
        assert titles(listed(library, path, sort="title,desc")) == expected


def test_a_sqlmodel_table_is_its_own_model(library):
    class Base(sqlmodel.SQLModel, registry=sa.orm.registry()):
        metadata = sa.MetaData()

    class Hero(Base, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        title: str

    Hero.__table__.create(library.surefoot.engine)
    library.add([{"title": title} for title in "bca"], Hero)
    library.expose(Collection(Hero, sort=["title"], filter=["id"]), sqlmodel.select(Hero))
    assert titles(listed(library, sort="title")) == "abc"
    assert titles(listed(library, id=2)) == "c"
