import random
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import sqlalchemy as sa
from pydantic import BaseModel

from surefoot import Collection
from tests.rest.pagination.conftest import ids
from tests.rest.pagination.library import SORTS, Book, Genre, Review

NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)
LONG = "𝄞" * 3000
VALUES = {
    "title": ["", "a", "A", "a ", "é", "z", "10", "9", '"\\', LONG, LONG + "a"],
    "pages": [None, None, -1, 0, 7, 2**31 - 1],
    # SQLite stores the third decimal, and the column's type rounds it away.
    "price": [None, Decimal("0.10"), Decimal("1.001"), Decimal("1.004"), Decimal("-3")],
    "weight": [None, 0.1, 0.3, 1e-7, float("inf")],
    "serial": [None, *(uuid.UUID(int=n << 120) for n in (0, 1, 16, 255))],
    "genre": [None, *Genre],
    "lent": [False, True],
    "due_on": [None, date(1999, 12, 31), date(2026, 1, 1)],
    "added_at": [NOON + timedelta(microseconds=n) for n in (0, 1, 2, 1000)],
}


def random_books(chance, count):
    return [{name: chance.choice(VALUES[name]) for name in VALUES} for _ in range(count)]


def in_database_order(library, sort):
    steps = [(SORTS[name], getattr(sa, direction)) for name, direction in sort]
    order = [by(column).nulls_last() for column, by in steps]
    return library.execute(sa.select(Book.id).order_by(*order, steps[-1][1](Book.id)))


@pytest.mark.parametrize("path", ["/v1/books", "/v1/syncBooks"])
def test_a_walk_gives_each_surviving_row_once_in_the_databases_order(library, path):
    for seed in range(3 * len(SORTS)):
        chance = random.Random(seed)
        names = [list(SORTS)[seed % len(SORTS)], *chance.sample(list(SORTS), chance.randint(0, 2))]
        sort = [(name, chance.choice(["asc", "desc"])) for name in dict.fromkeys(names)]
        library.execute(sa.delete(Book))
        original = set(library.add(random_books(chance, chance.randint(5, 25))))
        seen = []
        query = {"sort": [",".join(step) for step in sort], "size": chance.randint(2, 6)}
        for page in library.pages(path, **query):
            seen += ids(page["data"])
            doomed = [chance.choice(sorted(original)), *chance.choice([[], seen[-1:]])]
            library.execute(sa.delete(Book).where(Book.id.in_(doomed)))
            library.add(random_books(chance, chance.randint(0, 1)))
        assert len(seen) == len(set(seen)), (seed, sort)
        alive = in_database_order(library, sort)
        expected = [id for id in alive if id in original or id in seen]
        assert [id for id in seen if id in alive] == expected, (seed, sort)


def test_timestamps_a_microsecond_apart_are_each_served_once(library):
    added = library.add([{"added_at": NOON + timedelta(microseconds=n)} for n in (3, 2, 1, 0)])
    assert ids(library.walk(size=1)) == added
    assert ids(library.walk(size=1, sort="addedAt")) == added[::-1]


def test_timestamps_that_the_database_wrote_are_each_served_once(library):
    added = library.add([{}] * 4)
    for direction in ("asc", "desc"):
        assert sorted(ids(library.walk(size=1, sort=f"addedAt,{direction}"))) == sorted(added)


def test_size_may_change_between_pages(library):
    added = library.add([{"pages": n} for n in range(6)])
    first = library.page("/v1/books:listByCursor", sort="pages", size=1)
    cursor = first["meta"]["cursor"]["next"]
    rest = library.page("/v1/books:listByCursor", sort="pages,ASC", size=5, cursor=cursor)
    assert ids(first["data"] + rest["data"]) == added
    assert rest["meta"]["cursor"]["next"] is None


class TestValuesTooLongForAUrl:
    @pytest.fixture
    def added(self, library):
        return library.add([{"title": f"{LONG}{n:02}"} for n in range(40)])

    def resume(self, library, change):
        pages = library.pages(sort="title", size=3)
        assert len(next(pages)["meta"]["cursor"]["next"]) < 3000
        library.execute(change)
        return ids(item for page in pages for item in page["data"])

    def test_the_walk_outlives_the_rows_around_the_cursor(self, library, added):
        change = sa.delete(Book).where(Book.id.in_(added[:10]))
        assert self.resume(library, change) == added[10:]

    def test_the_walk_does_not_follow_a_row_that_moved(self, library, added):
        change = sa.update(Book).where(Book.id == added[2]).values(title=f"{LONG}99")
        assert self.resume(library, change) == [*added[3:], added[2]]

    def test_a_position_that_is_lost_is_refused_and_not_guessed(self, library, added):
        with pytest.raises(AssertionError, match="CURSOR_INVALID"):
            self.resume(library, sa.delete(Book).where(Book.id.in_(added[:39])))

    def test_the_walk_ends_if_all_that_was_left_is_gone(self, library, added):
        library.execute(sa.delete(Book).where(Book.id.in_(added[6:])))
        assert self.resume(library, sa.delete(Book)) == []


def test_a_cursor_fits_beside_a_long_filter(library):
    added = library.add([{"title": "x" * 7500}] * 3)
    assert ids(library.walk(sort="title", title="x" * 7500, size=1)) == added


def work_done(library, statement, parameters):
    """Rows that PostgreSQL's scans read, or SQLite's instructions in tens."""
    with library.surefoot.engine.connect() as connection:
        if connection.dialect.name == "sqlite":
            ticks = []
            driver = connection.connection.driver_connection
            driver.set_progress_handler(lambda: ticks.append(1), 10)
            driver.execute(statement, parameters).fetchall()
            driver.set_progress_handler(None, 0)
            return len(ticks)
        explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}"
        plans, read = [connection.exec_driver_sql(explain, parameters).scalar()[0]["Plan"]], 0
        for plan in plans:
            plans += plan.get("Plans", [])
            if "Relation Name" in plan:
                read += plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
        return read


@pytest.mark.parametrize("direction", ["asc", "desc"])
@pytest.mark.parametrize("field", ["pages", "title", "stars"])
def test_every_page_seeks_however_deep_it_is(library, field, direction):
    class Identified(BaseModel):
        id: str | int

    books = [{"id": f"{n:026}", "title": "ab"[n % 2], "pages": n % 3 or None} for n in range(3000)]
    library.execute(sa.insert(Book), books)
    library.execute(sa.insert(Review), [{"book_id": book["id"]} for book in books])
    table = Review if field == "stars" else Book
    library.execute(sa.text(f"CREATE INDEX walked ON {table.__tablename__} ({field}, id)"))
    library.execute(sa.text("ANALYZE"))
    collection = Collection(Identified, sort=[getattr(table, field)])
    library.expose(collection, sa.select(table), blocking=True)
    with library.statements() as seen:
        walked = library.walk("/v1/things", sort=f"{field},{direction}", size=100)
    assert len(set(ids(walked))) == 3000
    costs = [work_done(library, *each) for each in seen]
    one_page = f"SELECT id, {field}, id FROM {table.__tablename__} LIMIT 101"
    # PostgreSQL may choose to sort a short tail. Reading up to the position would cost 30 pages.
    assert max(costs) <= 10 * work_done(library, one_page, ()), costs
