"""Many worklogs in one request."""

import re
from typing import Annotated

from fastapi import APIRouter, Header, Response
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, Batch, OperationContext

from .auth import CurrentCaller
from .models import Worklog, owner_of
from .schemas import NewWorklog, WorklogOut
from .service import Session, surefoot

router = APIRouter(tags=["worklogs"])

Prefer = Annotated[list[str] | None, Header(description="`respond-async` makes it an operation.")]


@surefoot.operation("worklogs.batchCreate", batch=True)
async def create_each(
    new: NewWorklog, session: AsyncSession, context: OperationContext
) -> WorklogOut:
    session.add(worklog := Worklog(owner=owner_of(context.caller), **new.model_dump()))
    await session.flush()
    return WorklogOut.model_validate(worklog)


def prefers_async(prefer: list[str]) -> bool:
    unquoted = re.sub(r'"(?:[^"\\]|\\.)*"', "", ",".join(prefer)).lower()
    return any(re.match(r"\s*respond-async\s*(;|=|$)", each) for each in unquoted.split(","))


@router.post(
    "/v1/worklogs:batchCreate",
    status_code=201,
    responses={202: {"headers": {"Preference-Applied": {"schema": {"type": "string"}}}}},
)
async def batch_create_worklogs(
    batch: Batch[NewWorklog],
    caller: CurrentCaller,
    session: Session,
    response: Response,
    prefer: Prefer = None,
) -> list[WorklogOut] | Accepted:
    """All or nothing. With `Prefer: respond-async`, each item stands alone."""
    if prefer and prefers_async(prefer):
        response.headers["Preference-Applied"] = "respond-async"
        return await create_each.start(session, batch.requests)
    owner = owner_of(caller)
    worklogs = await batch.insert(session, lambda new: Worklog(owner=owner, **new.model_dump()))
    await session.flush()
    return [WorklogOut.model_validate(worklog) for worklog in worklogs]
