"""A service in which nothing but a key prevents a second row."""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, UploadFile
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, ApiError, Caller, Surefoot, policy


async def current_user(token=Depends(HTTPBearer())) -> Caller:
    return Caller(token.credentials)


surefoot = Surefoot(authenticate=current_user)
app = FastAPI()
private = APIRouter(dependencies=[Depends(current_user)])
Db = Annotated[AsyncSession, Depends(surefoot.session)]
INSERT = text("INSERT INTO orders VALUES (:item)")


class Order(BaseModel):
    item: str


async def insert(session, item):
    await session.execute(INSERT, {"item": item})


@private.post("/v1/orders", status_code=201, operation_id="create_order")
async def create_order(order: Order, request: Request, session: Db) -> Order:
    await insert(session, order.item)
    # Names a file, so that the process dies only once.
    if (fuse := request.headers.get("X-Die-Once")) and not Path(fuse).exists():
        Path(fuse).touch()
        signal.raise_signal(signal.SIGKILL)
    await asyncio.sleep(float(request.headers.get("X-Seconds", 0)))
    await session.commit()
    return order


@private.post("/v1/uploads", status_code=201)
async def upload(file: UploadFile, session: Db) -> None:
    await insert(session, (await file.read()).decode())
    await session.commit()


@private.post("/v1/charges", dependencies=[policy(outside_effects=True)])
def charge(order: Order) -> None:
    with create_engine(surefoot.engine.url, poolclass=NullPool).begin() as connection:
        connection.execute(INSERT, {"item": order.item})
    raise ApiError("DEPENDENCY_UNAVAILABLE")


@surefoot.operation("orders.import")
async def import_order(order: Order, session: AsyncSession) -> Order:
    if order.item == "sold out":
        raise ApiError("CONFLICT")
    await insert(session, order.item)
    return order


@private.post("/v1/orders:import")
async def start_import(order: Order, session: Db) -> Accepted:
    return await import_order.start(session, order)


@private.get("/v1/manual", operation_id="get_manual")
async def get_manual() -> StreamingResponse:
    return StreamingResponse([b"a,b"], media_type="text/csv")


@app.post("/v1/samples", status_code=201)
async def order_sample(order: Order, session: Db) -> Order:
    await insert(session, order.item)
    await session.commit()
    return order


app.include_router(private)
surefoot.install(app)
