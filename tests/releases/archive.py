"""The app that wrote the stored databases, and that reads them again.

Its routes, models, operations and secret are part of what is stored. Add to them, but change
none, or a failure here would no longer mean that a release has broken its users' data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Form, Header, Request, Response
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


async def account_user(
    authorization: Annotated[str, Header()] = "", x_account: Annotated[str, Header()] = ""
) -> Caller:
    """A second way in, whose `X-Account` is part of a key's fingerprint."""
    if not authorization:
        raise ApiError("UNAUTHENTICATED")
    return Caller(authorization, tenant="north")


async def add(session: AsyncSession, title: str) -> NoteOut:
    session.add(note := Note(title=title))
    await session.commit()
    return NoteOut.model_validate(note)


@contextmanager
def serving(
    url: str, objects: Path, *, skew: float = 0, rearranged: bool = False, **settings
) -> Iterator[TestClient]:
    """`skew` is added to the clock, in seconds.

    `rearranged` is a later deploy, which swaps the ways to authenticate and renames a parameter.
    """
    surefoot = Surefoot(
        url,
        authenticate=[account_user, current_user] if rearranged else [current_user, account_user],
        secret="public, for these test databases only",
        object_store=objects.as_uri(),
        **settings,
    )
    app, router = FastAPI(), APIRouter(dependencies=[Depends(current_user)])
    _add_notes(router, surefoot)
    _add_operations(router, surefoot)
    _add_for_storage_version_2(router, surefoot)
    app.include_router(router)
    _add_accounts(app, surefoot, "account_id" if rearranged else "id")
    surefoot.install(app)
    # The test kit moves a clock only forwards.
    service_of(app).clock.skew_ms = round(skew * 1000)
    try:
        Base.metadata.create_all(surefoot.engine)
        with TestClient(app, raise_server_exceptions=False) as client:
            yield client
    finally:
        surefoot.close()


def _add_notes(app: APIRouter, surefoot: Surefoot) -> None:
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


def _add_operations(app: APIRouter, surefoot: Surefoot) -> None:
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


def _add_for_storage_version_2(app: APIRouter, surefoot: Surefoot) -> None:
    Session = Annotated[AsyncSession, Depends(surefoot.session)]

    @app.post("/v1/letters", dependencies=[policy(outside_effects=True, rerun_safe=True)])
    async def lose_the_answer(new: NewNote, session: Session) -> None:
        await add(session, new.title)
        raise RuntimeError("The note is committed, and there is no answer.")

    @app.get("/v1/reports", dependencies=[policy(limits="3/month")])
    async def count_against_quota() -> str:
        return "counted"

    async def write(title: str, session: AsyncSession) -> NoteOut:
        return await add(session, title)

    async def tell_key(derived_key: str) -> str:
        return derived_key

    @surefoot.operation("notes.remind")
    async def remind(new: NewNote, context: OperationContext) -> dict:
        note = await context.step(write, new.title)
        await context.sleep("1h")
        await context.step(write, f"{note.title} again")
        return {"note": note.id, "derivedKey": await context.step(tell_key)}

    @app.post("/v1/reminders", status_code=202)
    async def start_reminder(new: NewNote, session: Session) -> Accepted:
        return await remind.start(session, new)


def _add_accounts(app: FastAPI, surefoot: Surefoot, parameter: str) -> None:
    @app.post(
        f"/v1/accounts/{{{parameter}}}/notes", status_code=201, dependencies=[Depends(account_user)]
    )
    async def create(
        new: NewNote, session: Annotated[AsyncSession, Depends(surefoot.session)]
    ) -> NoteOut:
        return await add(session, new.title)
