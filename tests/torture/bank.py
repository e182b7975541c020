"""The app under torture. Nothing in its tables would stop a duplicate: that is the library's job.

`BANK_HANDLERS` is `async`, `sync`, or `apart`: a deliberately broken variant, whose write commits
where Surefoot cannot see it. An upgrade runs this module on the old release
as well, with `BANK_VERSION` set to `old`.
"""

import asyncio
import gc
import logging
import os
import secrets
import time
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from pydantic import BaseModel
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot import Accepted, ApiError, Caller, DerivedKey, Surefoot, policy
from tests.torture import provider, shop
from tests.torture.transfers import Kind

HANDLERS = os.environ["BANK_HANDLERS"]
VERSION = os.environ.get("BANK_VERSION", "new")
IS_UPGRADING = "BANK_UPGRADING" in os.environ

_MOVE = text("""
    UPDATE accounts SET balance = balance + CASE id WHEN :payee THEN 1 ELSE -1 END * :amount
    WHERE id IN (:payer, :payee)
""")
_ENTER = text("INSERT INTO transfers VALUES (:reference, :receipt, :payer, :payee, :amount)")
_SUREFOOT_COMMITS = (Kind.PLAIN, Kind.LARGE)


class Order(BaseModel):
    reference: str
    kind: Kind
    payer: int
    payee: int
    amount: int
    # Seconds for which an operation dwells before and after its write, or a handler after its.
    pause: float


class Receipt(BaseModel):
    receipt: str
    statement: str


async def customer(request: Request) -> Caller:
    return Caller(request.headers["x-customer"])


surefoot = Surefoot(authenticate=customer)
app = FastAPI(dependencies=[Depends(customer)])
surefoot.install(app)


def move(session: Session, order: Order) -> Receipt:
    # Random, so that a second run cannot pass for a replay of the first.
    receipt = f"{VERSION}-{secrets.token_hex(8)}"
    values = {**order.model_dump(), "receipt": receipt}
    session.execute(_MOVE, values)
    session.execute(_ENTER, values)
    return Receipt(receipt=receipt, statement=receipt * 1000 if order.kind is Kind.LARGE else "")


def pay(session: Session, order: Order) -> Receipt:
    receipt = move(session, order)
    if order.kind is Kind.DECLINED:
        raise ApiError("CONFLICT")
    if order.kind not in _SUREFOOT_COMMITS or HANDLERS == "apart":
        session.commit()
    if order.pause:
        logging.warning("Committed %s.", order.reference)
    if order.kind is Kind.FAILS_AFTER_COMMIT:
        raise ApiError("FORBIDDEN", details={"receipt": receipt.receipt})
    return receipt


def pay_apart(order: Order) -> Receipt:
    with Session(surefoot.engine) as session:
        return pay(session, order)


def own_session():
    with Session(surefoot.engine) as session:
        yield session


def deposit(order: Order, session: Annotated[Session, Depends(own_session)]) -> Receipt:
    receipt = pay(session, order)
    time.sleep(order.pause)
    return receipt


def announce(order: Order) -> None:
    logging.warning("Settling %s.", order.reference)


if HANDLERS == "sync":
    BankSession = Annotated[Session, Depends(surefoot.sync_session)]

    @surefoot.operation("settle")
    def settle(order: Order, session: Session) -> Receipt:
        announce(order)
        time.sleep(order.pause)
        receipt = move(session, order)
        time.sleep(order.pause)
        return receipt

    def transfer(order: Order, session: BankSession) -> Receipt:
        receipt = pay(session, order)
        time.sleep(order.pause)
        return receipt

    def charge_and_transfer(order: Order, session: BankSession, key: DerivedKey) -> Receipt:
        provider.call("charge", key, order.reference)
        return transfer(order, session)

    def start_settling(order: Order, session: BankSession) -> Accepted:
        return settle.start_sync(session, order)

else:
    BankSession = Annotated[AsyncSession, Depends(surefoot.session)]

    @surefoot.operation("settle")
    async def settle(order: Order, session: AsyncSession) -> Receipt:
        announce(order)
        await asyncio.sleep(order.pause)
        receipt = await session.run_sync(move, order)
        await asyncio.sleep(order.pause)
        return receipt

    async def transfer(order: Order, session: BankSession) -> Receipt:
        if HANDLERS == "apart":
            # This thread lacks the request's context, so its commit carries no record.
            return await asyncio.get_running_loop().run_in_executor(None, pay_apart, order)
        receipt = await session.run_sync(pay, order)
        await asyncio.sleep(order.pause)
        return receipt

    async def charge_and_transfer(order: Order, session: BankSession, key: DerivedKey) -> Receipt:
        await asyncio.to_thread(provider.call, "charge", key, order.reference)
        return await transfer(order, session)

    async def start_settling(order: Order, session: BankSession) -> Accepted:
        return await settle.start(session, order)


_EXACTLY_ONCE = policy(commit_on_success=True)
_RERUN_SAFE = policy(outside_effects=True, rerun_safe=True, key="required")

app.post("/v1/transfers", status_code=201, dependencies=[_EXACTLY_ONCE])(transfer)
app.post("/v1/payments", status_code=201)(transfer)
app.post("/v1/deposits", status_code=201, dependencies=[policy(outside_effects=False)])(deposit)
app.post("/v1/charges", status_code=201, dependencies=[_RERUN_SAFE])(charge_and_transfer)
app.post("/v1/payouts", status_code=201, dependencies=[policy(outside_effects=True)])(transfer)
app.post("/v1/settlements", status_code=202)(start_settling)
if not IS_UPGRADING:
    (shop.add_sync_checkout if HANDLERS == "sync" else shop.add_async_checkout)(app, surefoot)
# As the manual advises.
gc.set_threshold(20_000)
logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
