"""The routes of `plain_features`, written with Surefoot as its manual shows."""

import asyncio
import queue
import time
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI
from sqlalchemy import Select, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from benchmarks.apps.ledger import Entry, EntryOut, NewEntry
from benchmarks.apps.plain_features import ESTIMATE, PAUSE, Note
from benchmarks.apps.protected import create_surefoot
from benchmarks.apps.shop import QUOTA, CurrentUser, Document, User, current_user
from surefoot import (
    Batch,
    Collection,
    CursorPage,
    CursorRequest,
    IfMatch,
    OperationContext,
    Page,
    PageRequest,
    RequestCost,
    Surefoot,
    apply_patch,
    patch_model,
    policy,
)

entries = Collection(EntryOut, sort=["rank"], default_sort="rank")
ByPage = Annotated[PageRequest[EntryOut], Depends(entries.by_page)]
ByCursor = Annotated[CursorRequest[EntryOut], Depends(entries.by_cursor)]
DocumentPatch = patch_model(Document)
METERED = [policy(limits=f"{QUOTA}/month", cost=ESTIMATE)]


def _entries_of(user: User) -> Select[Entry]:
    return select(Entry).where(Entry.owner == user.id)


def _async_routes(surefoot: Surefoot) -> APIRouter:
    router, woken = APIRouter(prefix="/async"), asyncio.Queue()
    Database = Annotated[AsyncSession, Depends(surefoot.session)]

    @router.get("/entries")
    async def list_entries(user: CurrentUser, session: Database, paging: ByPage) -> Page[EntryOut]:
        return await paging.fetch(session, _entries_of(user))

    @router.get("/entries:listByCursor")
    async def walk(user: CurrentUser, session: Database, paging: ByCursor) -> CursorPage[EntryOut]:
        return await paging.fetch(session, _entries_of(user))

    @router.post("/entries:batchCreate")
    async def create(
        batch: Batch[NewEntry], user: CurrentUser, session: Database
    ) -> list[EntryOut]:
        return await batch.insert(session, lambda new: Entry(owner=user.id, **new.model_dump()))

    @router.get("/notes/{id}")
    async def get_note(id: int, user: CurrentUser, session: Database) -> Document:
        return await session.get_one(Note, id)

    @router.patch("/notes/{id}")
    async def update_note(
        id: int, patch: DocumentPatch, if_match: IfMatch, user: CurrentUser, session: Database
    ) -> Document:
        if_match.check(note := await session.get_one(Note, id))
        apply_patch(note, patch)
        await session.flush()
        return note

    @router.get("/answer", dependencies=METERED)
    async def answer(tokens: int, user: CurrentUser, cost: RequestCost) -> int:
        cost.settle(tokens)
        return tokens

    @surefoot.operation("wait")
    async def wait(context: OperationContext) -> None:
        await context.wait_for("sent", Document, timeout="1m")
        woken.put_nowait(time.perf_counter())

    @router.post("/events")
    async def time_event(payload: Document, user: CurrentUser) -> float:
        async with surefoot.open_session() as session:
            id = (await wait.start(session)).operation_id
            await asyncio.sleep(PAUSE)
            began = time.perf_counter()
            await surefoot.operations.send(session, id, "sent", payload)
        return await woken.get() - began

    return router


def _def_routes(surefoot: Surefoot) -> APIRouter:
    router, woken = APIRouter(prefix="/def"), queue.Queue()
    Database = Annotated[Session, Depends(surefoot.sync_session)]

    @router.get("/entries")
    def list_entries(user: CurrentUser, session: Database, paging: ByPage) -> Page[EntryOut]:
        return paging.fetch(session, _entries_of(user))

    @router.get("/entries:listByCursor")
    def walk(user: CurrentUser, session: Database, paging: ByCursor) -> CursorPage[EntryOut]:
        return paging.fetch(session, _entries_of(user))

    @router.post("/entries:batchCreate")
    def create(batch: Batch[NewEntry], user: CurrentUser, session: Database) -> list[EntryOut]:
        return batch.insert(session, lambda new: Entry(owner=user.id, **new.model_dump()))

    @router.get("/notes/{id}")
    def get_note(id: int, user: CurrentUser, session: Database) -> Document:
        return session.get_one(Note, id)

    @router.patch("/notes/{id}")
    def update_note(
        id: int, patch: DocumentPatch, if_match: IfMatch, user: CurrentUser, session: Database
    ) -> Document:
        if_match.check(note := session.get_one(Note, id))
        apply_patch(note, patch)
        session.flush()
        return note

    @router.get("/answer", dependencies=METERED)
    def answer(tokens: int, user: CurrentUser, cost: RequestCost) -> int:
        cost.settle(tokens)
        return tokens

    @surefoot.operation("wait-sync")
    def wait(context: OperationContext) -> None:
        context.wait_for_sync("sent", Document, timeout="1m")
        woken.put(time.perf_counter())

    @router.post("/events")
    def time_event(payload: Document, user: CurrentUser) -> float:
        with surefoot.open_sync_session() as session:
            id = wait.start_sync(session).operation_id
            time.sleep(PAUSE)
            began = time.perf_counter()
            surefoot.operations.send_sync(session, id, "sent", payload)
        return woken.get(timeout=60) - began

    return router


def create_app() -> FastAPI:
    surefoot, app = create_surefoot(), FastAPI()
    app.include_router(_async_routes(surefoot))
    app.include_router(_def_routes(surefoot))
    surefoot.install(app, authenticate=current_user)
    return app
