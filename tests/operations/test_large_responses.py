"""Stored responses above 8 KiB, in a folder and on an S3 server."""

import sys
from pathlib import Path

import obstore.store
import pytest
from fastapi import Depends, Response
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import ConfigurationError, policy
from surefoot.testing import move_clock
from tests.operations.conftest import eventually, own_rows
from tests.operations.shop import Note, authenticate
from tests.support.services import S3


class Folder:
    def __init__(self, path):
        self.path, self.url = path, path.as_uri()

    def objects(self):
        files = [path for path in self.path.rglob("*") if path.is_file()]
        return {str(path.relative_to(self.path)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def s3_server():
    with S3() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    s3_server.start()
    s3_server.thaw()
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    everything = obstore.store.from_url(f"s3://{s3_server.bucket}")
    for name in s3_server.objects():
        everything.delete(name)
    return s3_server


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "large responses")


@pytest.fixture(params=["folder", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def open_printer(open_shop):
    def open_printer(database, store, **options):
        shop = open_shop(database, object_store=store, commit_on_success=True, **options)
        session = Depends(shop.surefoot.session)

        @shop.app.post("/v1/prints", dependencies=[Depends(authenticate), policy(ttl="1h")])
        async def print_text(size: int, parent: int | None = None, session: AsyncSession = session):
            session.add(Note(text=f"{size}", parent=parent))
            await session.flush()
            return Response((b"confidential" * size)[:size], media_type="text/plain")

        shop.print = lambda size, **query: shop.client.post(
            "/v1/prints", params={"size": size, **query}, headers={"Idempotency-Key": f"k{size}"}
        )
        return shop

    return open_printer


def assert_replays(shop, size):
    retry = shop.print(size)
    assert (retry.status_code, retry.headers["Idempotent-Replayed"]) == (200, "true")
    assert retry.content == (b"confidential" * size)[:size]
    assert shop.notes().count(f"{size}") == 1


def test_8192_bytes_stay_in_the_row_and_8193_go_to_the_store(database_url, store, open_printer):
    shop = open_printer(database_url, store.url)
    shop.print(8192)
    assert store.objects() == {}
    shop.print(8193)
    ((name, content),) = store.objects().items()
    assert b"confidential" not in content
    small, large = sorted(own_rows(shop, "idempotency_keys"), key=lambda row: not row.response)
    assert (small.response_object, large.response) == (None, None)
    assert name.endswith(large.response_object)
    other_worker = open_printer(database_url, store.url)
    assert_replays(other_worker, 8192)
    assert_replays(other_worker, 8193)


def test_without_a_store_it_stays_in_the_row_with_one_warning(database_url, open_printer, caplog):
    shop = open_printer(database_url, None)
    for size in (9000, 9001):
        shop.print(size)
        assert_replays(shop, size)
    assert caplog.text.count("set APP_OBJECT_STORE") == 1


@pytest.mark.parametrize("fault", ["freeze", "stop"])
def test_a_store_that_is_down_fails_only_the_replays_that_need_it(
    sqlite_url, s3, open_printer, fault, caplog
):
    shop = open_printer(sqlite_url, s3.url)
    shop.print(9000)
    getattr(s3, fault)()
    refused = shop.print(9000)
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "DEPENDENCY_UNAVAILABLE")
    assert refused.headers["Retry-After"] == "1"
    for size in (10, 9001, 9002):
        assert shop.print(size).status_code == 200
        assert_replays(shop, size)
    assert caplog.text.count("large responses stay in the database") == 1
    assert shop.notes().count("9000") == 1
    if fault == "freeze":
        s3.thaw()
        assert_replays(shop, 9000)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"torn" * 9)])
def test_an_object_that_is_lost_or_damaged_is_no_reason_to_run_again(
    sqlite_url, folder, open_printer, harm
):
    shop = open_printer(sqlite_url, folder.url)
    shop.print(9000)
    harm(folder.path.joinpath(*folder.objects()))
    assert shop.print(9000).json()["error"]["code"] == "IDEMPOTENT_RESULT_UNAVAILABLE"
    assert shop.notes() == ["9000"]


def test_the_reaper_takes_expired_objects_and_orphans_and_nothing_else(
    sqlite_url, store, open_printer
):
    shop = open_printer(sqlite_url, store.url, idempotency_ttl="1s")
    shop.print(9000)
    (expiring,) = store.objects()
    hour = expiring.split("/")[-2]
    bucket = obstore.store.from_url(store.url)
    for name in ("photo.png", "surefoot-responses/1/notes.txt", f"surefoot-responses/{hour}/mine"):
        bucket.put(name, b"not the library's")
    bucket.put(f"other/1/{'a' * 32}", b"not the library's")

    def count():
        return sum(len(batch) for batch in bucket.list())

    # Its COMMIT fails after the object is written.
    assert shop.print(9001, parent=99).status_code == 409
    assert count() == 6
    move_clock(shop.surefoot, "1h")
    eventually(lambda: count() <= 5)
    assert expiring not in store.objects()

    move_clock(shop.surefoot, "2h")
    shop.print(9002)
    eventually(lambda: count() == 5)
    assert list(store.objects().values()).count(b"not the library's") == 4
    assert_replays(shop, 9002)


def test_expired_keys_are_reaped_while_the_store_is_down(sqlite_url, s3, open_printer):
    shop = open_printer(sqlite_url, s3.url, idempotency_ttl="1s")
    shop.print(9000)
    s3.stop()
    move_clock(shop.surefoot, "1h")
    eventually(lambda: not own_rows(shop, "idempotency_keys"))


def test_a_folder_may_be_relative(sqlite_url, open_printer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    open_printer(sqlite_url, "file://var/objects").print(9000)
    assert len(Folder(tmp_path / "var/objects").objects()) == 1


def test_a_store_that_cannot_be_used_stops_start_up(sqlite_url, open_shop, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="APP_OBJECT_STORE cannot be opened"):
        open_shop(sqlite_url, object_store=f"file://{tmp_path}/file/below")
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ConfigurationError, match=r"surefoot\[s3\]"):
        open_shop(sqlite_url, object_store=f"file://{tmp_path}")
