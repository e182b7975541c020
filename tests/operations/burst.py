"""A checkout for bursts, with a step that must never run twice and so shows any lost answer."""

from typing import Annotated

from fastapi import Depends, FastAPI
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, OperationContext, Surefoot
from tests.operations.shop import Note, authenticate

surefoot = Surefoot(authenticate=authenticate, rate_limit_enabled=False, commit_on_success=True)
app = FastAPI(dependencies=[Depends(authenticate)])
surefoot.install(app)
Session = Annotated[AsyncSession, Depends(surefoot.session)]


async def write(text: str, session: AsyncSession) -> None:
    session.add(Note(text=text))


async def pay(derived_key: str) -> str:
    return derived_key


@surefoot.operation("checkout")
async def checkout(context: OperationContext) -> str:
    await context.step(write, "reserve")
    charge = await context.step(pay)
    await context.step(write, "confirm", outside_effects=True)
    return charge


@app.post("/v1/checkouts", status_code=201)
async def check_out(session: Session, wait: str = "") -> str | Accepted:
    return await checkout.start(session, wait=wait)


@app.get("/v1/notes")
async def first_note(session: Session) -> int | None:
    return await session.scalar(select(func.min(Note.id)))


@app.get("/v1/ready")
async def ready() -> None:
    await surefoot.check_ready()
