"""A small service whose books have a column of every awkward kind."""

import enum
import os
import uuid
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated

import sqlalchemy as sa
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from surefoot import (
    ApiError,
    Batch,
    Caller,
    Collection,
    CursorPage,
    Page,
    Surefoot,
    Ulid,
    UlidType,
    new_ulid,
)


class Genre(enum.Enum):
    # Not alphabetical: PostgreSQL sorts these as declared, and SQLite by name.
    POETRY = "poetry"
    CRIME = "crime"
    TRAVEL = "travel"


class Base(DeclarativeBase):
    pass


class Book(Base):
    __tablename__ = "books"
    __table_args__ = (sa.CheckConstraint("pages IS NULL OR pages <> 13"),)

    id: Mapped[str] = mapped_column(UlidType, primary_key=True, default=new_ulid)
    owner: Mapped[str] = mapped_column(default="ana")
    title: Mapped[str] = mapped_column(sa.Text, default="")
    isbn: Mapped[str | None] = mapped_column(unique=True)
    pages: Mapped[int | None]
    price: Mapped[Decimal | None] = mapped_column(sa.Numeric(10, 2))
    weight: Mapped[float | None] = mapped_column(sa.REAL)
    serial: Mapped[uuid.UUID | None]
    genre: Mapped[Genre | None]
    lent: Mapped[bool] = mapped_column(default=False)
    due_on: Mapped[date | None]
    added_at: Mapped[datetime] = mapped_column(
        sa.DateTime(timezone=True), server_default=sa.func.now()
    )
    notes: Mapped[dict | None] = mapped_column(sa.JSON)
    reviews: Mapped[list["Review"]] = relationship(order_by="Review.id")


class Review(Base):
    __tablename__ = "reviews"

    id: Mapped[int] = mapped_column(primary_key=True)
    book_id: Mapped[str] = mapped_column(sa.ForeignKey("books.id"))
    stars: Mapped[int] = mapped_column(default=3)
    book: Mapped[Book] = relationship(viewonly=True)


class Copy(Base):
    __tablename__ = "copies"

    shelf: Mapped[int] = mapped_column(primary_key=True)
    slot: Mapped[int] = mapped_column(primary_key=True)
    wear: Mapped[int | None]


class NewBook(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    title: str = Field(min_length=1)
    isbn: str | None = None
    pages: int | None = None


class BookOut(NewBook):
    id: Ulid
    title: str
    genre: Genre | None
    lent: bool
    added_at: datetime


SORTS = {
    to_camel(column.key): column
    for column in (
        *(Book.id, Book.title, Book.pages, Book.price, Book.weight, Book.serial, Book.genre),
        *(Book.lent, Book.due_on, Book.added_at, sa.func.lower(Book.title).label("folded")),
    )
}
BOOKS = Collection(
    BookOut,
    sort=SORTS.values(),
    filter=["id", "title", "pages", "genre", "lent", "added_at", Book.price],
    default_sort="addedAt,desc",
)


async def authenticate(token=Depends(HTTPBearer())):
    name, _, tenant = token.credentials.partition("@")
    return Caller(name, tenant or None)


Reader = Annotated[Caller, Depends(authenticate)]


def make_book(new):
    if new.title == "banned":
        raise ApiError("FORBIDDEN", "That title is banned.")
    return Book(**new.model_dump())


def create(url):
    surefoot = Surefoot(url, authenticate=authenticate, rate_limit_enabled=False)
    app = FastAPI()
    surefoot.install(app)
    Async = Annotated[object, Depends(surefoot.session)]
    Sync = Annotated[object, Depends(surefoot.sync_session)]
    ByPage = Annotated[object, Depends(BOOKS.by_page)]
    ByCursor = Annotated[object, Depends(BOOKS.by_cursor)]

    @app.get("/v1/books")
    async def by_page(_: Reader, session: Async, paging: ByPage) -> Page[BookOut]:
        return await paging.fetch(session, sa.select(Book))

    @app.get("/v1/books:listByCursor")
    @app.get("/v1/shelves/{shelf}/books:listByCursor")
    async def by_cursor(
        _: Reader, session: Async, paging: ByCursor, search: str = ""
    ) -> CursorPage[BookOut]:
        query = sa.select(Book)
        if search:
            query = query.where(Book.title.contains(search))
        return await paging.fetch(session, query)

    @app.get("/v1/syncBooks")
    def sync_by_page(_: Reader, session: Sync, paging: ByPage) -> Page[BookOut]:
        return paging.fetch(session, sa.select(Book))

    @app.get("/v1/syncBooks:listByCursor")
    def sync_by_cursor(_: Reader, session: Sync, paging: ByCursor) -> CursorPage[BookOut]:
        return paging.fetch(session, sa.select(Book))

    @app.get("/v1/books/{id}")
    async def get_book(id: Ulid, _: Reader, session: Async) -> BookOut:
        return await session.get(Book, id)

    @app.post("/v1/books:batchCreate", status_code=201)
    async def create_books(batch: Batch[NewBook], _: Reader, session: Async) -> list[BookOut]:
        books = await batch.insert(session, make_book)
        await session.commit()
        return books

    @app.post("/v1/syncBooks:batchCreate", status_code=201)
    def sync_create_books(batch: Batch[NewBook], _: Reader, session: Sync) -> list[BookOut]:
        books = batch.insert(session, make_book)
        session.commit()
        return books

    return app, surefoot


def serve():
    return create(os.environ["APP_DATABASE_URL"])[0]
