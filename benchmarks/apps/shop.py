"""The service that every contender serves: one table, one authentication, one set of handlers."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jwt
from fastapi import Depends, FastAPI, HTTPException, Request, UploadFile, params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Select, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

POOL_SIZE = 15
UNREACHABLE_LIMIT = "1000000000/minute"
# For the policies that a GET is measured under. The load reaches none of them.
COST, QUOTA, CONCURRENCY = 4, 100_000_000, 8


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[int] = mapped_column(index=True)
    title: Mapped[str]
    quantity: Mapped[int]


class Receipt(Base):
    __tablename__ = "receipts"

    order_id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    charge: Mapped[int]


class Account(Base):
    __tablename__ = "accounts"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]


class NewOrder(BaseModel):
    title: str = Field(min_length=1, max_length=200)
    quantity: int = Field(ge=0)


class OrderOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: int
    title: str
    quantity: int


class Document(BaseModel):
    text: str = ""
    lines: list[NewOrder] = []


@dataclass(frozen=True)
class User:
    id: int


# A table look-up, so that the cost of authentication hides no contender's own.
USERS = {f"token-{number}": User(number) for number in range(100)}


_SIGNING_KEY = "for benchmarks only, and long enough for HS256"
# wrk sends the short tokens. Each stands for its user's JWT, which is then verified in full.
_JWTS = {token: jwt.encode({"sub": str(user.id)}, _SIGNING_KEY) for token, user in USERS.items()}


def verified_id(token: str) -> int:
    return int(jwt.decode(_JWTS[token], _SIGNING_KEY, ["HS256"])["sub"])


async def current_user(
    credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
) -> User:
    if user := USERS.get(credentials.credentials):
        return user
    raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})


CurrentUser = Annotated[User, Depends(current_user)]


def orders_of(user: User) -> Select[Order]:
    return select(Order).where(Order.owner == user.id)


def create_shop(
    session: Callable[..., Any],
    sync_session: Callable[..., Any],
    *,
    outside_effects: Sequence[params.Depends] = (),
    strict_limit: Sequence[params.Depends] = (),
    profile_policy: Sequence[params.Depends] = (),
) -> FastAPI:
    """Every route but the list of orders, which each contender pages in its own way."""
    app = FastAPI()
    Database = Annotated[AsyncSession, Depends(session)]
    SyncDatabase = Annotated[Session, Depends(sync_session)]

    # Only Surefoot can commit for a handler.
    leaves_commit = os.environ.get("BENCH_COMMIT") == "surefoot"

    async def save(session: AsyncSession, user: User, title: str, quantity: int) -> OrderOut:
        session.add(order := Order(owner=user.id, title=title, quantity=quantity))
        await (session.flush() if leaves_commit else session.commit())
        return OrderOut.model_validate(order)

    async def get_profile(user: CurrentUser) -> User:
        return user

    async def get_profile_slowly(user: CurrentUser) -> User:
        await asyncio.sleep(0.5)
        return user

    async def create_order_slowly(
        ms: int, new: NewOrder, user: CurrentUser, session: Database
    ) -> OrderOut:
        # It holds its connection meanwhile, as a slow query does.
        await session.connection()
        await asyncio.sleep(ms / 1000)
        return await save(session, user, new.title, new.quantity)

    async def create_order(new: NewOrder, user: CurrentUser, session: Database) -> OrderOut:
        return await save(session, user, new.title, new.quantity)

    def create_order_sync(new: NewOrder, user: CurrentUser, session: SyncDatabase) -> OrderOut:
        session.add(order := Order(owner=user.id, title=new.title, quantity=new.quantity))
        session.flush() if leaves_commit else session.commit()
        return OrderOut.model_validate(order)

    async def create_document(new: Document, user: CurrentUser, session: Database) -> OrderOut:
        return await save(session, user, "document", len(new.lines))

    async def create_upload(file: UploadFile, user: CurrentUser, session: Database) -> OrderOut:
        return await save(session, user, "upload", file.size or 0)

    async def create_stream(request: Request, user: CurrentUser, session: Database) -> OrderOut:
        size = sum([len(chunk) async for chunk in request.stream()])
        return await save(session, user, "stream", size)

    def account_of(
        credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
        session: SyncDatabase,
    ) -> Account:
        account = session.get(Account, verified_id(credentials.credentials))
        if account is None:
            raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})
        return account

    def create_order_as_usual(
        new: NewOrder, account: Annotated[Account, Depends(account_of)], session: SyncDatabase
    ) -> OrderOut:
        return create_order_sync(new, User(account.id), session)

    app.state.account_of = account_of

    # First, so that a measured request is matched against all of them.
    for number in range(int(os.environ.get("BENCH_EXTRA_ROUTES", "0"))):
        app.get(f"/v1/things{number}/{{id}}")(get_profile)

    app.get("/v1/profile", dependencies=profile_policy)(get_profile)
    app.get("/v1/limitedProfile", dependencies=strict_limit)(get_profile)
    app.post("/v1/orders", status_code=201)(create_order)
    app.post("/v1/syncOrders", status_code=201)(create_order_sync)
    app.post("/v1/payments", status_code=201, dependencies=outside_effects)(create_order)
    app.post("/v1/documents", status_code=201)(create_document)
    app.post("/v1/uploads", status_code=201)(create_upload)
    app.post("/v1/streams", status_code=201)(create_stream)
    app.post("/v1/usualOrders", status_code=201)(create_order_as_usual)
    app.post("/v1/slowOrders", status_code=201)(create_order_slowly)
    app.get("/v1/slowProfile", dependencies=profile_policy)(get_profile_slowly)
    return app
