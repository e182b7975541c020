"""Creating, reading, updating and deleting one worklog."""

from fastapi import APIRouter, Request, Response
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import ApiError, Caller, IfMatch, Ulid, apply_patch, patch_model

from .auth import CurrentCaller
from .models import Worklog, owner_of
from .schemas import NewWorklog, WorklogOut
from .service import Session

router = APIRouter(tags=["worklogs"])

WorklogPatch = patch_model(NewWorklog)


async def find(session: AsyncSession, caller: Caller, id: str) -> Worklog:
    worklog = await session.get(Worklog, id)
    if worklog is None or worklog.owner != owner_of(caller):
        raise ApiError("RESOURCE_NOT_FOUND", "There is no such worklog.")
    return worklog


@router.post("/v1/worklogs", status_code=201)
async def create_worklog(
    new: NewWorklog, caller: CurrentCaller, session: Session, request: Request, response: Response
) -> WorklogOut:
    session.add(worklog := Worklog(owner=owner_of(caller), **new.model_dump()))
    await session.flush()
    response.headers["Location"] = f"{request.scope.get('root_path', '')}/v1/worklogs/{worklog.id}"
    return WorklogOut.model_validate(worklog)


@router.get("/v1/worklogs/{id}")
async def get_worklog(id: Ulid, caller: CurrentCaller, session: Session) -> WorklogOut:
    return WorklogOut.model_validate(await find(session, caller, id))


@router.put("/v1/worklogs/{id}")
async def replace_worklog(
    id: Ulid, new: NewWorklog, if_match: IfMatch, caller: CurrentCaller, session: Session
) -> WorklogOut:
    worklog = await find(session, caller, id)
    if_match.check(worklog)
    for name, value in new:
        setattr(worklog, name, value)
    await session.flush()
    return WorklogOut.model_validate(worklog)


@router.patch("/v1/worklogs/{id}")
async def update_worklog(
    id: Ulid,
    patch: WorklogPatch,  # type: ignore[valid-type]
    if_match: IfMatch,
    caller: CurrentCaller,
    session: Session,
) -> WorklogOut:
    worklog = await find(session, caller, id)
    if_match.check(worklog)
    apply_patch(worklog, patch)
    await session.flush()
    return WorklogOut.model_validate(worklog)


@router.delete("/v1/worklogs/{id}", status_code=204)
async def delete_worklog(
    id: Ulid, if_match: IfMatch, caller: CurrentCaller, session: Session
) -> None:
    worklog = await find(session, caller, id)
    if_match.check(worklog)
    await session.delete(worklog)
    await session.flush()
