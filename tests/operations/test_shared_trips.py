"""An operation's statements share round trips, which must change nothing that an app can see."""

import asyncio
import threading
import time
from contextlib import suppress
from typing import Annotated

import pytest
from fastapi import Depends
from sqlalchemy import event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from surefoot import OperationContext
from tests.operations.checkout import Checkout, NewOrder
from tests.operations.conftest import eventually, own_rows
from tests.operations.shop import Note


@pytest.fixture
def shop(postgres_url, open_shop):
    return open_shop(postgres_url, make=Checkout)


def post(shop, handle):
    @shop.app.post("/v1/cases")
    def serve(session: Annotated[Session, Depends(shop.surefoot.sync_session)]):
        return handle(session)

    return shop.client.post("/v1/cases", headers={"Idempotency-Key": "k"})


def place(shop, session):
    return shop.operations["async"].start_sync(session, NewOrder(), wait="30s")


def test_a_request_may_start_a_second_operation_beside_the_one_that_it_waits_for(shop):
    @shop.surefoot.operation("mail")
    def mail() -> None:
        shop.at("mail")

    response = post(shop, lambda session: [place(shop, session), mail.start_sync(session)][0])
    assert (response.status_code, shop.books()[1]) == (200, 1)
    eventually(lambda: shop.times("mail") == 1)


def test_a_start_is_undone_by_a_savepoint_that_was_written_as_text(shop):
    def handle(session):
        session.execute(text("SAVEPOINT attempt"))
        place(shop, session)
        session.execute(text("ROLLBACK TO SAVEPOINT attempt"))

    assert post(shop, handle).status_code == 200
    assert (own_rows(shop, "operations"), shop.books()[1]) == ([], 0)


@pytest.mark.parametrize("through", ["session", "driver"])
@pytest.mark.parametrize(
    ("before", "after", "runs"),
    [
        ("SAVEPOINT attempt", ["ROLLBACK TO SAVEPOINT attempt"], 0),
        ("SELECT 1", ["SAVEPOINT attempt", "/* undo */ rollback to attempt"], 1),
        ("SELECT 1", ["ROLLBACK"], 0),
        (None, ["ROLLBACK"], 0),
        (None, [], 1),
    ],
)
def test_an_operation_without_steps_runs_only_if_its_start_outlives_a_rollback(
    shop, through, before, after, runs
):
    @shop.surefoot.operation("charge")
    async def charge(context: OperationContext) -> None:
        shop.at("charge")

    @shop.app.post("/v1/cases")
    def serve(session: Annotated[Session, Depends(shop.surefoot.sync_session)]):
        cursor = session.connection().connection.cursor() if through == "driver" else None
        execute = cursor.execute if cursor else lambda sql: session.execute(text(sql))
        if before:
            execute(before)
        accepted = charge.start_sync(session, wait="10s")
        for statement in after:
            execute(statement)
        return accepted

    assert shop.client.post("/v1/cases").status_code == (200 if runs else 500)
    assert (len(own_rows(shop, "operations")), shop.times("charge")) == (runs, runs)


def test_operations_of_one_request_fall_due_in_the_order_of_their_starts(shop):
    ran = []

    @shop.surefoot.operation("note", concurrency=1)
    def note(name: str) -> None:
        ran.append(name)

    def handle(session):
        for name in "abc":
            note.start_sync(session, name)
            time.sleep(0.005)
            note.start_sync(session, name)

    post(shop, handle)
    eventually(lambda: len(ran) == 6)
    assert ran[0] == "a" and ran[-1] == "c"


def test_a_start_may_be_committed_within_a_dependency_s_transaction(checkout):
    def in_transaction(session: Annotated[Session, Depends(checkout.surefoot.sync_session)]):
        with session.begin():
            yield session

    @checkout.app.post("/v1/cases")
    def serve(session: Annotated[Session, Depends(in_transaction)]):
        accepted = checkout.operations["async"].start_sync(session, NewOrder())
        session.commit()
        return accepted

    assert checkout.client.post("/v1/cases").status_code == 202
    eventually(lambda: checkout.books()[1] == 1)


def fail_on_the_driver(session):
    with suppress(Exception):
        session.connection().connection.cursor().execute("SELECT 1 / 0")


def fail_in_a_trigger(session):
    session.execute(
        text("CREATE TRIGGER t BEFORE INSERT ON notes BEGIN SELECT raise(ROLLBACK, 'no'); END")
    )
    with suppress(DBAPIError):
        session.execute(text("INSERT INTO notes (text) VALUES ('audit')"))


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}], ids=["plain", "keyed"])
@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("how", ["fails", "rollback", "close"])
def test_a_start_that_is_lost_is_neither_run_nor_answered_for(checkout, how, commits, headers):
    @checkout.surefoot.operation("charge")
    async def charge(context: OperationContext) -> None:
        checkout.at("charge")

    @checkout.app.post("/v1/cases")
    def serve(session: Annotated[Session, Depends(checkout.surefoot.sync_session)]):
        accepted = charge.start_sync(session, wait="10s")
        if how != "fails":
            getattr(session, how)()
        elif session.get_bind().name == "sqlite":
            fail_in_a_trigger(session)
        else:
            fail_on_the_driver(session)
        if commits:
            session.commit()
        return accepted

    assert checkout.client.post("/v1/cases", headers=headers).status_code == 500
    # Any that had begun would have run before this one has.
    assert checkout.client.post("/v1/starts/async?wait=10s", json={}).status_code == 201
    assert (len(own_rows(checkout, "operations")), checkout.times("charge")) == (1, 0)


def test_a_commit_that_would_quietly_drop_an_operation_fails(shop):
    @shop.surefoot.operation("charge")
    async def charge(context: OperationContext) -> None:
        shop.at("charge")

    def handle(session):
        accepted = charge.start_sync(session, wait="1s")
        with suppress(DBAPIError):
            session.execute(text("SELECT 1 / 0"))
        session.commit()
        return accepted

    assert post(shop, handle).status_code == 500
    assert (own_rows(shop, "operations"), shop.times("charge")) == ([], 0)


def test_a_locked_operation_holds_up_no_other(shop):
    may_answer, paying = [threading.Event(), threading.Event()], []

    async def pay(number: int) -> None:
        paying.append(number)
        await asyncio.to_thread(may_answer[number].wait, 30)

    async def charge(number: int, context: OperationContext) -> None:
        await context.step(pay, number)

    locked, other = (shop.run(charge, number, name=f"charge{number}") for number in range(2))
    eventually(lambda: len(paying) == 2)
    with shop.surefoot.engine.begin() as holder:
        holder.execute(text("SELECT FROM surefoot.operations WHERE name ~ 'charge0' FOR UPDATE"))
        may_answer[0].set()
        waiters = text("SELECT count(*) FROM pg_locks WHERE NOT granted")
        eventually(lambda: holder.scalar(waiters))
        may_answer[1].set()
        eventually(lambda: shop.client.look(other)["status"] == "SUCCEEDED", 10)
    assert (shop.client.outcome(locked)["status"], sorted(paying)) == ("SUCCEEDED", [0, 1])


def test_of_many_operations_that_listen_together_only_the_cancelled_one_stops(checkout):
    waiting = set()

    async def idle(number: int) -> int:
        waiting.add(number)
        while not (checkout.directory / "go").exists():
            await asyncio.sleep(0.01)
        return number

    urls = [checkout.run(idle, number, name=f"idle{number}") for number in range(4)]
    eventually(lambda: len(waiting) == 4)
    checkout.client.post(f"{urls[2]}:cancel")
    assert checkout.client.outcome(urls[2])["status"] == "CANCELLED"
    checkout.go()
    assert [checkout.client.outcome(url).get("result") for url in urls] == [0, 1, None, 3]


def test_an_operation_that_ends_while_it_listens_costs_no_connection(shop):
    may_end = threading.Event()

    async def pay() -> None:
        await asyncio.to_thread(may_end.wait, 30)

    async def charge(context: OperationContext) -> None:
        await context.step(pay)

    url, listeners = shop.run(charge), text("SELECT pid FROM pg_locks WHERE NOT granted")
    eventually(lambda: own_rows(shop, "operation_steps"))
    with shop.surefoot.engine.begin() as holder:
        holder.execute(text("LOCK surefoot.operation_signals"))
        listener = eventually(lambda: holder.scalar(listeners))
        may_end.set()
        eventually(lambda: own_rows(shop, "operations")[0].status == "SUCCEEDED")
        time.sleep(0.2)
        assert holder.scalar(listeners) == listener
    assert shop.client.outcome(url)["status"] == "SUCCEEDED"


def test_a_hook_that_clears_the_sessions_info_loses_no_commit(database_url, open_shop):
    sessions = sessionmaker(expire_on_commit=False)
    event.listen(sessions, "after_flush_postexec", lambda session, _: session.info.clear())
    shop = open_shop(database_url, make=Checkout, sync_session_factory=sessions)

    def reserve(session) -> None:
        session.add(Note(text="reserve"))
        session.commit()

    def order(context: OperationContext) -> None:
        context.step_sync(reserve)

    assert shop.client.outcome(shop.run(order))["status"] == "SUCCEEDED"
    assert shop.books()[0] == ["reserve"]


def test_a_start_does_not_run_if_a_later_start_has_aborted_its_transaction(shop):
    @shop.surefoot.operation("charge")
    async def charge(context: OperationContext) -> None:
        shop.at("charge")

    @shop.surefoot.operation("refused")
    def refused() -> None:
        pass

    @shop.app.post("/v1/cases")
    def serve(session: Annotated[Session, Depends(shop.surefoot.sync_session)]):
        accepted = charge.start_sync(session, wait="2s")
        with pytest.raises(DBAPIError):
            refused.start_sync(session)
        return accepted

    with shop.surefoot.engine.begin() as connection:
        connection.execute(text("ALTER TABLE surefoot.operations ADD CHECK (name !~ 'refused')"))
    assert shop.client.post("/v1/cases").status_code == 500
    assert (own_rows(shop, "operations"), shop.times("charge")) == ([], 0)
