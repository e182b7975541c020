"""The bank's checkout, in steps: reserve, charge and confirm, with an undo for the first two.

Before the charge, some checkouts wait for a webhook, and some pack their parcels in children.
"""

import asyncio
import logging
import secrets
import time
from typing import Annotated

from fastapi import Depends, FastAPI
from pydantic import BaseModel
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot import Accepted, ApiError, OperationContext, Surefoot
from tests.torture import provider
from tests.torture.provider import Trouble
from tests.torture.transfers import PARCELS, Fate, Flow

# Shorter than the provider hangs.
_TIMEOUT = f"{provider.HANG / 2}s"
# About half of the checkouts end within it.
_WAIT = "200ms"
_ENTER = text("INSERT INTO order_events VALUES (:action, :reference)")


class Basket(BaseModel):
    reference: str
    fate: Fate
    trouble: Trouble
    flow: Flow = Flow.PLAIN
    # Seconds for which each step dwells after it has acted.
    pause: float


class Confirmation(BaseModel):
    receipt: str


def write(session: Session, action: str, basket: Basket) -> None:
    session.execute(_ENTER, {"action": action, "reference": basket.reference})
    announce(action, basket)


def call_provider(action: str, key: str, basket: Basket) -> None:
    declines = {Fate.DECLINED: "charge", Fate.UNREFUNDABLE: "refund"}.get(basket.fate) == action
    status = provider.call(
        action, key, basket.reference, Trouble.DECLINES if declines else basket.trouble
    )
    if status != 200:
        raise ApiError("CONFLICT" if status == 402 else "DEPENDENCY_UNAVAILABLE")
    announce(action, basket)


def parcels_of(basket: Basket) -> list[tuple[str, Basket]]:
    return [(parcel, basket) for parcel in PARCELS]


def announce(action: str, basket: Basket) -> None:
    if basket.pause:
        logging.warning("In step %s of %s.", action, basket.reference)


def confirmation(basket: Basket) -> Confirmation:
    if basket.fate in (Fate.UNCONFIRMED, Fate.UNREFUNDABLE):
        raise ApiError("FORBIDDEN")
    return Confirmation(receipt=secrets.token_hex(8))


def add_async_checkout(app: FastAPI, surefoot: Surefoot) -> None:
    def writing(action: str):
        async def step(basket: Basket, session: AsyncSession) -> Basket:
            await session.run_sync(write, action, basket)
            await asyncio.sleep(basket.pause)
            return basket

        return step

    def calling(action: str):
        async def step(basket: Basket, derived_key: str) -> Basket:
            await asyncio.to_thread(call_provider, action, derived_key, basket)
            await asyncio.sleep(basket.pause)
            return basket

        return step

    reserve, release = writing("reserve"), writing("release")
    charge, refund = calling("charge"), calling("refund")

    async def confirm(basket: Basket, session: AsyncSession) -> Confirmation:
        return confirmation(await writing("confirm")(basket, session))

    @surefoot.operation("pack")
    async def pack(parcel: tuple[str, Basket], session: AsyncSession) -> str:
        await session.run_sync(write, *parcel)
        return parcel[0]

    @app.post("/v1/approvals/{id}")
    async def approve(
        id: str, reference: str, session: Annotated[AsyncSession, Depends(surefoot.session)]
    ) -> bool:
        await session.execute(_ENTER, {"action": "approve", "reference": reference})
        return await surefoot.operations.send(session, id, "approved", reference)

    @surefoot.operation("checkout")
    async def checkout(basket: Basket, context: OperationContext) -> Confirmation:
        await context.step(reserve, basket, name="reserve", undo=release)
        if basket.flow is Flow.WEBHOOK:
            assert await context.wait_for("approved", timeout="1h") == basket.reference
        elif basket.flow is Flow.CHILDREN:
            assert await context.map(pack, parcels_of(basket)) == list(PARCELS)
        await context.step(charge, basket, name="charge", undo=refund, timeout=_TIMEOUT)
        return await context.step(confirm, basket)

    @app.post("/v1/orders", status_code=201)
    async def place(
        basket: Basket, session: Annotated[AsyncSession, Depends(surefoot.session)]
    ) -> Confirmation | Accepted:
        return await checkout.start(session, basket, wait=_WAIT)


def add_sync_checkout(app: FastAPI, surefoot: Surefoot) -> None:
    def writing(action: str):
        def step(basket: Basket, session: Session) -> Basket:
            write(session, action, basket)
            time.sleep(basket.pause)
            return basket

        return step

    def calling(action: str):
        def step(basket: Basket, derived_key: str) -> Basket:
            call_provider(action, derived_key, basket)
            time.sleep(basket.pause)
            return basket

        return step

    reserve, release = writing("reserve"), writing("release")
    charge, refund = calling("charge"), calling("refund")

    def confirm(basket: Basket, session: Session) -> Confirmation:
        return confirmation(writing("confirm")(basket, session))

    @surefoot.operation("pack")
    def pack(parcel: tuple[str, Basket], session: Session) -> str:
        write(session, *parcel)
        return parcel[0]

    @app.post("/v1/approvals/{id}")
    def approve(
        id: str, reference: str, session: Annotated[Session, Depends(surefoot.sync_session)]
    ) -> bool:
        session.execute(_ENTER, {"action": "approve", "reference": reference})
        return surefoot.operations.send_sync(session, id, "approved", reference)

    @surefoot.operation("checkout")
    def checkout(basket: Basket, context: OperationContext) -> Confirmation:
        context.step_sync(reserve, basket, name="reserve", undo=release)
        if basket.flow is Flow.WEBHOOK:
            assert context.wait_for_sync("approved", timeout="1h") == basket.reference
        elif basket.flow is Flow.CHILDREN:
            assert context.map_sync(pack, parcels_of(basket)) == list(PARCELS)
        context.step_sync(charge, basket, name="charge", undo=refund, timeout=_TIMEOUT)
        return context.step_sync(confirm, basket)

    @app.post("/v1/orders", status_code=201)
    def place(
        basket: Basket, session: Annotated[Session, Depends(surefoot.sync_session)]
    ) -> Confirmation | Accepted:
        return checkout.start_sync(session, basket, wait=_WAIT)
