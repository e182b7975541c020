"""The checkout as an operation in steps, and operations that are long, queued or asleep."""

from typing import Annotated

from fastapi import Depends, FastAPI
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from benchmarks.apps import checkout
from benchmarks.apps.checkout import Paid
from benchmarks.apps.protected import create_surefoot
from benchmarks.apps.shop import CurrentUser, NewOrder, current_user
from surefoot import Accepted, OperationContext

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
    await context.sleep("1h")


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

    surefoot.install(app, authenticate=current_user)
    return app
