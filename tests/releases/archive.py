"""The app that wrote the stored databases, and that reads them again.

Its routes, models, operations and secret are part of what is stored. Add to them, but change
none, or a failure here would no longer mean that a release has broken its users' data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Form, Header, Request, Response
from fastapi.testclient import TestClient
from pydantic import BaseModel, ConfigDict
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from surefoot import (
    Accepted,
    ApiError,
    Caller,
    Collection,
    CursorPage,
    CursorRequest,
    DerivedKey,
    OperationContext,
    Surefoot,
    policy,
)
from tests.support.parts import service_of


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str]


class NewNote(BaseModel):
    title: str


class NoteOut(NewNote):
    model_config = ConfigDict(from_attributes=True)
    id: int


async def current_user(request: Request) -> Caller:
    return Caller(request.headers.get("x-user", "ana"), tenant="north")


async def add(session: AsyncSession, title: str) -> NoteOut:
    session.add(note := Note(title=title))
    await session.commit()
    return NoteOut.model_validate(note)


@contextmanager
def serving(url: str, objects: Path, *, skew: float = 0, **settings) -> Iterator[TestClient]:
    """`skew` is added to the clock, in seconds."""
    surefoot = Surefoot(
        url,
        authenticate=current_user,
        secret="public, for these test databases only",
        object_store=objects.as_uri(),
        **settings,
    )
    app = FastAPI(dependencies=[Depends(current_user)])
    _add_notes(app, surefoot)
    _add_operations(app, surefoot)
    surefoot.install(app)
    # The test kit moves a clock only forwards.
    service_of(app).clock.skew_ms = round(skew * 1000)
    try:
        Base.metadata.create_all(surefoot.engine)
        with TestClient(app, raise_server_exceptions=False) as client:
            yield client
    finally:
        surefoot.close()


def _add_notes(app: FastAPI, surefoot: Surefoot) -> None:
    Session = Annotated[AsyncSession, Depends(surefoot.session)]
    notes = Collection(NoteOut, sort=["title"], default_sort="title,asc")

    @app.post("/v1/notes", status_code=201)
    async def create(
        new: NewNote,
        session: Session,
        response: Response,
        x_shelf: Annotated[str, Header()] = "",
        repeat: int = 1,
    ) -> dict[str, str]:
        note = await add(session, new.title)
        response.headers["Location"] = f"/v1/notes/{note.id}"
        return {"title": note.title * repeat, "shelf": x_shelf}

    @app.post("/v1/forms", status_code=201)
    async def create_from_form(title: Annotated[str, Form()], session: Session) -> NoteOut:
        return await add(session, title)

    @app.post("/v1/regrets")
    async def fail_after_commit(new: NewNote, session: Session) -> None:
        await add(session, new.title)
        raise ApiError("CONFLICT", "It was kept all the same.")

    @app.post("/v1/mails", dependencies=[policy(outside_effects=True)])
    async def fail_under_lease() -> None:
        raise RuntimeError("Nobody knows whether it was sent.")

    @app.post("/v1/charges", dependencies=[policy(key="required")])
    async def refuse_with_derived_key(key: DerivedKey) -> None:
        raise ApiError("FORBIDDEN", details={"derivedKey": key})

    @app.get("/v1/notes:listByCursor")
    async def walk(
        session: Session, paging: Annotated[CursorRequest[NoteOut], Depends(notes.by_cursor)]
    ) -> CursorPage[NoteOut]:
        return await paging.fetch(session, select(Note))


def _add_operations(app: FastAPI, surefoot: Surefoot) -> None:
    Session = Annotated[AsyncSession, Depends(surefoot.session)]

    @surefoot.operation("notes.copy")
    async def copy(new: NewNote, session: AsyncSession, context: OperationContext) -> dict:
        await add(session, new.title)
        (file := context.file("copy.txt", "text/plain")).write(new.title.encode())
        return {"by": context.caller.id, "url": file.url}

    @surefoot.operation("notes.import", batch=True)
    async def import_one(new: NewNote, session: AsyncSession) -> NoteOut:
        if not new.title:
            raise ApiError("VALIDATION_FAILED", "It has no title.")
        return await add(session, new.title)

    @app.post("/v1/copies", status_code=202)
    async def start_copy(new: NewNote, session: Session) -> Accepted:
        return await copy.start(session, new)

    @app.post("/v1/imports", status_code=202)
    async def start_import(new: list[NewNote], session: Session) -> Accepted:
        return await import_one.start(session, new)
