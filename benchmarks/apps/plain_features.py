"""The work of each feature, written by hand with FastAPI and SQLAlchemy and no protection.

Each route is served twice: by an async handler under `/async`, and a `def` handler under `/def`.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Response
from pydantic import BaseModel
from sqlalchemy import JSON, func, select, tuple_, update
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, Session, mapped_column

from benchmarks.apps import database
from benchmarks.apps.ledger import Base, Entry, EntryOut, NewEntry
from benchmarks.apps.shop import CurrentUser, Document, NewOrder

ESTIMATE = 2000
# An event is sent this many seconds after its waiter starts, so that the waiter is asleep.
PAUSE = 0.05

Database = Annotated[Session, Depends(database.sync_session)]


class Note(Base):
    __tablename__ = "notes"

    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(default="")
    lines: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Usage(Base):
    __tablename__ = "usage"

    owner: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    used: Mapped[int] = mapped_column(default=0)


class DocumentPatch(BaseModel):
    text: str | None = None
    lines: list[NewOrder] | None = None


class NewEntries(BaseModel):
    requests: list[NewEntry]


class Entries(BaseModel):
    data: list[EntryOut]
    total: int | None = None
    next: str | None = None


def list_entries(user: CurrentUser, session: Database, size: int, page: int = 0) -> Entries:
    query = select(Entry).where(Entry.owner == user.id)
    total = session.scalar(query.with_only_columns(func.count()))
    rows = session.scalars(query.order_by(Entry.rank, Entry.id).offset(page * size).limit(size))
    return Entries.model_validate({"data": rows.all(), "total": total}, from_attributes=True)


def walk_entries(user: CurrentUser, session: Database, size: int, cursor: str = "") -> Entries:
    query = select(Entry).where(Entry.owner == user.id).order_by(Entry.rank, Entry.id)
    if cursor:
        rank, id = cursor.split(".")
        query = query.where(tuple_(Entry.rank, Entry.id) > (int(rank), id))
    rows = session.scalars(query.limit(size + 1)).all()
    following = f"{rows[size - 1].rank}.{rows[size - 1].id}" if len(rows) > size else None
    return Entries.model_validate({"data": rows[:size], "next": following}, from_attributes=True)


def create_entries(batch: NewEntries, user: CurrentUser, session: Database) -> list[EntryOut]:
    rows = [Entry(owner=user.id, **new.model_dump()) for new in batch.requests]
    session.add_all(rows)
    session.commit()
    return rows


def get_note(id: int, user: CurrentUser, session: Database, response: Response) -> Document:
    note = session.get_one(Note, id)
    response.headers["ETag"] = f'"{note.version}"'
    return note


def update_note(
    id: int,
    patch: DocumentPatch,
    if_match: Annotated[str, Header()],
    user: CurrentUser,
    session: Database,
    response: Response,
) -> Document:
    note = session.get_one(Note, id)
    if if_match != f'"{note.version}"':
        raise HTTPException(412)
    for name, value in patch.model_dump(exclude_unset=True).items():
        setattr(note, name, value)
    session.commit()
    response.headers["ETag"] = f'"{note.version}"'
    return note


def answer(tokens: int, user: CurrentUser, session: Database) -> int:
    """Spend an estimate from the caller's row, and then correct it."""
    for amount in (ESTIMATE, tokens - ESTIMATE):
        spend = update(Usage).where(Usage.owner == user.id).values(used=Usage.used + amount)
        session.execute(spend)
        session.commit()
    return tokens


async def time_event(payload: Document, user: CurrentUser) -> float:
    """Store the payload, and wake a task that reads it back. Return the seconds that this took."""
    sent: asyncio.Future[int] = asyncio.Future()

    async def wait() -> float:
        id = await sent
        async with database.sessions()() as session:
            Document.model_validate(await session.get_one(Note, id), from_attributes=True)
            return time.perf_counter()

    waiter = asyncio.create_task(wait())
    await asyncio.sleep(PAUSE)
    began = time.perf_counter()
    async with database.sessions()() as session:
        session.add(note := Note(**payload.model_dump()))
        await session.commit()
    sent.set_result(note.id)
    return await waiter - began


def time_event_sync(payload: Document, user: CurrentUser) -> float:
    sent, ended = threading.Event(), []

    def wait() -> None:
        sent.wait()
        with database.sync_sessions()() as session:
            Document.model_validate(session.get_one(Note, note.id), from_attributes=True)
            ended.append(time.perf_counter())

    (waiter := threading.Thread(target=wait, daemon=True)).start()
    time.sleep(PAUSE)
    began = time.perf_counter()
    with database.sync_sessions()() as session:
        session.add(note := Note(**payload.model_dump()))
        session.commit()
    sent.set()
    waiter.join()
    return ended[0] - began


def _as_async(handler: Callable[..., Any]) -> Callable[..., Any]:
    """The handler on an `AsyncSession`, whose own methods all go through `run_sync` too."""

    async def run(session: AsyncSession, **arguments: Any) -> Any:
        return await session.run_sync(lambda blocking: handler(session=blocking, **arguments))

    declared, session = signature(handler), Annotated[AsyncSession, Depends(database.session)]
    run.__signature__ = declared.replace(
        parameters=[
            each.replace(annotation=session) if name == "session" else each
            for name, each in declared.parameters.items()
        ]
    )
    return run


def create_app() -> FastAPI:
    app = FastAPI()
    for route, path, handler in [
        (app.get, "entries", list_entries),
        (app.get, "entries:listByCursor", walk_entries),
        (app.post, "entries:batchCreate", create_entries),
        (app.get, "notes/{id}", get_note),
        (app.patch, "notes/{id}", update_note),
        (app.get, "answer", answer),
    ]:
        route(f"/async/{path}")(_as_async(handler))
        route(f"/def/{path}")(handler)
    app.post("/async/events")(time_event)
    app.post("/def/events")(time_event_sync)

    # The clients are timed on this route, because its own work hides little of theirs.
    @app.post("/lines")
    async def count_lines(document: Document) -> int:
        return len(document.lines)

    return app
