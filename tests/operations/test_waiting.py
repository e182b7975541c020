"""A request that waits for its operation."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from fastapi import Depends
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot import Accepted, OperationContext
from tests.operations.checkout import PAID, RELEASED, Checkout, NewOrder, Order
from tests.operations.conftest import eventually, own_rows


def order(shop, kind="async", wait="30s", **headers):
    headers = {"Idempotency-Key": "k", **headers}
    return shop.client.post(f"/v1/starts/{kind}?wait={wait}", json={}, headers=headers)


def test_the_answer_is_the_result_under_the_routes_status_and_a_retry_gets_it_too(checkout, kind):
    first, retry = order(checkout, kind), order(checkout, kind)
    assert (first.status_code, first.json()["data"]["item"]) == (201, "tea")
    assert (retry.status_code, retry.content) == (201, first.content)
    assert (retry.headers["Idempotent-Replayed"], retry.headers["ETag"]) == (
        "true",
        first.headers["ETag"],
    )
    assert not {"retry-after", "location", "surefoot-wait"} & {*first.headers, *retry.headers}
    assert checkout.books() == PAID


def test_a_failure_is_answered_under_its_own_status(checkout):
    checkout.script("before paying", "decline")
    for response in (order(checkout), order(checkout)):
        assert (response.status_code, response.json()["error"]["code"]) == (402, "DECLINED")
    assert checkout.books() == RELEASED


def test_a_failure_that_would_be_replayed_invites_no_retry(checkout):
    checkout.script("reserve", "503")
    response = order(checkout)
    assert (response.status_code, response.json()["error"]["retryable"]) == (503, False)
    assert "Retry-After" not in response.headers


def test_one_that_takes_too_long_is_the_usual_202(checkout):
    checkout.script("pay", "hang")
    response = order(checkout, wait="100ms")
    assert (response.status_code, response.headers["Retry-After"]) == (202, "1")
    assert "surefoot-wait" not in response.headers
    checkout.go()
    assert checkout.client.outcome(response.headers["Location"])["status"] == "SUCCEEDED"
    assert order(checkout, wait="100ms").status_code == 201


def test_a_retry_joins_the_wait_and_neither_holds_a_connection(database_url, open_shop):
    shop = open_shop(database_url, make=Checkout, database_pool_size=1)
    shop.script("pay", "hang")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(order, shop)
        eventually(lambda: shop.times("pay"))
        retry = threads.submit(order, shop)
        assert shop.client.post("/v1/starts/async?after=1h", json={}).status_code == 202
        shop.go()
    assert (first.result().status_code, first.result().content) == (201, retry.result().content)
    assert shop.books() == PAID


def test_the_wait_outlasts_a_pause(checkout):
    checkout.script("pay", "503")
    assert (order(checkout).status_code, checkout.books()) == (201, PAID)


@pytest.mark.parametrize(
    ("prefer", "applied"),
    [("Respond-Async", "respond-async"), ('x="a,b", wait = "0"', None), ("wait=0, wait=99", None)],
)
def test_a_client_may_shorten_the_wait(sqlite_url, open_shop, prefer, applied):
    shop = open_shop(sqlite_url, make=Checkout)
    response = order(shop, Prefer=prefer)
    assert (response.status_code, response.headers.get("Preference-Applied")) == (202, applied)
    assert order(shop, Prefer="wait=soon").status_code == 201


@pytest.mark.parametrize("runs_here", [True, False])
def test_it_does_not_queue_behind_background_work(database_url, open_shop, runs_here):
    worker = open_shop(database_url, make=Checkout, operations_concurrency=1)
    worker.script("background", "hang")
    background = worker.run(lambda: worker.at("background"))
    eventually(lambda: worker.times("background"))
    worker.client.start("async")
    front = worker if runs_here else open_shop(database_url, make=Checkout, operations_runner=False)
    assert (order(front).status_code, worker.books()) == (201, PAID)
    worker.go()
    worker.client.outcome(background)


def test_a_start_that_is_rolled_back_runs_nothing(checkout):
    @checkout.app.post("/v1/regrets")
    def regret(session: Annotated[Session, Depends(checkout.surefoot.sync_session)]) -> None:
        checkout.operations["async"].start_sync(session, NewOrder(), wait="10s")
        session.rollback()
        checkout.operations["sync"].start_sync(session, NewOrder(), wait="10s")

    assert checkout.client.post("/v1/regrets").status_code == 200
    eventually(lambda: checkout.books() == PAID)
    assert checkout.times("reserve") == 1


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}], ids=["plain", "keyed"])
def test_each_start_shares_the_fate_of_its_own_transaction_or_savepoint(checkout, headers):
    @checkout.app.post("/v1/several")
    def several(session: Annotated[Session, Depends(checkout.surefoot.sync_session)]) -> None:
        def start(item):
            checkout.operations["async"].start_sync(session, NewOrder(item=item), wait="10s")

        start("rolled back")
        session.rollback()
        start("before the savepoint")
        with session.begin_nested() as savepoint:
            start("in the savepoint")
            savepoint.rollback()
        start("after the savepoint")
        session.commit()
        start("after the commit")

    assert checkout.client.post("/v1/several", headers=headers).status_code == 200
    eventually(lambda: checkout.books()[0].count("confirm") == 3)
    assert (len(own_rows(checkout, "operations")), checkout.books()[1]) == (3, 3)


def test_orders_whose_steps_end_together_each_keep_their_own_record(checkout):
    together = asyncio.Barrier(4)

    async def pay(number: int, derived_key) -> int:
        await together.wait()
        return number

    async def place(number: int, context: OperationContext) -> int:
        paid = await context.step(pay, number)
        await context.sleep("10ms")
        return paid

    urls = [checkout.run(place, number, name=f"order{number}") for number in range(4)]
    assert [checkout.client.outcome(url)["result"] for url in urls] == [*range(4)]


def test_openapi_has_both_answers_and_a_route_must_declare_the_result(
    sqlite_url, open_shop, caplog
):
    shop = open_shop(sqlite_url, make=Checkout)

    @shop.app.post("/v1/vague")
    async def vague(session: Annotated[AsyncSession, Depends(shop.surefoot.session)]) -> Accepted:
        return await shop.operations["async"].start(session, NewOrder(), wait="10s")

    described = shop.app.openapi()["paths"]["/v1/starts/{name}"]["post"]
    assert Order.__name__ in str(described["responses"]["201"]["content"])
    assert Accepted.__name__ in str(described["responses"]["202"]["content"])
    assert "Prefer" in [parameter.get("name") for parameter in described["parameters"]]
    assert shop.client.post("/v1/vague").status_code == 500
    assert "-> Result | Accepted" in caplog.text
    assert shop.times("reserve") == 0


def test_a_route_that_would_hide_a_field_of_the_result_is_refused(sqlite_url, open_shop, caplog):
    shop = open_shop(sqlite_url, make=Checkout)

    @shop.app.post("/v1/shy", response_model_exclude={"charge"})
    async def shy(
        session: Annotated[AsyncSession, Depends(shop.surefoot.session)],
    ) -> Order | Accepted:
        return await shop.operations["async"].start(session, NewOrder(), wait="10s")

    assert (shop.client.post("/v1/shy").status_code, own_rows(shop, "operations")) == (500, [])
    assert "narrower type" in caplog.text


def test_a_write_an_outside_call_and_a_write_take_six_commits(postgres_url, open_shop):
    shop = open_shop(postgres_url, make=Checkout)
    with shop.surefoot.engine.begin() as connection:
        # Transaction ids are the whole server's, so only those that reach these tables count.
        connection.exec_driver_sql("""
            CREATE TABLE commits (id bigint PRIMARY KEY);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO public.commits VALUES (txid_current()) ON CONFLICT DO NOTHING;
                RETURN NULL;
            END $$""")
        own = ("idempotency_keys", "operations", "operation_steps", "operation_signals")
        for table in ("notes", *(f"surefoot.{name}" for name in own)):
            connection.exec_driver_sql(
                f"CREATE TRIGGER note AFTER INSERT OR UPDATE ON {table} "
                "FOR EACH ROW EXECUTE FUNCTION note()"
            )
    assert (order(shop).status_code, shop.books()) == (201, PAID)
    with shop.surefoot.engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM commits")) == 6
