from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from surefoot import Collection, ConfigurationError, Page, PageRequest, UncountedPage
from tests.rest.pagination.conftest import refusal
from tests.rest.pagination.library import SORTS, Book, BookOut

BOTH = pytest.mark.parametrize("path", ["/v1/books", "/v1/books:listByCursor"])


def test_defaults_are_the_first_twenty_in_the_default_order(shelf):
    page = {"number": 0, "size": 20, "total": 5, "sort": ["addedAt,desc"]}
    assert shelf.page()["meta"] == {"page": page}
    cursor = {"next": None, "size": 20, "sort": ["addedAt,desc"]}
    assert shelf.page("/v1/books:listByCursor")["meta"] == {"cursor": cursor}


@BOTH
@pytest.mark.parametrize(("size", "served"), [(1, 1), (100, 5)])
def test_sizes_at_the_bounds_are_served(shelf, path, size, served):
    assert len(shelf.page(path, size=size)["data"]) == served


@BOTH
@pytest.mark.parametrize(
    ("query", "field", "code"),
    [
        ("size=0", "size", "SIZE_BELOW_MIN"),
        ("size=-1", "size", "SIZE_BELOW_MIN"),
        ("size=101", "size", "SIZE_EXCEEDS_MAX"),
        ("size=ten", "size", "INT_PARSING"),
        ("size=500&size=5", "size", "PARAMETER_REPEATED"),
        ("title=a&title=a", "title", "PARAMETER_REPEATED"),
        ("pages=many", "pages", "INT_PARSING"),
        ("genre=cookery", "genre", "ENUM"),
        ("id=7", "id", "ID_INVALID"),
        ("cursor=abc&page=0", "cursor", "CURSOR_WITH_PAGE"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(shelf, path, query, field, code):
    assert refusal(shelf.get(f"{path}?{query}")) == (field, code)


@pytest.mark.parametrize(
    ("page", "code"),
    [(-1, "PAGE_BELOW_MIN"), (2**31, "PAGE_EXCEEDS_MAX"), (10**20, "PAGE_EXCEEDS_MAX")],
)
def test_a_page_out_of_range_is_refused(shelf, page, code):
    assert refusal(shelf.get(f"/v1/books?page={page}")) == ("page", code)


@BOTH
@pytest.mark.parametrize(
    "query",
    [
        *("sort=-title", "sort=title:desc", "order_by=title", "sort=owner", "sort=added_at"),
        *("sort=title,up", "sort=title,pages", "sort=title&sort=title,desc", "sort="),
    ],
)
def test_a_bad_sort_is_refused_with_the_allowed_fields(shelf, path, query):
    response = shelf.get(f"{path}?{query}")
    assert refusal(response)[1].startswith("SORT_")
    assert ", ".join(SORTS) in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("written", "meant", "first"),
    [("pages", "asc", 100), ("pages,DESC", "desc", 104), (" pages , Desc", "desc", 104)],
)
def test_a_direction_is_optional_and_of_any_case(shelf, written, meant, first):
    page = shelf.page(sort=written)
    assert page["meta"]["page"]["sort"] == [f"pages,{meant}"]
    assert page["data"][0]["pages"] == first


@BOTH
def test_other_parameters_are_ignored(shelf, path):
    noise = "filter=pages>1;--&filter[title]=x&owner=bob&owner=eve&isbn=1"
    assert shelf.get(f"{path}?{noise}").content == shelf.get(path).content


@BOTH
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((name, "title") for name in ("Title", "title[ne]", "title[]", "title__in", "title.gt")),
        *(
            (name, "addedAt")
            for name in ("added_at", "added-at", "ADDEDAT", "addedAt>", " addedAt")
        ),
    ],
)
def test_a_filter_in_another_spelling_is_refused_with_the_right_one(shelf, path, written, meant):
    assert refusal(shelf.get(path, params={written: "x"})) == (meant, "FILTER_MISSPELLED")


def test_a_handlers_own_parameter_may_look_like_a_filter(shelf):
    titled = Collection(BookOut, filter=["title"])

    @shelf.app.get("/v1/lookalikes")
    def lookalikes(paging: Annotated[object, Depends(titled.by_page)], title__in: str):
        return paging.page([], total=len(title__in))

    assert shelf.page("/v1/lookalikes", title__in="abc")["meta"]["page"]["total"] == 3


@pytest.mark.parametrize("query", [sa.select(Book), sa.select(Book).outerjoin(Book.reviews)])
def test_an_uncounted_page_counts_nothing_and_says_whether_more_follow(library, query):
    library.add([{"title": title} for title in "abcd"])
    titled = Collection(BookOut, sort=["title"], default_sort="title")

    @library.app.get("/v1/quick")
    async def quick(
        session: Annotated[object, Depends(library.surefoot.session)],
        paging: Annotated[PageRequest[BookOut], Depends(titled.by_page)],
    ) -> UncountedPage[BookOut]:
        return await paging.fetch_uncounted(session, query)

    with library.statements() as seen:
        pages = [library.page("/v1/quick", size=2, page=number) for number in range(3)]
    assert seen and not any("count(" in statement.lower() for statement, _ in seen)
    assert ["".join(book["title"] for book in page["data"]) for page in pages] == ["ab", "cd", ""]
    assert [page["meta"]["page"]["hasNext"] for page in pages] == [True, False, False]
    schemas = library.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["UncountedInfo"]["required"] == list(pages[0]["meta"]["page"])
    assert "total" in schemas["PageInfo"]["required"]


PIECES = st.sampled_from([*SORTS, ",", "asc", "DESC", " ", "-", ":", "\0"]) | st.text(max_size=3)


@given(st.lists(st.lists(PIECES, min_size=1, max_size=3).map("".join), max_size=3))
def test_any_sort_is_served_or_refused(shelf, sort):
    response = shelf.get("/v1/books:listByCursor", params={"sort": sort})
    if response.status_code == 200:
        assert len(response.json()["data"]) == 5
        assert all(step.split(",")[0].strip() in SORTS for step in sort)
    else:
        assert refusal(response)[0] == "sort"


def test_a_deep_page_points_to_the_cursor_endpoint(shelf):
    assert not {"deprecation", "link"} & set(shelf.get("/v1/books?page=10000").headers)
    deep = shelf.get("/v1/books?page=10001&size=2&sort=title,desc&lent=false&junk=>")
    assert deep.json()["data"] == []
    assert deep.headers["deprecation"] == "@0"
    url = deep.links["successor-version"]["url"]
    assert url == "/v1/books:listByCursor?size=2&sort=title%2Cdesc&lent=false"
    assert [book["pages"] for book in shelf.get(url).json()["data"]] == [104, 103]


def test_pages_work_without_a_database(shelf):
    class Planet(BaseModel):
        name: str
        moons: int

    planets = Collection(Planet, sort=["name"], filter=["moons"], default_sort="name")
    known = [{"name": name, "moons": int(name > "B")} for name in "CABDE"]

    @shelf.app.get("/v1/planets")
    def list_planets(
        paging: Annotated[PageRequest[Planet], Depends(planets.by_page)],
    ) -> Page[Planet]:
        found = [planet for planet in known if paging.filters.items() <= planet.items()]
        for field, descending in reversed(paging.sort):
            found.sort(key=lambda planet: planet[field], reverse=descending)
        return paging.page(found[paging.offset :][: paging.size], total=len(found))

    assert shelf.page("/v1/planets", moons=1, sort="name,desc", size=2, page=1) == {
        "success": True,
        "data": [{"name": "C", "moons": 1}],
        "meta": {"page": {"number": 1, "size": 2, "total": 3, "sort": ["name,desc"]}},
    }
    deep = shelf.get("/v1/planets?page=10001")
    assert "deprecation" in deep.headers and "link" not in deep.headers


def test_openapi_lists_the_parameters(shelf):
    paths = shelf.get("/openapi.json").json()["paths"]
    by_page, by_cursor = (
        {p["name"]: p["schema"] for p in paths[path]["get"]["parameters"] if "in" in p}
        for path in ("/v1/books", "/v1/books:listByCursor")
    )
    shared = {"size", "sort", "id", "title", "pages", "genre", "lent", "addedAt", "price"}
    assert set(by_page) == shared | {"page"}
    assert set(by_cursor) == shared | {"cursor", "search"}
    assert by_page["size"].items() >= {"minimum": 1, "maximum": 100, "default": 20}.items()
    assert "dueOn,desc" in by_page["sort"]["items"]["enum"]
    assert by_page["lent"]["type"] == "boolean"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sort": ["colour"]}, "has no field colour"),
        ({"sort": ["title"], "default_sort": "pages"}, "default_sort"),
        ({"sort": [sa.func.lower(Book.title)]}, "label"),
        ({"filter": [Book.notes.cast(sa.ARRAY(sa.Text)).label("all")]}, "a list or an object"),
        ({"filter": [Book.pages.label("size")]}, "cannot be called size"),
        ({"filter": [sa.func.soundex(Book.title).label("sound")]}, "has no type"),
    ],
)
def test_a_bad_declaration_says_what_to_change(options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Collection(BookOut, **options)
