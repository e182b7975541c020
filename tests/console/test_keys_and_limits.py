import pytest

from surefoot import ApiError, Key

BROKEN = RuntimeError("It hung up.")


def test_an_unknown_key_is_released_from_the_list(office, caplog):
    office.leave_key_unknown()
    question = office.open(office.open("/keys").link("Release"))
    assert office.send().status_code == 409
    assert "You released the key" in office.confirm(question).text
    assert (office.send().status_code, len(office.charges)) == (200, 2)
    assert "released the key" in caplog.text
    assert "There is no such key" in office.confirm(question, 404).text


def test_a_stored_failure_is_found_by_its_value_and_released(office):
    office.send(failure=BROKEN)
    (key,) = office.surefoot.keys.find_sync("k", "ana")
    found = office.post("/ops/keys", key="k", caller="ana")
    assert "Stored 500" in found.text and key.derived_key in found.text
    assert "no record" in office.post("/ops/keys", key="k", caller="ben").text
    question = office.post(f"/ops/keys/{key.id}/release", **found.hidden)
    assert key.derived_key in question.text and office.send().status_code == 500
    office.confirm(question)
    assert office.send().status_code == 200


def test_a_search_needs_a_valid_key_and_its_caller(small):
    assert "both the key and the caller" in small.post("/ops/keys", 400, key="k").text
    assert "printable ASCII" in small.post("/ops/keys", 400, key="é", caller="ana").text
    assert "NUL" in small.post("/ops/keys", 400, key="k", caller="\0").text


def test_a_later_attempt_is_not_released_unseen(small):
    small.send(failure=BROKEN)
    question = small.open(small.open("/keys").link("Release"))
    small.confirm(question)
    small.send(failure=BROKEN)
    assert "has changed since" in small.confirm(question, 409).text
    assert (small.send().status_code, len(small.charges)) == (500, 2)


def test_a_key_with_committed_rows_needs_the_box_ticked(office):
    office.send("/v1/orders")
    question = office.open(office.open("/keys").link("Release"))
    assert "its rows are committed" in office.confirm(question, 409).text
    assert len(office.surefoot.keys.list_sync()) == 1
    office.confirm(question, force="on")
    assert office.surefoot.keys.list_sync() == []


def test_a_success_cannot_be_released(small):
    small.send()
    (key,) = small.surefoot.keys.find_sync("k", "ana")
    assert "Release…" not in small.post("/ops/keys", key="k", caller="ana").text
    small.post(f"/ops/keys/{key.id}/release", 409, key="k", caller="ana")
    with pytest.raises(ApiError, match="it is done"):
        small.surefoot.keys.release_sync(key, force=True)
    assert small.send().headers["Idempotent-Replayed"] == "true"


def test_keys_are_listed_in_pages_with_the_unknown_first(office, monkeypatch):
    monkeypatch.setattr("surefoot.console.keys.PAGE_SIZE", 2)
    for name in "abc":
        office.send(key=name, failure=BROKEN)
    office.send(key="fine")
    office.leave_key_unknown()
    keys = office.surefoot.keys.list_sync()
    assert [key.state for key in keys] == ["unknown", "failed", "failed", "failed"]
    assert all(isinstance(office.surefoot.keys.get_sync(key.id), Key) for key in keys)

    def shown(page):
        return [key for key in keys if key.id in page.text]

    first = office.open("/keys")
    assert (shown(first), shown(office.open(first.link("Next")))) == (keys[:2], keys[2:])
    assert shown(office.open("/keys", state="unknown")) == keys[:1]
    assert shown(office.open("/keys", state="failed")) == keys[1:3]


def test_a_callers_limit_is_shown_and_reset(office, caplog):
    def statuses(user):
        return [office.send("/v1/reports", user=user).status_code for _ in range(2)]

    assert statuses("ana") == statuses("ben") == [200, 429]
    page = office.open("/limits", caller="ana")
    assert "POST /v1/reports 1 24 h" in page.text
    assert "Next decrease" in page.text and "How much each limit allows" in page.text
    question = office.open(page.link("Reset"))
    assert statuses("ana") == [429, 429]
    assert "You reset the counts" in office.confirm(question).text
    assert "reset the limits of {'caller': 'ana'}" in caplog.text
    assert (statuses("ana"), statuses("ben")) == ([200, 429], [429, 429])


def test_an_addresses_limit_is_shown_and_reset(small):
    assert [small.client.post("/v1/login").status_code for _ in range(2)] == [200, 429]
    page = small.open("/limits", address="203.0.113.7", route="/v1/login")
    small.confirm(small.open(page.link("Reset")))
    assert small.client.post("/v1/login").status_code == 200
