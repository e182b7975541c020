"""Listing the caller's worklogs, by page number or by cursor."""

from typing import Annotated

from fastapi import APIRouter, Depends
from sqlalchemy import Select, select

from surefoot import Caller, Collection, CursorPage, CursorRequest, Page, PageRequest

from .auth import CurrentCaller
from .models import Worklog, owner_of
from .schemas import WorklogOut
from .service import Session

router = APIRouter(tags=["worklogs"])

worklogs = Collection(
    WorklogOut,
    sort=["created_at", "title", "minutes"],
    filter=["status", "title"],
    default_sort="createdAt,desc",
)


def owned_by(caller: Caller) -> Select[Worklog]:
    return select(Worklog).where(Worklog.owner == owner_of(caller))


@router.get("/v1/worklogs")
async def list_worklogs(
    caller: CurrentCaller,
    session: Session,
    paging: Annotated[PageRequest[WorklogOut], Depends(worklogs.by_page)],
) -> Page[WorklogOut]:
    return await paging.fetch(session, owned_by(caller))


@router.get("/v1/worklogs:listByCursor")
async def list_worklogs_by_cursor(
    caller: CurrentCaller,
    session: Session,
    paging: Annotated[CursorRequest[WorklogOut], Depends(worklogs.by_cursor)],
) -> CursorPage[WorklogOut]:
    return await paging.fetch(session, owned_by(caller))
