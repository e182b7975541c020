"""An order in steps, against a provider that keeps its books in files, for any number of processes.

Each named point of the flow notes that it was reached, and then does the next thing in its script.
"""

import asyncio
import os
import signal
import time
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, ApiError, Caller, ErrorCode, OperationContext, Surefoot
from tests.operations.shop import Note, authenticate

DECLINED = ErrorCode("DECLINED", 402, "VALIDATION", "The card was declined.")


class NewOrder(BaseModel):
    item: str = "tea"


class Order(NewOrder):
    id: int
    charge: str | None = None


class Checkout:
    def __init__(self, directory, database=None, **options):
        self.directory = Path(directory)
        options = {"authenticate": authenticate, "rate_limit_enabled": False, **options}
        self.surefoot = surefoot = Surefoot(database, errors=[DECLINED], **options)
        self.app = FastAPI(dependencies=[Depends(authenticate)])
        surefoot.install(self.app)
        self.operations = {
            "async": surefoot.operation("async")(self.place),
            "sync": surefoot.operation("sync")(self.place_sync),
        }
        Session = Annotated[AsyncSession, Depends(surefoot.session)]

        @self.app.post("/v1/starts/{name}", status_code=201)
        async def start(
            name: str, new: NewOrder, session: Session, wait: str = "", after: str = ""
        ) -> Order | Accepted:
            return await self.operations[name].start(session, new, wait=wait, after=after)

    # The operation, in both forms

    async def place(self, new: NewOrder, context: OperationContext) -> Order:
        order = await context.step(self.reserve_async, new, undo=self.release, name="reserve")
        self.at("reserved")
        order = await context.step(self.pay_async, order, undo=self.refund, name="pay")
        self.at("paid")
        order = await context.step(self.confirm_async, order, name="confirm")
        self.at("confirmed")
        return order

    def place_sync(self, new: NewOrder, context: OperationContext) -> Order:
        order = context.step_sync(self.reserve, new, undo=self.release)
        self.at("reserved")
        order = context.step_sync(self.pay, order, undo=self.refund)
        self.at("paid")
        order = context.step_sync(self.confirm, order)
        self.at("confirmed")
        return order

    def reserve(self, new: NewOrder, session) -> Order:
        return Order(id=self.write("reserve", session), item=new.item)

    def pay(self, order: Order, derived_key) -> Order:
        self.at("before paying")
        (self.directory / f"charge-{derived_key}").touch()
        self.at("pay")
        return order.model_copy(update={"charge": derived_key})

    def confirm(self, order: Order, session) -> Order:
        self.write("confirm", session)
        return order

    def refund(self, order: Order, derived_key) -> None:
        assert (self.directory / f"charge-{order.charge}").exists()
        (self.directory / f"refund-{derived_key}").touch()
        self.at("refund")

    def release(self, order: Order, session) -> None:
        self.write("release", session)

    async def reserve_async(self, new: NewOrder, session) -> Order:
        return await session.run_sync(lambda session: self.reserve(new, session))

    async def pay_async(self, order: Order, derived_key) -> Order:
        return await asyncio.to_thread(self.pay, order, derived_key)

    async def confirm_async(self, order: Order, session) -> Order:
        return await session.run_sync(lambda session: self.confirm(order, session))

    def write(self, text, session):
        session.add(note := Note(text=text))
        session.flush()
        self.at(text)
        return note.id

    def at(self, point):
        with open(self.directory / "trail", "a") as trail:
            print(point, file=trail)
        script = self.directory / f"script-{point}"
        action, *rest = (script.read_text().split() if script.exists() else []) or [None]
        if action:
            script.write_text(" ".join(rest))
        if action in ("die", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if action == "die" else signal.SIGSTOP)
        deadline = time.monotonic() + 60
        while action == "hang" and not (self.directory / "go").exists():
            assert time.monotonic() < deadline
            time.sleep(0.005)
        if action in _ERRORS:
            raise _ERRORS[action]()

    # For tests

    def script(self, point, *actions):
        (self.directory / f"script-{point}").write_text(" ".join(actions))

    def go(self):
        (self.directory / "go").touch()

    def times(self, point):
        trail = self.directory / "trail"
        return trail.read_text().splitlines().count(point) if trail.exists() else 0

    def books(self):
        """The rows in the order of their writing, the charges and the refunds."""
        with self.surefoot.open_sync_session() as session:
            rows = list(session.scalars(select(Note.text).order_by(Note.id)))
        counts = (len(list(self.directory.glob(f"{kind}-*"))) for kind in ("charge", "refund"))
        return rows, *counts

    def run(self, function, input=None, name="custom", **options):
        """Register and start an operation, and give its URL."""
        operation = self.surefoot.operation(name, **options)(function)
        with self.surefoot.open_sync_session() as session:
            return operation.start_sync(session, input, caller=Caller("ana")).status_url


_ERRORS = {
    "decline": lambda: ApiError(DECLINED),
    "break": lambda: ConnectionError("the line went dead"),
    "503": lambda: ApiError("DEPENDENCY_UNAVAILABLE"),
    "429": lambda: ApiError("RATE_LIMIT_EXCEEDED", retry_after=3600),
    "401": lambda: ApiError("UNAUTHENTICATED"),
}

PAID = (["reserve", "confirm"], 1, 0)
REFUNDED = (["reserve", "release"], 1, 1)
RELEASED = (["reserve", "release"], 0, 0)


def add_family(surefoot, checkout):
    """Add a parent that waits for an event, and then places that many orders as children."""
    child = surefoot.operation("child", concurrency=1)(checkout.place_sync)

    @surefoot.operation("parent")
    def parent(context: OperationContext) -> int:
        checkout.at("before the event")
        count = context.wait_for_sync("go", int, timeout="1h")
        checkout.at("after the event")
        orders = context.map_sync(child, [NewOrder()] * count)
        checkout.at("after the children")
        return len(orders)

    return parent


def make_app():
    return Checkout(os.environ["SHOP_DIRECTORY"]).app
