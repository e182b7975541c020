"""Creating many worklogs in one request."""

from fastapi import APIRouter
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, Batch, OperationContext

from .auth import CurrentCaller
from .models import Worklog, owner_of
from .schemas import NewWorklog, WorklogOut
from .service import Session, surefoot

router = APIRouter(tags=["worklogs"])


@surefoot.operation("worklogs.batchCreate", batch=True)
async def create_each(
    new: NewWorklog, session: AsyncSession, context: OperationContext
) -> WorklogOut:
    session.add(worklog := Worklog(owner=owner_of(context.caller), **new.model_dump()))
    await session.flush()
    return WorklogOut.model_validate(worklog)


@router.post("/v1/worklogs:batchCreate", status_code=201)
async def batch_create_worklogs(
    batch: Batch[NewWorklog], caller: CurrentCaller, session: Session
) -> list[WorklogOut] | Accepted:
    """Create all the worklogs or none. With `Prefer: respond-async`, each may fail separately."""
    if batch.is_async:
        return await create_each.start(session, batch.requests)
    owner = owner_of(caller)
    worklogs = await batch.insert(session, lambda new: Worklog(owner=owner, **new.model_dump()))
    return [WorklogOut.model_validate(worklog) for worklog in worklogs]
