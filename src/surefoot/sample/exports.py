"""Every worklog of a caller as a CSV file, made by a long-running operation."""

import csv
import unicodedata
from datetime import datetime

from fastapi import APIRouter, Depends
from pydantic import BaseModel
from sqlalchemy import orm, select

from surefoot import Accepted, OperationContext

from .auth import authenticate
from .models import Worklog, owner_of
from .service import Session, surefoot

router = APIRouter(tags=["worklogs"])

COLUMNS = {
    "id": Worklog.id,
    "title": Worklog.title,
    "description": Worklog.description,
    "status": Worklog.status,
    "minutes": Worklog.minutes,
    "reference": Worklog.reference,
    "version": Worklog.version,
    "createdAt": Worklog.created_at,
    "updatedAt": Worklog.updated_at,
}


class Export(BaseModel):
    count: int
    url: str


def as_cell(value: object) -> object:
    """Format a value for CSV. An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value.isoformat() if isinstance(value, datetime) else value
    first = unicodedata.normalize("NFKC", value.lstrip()[:1])
    return f"'{value}" if first in ("=", "+", "-", "@") or value[:1] in ("\t", "\r") else value


# A `def` function runs in a thread, so its long loop holds up no request.
@surefoot.operation("worklogs.export")
def export(session: orm.Session, context: OperationContext) -> Export:
    file = context.file("worklogs.csv", "text/csv; charset=utf-8")
    # Excel reads a file as UTF-8 only if it starts with a byte order mark.
    file.write("\ufeff" + ",".join(COLUMNS) + "\r\n")
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    query = select(*COLUMNS.values()).where(Worklog.owner == owner_of(context.caller))
    query = query.order_by(Worklog.created_at, Worklog.id)
    rows = session.execute(query.execution_options(yield_per=500))
    count = 0
    for count, row in enumerate(rows, start=1):
        writer.writerow(map(as_cell, row))
        context.progress(count)
    return Export(count=count, url=file.url)


@router.post("/v1/worklogs:export", status_code=202, dependencies=[Depends(authenticate)])
async def export_worklogs(session: Session) -> Accepted:
    """The operation's `result` has the `count` of worklogs and the `url` of the file."""
    return await export.start(session)
