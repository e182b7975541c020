from concurrent.futures import ThreadPoolExecutor

import pytest

from surefoot import ApiError
from surefoot.testing import move_clock

MARKUP = "<script>alert(1)</script><img src=x>\"'&amp;"


def ask(office, id, label):
    return office.open(office.open(f"/operations/{id}").link(label))


def test_empty_pages_say_what_would_appear(office):
    assert "Nothing needs a person" in office.open("/").text
    assert "Each one appears here" in office.open("/operations").text
    assert "A key appears here" in office.open("/keys").text
    assert "Their use of each limit appears here" in office.open("/limits").text


def test_the_first_page_counts_what_waits_and_what_has_ended(office):
    office.start(), office.start(), office.start_failed()
    waiting = office.start_unknown()
    office.leave_key_unknown()
    page = office.open("/")
    assert "1 operation and 1 key need a person" in page.text
    assert "Route or function" in page.text
    assert page.link(waiting) == f"/ops/operations/{waiting}"
    assert "2 succeeded" in page.text and "1 failed" in page.text and "svg" in page.tags
    assert "reports.yearly 0 3 1 7 * Europe/Berlin" in page.text
    assert "-07-01 01:00:00 UTC" in page.text


def test_the_first_page_tells_of_work_that_no_worker_takes(open_office, sqlite_url, monkeypatch):
    office = open_office(sqlite_url)
    id = office.start(after="1h")
    with office.surefoot.engine.begin() as connection:
        connection.exec_driver_sql(
            "UPDATE surefoot_operations SET name = '*gone', wake_at = NULL, due_at = created_at "
            f"WHERE id = '{id}'"
        )
    assert "Nothing needs a person" in office.open("/").text
    move_clock(office.surefoot, "10m")
    text = office.open("/").text
    assert "Work is running late" in text and "gone 1 10 min Late" in text
    monkeypatch.setattr("surefoot.operations.api._MOST_DUE_COUNTED", 1)
    assert "gone 1 or more" in office.open("/").text


def test_the_chart_counts_each_ending_once_as_time_passes(office):
    def totals():
        hours = office.surefoot.operations.overview_sync().hours
        return sum(hour.succeeded for hour in hours), sum(hour.failed for hour in hours)

    for count, pause in enumerate(["1s", "5m", "1h", "3h"], 1):
        office.start(), office.start(), office.start_failed()
        assert totals() == (2 * count, count)
        move_clock(office.surefoot, pause)
        assert totals() == totals() == (2 * count, count)
    move_clock(office.surefoot, "25h")
    assert totals() == (0, 0)


def test_an_unknown_step_is_explained_and_runs_again_under_its_key(office, caplog):
    id = office.start_unknown()
    text = office.open(f"/operations/{id}").text
    assert "TimeoutError: No answer." in text and "Whether charge took effect" in text
    assert f"look up at the provider {office.charges[0]}" in text

    question = ask(office, id, "run it again")
    assert office.operation(id).is_unknown
    assert "Step charge has" in text and "An operator resumed it" not in text
    assert "You resumed it" in office.confirm(question).text
    assert office.open(f"/operations/{id}").text.count("An operator resumed it at") == 1
    assert office.operation(id).status == "SUCCEEDED"
    assert office.charges == [office.charges[0]] * 2
    assert f"Console: 'olga' at 203.0.113.7 resumed the operation {id}." in caplog.text


def test_a_result_stands_in_for_the_step(office):
    id = office.start_unknown()
    office.confirm(ask(office, id, "with its result"), result='{"charge": "ch_9", "cents": 5}')
    assert office.operation(id).result == {"note": "tea", "charge": "ch_9"}
    assert len(office.charges) == 1


def test_a_result_that_does_not_fit_changes_nothing(small):
    id = small.start_unknown()
    before, question = small.operation(id), ask(small, id, "with its result")
    for result, said in {
        "": "is not JSON",
        "ch_9": "Text needs quotes",
        "NaN": "is not JSON",
        '"ch_9"': "is not of type 'object'",
        '{"charge": "ch_9"}': "'cents' is a required property",
        '{"charge": "ch_9", "cents": "many"}': "at $.cents",
    }.items():
        text = small.confirm(question, 400, result=result).text
        assert said in text and "Nothing was changed" in text and result in text
    assert small.operation(id) == before


def test_closing_undoes_nothing(office):
    id = office.start_unknown()
    assert "It may have taken effect" in office.confirm(ask(office, id, "Close")).text
    assert "a retry may do it all twice" in ask(office, id, "Retry").text
    closed = office.operation(id)
    assert (closed.status, closed.is_unknown, office.undone) == ("FAILED", False, [])


def test_the_timeline_shows_children_events_and_pauses_and_then_the_undo(office):
    id = office.start("ship")
    with office.surefoot.open_sync_session() as session:
        office.surefoot.operations.send_sync(session, id, "packed", "box 7")
        session.commit()
    (child,) = office.operation(id).children
    page = office.open(f"/operations/{id}")
    lines = ["reserve Done", "operations: pay Done", "event packed Done", "box 7", "Pause Waiting"]
    assert sorted(lines, key=page.text.index) == lines
    assert office.open(page.link(child.id)).link(id) == f"/ops/operations/{id}"

    office.confirm(ask(office, id, "Cancel"))
    assert (office.operation(id).status, office.undone) == ("CANCELLED", ["tea"])
    assert "Undo reserve Done" in office.open(f"/operations/{id}").text


def test_the_timeline_says_why_an_event_did_not_fit(small):
    id = small.start("ship")
    with small.surefoot.open_sync_session() as session:
        small.surefoot.operations.send_sync(session, id, "packed", 7)
        session.commit()
    assert small.operation(id).status == "FAILED"
    text = small.open(f"/operations/{id}").text
    assert "event packed Wrong type" in text and "Input should be a valid string" in text


def test_a_retry_is_offered_for_a_failed_child_and_not_for_its_parent(office):
    id = office.start_failed(name="ship")
    text = office.open(f"/operations/{id}").text
    assert "would start all its children again" in text and "Retry…" not in text
    (child,) = office.operation(id).children
    assert "the parent does not get its result" in ask(office, child.id, "Retry").text


def test_a_retry_that_is_sent_twice_starts_one_operation(office):
    id = office.start_failed()
    question = ask(office, id, "Retry")
    new = office.confirm(question).url.path.rpartition("/")[2]
    assert office.operation(new).status == "SUCCEEDED"
    assert f"retried already, as {new}" in office.confirm(question, 409).text
    assert len(office.surefoot.operations.list_sync(name="pay")) == 2


@pytest.mark.parametrize("label", ["run it again", "with its result", "Close"])
def test_an_operation_that_somebody_else_has_settled_is_left_alone(small, label):
    id = small.start_unknown()
    question = ask(small, id, label)
    small.surefoot.operations.resume_sync(id)
    before = small.operation(id)
    assert "Somebody else" in small.confirm(question, 409, result="null").text
    assert small.operation(id) == before


def test_an_answer_to_one_wait_does_not_settle_the_next(small):
    id = small.start_unknown()
    question, small.failure = ask(small, id, "Close"), TimeoutError("Again.")
    small.surefoot.operations.resume_sync(id)
    assert small.operation(id).is_unknown
    assert "Nothing was changed" in small.confirm(question, 409).text
    assert small.operation(id).is_unknown


def test_filters_and_pages_live_in_the_url(office, monkeypatch):
    monkeypatch.setattr("surefoot.console.operations.PAGE_SIZE", 2)
    anas = [office.start() for _ in range(3)]
    bens, failed, waiting = (
        office.start(caller="ben"),
        office.start_failed(),
        office.start_unknown(),
    )

    def shown(page):
        return [id for id in (*anas, bens, failed, waiting) if id in page.text]

    first = office.open("/operations", name="pay", status="succeeded", caller="ana")
    second = office.open(first.link("Older"))
    assert (shown(first), shown(second)) == (anas[1:], anas[:1])
    assert "Older" not in second.text
    assert shown(office.open(second.link("Newest"))) == anas[1:]
    newest = office.open("/operations", name="pay")
    assert shown(newest) == [failed, waiting]
    assert shown(office.open(newest.link("Older"))) == [anas[2], bens]
    assert shown(office.open("/operations", name="pay", status="failed")) == [failed, waiting]
    assert shown(office.open("/operations", name="pay", status="unknown", caller="ben")) == []
    assert shown(office.open("/operations", caller="ben")) == [bens]
    assert shown(office.open("/operations", status="unknown")) == [waiting]
    assert "No operation matches" in office.open("/operations", name="ship").text
    assert office.open("/operations", name=f"/v1/operations/{bens}").url.path.endswith(bens)


def test_a_mistake_gets_a_clear_message(office):
    id = office.start()
    for path, status, said in [
        ("/operations/nonsense", 404, "There is no such operation"),
        (f"/operations/{'0' * 26}/close", 404, "There is no such operation"),
        (f"/operations/{id}/delete", 404, "no such action"),
        (f"/operations/{id}/retry", 409, "Nothing was changed"),
        ("/operations?status=lost", 400, "The status must be one of"),
        ("/operations?tenant=acme", 400, "Fill in the caller too"),
        ("/operations?caller=ana&realm=%00", 400, "NUL"),
        ("/operations?before=%F0%9F%92%A5", 200, "No operation matches"),
        ("/keys?page=0", 400, "the page 1 or more"),
        (f"/keys?page={'9' * 30}", 400, "the page 1 or more"),
        ("/keys/nonsense/release", 404, "There is no such key"),
        ("/limits?address=203.0.113.7", 400, "both an address and a route"),
        ("/limits/reset", 400, "Name either a caller"),
        ("/limits/reset?caller=nobody", 409, "nothing to reset"),
        ("/elsewhere", 404, "no such page"),
    ]:
        assert said in office.open(path, status).text


def test_markup_stays_text(small):
    done = small.start(note=MARKUP, caller=MARKUP)
    failed = small.start(failure=ApiError("FORBIDDEN", MARKUP))
    waiting = small.start(failure=TimeoutError(MARKUP), caller=MARKUP)
    small.surefoot.hit_sync(MARKUP, MARKUP, "5/day")
    for page in [
        *(small.open(f"/operations/{id}") for id in (done, failed, waiting)),
        small.open("/"),
        small.open("/operations", caller=MARKUP),
        small.open("/limits", caller=MARKUP, name=MARKUP),
        small.open("/limits/reset", caller=MARKUP, name=MARKUP),
        small.confirm(ask(small, waiting, "with its result"), 400, result=f"</textarea>{MARKUP}"),
    ]:
        assert MARKUP in page.text
        assert not {"script", "img"} & set(page.tags)
    assert not {"script", "img"} & set(small.post("/ops/keys", key=f'x">{MARKUP}', caller="a").tags)


def test_two_retries_at_once_start_one_operation(office):
    operations, id = office.surefoot.operations, office.start_failed()
    with ThreadPoolExecutor() as threads:
        tries = [threads.submit(operations.retry_sync, id) for _ in range(4)]
    assert sorted(type(each.exception()).__name__ for each in tries) == [
        *["ApiError"] * 3,
        "NoneType",
    ]
    assert len(operations.list_sync(name="pay")) == 2


def test_the_first_page_tells_of_a_pause_that_no_worker_has_ended(open_office, sqlite_url):
    office = open_office(sqlite_url, operations_runner=False)
    office.start(after="1h")
    move_clock(office.surefoot, "5h")
    assert "Work is running late" in office.open("/").text
