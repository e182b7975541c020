"""An app whose every write locks one shared row, and which a request can stall in mid-write.

`X-Freeze` stops the whole process there, and `X-Gate` waits there until that file exists.
Neither is a declared parameter, so a retry without them is the same request.
"""

import asyncio
import signal
import time
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot import Caller, Surefoot

TABLES = (
    "CREATE TABLE entries (name text NOT NULL)",
    "CREATE TABLE total (entries integer NOT NULL)",
    "INSERT INTO total VALUES (0)",
)
COUNT = text("UPDATE total SET entries = entries + 1 RETURNING entries")
ENTER = text("INSERT INTO entries VALUES (:name)")


async def current_user() -> Caller:
    return Caller("ana")


surefoot = Surefoot(authenticate=current_user, commit_on_success=True)
app = FastAPI(dependencies=[Depends(current_user)])
surefoot.install(app)


def is_stalled(request: Request) -> bool:
    if "x-freeze" in request.headers:
        signal.raise_signal(signal.SIGSTOP)
    return "x-gate" in request.headers and not Path(request.headers["x-gate"]).exists()


@app.post("/v1/async/{name}", status_code=201)
async def enter_async(
    name: str, request: Request, session: Annotated[AsyncSession, Depends(surefoot.session)]
) -> dict[str, int]:
    number = await session.scalar(COUNT)
    await session.execute(ENTER, {"name": name})
    while is_stalled(request):
        await asyncio.sleep(0.02)
    return {"number": number}


@app.post("/v1/sync/{name}", status_code=201)
def enter_sync(
    name: str, request: Request, session: Annotated[Session, Depends(surefoot.sync_session)]
) -> dict[str, int]:
    number = session.scalar(COUNT)
    session.execute(ENTER, {"name": name})
    while is_stalled(request):
        time.sleep(0.02)
    return {"number": number}


@app.get("/v1/total")
async def read_total(session: Annotated[AsyncSession, Depends(surefoot.session)]) -> int:
    return await session.scalar(text("SELECT entries FROM total"))
