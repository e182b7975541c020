import pytest
import sqlalchemy as sa

from surefoot import ApiError, new_ulid
from tests.rest.pagination.conftest import refusal
from tests.rest.pagination.library import Book

ID = "01ARZ3NDEKTSV4RRFFQ69G5FAV"


def test_lower_case_finds_the_same_row(library):
    library.add([{"id": ID.lower()}])
    assert library.execute(sa.text("SELECT id FROM books")) == [ID]
    assert library.get(f"/v1/books/{ID.lower()}").json()["data"]["id"] == ID
    assert library.execute(sa.select(Book.id).where(Book.id.in_([ID.lower()]))) == [ID]
    assert library.execute(sa.select(Book.id).where(Book.id.startswith(ID[:4]))) == [ID]


@pytest.mark.parametrize(
    "id", ["7", ID[:-1], ID + "0", "8" + ID[1:], ID[:-1] + "U", ID[:-1] + "\u017f", ID + "%0A"]
)
def test_a_malformed_id_never_reaches_the_database(shelf, id):
    with shelf.statements() as seen:
        assert refusal(shelf.get(f"/v1/books/{id}")) == ("id", "ID_INVALID")
        with pytest.raises(ApiError, match="ULID"):
            shelf.execute(sa.select(Book).where(Book.id == id))
    assert seen == []


def test_new_ids_sort_in_the_order_they_were_made():
    made = [new_ulid() for _ in range(1000)]
    assert made == sorted(set(made))
