"""Real worker processes, which are killed, frozen and told to stop."""

import os
import threading
import time
import uuid
from contextlib import suppress

import httpx
import pytest
from celery import Celery
from redis import Redis
from sqlalchemy import make_url

from surefoot import Caller, OperationContext
from surefoot.testing import move_clock, run_until_idle
from tests.operations.checkout import PAID, Checkout, add_family
from tests.operations.conftest import SUCCEEDED, bearing, ending, eventually, id_of
from tests.operations.shop import Note
from tests.operations.test_batches import codes
from tests.support.server import Server
from tests.support.services import Postgres

CELERY = ["celery", "-A", "tests.operations.served:celery", "worker", "-lINFO"]
CELERY += ["--without-mingle", "--without-gossip"]


@pytest.mark.parametrize("any_url", ["sqlite", "postgres", "pgbouncer"], indirect=True)
def test_the_work_of_a_killed_worker_is_finished_by_another_once(any_url, open_shop, make_worker):
    front = open_shop(any_url, operations_runner=False)
    items = [{"text": "a"}, {"text": "b", "gate": "go", "writes": False}, {"text": "c"}]
    batch = front.client.start("sync-batch", items)
    worker = make_worker(any_url)
    eventually(lambda: front.calls("b"))
    single = front.client.start("async", gate="go", reads_key=True)
    eventually(front.calls)
    worker.kill()
    assert front.notes() == ["a"]
    front.open("go")
    open_shop(any_url, idempotency_lease="2s")
    assert [front.client.outcome(url)["status"] for url in (single, batch)] == ["SUCCEEDED"] * 2
    assert front.notes() == ["a", "c", "note"]
    assert [len(front.calls(text)) for text in "abc"] == [1, 2, 1]
    (first_process, first_key), (second_process, second_key) = front.calls()
    assert first_process != second_process
    assert first_key == second_key


def test_a_live_worker_keeps_its_operation_past_the_first_lease(database_url, open_shop):
    owner = open_shop(database_url, idempotency_lease="2s")
    url = owner.client.start("async", gate="go", writes=False)
    eventually(owner.calls)
    open_shop(database_url, idempotency_lease="100ms")
    with pytest.raises(TimeoutError):
        eventually(lambda: len(owner.calls()) > 1, timeout=3)
    owner.open("go")
    assert owner.client.outcome(url)["status"] == "SUCCEEDED"


def test_sigterm_hands_work_back_without_waiting_for_the_lease(
    database_url, open_shop, make_worker
):
    front = open_shop(database_url, operations_runner=False)
    urls = [
        front.client.start("async", gate="go", writes=False),
        front.client.start("sync", gate="go", writes=False, deaf=True),
    ]
    worker = make_worker(database_url, APP_IDEMPOTENCY_LEASE="1h")
    eventually(lambda: len(front.calls()) == 2)
    urls.append(front.client.start("sync", gate="go"))
    eventually(lambda: len(front.calls()) == 3)
    assert worker.terminate() == 0, worker.log
    assert [front.client.look(url)["status"] for url in urls] == ["PENDING"] * 3
    front.open("go")
    open_shop(database_url)
    assert [front.client.outcome(url)["status"] for url in urls] == ["SUCCEEDED"] * 3
    assert front.notes() == ["note"]


def test_one_that_keeps_killing_its_worker_fails_and_spares_its_neighbour(
    postgres_url, open_shop, make_worker, tmp_path
):
    front = open_shop(postgres_url, operations_runner=False)
    items = [{"text": "a"}, {"text": "poison", "gate": "die", "then": "die"}, {"text": "c"}]
    poison = front.client.start("async-batch", items)
    worker = make_worker(postgres_url)
    neighbour = front.client.start("async", gate="go")
    for attempt in (1, 2):
        eventually(lambda: len(front.calls("poison")) == len(front.calls()) == attempt)  # noqa: B023
        worker.kill()
        worker.start()
    front.open("die")

    def keep_restarting():
        # Whichever has the worker to itself now, the neighbour is let through only alone.
        if len(front.calls()) == 3:
            front.open("go")
        if not worker.running:
            worker.start()
        return front.client.look(poison)["status"] == "FAILED"

    eventually(keep_restarting, timeout=150)
    front.open("go")
    assert codes(front.client.look(poison)) == [None, "INTERNAL_ERROR", "INTERNAL_ERROR"]
    assert front.client.outcome(neighbour)["status"] == "SUCCEEDED"
    assert (len(front.calls("poison")), len(front.calls())) == (4, 3)
    assert front.notes() == ["a", "note"]


@pytest.mark.parametrize("any_url", ["sqlite", "postgres", "pgbouncer"], indirect=True)
def test_a_frozen_worker_loses_its_locks_and_its_say(any_url, open_shop, make_worker):
    front = open_shop(any_url, operations_runner=False)
    note = front.client.post("/v1/notes", json={"text": "locked"}).json()["data"]
    # SQLite's one lock cannot be broken, so there the worker freezes before it writes.
    locks = None if any_url.startswith("sqlite") else note
    url = front.client.start("sync", gate="go", locks=locks, writes=bool(locks))
    worker = make_worker(any_url, APP_OPERATIONS_CONCURRENCY="1", APP_IDEMPOTENCY_LEASE="1h")
    eventually(lambda: "progress" in front.client.look(url))
    worker.freeze()
    front.open("go")
    successor = open_shop(any_url, serve=False, idempotency_lease="1s")
    move_clock(successor.surefoot, "2h")
    with successor.client:
        finished = front.client.outcome(url)
    assert finished["status"] == "SUCCEEDED"
    worker.thaw()
    front.client.outcome(front.client.start("sync", text="woken"))
    assert front.client.look(url) == finished
    assert front.notes() == (["locked+", "note", "woken"] if locks else ["locked", "woken"])


@pytest.mark.parametrize("any_url", ["postgres", "pgbouncer"], indirect=True)
def test_a_server_that_freezes_in_an_awaited_step_loses_its_locks(
    any_url, kind, open_shop, stack, tmp_path
):
    successor = open_shop(any_url, serve=False, make=Checkout, idempotency_lease="1s")
    env = {
        "APP_DATABASE_URL": any_url,
        "APP_IDEMPOTENCY_LEASE": "1h",
        "SHOP_DIRECTORY": str(tmp_path),
    }
    server = stack.enter_context(
        Server("tests.operations.checkout:make_app", factory=True, env=env)
    )
    with successor.surefoot.engine.begin() as connection:
        # So the step's second run must wait for the end of its first.
        connection.exec_driver_sql("CREATE UNIQUE INDEX once ON notes (text)")
    successor.script("confirm", "freeze")
    with suppress(httpx.TimeoutException):
        url = f"{server.url}/v1/starts/{kind}?wait=30s"
        httpx.post(url, json={}, headers=bearing("ana"), timeout=httpx.Timeout(30, read=0.1))
    try:
        eventually(lambda: successor.times("confirm"))
        move_clock(successor.surefoot, "2h")
        with successor.client:
            eventually(lambda: successor.books() == PAID, 20)
    finally:
        server.thaw()
    server.terminate()
    assert (successor.books(), successor.times("confirm")) == (PAID, 2)


def test_a_worker_that_was_taken_for_dead_commits_nothing(database_url, open_shop):
    late = open_shop(database_url, idempotency_lease="1h", operations_concurrency=1)
    successor = open_shop(database_url, serve=False, idempotency_lease="1s")

    def write(who):
        def function(session):
            (late.directory / who).touch()
            eventually((late.directory / f"{who} may go").exists)
            session.add(Note(text=who))
            return who

        return function

    operation = late.surefoot.operation("write")(write("late"))
    successor.surefoot.operation("write")(write("successor"))
    with late.surefoot.open_sync_session() as session:
        url = operation.start_sync(session, caller=Caller("ana")).status_url
    eventually((late.directory / "late").exists)
    move_clock(successor.surefoot, "2h")
    with successor.client:
        eventually((late.directory / "successor").exists)
        late.open("late may go")
        late.open("successor may go")
        assert late.client.outcome(url)["result"] == "successor"
    late.client.outcome(late.client.start("sync", text="next"))
    assert late.notes() == ["next", "successor"]


def test_celery_runs_each_once_whatever_the_broker_loses_or_repeats(
    database_url, redis_url, open_shop, make_worker, stack
):

    celery, broker = stack.enter_context(Celery(broker=redis_url)), Redis.from_url(redis_url)
    stack.callback(broker.close)
    front = open_shop(database_url, serve=False, idempotency_lease="1s")
    front.surefoot.use_celery(celery)
    stack.enter_context(front.client)

    lost = front.client.start("async", text="lost")
    eventually(lambda: broker.delete("celery"))
    repeated = front.client.start("sync", text="repeated")
    for _ in range(3):
        celery.send_task("surefoot.run_operation", [repeated.rpartition("/")[2]])
    assert front.client.look(lost)["status"] == "PENDING"

    worker = make_worker(database_url, [*CELERY, "-c2"], "ready.", SHOP_BROKER=redis_url)
    assert {front.client.outcome(url)["status"] for url in (lost, repeated)} == {"SUCCEEDED"}
    eventually(lambda: worker.log.count("succeeded in") >= 4)
    assert front.notes() == ["lost", "repeated"]
    (call,) = front.calls("repeated")
    assert int(call[0]) != os.getpid()


def test_celery_runs_steps_and_its_soft_time_limit_stops_the_function(
    sqlite_url, redis_url, open_shop, make_worker, stack
):
    front = open_shop(sqlite_url, serve=False)
    checkout = open_shop(sqlite_url, serve=False, make=Checkout)
    front.surefoot.use_celery(stack.enter_context(Celery(broker=redis_url)))
    front.operations["order"] = front.surefoot.operation("order")(checkout.place_sync)
    stack.enter_context(front.client)
    make_worker(sqlite_url, [*CELERY, "-c1"], "ready.", SHOP_BROKER=redis_url, SHOP_TIME_LIMIT="2")
    checkout.script("pay", "503")
    with front.surefoot.open_sync_session() as session:
        order = front.operations["order"].start_sync(session, {}, caller=Caller("ana"))
    assert (ending(front.client.outcome(order.status_url))[0], checkout.books()) == (
        "SUCCEEDED",
        PAID,
    )

    urls = [front.client.start(kind, gate="go", deaf=True) for kind in ("async", "sync")]
    assert {ending(front.client.outcome(url)) for url in urls} == {("FAILED", "INTERNAL_ERROR")}
    front.open("go")
    front.client.outcome(front.client.start("sync", text="next"))
    assert (front.notes(), len(front.calls())) == (["confirm", "next", "reserve"], 2)


def test_a_frozen_worker_that_may_not_be_ended_holds_up_no_other_rescue(
    postgres_url, open_shop, make_worker, stack, caplog
):
    front, role = open_shop(postgres_url, operations_runner=False), f"role_{uuid.uuid4().hex}"

    def administer(statement):
        with front.surefoot.engine.begin() as connection:
            connection.exec_driver_sql(statement)

    administer(f"CREATE ROLE {role} LOGIN PASSWORD 'x' IN ROLE pg_read_all_data, pg_write_all_data")
    stack.callback(administer, f"DROP ROLE {role}")
    urls, workers = {}, {}
    for text in ("frozen", "killed"):
        urls[text] = front.client.start("async", text=text, gate="go")
        workers[text] = make_worker(postgres_url, APP_OPERATIONS_CONCURRENCY="1")
        eventually(lambda: "progress" in front.client.look(urls[text]))  # noqa: B023
    workers["frozen"].freeze()
    workers["killed"].kill()
    front.open("go")
    as_role = make_url(postgres_url).set(username=role, password="x")
    open_shop(as_role.render_as_string(hide_password=False), idempotency_lease="1s")
    assert front.client.outcome(urls["killed"])["status"] == "SUCCEEDED"
    eventually(lambda: "GRANT pg_signal_backend" in caplog.text)
    workers["frozen"].thaw()
    assert front.client.outcome(urls["frozen"])["status"] == "SUCCEEDED"
    assert front.notes() == ["frozen", "killed"]


def test_sigterm_lets_a_step_that_is_never_repeated_finish(
    database_url, open_shop, make_worker, kind
):
    front = open_shop(database_url, make=Checkout, operations_runner=False)
    front.script("mail", "hang")
    url = front.run(lambda _new: None, {}, name=f"mail-{kind}")
    worker = make_worker(database_url, APP_OPERATIONS_GRACE="20s")
    eventually(lambda: front.times("mail"))
    threading.Timer(4, front.go).start()
    assert worker.terminate() == 0, worker.log
    steps = front.surefoot.operations.get_sync(id_of(url)).steps
    assert ([step.state for step in steps], front.client.look(url)["status"]) == (
        ["done"],
        "PENDING",
    )
    worker.start()
    assert ending(front.client.outcome(url)) == SUCCEEDED
    assert (front.times("mail"), front.times("mailed")) == (1, 1)


def test_a_killed_workers_step_goes_on_within_five_seconds(database_url, open_shop, make_worker):
    front = open_shop(database_url, make=Checkout, operations_runner=False)
    front.operations["order"] = front.surefoot.operation("order")(front.place_sync)
    front.script("pay", "hang")
    url = front.client.start("order")
    worker = make_worker(database_url, APP_IDEMPOTENCY_LEASE="30s")
    eventually(lambda: front.times("pay"))
    make_worker(database_url, APP_IDEMPOTENCY_LEASE="30s")
    worker.kill()
    killed = time.monotonic()
    eventually(lambda: front.times("pay") == 2)
    print(f"{time.monotonic() - killed:.1f} s")
    assert time.monotonic() - killed < 5
    assert (ending(front.client.outcome(url)), front.books()) == (SUCCEEDED, PAID)


def test_a_busy_worker_keeps_its_operation_through_a_restart_of_the_database(open_shop, stack):
    postgres = stack.enter_context(Postgres(fsync=False))
    busy, other = (
        open_shop(url, make=Checkout, serve=False) for url in [postgres.create_database()] * 2
    )

    async def mail(context: OperationContext) -> None:
        async def block_the_event_loop() -> None:
            busy.at("mail")

        await context.step(block_the_event_loop)

    busy.script("mail", "hang")
    other.surefoot.operation("custom")(mail)
    with busy.client:
        url = busy.run(mail)
        eventually(lambda: busy.times("mail"))
        with other.client:
            time.sleep(2)
            postgres.stop()
            time.sleep(4)
            postgres.start()
            time.sleep(6)
            busy.go()
            assert ending(other.client.outcome(url)) == SUCCEEDED
    assert busy.times("mail") == 1


@pytest.mark.parametrize("runs_in", ["worker", "celery"])
def test_events_children_and_schedules_work_apart_from_the_web_process(
    database_url, redis_url, open_shop, make_worker, stack, runs_in
):
    front = open_shop(
        database_url, serve=False, make=Checkout, operations_runner=runs_in == "celery"
    )
    parent, env = add_family(front.surefoot, front), {"SHOP_HAS_SCHEDULE": "yes"}
    # A day ago a worker knew the schedule, so its latest time is due at once.
    earlier = open_shop(database_url, serve=False)
    earlier.surefoot._service.clock.skew_ms = -86_400_000
    earlier.surefoot.operation("tick", schedule="* * * * *")(lambda: None)
    run_until_idle(earlier.surefoot)
    if runs_in == "celery":
        front.surefoot.use_celery(stack.enter_context(Celery(broker=redis_url)))
        front.surefoot.operation("tick", schedule="* * * * *")(lambda: None)
        env["SHOP_BROKER"] = redis_url
        make_worker(database_url, [*CELERY, "-c2"], "ready.", **env)
    else:
        make_worker(database_url, **env)
    stack.enter_context(front.client)
    with front.surefoot.open_sync_session() as session:
        url = parent.start_sync(session, caller=Caller("ana")).status_url
        eventually(lambda: front.surefoot.operations.get_sync(id_of(url)).wakes_at)
        front.surefoot.operations.send_sync(session, id_of(url), "go", 3)
    assert (front.client.outcome(url)["result"], front.books()) == (
        3,
        (["reserve", "confirm"] * 3, 3, 0),
    )
    eventually(lambda: front.times("tick"))
