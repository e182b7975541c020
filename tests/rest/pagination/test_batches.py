from contextlib import suppress
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends

from surefoot import ApiError, Batch
from tests.rest.pagination.conftest import ids, refusal
from tests.rest.pagination.library import Book, NewBook, make_book


@pytest.fixture(params=["/v1/books:batchCreate", "/v1/syncBooks:batchCreate"])
def create(library, request):
    def create(requests, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        return library.post(request.param, json={"requests": requests}, headers=headers)

    return create


def books(count):
    return [{"title": f"Book {count - n}", "isbn": str(n)} for n in range(count)]


@pytest.mark.parametrize("count", [1, 1000])
def test_a_batch_is_inserted_in_bulk_and_answered_in_request_order(library, create, count):
    with library.statements() as seen:
        response = create(books(count))
    assert response.status_code == 201
    data = response.json()["data"]
    assert [{"title": book["title"], "isbn": book["isbn"]} for book in data] == books(count)
    assert set(library.execute(sa.select(Book.id))) == set(ids(data))
    assert len(seen) <= 2


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"requests": []}, ("requests", "BATCH_BELOW_MIN")),
        ({"requests": books(1001)}, ("requests", "BATCH_EXCEEDS_MAX")),
        ({"requests": [*books(3), {"title": ""}]}, ("requests[3].title", "STRING_TOO_SHORT")),
        ({"items": books(1)}, ("requests", "MISSING")),
        (books(1), ("", "MODEL_ATTRIBUTES_TYPE")),
    ],
    ids=["empty", "too many", "bad item", "misnamed", "bare array"],
)
def test_a_batch_of_the_wrong_shape_writes_nothing(shelf, body, expected):
    assert refusal(shelf.post("/v1/books:batchCreate", json=body)) == expected
    assert shelf.count() == 5


def test_a_failure_names_its_item_and_writes_nothing(library, create):
    library.add([{"isbn": "978-0"}])
    faults = [
        (1, {"isbn": "0"}, 409),
        (36, {"isbn": "35"}, 409),
        (0, {"isbn": "978-0"}, 409),
        (20, {"pages": 13}, 400),
        (21, {"pages": 10**30}, 400),
        (5, {"title": "banned"}, 403),
    ]
    for key in (None, "key"):
        for index, change, status in faults:
            requests = books(37)
            requests[index] |= change
            response = create(requests, key)
            assert response.status_code == status, response.text
            error = response.json()["error"]
            assert error["details"]["field"] == f"requests[{index}]"
            assert error["message"].startswith(f"requests[{index}]: ")
            assert "978-0" not in response.text
            assert library.count() == 1


def test_a_retry_replays_the_batch(library, create):
    first, retry = create(books(200), "key"), create(books(200), "key")
    assert (retry.status_code, retry.content) == (201, first.content)
    assert retry.headers["idempotent-replayed"] == "true"
    assert library.count() == 200


def test_a_handler_that_commits_after_a_failed_batch_keeps_none_of_it(library):
    @library.app.post("/v1/imports")
    async def lenient(
        batch: Batch[NewBook], session: Annotated[object, Depends(library.surefoot.session)]
    ):
        session.add(Book(title="the handler's own"))
        with suppress(ApiError):
            await batch.insert(session, make_book)
        await session.commit()

    assert library.post("/v1/imports", json={"requests": books(9) + books(1)}).status_code == 200
    assert library.execute(sa.select(Book.title)) == ["the handler's own"]


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_a_released_savepoint_is_undone_when_the_request_then_fails(library, method):
    @library.app.api_route("/v1/imports", methods=[method])
    async def failing(
        batch: Batch[NewBook], session: Annotated[object, Depends(library.surefoot.session)]
    ):
        await batch.insert(session, make_book)
        raise ApiError("FORBIDDEN")

    response = library.client.request(method, "/v1/imports", json={"requests": books(3)})
    assert response.status_code == 403
    assert library.count() == 0
