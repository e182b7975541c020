import base64
import re
import string

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.testing import move_clock
from tests.rest.pagination.conftest import ids, open_library, refusal
from tests.support.server import Server

PATH = "/v1/books:listByCursor"
QUERY = {"sort": "title", "size": 2, "lent": "false", "search": "Secret"}
INVALID = ("cursor", "CURSOR_INVALID")
ALPHABET = string.ascii_letters + string.digits + "-_"


def first_cursor(library, path=PATH):
    return library.page(path, **QUERY)["meta"]["cursor"]["next"]


def resume(library, cursor, path=PATH, headers=None, **changes):
    query = {name: value for name, value in (QUERY | changes).items() if value is not None}
    return library.get(path, params=query | {"cursor": cursor}, headers=headers)


def test_a_cursor_is_url_safe_and_reveals_no_value(shelf):
    page = shelf.page(PATH, **QUERY)
    cursor = page["meta"]["cursor"]["next"]
    assert re.fullmatch(r"[A-Za-z0-9_-]+", cursor)
    decoded = base64.urlsafe_b64decode(cursor + "==")
    for value in ("Secret", "title", page["data"][-1]["id"]):
        assert value.encode() not in decoded


def test_a_cursor_with_any_one_character_changed_is_refused(shelf):
    cursor = first_cursor(shelf)
    assert resume(shelf, cursor).status_code == 200
    changed = [
        cursor[:n] + ALPHABET[ALPHABET.index(old) - 1] + cursor[n + 1 :]
        for n, old in enumerate(cursor)
    ]
    # The last character has spare bits, and decoders take "+" for "-" and skip what is foreign.
    changed += [cursor[:-1] + new for new in ALPHABET]
    changed += [cursor.replace("-", "+").replace("_", "/"), cursor + "=", cursor + "!", cursor[:-1]]
    for each in set(changed) - {cursor}:
        assert refusal(resume(shelf, each)) == INVALID


def test_a_made_up_cursor_is_told_to_start_again(shelf):
    response = resume(shelf, "abc")
    assert refusal(response) == INVALID
    assert "start again" in response.json()["error"]["message"]


@given(
    st.text(min_size=1) | st.binary().map(lambda b: base64.urlsafe_b64encode(b"\x80" + b).decode())
)
def test_any_made_up_cursor_is_refused(shelf, cursor):
    assert refusal(resume(shelf, cursor)) == INVALID


def test_a_cursor_lasts_24_hours(shelf):
    cursor = first_cursor(shelf)
    with move_clock(shelf.surefoot, "1439m"):
        assert resume(shelf, cursor).status_code == 200
    with move_clock(shelf.surefoot, "86401s"):
        assert refusal(resume(shelf, cursor)) == INVALID


@pytest.mark.parametrize(
    "changes",
    [
        {"headers": {"Authorization": "Bearer bob"}},
        {"headers": {"Authorization": "Bearer ana@another-tenant"}},
        {"path": "/v1/syncBooks:listByCursor"},
        *({"sort": "title,desc"}, {"sort": "pages"}, {"sort": None}),
        *({"lent": "true"}, {"lent": None}, {"pages": 1}),
        {"search": "title"},
    ],
    ids=str,
)
def test_a_cursor_serves_only_the_walk_that_made_it(shelf, changes):
    assert refusal(resume(shelf, first_cursor(shelf), **changes)) == INVALID


def test_a_cursor_is_bound_to_the_path_and_not_its_template(shelf):
    one, two = (f"/v1/shelves/{number}/books:listByCursor" for number in (1, 2))
    cursor = first_cursor(shelf, one)
    assert resume(shelf, cursor, one).status_code == 200
    assert refusal(resume(shelf, cursor, two)) == INVALID


def test_another_spelling_of_the_same_walk_is_the_same_walk(shelf):
    response = resume(shelf, first_cursor(shelf), sort="title,ASC", lent="0", utm_source="mail")
    assert [book["pages"] for book in response.json()["data"]] == [102, 103]


def test_another_process_reads_a_cursor_after_its_maker_has_stopped(database_url):
    with open_library(database_url) as library:
        added = library.add([{"title": f"Secret {n}"} for n in range(4)])
        cursor = first_cursor(library)
    env = {"APP_DATABASE_URL": database_url}
    with (
        Server("tests.rest.pagination.library:serve", factory=True, env=env) as server,
        httpx.Client(base_url=server.url, headers={"Authorization": "Bearer ana"}) as client,
    ):
        assert ids(resume(client, cursor).json()["data"]) == added[2:]
