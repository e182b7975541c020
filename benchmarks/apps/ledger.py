"""A service with one long collection: cursor pages and batches."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Depends, FastAPI
from pydantic import BaseModel
from sqlalchemy import DateTime, Index, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from benchmarks.apps.protected import create_surefoot
from benchmarks.apps.shop import CurrentUser, current_user
from surefoot import Batch, Collection, CursorPage, CursorRequest, UlidType, new_ulid

# Never null; null in one row of ten; and nullable but never null, where the last page of a walk
# takes a second statement to learn that no nulls follow.
SORTS = ("booked", "amount", "rank")


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"
    __table_args__ = tuple(Index(f"entries_by_{name}", "owner", name, "id") for name in SORTS)

    id: Mapped[str] = mapped_column(UlidType, primary_key=True, default=new_ulid)
    owner: Mapped[int]
    title: Mapped[str]
    amount: Mapped[int | None]
    rank: Mapped[int | None]
    booked: Mapped[datetime] = mapped_column(
        DateTime(timezone=True), default=lambda: datetime.now(UTC)
    )


class NewEntry(BaseModel):
    title: str
    amount: int | None
    rank: int | None


class EntryOut(NewEntry):
    id: str
    booked: datetime


def create_app() -> FastAPI:
    surefoot, app = create_surefoot(), FastAPI()
    surefoot.install(app, authenticate=current_user)
    entries = Collection(EntryOut, sort=SORTS)
    Database = Annotated[AsyncSession, Depends(surefoot.session)]

    @app.get("/v1/entries:listByCursor")
    async def list_entries(
        user: CurrentUser,
        session: Database,
        paging: Annotated[CursorRequest[EntryOut], Depends(entries.by_cursor)],
    ) -> CursorPage[EntryOut]:
        return await paging.fetch(session, select(Entry).where(Entry.owner == user.id))

    @app.post("/v1/entries:batchCreate", status_code=201, response_model=list[EntryOut])
    async def create_entries(batch: Batch[NewEntry], user: CurrentUser, session: Database):
        rows = await batch.insert(session, lambda new: Entry(owner=user.id, **new.model_dump()))
        await session.commit()
        return rows

    return app
