"""The checkout as a DBOS workflow, in its fastest set-up that is still correct.

The handler calls the workflow itself, with no queue. The writes are datasource transactions, as a
plain step could commit twice. They run at READ COMMITTED, like everyone's, and not at DBOS's
SERIALIZABLE; async ones use asyncpg. No connection is pinged, and no request is rate limited.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from dbos import DBOS, AsyncSQLAlchemyDatasource, SetWorkflowID, SQLAlchemyDatasource
from fastapi import FastAPI, Header

from benchmarks.apps import checkout, database
from benchmarks.apps.checkout import Paid
from benchmarks.apps.shop import CurrentUser, NewOrder

Key = Annotated[str, Header(alias="Idempotency-Key")]


async def _add_checkout(app: FastAPI, url: str) -> None:
    source = await AsyncSQLAlchemyDatasource.create(url, engine=database.sessions().kw["bind"])
    charge = DBOS.step()(checkout.charge)

    @source.transaction(isolation_level="READ COMMITTED")
    async def reserve(owner: int, new: NewOrder) -> int:
        return await checkout.reserve(owner, new, source.sql_session())

    @source.transaction(isolation_level="READ COMMITTED")
    async def confirm(paid: Paid) -> Paid:
        return await checkout.confirm(paid, source.sql_session())

    @DBOS.workflow()
    async def place(owner: int, new: NewOrder) -> Paid:
        return await confirm(await charge(await reserve(owner, new), DBOS.workflow_id))

    @app.post("/v1/checkouts", status_code=201)
    async def check_out(new: NewOrder, user: CurrentUser, key: Key) -> Paid:
        # Workflow ids have one namespace, in which users would get each other's results.
        with SetWorkflowID(f"{user.id}:{key}"):
            return await place(user.id, new)

    stopwatch = checkout.Stopwatch()

    @DBOS.step()
    async def stop() -> None:
        await stopwatch.step()

    @DBOS.workflow()
    async def await_event() -> None:
        await DBOS.recv_async("paid")
        await stop()

    @DBOS.workflow()
    async def child(owner: int) -> int:
        return await reserve(owner, NewOrder(title="A pencil", quantity=1))

    @DBOS.workflow()
    async def parent(children: int) -> int:
        # Children that start directly are faster than those on a queue.
        handles = [await DBOS.start_workflow_async(child, 0) for _ in range(children)]
        return len([await handle.get_result() for handle in handles])

    @app.post("/v1/events", status_code=201)
    async def time_event() -> float:
        id = (await DBOS.start_workflow_async(await_event)).workflow_id
        return await stopwatch.time(lambda: DBOS.send_async(id, 1, "paid"))

    @app.post("/v1/maps", status_code=201)
    async def run_map(children: int) -> int:
        return await parent(children)


def _add_sync_checkout(app: FastAPI, url: str) -> None:
    source = SQLAlchemyDatasource.create(url, engine=database.sync_sessions().kw["bind"])
    charge = DBOS.step()(checkout.charge_sync)

    @source.transaction(isolation_level="READ COMMITTED")
    def reserve(owner: int, new: NewOrder) -> int:
        return checkout.reserve_sync(owner, new, source.sql_session())

    @source.transaction(isolation_level="READ COMMITTED")
    def confirm(paid: Paid) -> Paid:
        return checkout.confirm_sync(paid, source.sql_session())

    @DBOS.workflow()
    def place(owner: int, new: NewOrder) -> Paid:
        return confirm(charge(reserve(owner, new), DBOS.workflow_id))

    @app.post("/v1/checkouts", status_code=201)
    def check_out(new: NewOrder, user: CurrentUser, key: Key) -> Paid:
        with SetWorkflowID(f"{user.id}:{key}"):
            return place(user.id, new)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    url = os.environ["BENCH_DATABASE_URL"]
    DBOS(
        config={
            "name": "checkout",
            "system_database_url": url,
            "db_engine_kwargs": {"pool_pre_ping": False},
            "log_level": "WARNING",
        }
    )
    if checkout.IS_SYNC:
        _add_sync_checkout(app, url)
    else:
        await _add_checkout(app, url)
    DBOS.launch()
    yield
    DBOS.destroy()


def create_app() -> FastAPI:
    return FastAPI(lifespan=_lifespan)
