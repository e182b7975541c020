"""FastAPI with no protection at all: the limit for the others."""

from typing import Annotated

from fastapi import Depends, FastAPI, Query
from pydantic import BaseModel
from sqlalchemy import func
from sqlalchemy.ext.asyncio import AsyncSession

from benchmarks.apps import database
from benchmarks.apps.shop import CurrentUser, Order, OrderOut, create_shop, orders_of


class OrderPage(BaseModel):
    items: list[OrderOut]
    total: int


def create_app() -> FastAPI:
    app = create_shop(database.session, database.sync_session)

    @app.get("/v1/orders")
    async def list_orders(
        user: CurrentUser,
        session: Annotated[AsyncSession, Depends(database.session)],
        page: Annotated[int, Query(ge=0)] = 0,
        size: Annotated[int, Query(ge=1, le=100)] = 20,
    ) -> OrderPage:
        query = orders_of(user)
        total = await session.scalar(query.with_only_columns(func.count()))
        orders = await session.scalars(query.order_by(Order.id).offset(page * size).limit(size))
        return OrderPage.model_validate({"items": orders.all(), "total": total})

    return app
