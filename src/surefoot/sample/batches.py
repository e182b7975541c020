"""Many worklogs in one request."""

from fastapi import APIRouter

from surefoot import Batch

from .auth import CurrentCaller
from .models import Worklog, owner_of
from .schemas import NewWorklog, WorklogOut
from .service import Session

router = APIRouter(tags=["worklogs"])


@router.post("/v1/worklogs:batchCreate", status_code=201)
async def batch_create_worklogs(
    batch: Batch[NewWorklog], caller: CurrentCaller, session: Session
) -> list[WorklogOut]:
    owner = owner_of(caller)
    worklogs = await batch.insert(session, lambda new: Worklog(owner=owner, **new.model_dump()))
    await session.commit()
    return [WorklogOut.model_validate(worklog) for worklog in worklogs]
