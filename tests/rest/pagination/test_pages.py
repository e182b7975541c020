from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from fastapi import Depends
from pydantic import BaseModel
from sqlalchemy import select

from surefoot import Collection, Page, PageRequest, UncountedPage
from tests.rest.pagination.conftest import ids
from tests.rest.pagination.library import Book, Genre


@pytest.mark.parametrize("path", ["/v1/books", "/v1/syncBooks"])
def test_pages_cover_the_rows_once_with_ties_broken_by_key(library, path):
    added = sorted(library.add([{"title": "same"}] * 5))
    pages = [library.page(path, sort="title", size=2, page=number) for number in range(4)]
    assert [ids(page["data"]) for page in pages] == [added[:2], added[2:4], added[4:], []]
    assert [page["meta"]["page"]["total"] for page in pages] == [5] * 4
    assert library.page(path, size=100, page=2**31 - 1)["data"] == []


def test_an_empty_collection_is_an_empty_page(library):
    page = library.page()
    assert (page["data"], page["meta"]["page"]["total"]) == ([], 0)
    assert library.walk() == []


def test_nulls_sort_last_in_both_directions(library):
    library.add([{"pages": pages} for pages in (None, 2, 1, None, 3, 2, None)])
    for direction, expected in (("asc", [1, 2, 2, 3]), ("desc", [3, 2, 2, 1])):
        sort = f"pages,{direction}"
        numbered = library.page(sort=sort)["data"]
        assert [book["pages"] for book in numbered] == [*expected, None, None, None]
        for size in (1, 2, 4):
            assert library.walk(sort=sort, size=size) == numbered


def test_filters_are_typed_and_exact(library):
    noon = datetime(2026, 5, 1, 12, tzinfo=UTC)
    wanted = {"title": "50% 'off'", "pages": 0, "genre": Genre.CRIME, "lent": True}
    book, other = library.add(
        [wanted | {"added_at": noon, "price": Decimal("9.90")}, {"title": "50x 'off'"}]
    )
    for query in (
        *({"title": "50% 'off'"}, {"pages": 0}, {"genre": "crime"}, {"lent": "TRUE"}),
        *({"addedAt": "2026-05-01T14:00:00+02:00"}, {"addedAt": "2026-05-01T12:00:00"}),
        *({"price": "9.9"}, {"id": book.lower()}),
    ):
        page = library.page(**query)
        assert (ids(page["data"]), page["meta"]["page"]["total"]) == ([book], 1), query
        assert ids(library.walk(**query)) == [book], query
    assert ids(library.page(lent="false")["data"]) == [other]
    assert library.page(lent="false", pages=0)["data"] == []


@pytest.mark.parametrize(
    "query", [{"title": "a\0b"}, {"pages": 10**30}, {"addedAt": "0001-01-01T00:00:00+14:00"}]
)
def test_a_filter_value_that_no_row_can_hold_is_no_server_error(library, query):
    library.add([{}])
    response = library.get("/v1/books", params=query)
    assert response.status_code == 400 or response.json()["data"] == []


def test_a_page_is_one_statement_that_reads_only_what_is_shown(library):
    library.add([{}] * 3)
    with library.statements() as seen:
        library.page(size=2)
    ((statement, _),) = seen
    assert "notes" not in statement


def test_a_route_that_gives_either_kind_of_page_has_one_envelope(library):
    class Titled(BaseModel):
        title: str

    @library.app.get("/v1/titles")
    def list_titles(
        session: Annotated[object, Depends(library.surefoot.sync_session)],
        paging: Annotated[PageRequest[Titled], Depends(Collection(Titled).by_page)],
        count: bool,
    ) -> Page[Titled] | UncountedPage[Titled]:
        return (paging.fetch if count else paging.fetch_uncounted)(session, select(Book))

    library.add([{"title": "Kim"}])
    for count, fact in ((True, {"total": 1}), (False, {"hasNext": False})):
        page = library.page("/v1/titles", count=count)
        assert page["data"] == [{"title": "Kim"}]
        assert page["meta"]["page"].items() >= fact.items()
