"""A checkout's three steps, which all contenders share, and bare FastAPI calling them in a row."""

import asyncio
import itertools
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, FastAPI
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from benchmarks.apps import database
from benchmarks.apps.shop import CurrentUser, NewOrder, Order, Receipt

IS_SYNC = os.environ.get("BENCH_STYLE") == "def"

_charges = itertools.count(1)


class Paid(BaseModel):
    order: int
    charge: int


async def reserve(owner: int, new: NewOrder, session: AsyncSession) -> int:
    session.add(order := Order(owner=owner, title=new.title, quantity=new.quantity))
    await session.flush()
    return order.id


def reserve_sync(owner: int, new: NewOrder, session: Session) -> int:
    session.add(order := Order(owner=owner, title=new.title, quantity=new.quantity))
    session.flush()
    return order.id


async def charge(order: int, derived_key: str) -> Paid:
    return charge_sync(order, derived_key)


def charge_sync(order: int, derived_key: str) -> Paid:
    """The provider's stand-in. It numbers every call, so a repeated one leaves a gap."""
    return Paid(order=order, charge=next(_charges))


async def confirm(paid: Paid, session: AsyncSession) -> Paid:
    session.add(Receipt(order_id=paid.order, charge=paid.charge))
    await session.flush()
    return paid


def confirm_sync(paid: Paid, session: Session) -> Paid:
    session.add(Receipt(order_id=paid.order, charge=paid.charge))
    session.flush()
    return paid


class Stopwatch:
    """Times an event, from just before it is sent to the first line of the step after the wait."""

    def __init__(self) -> None:
        self.ended = 0.0

    async def step(self) -> None:
        self.ended = time.perf_counter()

    async def time(self, send: Callable[[], Awaitable[object]]) -> float:
        # The operation has then begun to wait.
        await asyncio.sleep(0.1)
        began = time.perf_counter()
        await send()
        while self.ended < began:
            await asyncio.sleep(0.01)
        return (self.ended - began) * 1000


def create_app() -> FastAPI:
    async def check_out(
        new: NewOrder,
        user: CurrentUser,
        session: Annotated[AsyncSession, Depends(database.session)],
    ) -> Paid:
        async with session.begin():
            order = await reserve(user.id, new, session)
        paid = await charge(order, str(uuid.uuid4()))
        async with session.begin():
            return await confirm(paid, session)

    def check_out_sync(
        new: NewOrder,
        user: CurrentUser,
        session: Annotated[Session, Depends(database.sync_session)],
    ) -> Paid:
        with session.begin():
            order = reserve_sync(user.id, new, session)
        paid = charge_sync(order, str(uuid.uuid4()))
        with session.begin():
            return confirm_sync(paid, session)

    app = FastAPI()
    app.post("/v1/checkouts", status_code=201)(check_out_sync if IS_SYNC else check_out)
    return app
