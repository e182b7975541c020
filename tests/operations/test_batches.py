"""Async batches: each item stands alone."""

import pytest
from fastapi import Depends

from surefoot import Accepted, ApiError, Batch, Caller
from tests.operations.conftest import eventually
from tests.operations.shop import Note, Task, authenticate


def codes(outcome):
    return [item.get("error", {}).get("code") for item in outcome["result"]["results"]]


def test_a_batch_has_one_result_for_each_item(shop, kind):
    items = [{"text": text, "reads_key": True} for text in "ab"]
    outcome = shop.client.outcome(shop.client.start(f"{kind}-batch", items))
    assert outcome["status"] == "SUCCEEDED"
    assert "error" not in outcome
    assert outcome["result"]["results"] == [
        {"index": 0, "success": True, "data": {"text": "a", "caller": "ana"}},
        {"index": 1, "success": True, "data": {"text": "b", "caller": "ana"}},
    ]
    assert shop.calls("a")[0][1] != shop.calls("b")[0][1]


def test_items_that_fail_spoil_no_others(shop, kind):
    items = [
        {"text": "a", "unique": "x"},
        {"text": "twin", "unique": "x"},
        {"text": "refused", "then": "refuse"},
        {"text": "crashed", "then": "crash"},
        {"text": "orphan", "parent": 99},
        {"text": "z"},
    ]
    outcome = shop.client.outcome(shop.client.start(f"{kind}-batch", items))
    assert (outcome["status"], outcome["error"]["code"]) == ("FAILED", "BATCH_PARTIAL_FAILURE")
    assert outcome["error"]["details"] == {"succeeded": 2, "failed": 4}
    assert codes(outcome) == [None, "CONFLICT", "OUT_OF_STOCK", "INTERNAL_ERROR", "CONFLICT", None]
    assert outcome["result"]["results"][2].keys() == {"index", "success", "error"}
    assert "hunter2" not in str(outcome)
    assert shop.notes() == ["a", "z"]


def test_a_cancelled_batch_keeps_and_reports_the_items_that_were_done(shop, kind):
    items = [{"text": "a"}, {"text": "b", "gate": "never"}, {"text": "c"}]
    url = shop.client.start(f"{kind}-batch", items)
    eventually(lambda: shop.client.look(url).get("progress") == {"done": 1, "total": 3})
    shop.client.post(f"{url}:cancel")
    outcome = shop.client.outcome(url)
    assert (outcome["status"], outcome["error"]["code"]) == ("CANCELLED", "OPERATION_CANCELLED")
    assert codes(outcome) == [None, "OPERATION_CANCELLED", "OPERATION_CANCELLED"]
    assert shop.notes() == ["a"]


@pytest.mark.parametrize("batch", [False, True])
def test_a_function_cannot_raise_the_code_of_a_batchs_ending(shop, batch):
    @shop.surefoot.operation("impostor", batch=batch)
    def impostor(number: int) -> None:
        raise ApiError("BATCH_PARTIAL_FAILURE")

    with shop.surefoot.open_sync_session() as session:
        url = impostor.start_sync(session, [1] if batch else 1, caller=Caller("ana")).status_url
    outcome = shop.client.outcome(url)
    assert (codes(outcome) if batch else [outcome["error"]["code"]]) == ["INTERNAL_ERROR"]


@pytest.mark.parametrize("use", ["start", "insert", "read", "count"])
def test_an_item_that_is_not_valid_is_reported_whatever_the_handler_does(
    sqlite_url, open_shop, use
):
    shop = open_shop(sqlite_url)
    session = Depends(shop.surefoot.sync_session)

    @shop.app.post("/v1/notes:batchCreate", dependencies=[Depends(authenticate)])
    def create(batch: Batch[Task], session=session) -> int | Accepted:
        if use == "start" and batch.is_async:
            return shop.operations["sync-batch"].start_sync(session, batch.requests)
        if use == "insert":
            batch.insert(session, lambda _: Note(text="inserted"))
        return len([task.text for task in batch.requests] if use == "read" else batch.requests)

    def send(*requests):
        body, headers = {"requests": requests}, {"Prefer": "respond-async"}
        return shop.client.post("/v1/notes:batchCreate", json=body, headers=headers)

    response = send({"text": "a"}, {"text": 7})
    if use == "start":
        assert response.headers["Preference-Applied"] == "respond-async"
        assert codes(shop.client.outcome(response.headers["Location"])) == [
            None,
            "VALIDATION_FAILED",
        ]
    else:
        assert response.json()["error"]["details"]["field"] == "requests[1].text"
    assert shop.notes() == (["a"] if use == "start" else [])
    assert (send().status_code, send(*[{}] * 1001).status_code) == (400, 400)
