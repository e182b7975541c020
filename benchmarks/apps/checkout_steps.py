"""The checkout in steps, and operations that are long, queued, waiting or parents."""

from typing import Annotated

from fastapi import Depends, FastAPI
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from benchmarks.apps import checkout
from benchmarks.apps.checkout import Paid
from benchmarks.apps.protected import create_surefoot
from benchmarks.apps.shop import CurrentUser, NewOrder, current_user
from surefoot import Accepted, OperationContext, Surefoot

WAIT = "50s"
_ITEM = NewOrder(title="A pencil", quantity=1)


class Basket(BaseModel):
    owner: int
    new: NewOrder


async def place(basket: Basket, context: OperationContext) -> Paid:
    order = await context.step(checkout.reserve, basket.owner, basket.new)
    paid = await context.step(checkout.charge, order)
    return await context.step(checkout.confirm, paid)


def place_sync(basket: Basket, context: OperationContext) -> Paid:
    order = context.step_sync(checkout.reserve_sync, basket.owner, basket.new)
    paid = context.step_sync(checkout.charge_sync, order)
    return context.step_sync(checkout.confirm_sync, paid)


async def reserve_many(steps: int, context: OperationContext) -> int:
    for _ in range(steps):
        await context.step(checkout.reserve, 0, _ITEM)
    return steps


async def sleep(context: OperationContext) -> None:
    await context.wait_for("never", timeout="1h")


async def reserve_one(owner: int, session: AsyncSession) -> int:
    return await checkout.reserve(owner, _ITEM, session)


def _add_events_and_children(app: FastAPI, surefoot: Surefoot) -> None:
    stopwatch, child = checkout.Stopwatch(), surefoot.operation("child")(reserve_one)

    @surefoot.operation("await")
    async def await_event(context: OperationContext) -> None:
        await context.wait_for("paid", int, timeout="1m")
        await context.step(stopwatch.step)

    @surefoot.operation("parent")
    async def parent(children: int, context: OperationContext) -> int:
        return len(await context.map(child, [0] * children))

    @app.post("/v1/events", status_code=201)
    async def time_event(user: CurrentUser) -> float:
        async with surefoot.open_session() as session:
            id = (await await_event.start(session)).operation_id
            return await stopwatch.time(lambda: surefoot.operations.send(session, id, "paid", 1))

    @app.post("/v1/maps", status_code=201)
    async def run_map(children: int, user: CurrentUser) -> int:
        async with surefoot.open_session() as session:
            id = (await parent.start(session, children)).operation_id
        return await surefoot.operations.result(id)


def create_app() -> FastAPI:
    surefoot, app = create_surefoot(), FastAPI()
    Database = Annotated[AsyncSession, Depends(surefoot.session)]
    SyncDatabase = Annotated[Session, Depends(surefoot.sync_session)]
    placing = surefoot.operation("place")(place_sync if checkout.IS_SYNC else place)
    reserving = surefoot.operation("reserve")(reserve_many)
    sleeping = surefoot.operation("sleep")(sleep)

    async def check_out(new: NewOrder, user: CurrentUser, session: Database) -> Paid | Accepted:
        return await placing.start(session, Basket(owner=user.id, new=new), wait=WAIT)

    def check_out_sync(new: NewOrder, user: CurrentUser, session: SyncDatabase) -> Paid | Accepted:
        return placing.start_sync(session, Basket(owner=user.id, new=new), wait=WAIT)

    app.post("/v1/checkouts", status_code=201)(check_out_sync if checkout.IS_SYNC else check_out)

    @app.post("/v1/chains", status_code=201)
    async def run_chain(steps: int, user: CurrentUser, session: Database) -> int | Accepted:
        return await reserving.start(session, steps, wait=WAIT)

    @app.post("/v1/backlogs", status_code=201)
    async def queue_backlog(operations: int, user: CurrentUser, session: Database) -> int:
        for _ in range(operations):
            await reserving.start(session, 1)
        return operations

    @app.post("/v1/sleepers", status_code=202)
    async def start_sleeper(user: CurrentUser, session: Database) -> Accepted:
        return await sleeping.start(session)

    _add_events_and_children(app, surefoot)
    surefoot.install(app, authenticate=current_user)
    return app
