"""From the 202 to the final status, within one process."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Literal

import pytest
from fastapi import FastAPI
from pydantic import create_model
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Caller, OperationContext, Surefoot
from surefoot.testing import move_clock
from tests.operations.conftest import Client, eventually, own_rows
from tests.operations.shop import Note, Task
from tests.support.parts import runtime_of


def test_an_operation_is_accepted_runs_and_succeeds(shop, kind):
    accepted = shop.client.post(f"/v1/starts/{kind}", json={"gate": "go"})
    data = accepted.json()["data"]
    url = f"/v1/operations/{data['operationId']}"
    assert accepted.status_code == 202
    assert data == {"operationId": data["operationId"], "statusUrl": url, "status": "PENDING"}
    assert (accepted.headers["Location"], accepted.headers["Retry-After"]) == (url, "1")

    eventually(lambda: "progress" in shop.client.look(url))
    running = shop.client.get(url)
    progress = {"done": 1, "total": 2}
    assert running.json()["data"] == {**data, "status": "RUNNING", "progress": progress}
    assert running.headers["Retry-After"] == "1"
    assert shop.notes() == []

    shop.open("go")
    result = {"text": "note", "caller": "ana"}
    assert shop.client.outcome(url) == {**data, "status": "SUCCEEDED", "result": result}
    assert "Retry-After" not in shop.client.get(url).headers
    assert shop.notes() == ["note"]


@pytest.mark.parametrize("route", ["starts", "syncStarts", "realStarts"])
def test_a_keyed_retry_returns_the_same_operation(shop, route):
    first, retry = (
        shop.client.post(f"/v1/{route}/async", json={}, headers={"Idempotency-Key": "k"})
        for _ in range(2)
    )
    assert (retry.status_code, retry.content) == (202, first.content)
    assert retry.headers["Location"] == first.headers["Location"]
    assert shop.client.outcome(first.headers["Location"])["status"] == "SUCCEEDED"
    assert len(own_rows(shop, "operations")) == 1


def test_an_operation_may_commit_before_it_has_written(shop):
    @shop.surefoot.operation("reads-first")
    def reads_first(task: Task, session) -> None:
        session.get(Note, 1)
        session.commit()
        session.add(Note(text="after"))

    shop.operations["reads-first"] = reads_first
    url = shop.client.post("/v1/starts/reads-first", json={}).headers["Location"]
    assert shop.client.outcome(url)["status"] == "SUCCEEDED"
    assert shop.notes() == ["after"]


def test_a_route_that_is_not_keyed_starts_one_too(shop):
    url = shop.client.put("/v1/putStarts/sync", json={}).headers["Location"]
    assert shop.client.outcome(url)["status"] == "SUCCEEDED"


def test_starting_one_has_the_session_committed_and_leaves_the_status_alone(shop):
    response = shop.client.post("/v1/notes?also_start=true", json={})
    assert response.status_code == 201
    assert "Location" not in response.headers
    eventually(lambda: shop.notes() == ["follow-up", "note"])


def test_a_handler_that_fails_after_starting_one_leaves_neither_it_nor_its_rows(shop):
    for _ in range(2):
        response = shop.client.post(
            "/v1/notes?also_start=true", json={"then": "crash"}, headers={"Idempotency-Key": "k"}
        )
        assert response.status_code == 500
    assert (own_rows(shop, "operations"), shop.notes()) == ([], [])


@pytest.mark.parametrize("fault", [{"unique": "taken"}, {"parent": 99}], ids=["flush", "commit"])
def test_a_request_that_rolls_back_leaves_no_operation(shop, fault):
    shop.client.post("/v1/notes", json={"text": "first", "unique": "taken"})
    assert shop.client.post("/v1/notes?also_start=true", json=fault).status_code == 409
    assert own_rows(shop, "operations") == []
    assert shop.notes() == ["first"]


def test_a_failure_is_a_registry_error_and_commits_nothing(shop, kind, caplog):
    endings = [
        ({"then": "refuse"}, "OUT_OF_STOCK"),
        ({"then": "http"}, "RESOURCE_NOT_FOUND"),
        ({"parent": 99}, "CONFLICT"),
        *(({"then": then}, "INTERNAL_ERROR") for then in ("crash", "exit", "cancel")),
    ]
    outcomes = [shop.client.outcome(shop.client.start(kind, **task)) for task, _ in endings]
    assert [(o["status"], o["error"]["code"]) for o in outcomes] == [
        ("FAILED", code) for _, code in endings
    ]
    assert outcomes[0]["error"] == {
        "code": "OUT_OF_STOCK",
        "category": "CONFLICT",
        "retryable": False,
        "message": "None is left.",
        "details": {"left": 0},
    }
    assert outcomes[1]["error"]["message"] == "No such shelf."
    assert outcomes[1]["error"]["details"] == {"shelf": 7}
    assert not any("result" in outcome for outcome in outcomes)
    assert "hunter2" not in str(outcomes)
    assert "hunter2" in caplog.text
    assert shop.notes() == []
    assert len(shop.calls()) == len(endings)


def test_an_error_that_cannot_be_encoded_fails_it_once(shop):
    outcome = shop.client.outcome(shop.client.start("async", then="garble"))
    assert (outcome["status"], outcome["error"]["message"]) == ("FAILED", "No ?.")
    assert len(shop.calls()) == 1


def test_the_location_works_where_the_app_is_mounted_under_a_parameter(sqlite_url, open_shop):
    shop, outer = open_shop(sqlite_url, serve=False), FastAPI()
    outer.mount("/orgs/{org}", shop.app)
    with Client(outer) as client:
        url = client.post("/orgs/acme/v1/starts/async", json={}).headers["Location"]
        assert url.startswith("/orgs/acme/v1/operations/")
        assert client.outcome(url)["statusUrl"] == url
    assert shop.notes() == ["note"]


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("newer", [{"dry_run": True}, {"speed": "express"}, {"to": [{"zip": "1"}]}])
def test_input_that_a_newer_release_wrote_waits_for_it(sqlite_url, open_shop, is_batch, newer):
    old_place, new_place = create_model("Place"), create_model("Place", zip=(str, ""))
    old_input = create_model("Input", speed=(Literal["slow"], "slow"), to=(list[old_place], []))
    new_input = create_model(
        "Input", speed=(str, "slow"), to=(list[new_place], []), dry_run=(bool, False)
    )
    old, new, ran = open_shop(sqlite_url), open_shop(sqlite_url, serve=False), []

    def register(shop, model):
        def ship(input: model) -> None:
            ran.append(shop)

        return shop.surefoot.operation("ship", batch=is_batch)(ship)

    register(old, old_input)
    ship = register(new, new_input)
    with new.surefoot.open_sync_session() as session:
        waiting, readable = (
            ship.start_sync(session, [input] if is_batch else input, caller=Caller("ana"))
            for input in (newer, {})
        )
    assert old.client.outcome(readable.status_url)["status"] == "SUCCEEDED"
    assert old.client.look(waiting.status_url)["status"] in ("PENDING", "RUNNING")
    with new.client:
        assert new.client.outcome(waiting.status_url)["status"] == "SUCCEEDED"
    assert ran == [old, new]


def test_one_cancelled_while_pending_never_runs(database_url, open_shop):
    front = open_shop(database_url, operations_runner=False)
    url, later = front.client.start("async", text="never"), front.client.start("async")
    assert front.client.look(url)["status"] == "PENDING"
    cancelled = front.client.post(f"{url}:cancel").json()["data"]
    assert (cancelled["status"], cancelled["error"]["code"]) == ("CANCELLED", "OPERATION_CANCELLED")
    open_shop(database_url)
    assert front.client.outcome(later)["status"] == "SUCCEEDED"
    assert front.client.look(url) == cancelled
    assert front.calls("never") == []


def test_one_cancelled_while_running_stops_and_commits_nothing(database_url, open_shop, kind):
    shop = open_shop(database_url, operations_concurrency=1)
    url = shop.client.start(kind, gate="never")
    eventually(shop.calls)
    assert shop.client.post(f"{url}:cancel").status_code == 200
    assert shop.client.outcome(url)["status"] == "CANCELLED"
    # The one slot has come free, so the function did stop.
    shop.client.outcome(shop.client.start(kind, text="next"))
    assert shop.notes() == ["next"]


def test_a_function_that_ignores_a_cancellation_still_commits_nothing(database_url, open_shop):
    shop = open_shop(database_url, operations_concurrency=1)
    url = shop.client.start("sync", gate="go", deaf=True)
    eventually(shop.calls)
    assert shop.client.post(f"{url}:cancel").status_code == 200
    shop.open("go")
    shop.client.outcome(shop.client.start("sync", text="next"))
    assert shop.client.look(url)["status"] == "CANCELLED"
    assert shop.notes() == ["next"]


def test_cancelling_a_finished_one_changes_nothing(shop):
    url = shop.client.start("async")
    finished = shop.client.outcome(url)
    assert shop.client.post(f"{url}:cancel").json()["data"] == finished
    assert shop.notes() == ["note"]


def test_cancellation_racing_completion_keeps_rows_and_status_in_step(shop, kind):
    def race(number):
        url = shop.client.start(kind, text=f"n{number}", gate=f"g{number}", writes=True)
        eventually(lambda: shop.calls(f"n{number}"))
        shop.open(f"g{number}")
        time.sleep(number % 8 * 0.004)
        shop.client.post(f"{url}:cancel")
        return shop.client.outcome(url)["status"]

    with ThreadPoolExecutor(2) as threads:
        statuses = list(threads.map(race, range(16)))
    assert set(statuses) <= {"SUCCEEDED", "CANCELLED"}
    assert shop.notes() == sorted(f"n{n}" for n, s in enumerate(statuses) if s == "SUCCEEDED")


def test_one_that_only_reads_holds_up_no_write(shop, kind):
    url = shop.client.start(kind, writes=False, gate="go")
    eventually(shop.calls)
    assert shop.client.post("/v1/notes", json={}).status_code == 201
    assert shop.client.look(url)["status"] == "RUNNING"


def test_concurrency_is_bounded_and_takes_no_connection_from_requests(postgres_url, open_shop):
    shop = open_shop(postgres_url, operations_concurrency=2, database_pool_size=2)
    urls = [shop.client.start("async", gate="go") for _ in range(3)]
    eventually(lambda: len(shop.calls()) == 2)
    eventually(lambda: "progress" in shop.client.look(urls[1]))
    assert shop.client.post("/v1/notes", json={"text": "by request"}).status_code == 201
    assert [shop.client.look(url)["status"] for url in urls] == ["RUNNING", "RUNNING", "PENDING"]
    shop.open("go")
    assert {shop.client.outcome(url)["status"] for url in urls} == {"SUCCEEDED"}


def test_it_may_idle_and_wait_for_a_statement_longer_than_a_request(postgres_url, open_shop):
    shop = open_shop(postgres_url, database_idle_timeout="1s", database_timeout="2s")

    @shop.surefoot.operation("idle")
    async def idle(session: AsyncSession) -> None:
        session.add(Note(text="patient"))
        await session.flush()
        await asyncio.sleep(1.5)
        await session.execute(text("SELECT pg_sleep(3)"))

    with shop.surefoot.open_sync_session() as session:
        url = idle.start_sync(session, caller=Caller("ana")).status_url
    outcome = shop.client.outcome(url)
    assert (outcome["status"], outcome["result"]) == ("SUCCEEDED", None)
    assert shop.notes() == ["patient"]


def test_a_lost_connection_is_tried_again(postgres_url, open_shop, kind):
    shop = open_shop(postgres_url)
    url = shop.client.start(kind, gate="go", reads_key=True)
    eventually(shop.calls)
    with shop.surefoot.engine.connect() as connection:
        connection.exec_driver_sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE state = 'idle in transaction' AND datname = current_database()"
        )
    shop.open("go")
    assert shop.client.outcome(url)["status"] == "SUCCEEDED"
    first, second = shop.calls()
    assert first == second
    assert shop.notes() == ["note"]


def test_an_unknown_name_is_left_for_a_worker_that_knows_it(database_url, open_shop):
    old, new = open_shop(database_url), open_shop(database_url, serve=False)
    added = new.surefoot.operation("added")(lambda: 42)
    with new.surefoot.open_sync_session() as session:
        url = added.start_sync(session, caller=Caller("ana")).status_url
    old.client.outcome(old.client.start("async"))
    assert old.client.look(url)["status"] == "PENDING"
    with new.client:
        assert old.client.outcome(url)["result"] == 42


def test_an_operation_starts_another_only_if_it_succeeds(shop):
    @shop.surefoot.operation("parent")
    async def parent(fails: bool, session: AsyncSession, context: OperationContext) -> str:
        child = await shop.operations["sync"].start(session, Task(text=f"child of {fails}"))
        assert not fails
        return child.status_url

    with shop.surefoot.open_sync_session() as session:
        urls = [parent.start_sync(session, x, caller=Caller("ana")) for x in (True, False)]
    failed, succeeded = (shop.client.outcome(url.status_url) for url in urls)
    assert failed["status"] == "FAILED"
    assert shop.client.outcome(succeeded["result"])["result"]["caller"] == "ana"
    assert len(own_rows(shop, "operations")) == 3


def test_shutdown_hands_work_back_before_the_app_closes_its_own(database_url, open_shop, kind):
    at_shutdown = []

    @asynccontextmanager
    async def lifespan(_app):
        yield
        at_shutdown.extend(row.status for row in own_rows(shop, "operations"))

    shop = open_shop(database_url, serve=False, lifespan=lifespan)
    with shop.client:
        url = shop.client.start(kind, gate="go")
        eventually(shop.calls)
    assert at_shutdown == ["PENDING"]
    shop.open("go")
    assert open_shop(database_url).client.outcome(url)["status"] == "SUCCEEDED"
    assert shop.notes() == ["note"]


def test_finished_operations_are_kept_for_seven_days(database_url, open_shop):
    shop = open_shop(database_url, idempotency_ttl="1s")
    url = shop.client.start("async-batch", [{}])
    shop.client.outcome(url)
    move_clock(shop.surefoot, "167h")
    assert shop.client.look(url)["status"] == "SUCCEEDED"
    move_clock(shop.surefoot, "1h")
    assert shop.client.get(url).status_code == 404
    eventually(lambda: not own_rows(shop, "operations") and not own_rows(shop, "operation_parts"))


def test_no_caller_input_or_result_is_stored_in_readable_form(database_url, open_shop):
    shop = open_shop(database_url, operations_runner=False)
    shop.client.headers["Authorization"] = "Bearer confidential/confidential"
    urls = [
        shop.client.start("async", text="confidential"),
        shop.client.start("sync-batch", [{"text": "confidential"}]),
    ]
    stored = own_rows(shop, "operations")
    open_shop(database_url)
    assert all("confidential" in str(shop.client.outcome(url)) for url in urls)
    stored += own_rows(shop, "operations") + own_rows(shop, "operation_parts")
    assert len(stored) == 5
    assert "confidential" not in str(stored)


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_the_apps_own_engine_and_isolation_level_are_used(postgres_url, open_shop, level):
    engine = create_engine(postgres_url.replace("postgresql:", "postgresql+psycopg:"))
    shop = open_shop(engine.execution_options(isolation_level=level))
    show = shop.surefoot.operation("show")(
        lambda session: session.scalar(text("SHOW transaction_isolation"))
    )
    with shop.surefoot.open_sync_session() as session:
        url = show.start_sync(session, caller=Caller("ana")).status_url
    assert shop.client.outcome(url)["result"] == level.lower()


def test_a_database_that_keeps_failing_ends_it_after_four_attempts(postgres_url, open_shop):
    shop, attempts = open_shop(postgres_url), []

    @shop.surefoot.operation("unlucky")
    def unlucky(session) -> None:
        attempts.append(1)
        session.execute(text("DO $$ BEGIN RAISE serialization_failure; END $$"))

    with shop.surefoot.open_sync_session() as session:
        url = unlucky.start_sync(session, caller=Caller("ana")).status_url
    # The clock is moved past each pause between attempts.
    error = eventually(
        lambda: move_clock(shop.surefoot, "1s") and shop.client.look(url).get("error")
    )
    assert (error["code"], error["retryable"], len(attempts)) == ("DEPENDENCY_UNAVAILABLE", True, 4)


def test_a_blocking_function_stops_at_its_next_query(shop):
    began, ended = threading.Event(), threading.Event()

    @shop.surefoot.operation("endless")
    def endless(session) -> None:
        try:
            began.set()
            while True:
                with suppress(Exception):
                    session.execute(text("SELECT 1"))
                time.sleep(0.01)
        finally:
            ended.set()

    with shop.surefoot.open_sync_session() as session, session.begin():
        url = endless.start_sync(session, caller=Caller("ana")).status_url
    eventually(began.is_set)
    shop.client.post(f"{url}:cancel")
    eventually(ended.is_set)
    assert shop.client.outcome(url)["status"] == "CANCELLED"


def test_after_commit_hooks_of_an_operation_follow_the_commit_of_its_result(shop):
    seen = []

    @shop.surefoot.operation("hooked")
    def hooked(fails: bool, session) -> None:
        event.listen(session, "after_commit", lambda _: seen.append(shop.notes()))
        session.add(Note(text="kept"))
        session.flush()
        assert not fails

    for fails in (True, False):
        with shop.surefoot.open_sync_session() as session:
            shop.client.outcome(hooked.start_sync(session, fails, caller=Caller("ana")).status_url)
    assert eventually(lambda: seen) == [["kept"]]


@pytest.mark.anyio
async def test_shutdown_stops_work_whose_own_timeout_has_just_fired(sqlite_url):
    surefoot, stopped = Surefoot(sqlite_url), []

    async def poll():
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(0):
                        await asyncio.Event().wait()
        finally:
            stopped.append(True)

    surefoot.install(app := FastAPI())
    runtime = await runtime_of(app)
    # Begun a step apart, so that one of them is in the midst of its time-out.
    for _ in range(3):
        runtime.spawn(poll(), is_work=True)
        await asyncio.sleep(0)
    await runtime.stop_working()
    assert len(stopped) == 3
    await surefoot.aclose()
