"""Every release must open the databases that earlier ones wrote, and answer as they did."""

import json
import shutil
import time
from types import SimpleNamespace

import pytest

from tests.faults.support import execute
from tests.releases import snapshots
from tests.releases.archive import serving

FOLDERS = sorted(path.parent for path in snapshots.HERE.glob("*/*/expected.json"))


def name_of(folder):
    return f"{folder.parent.name}-{folder.name}"


since_storage_version_2 = pytest.mark.parametrize(
    "old", [each for each in FOLDERS if each.parent.name != "0.1.0"], ids=name_of, indirect=True
)


@pytest.fixture(params=FOLDERS, ids=name_of)
def old(request, tmp_path):
    folder = request.param
    url = request.getfixturevalue("sqlite_url" if folder.name == "sqlite" else "postgres_url")
    snapshots.restore(url, folder)
    objects = shutil.copytree(folder / "objects", tmp_path / "objects")
    expected = json.loads((folder / "expected.json").read_text())

    def serve(hours_later=0, **settings):
        skew = expected["written_at"] + hours_later * 3600 - time.time()
        return serving(url, objects, skew=skew, **settings)

    def titles():
        return sorted(title for (title,) in execute(url, "SELECT title FROM notes"))

    return SimpleNamespace(**expected, serve=serve, titles=titles)


def test_there_is_a_database_of_each_kind():
    assert {folder.name for folder in FOLDERS} == {"sqlite", "postgresql"}


def assert_answers_as_it_did(old, **settings):
    before = old.titles()
    with old.serve(operations_runner=False, **settings) as client:
        for exchange in old.exchanges:
            request = exchange["request"]
            assert snapshots.summary(client.request(**request)) == exchange["answer"], request
    assert old.titles() == before


def test_keys_operations_and_cursors_answer_as_they_did(old):
    assert_answers_as_it_did(old)


@since_storage_version_2
def test_they_follow_a_renamed_parameter_and_reordered_authentication(old):
    assert_answers_as_it_did(old, rearranged=True)


@since_storage_version_2
def test_a_paused_operation_goes_on_from_its_last_step(old):
    before = old.titles()
    with old.serve(hours_later=2) as client:
        assert snapshots.finished(client, old.paused)["result"] == old.resumed
        snapshots.finished(client, old.pending)
    assert old.titles() == sorted([*before, "paused again", "pending"])


@since_storage_version_2
def test_a_monthly_count_goes_on(old):
    with old.serve(operations_runner=False) as client:
        assert client.get("/v1/reports").status_code == 200
        assert client.get("/v1/reports").json()["error"]["code"] == "QUOTA_EXCEEDED"


def test_a_pending_operation_runs_once_for_its_caller(old):
    before = old.titles()
    with old.serve() as client:
        report = snapshots.finished(client, old.pending)
        assert (report["status"], report["result"]["by"]) == ("SUCCEEDED", "ana")
        assert client.get(old.pending, headers={"X-User": "ben"}).status_code == 404
    assert old.titles() == sorted([*before, "pending"])


def test_a_key_still_refuses_another_request_and_expires_on_time(old):
    request, before = old.exchanges[0]["request"], old.titles()
    with old.serve(hours_later=23, operations_runner=False) as client:
        assert client.request(**request | {"json": {"title": "other"}}).status_code == 422
    with old.serve(hours_later=25, operations_runner=False) as client:
        assert client.request(**request).status_code == 201
    assert old.titles() == sorted([*before, request["json"]["title"]])
