"""A small service with operations of every shape, for test clients and for real processes.

A function pauses at a gate until a file of that name exists, which works across processes.
"""

import asyncio
import os
import signal
import time
import uuid
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from sqlalchemy import ForeignKey, select, update
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from surefoot import Accepted, ApiError, Caller, ErrorCode, OperationContext, Surefoot, policy


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]
    unique: Mapped[str | None] = mapped_column(unique=True)
    parent: Mapped[int | None] = mapped_column(
        ForeignKey("notes.id", deferrable=True, initially="DEFERRED")
    )


class Task(BaseModel):
    text: str = "note"
    writes: bool = True
    unique: str | None = None
    parent: int | None = None
    # The id of a note to update, and so to lock.
    locks: int | None = None
    gate: str | None = None
    # A function that is deaf never looks whether it should stop.
    deaf: bool = False
    then: str | None = None
    reads_key: bool = False


class Done(BaseModel):
    text: str
    caller: str


bearer = HTTPBearer()


async def authenticate(credentials=Depends(bearer)) -> Caller:
    tenant, _, name = credentials.credentials.rpartition("/")
    return Caller(name, tenant or None)


class Shop:
    def __init__(self, directory, database=None, lifespan=None, **options):
        self.directory = Path(directory)
        options = {"authenticate": authenticate, "rate_limit_enabled": False, **options}
        errors = [ErrorCode("OUT_OF_STOCK", 409, "CONFLICT", "None is left.")]
        self.surefoot = Surefoot(database, errors=errors, **options)
        self.app = FastAPI(lifespan=lifespan)
        self.surefoot.install(self.app)
        self.operations = {
            name: self.surefoot.operation(name, batch=name.endswith("batch"))(function)
            for kind, function in (("async", self.work), ("sync", self.work_sync))
            for name in (kind, f"{kind}-batch")
        }
        self._add_routes()

    async def work(self, task: Task, session: AsyncSession, context: OperationContext) -> Done:
        await session.run_sync(self._write, task)
        self._arrive(task, context)
        while self._is_shut(task):
            await asyncio.sleep(0.01)
        return self._end(task, context)

    def work_sync(self, task: Task, session: Session, context: OperationContext) -> Done:
        self._write(session, task)
        self._arrive(task, context)
        while self._is_shut(task):
            time.sleep(0.01)
            if not task.deaf:
                context.check_cancelled()
        return self._end(task, context)

    def calls(self, text="note"):
        """The process id and the derived key of each call that got as far as the gate."""
        return [file.read_text().split() for file in self.directory.glob(f"call-{text}-*")]

    def open(self, gate):
        (self.directory / gate).touch()

    def notes(self):
        with self.surefoot.open_sync_session() as session:
            return sorted(session.scalars(select(Note.text)))

    def _write(self, session, task):
        session.scalars(select(Note.id)).all()
        if task.locks:
            session.execute(update(Note).where(Note.id == task.locks).values(text=Note.text + "+"))
        if task.writes:
            session.add(Note(text=task.text, unique=task.unique, parent=task.parent))
            session.commit()

    def _arrive(self, task, context):
        if not context.index:
            context.progress(1, 2)
        draft = self.directory / str(uuid.uuid4())
        draft.write_text(f"{os.getpid()} {context.derived_key if task.reads_key else '-'}")
        draft.rename(self.directory / f"call-{task.text}-{draft.name}")

    def _is_shut(self, task):
        return task.gate and not (self.directory / task.gate).exists()

    def _end(self, task, context):
        if task.then == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if task.then:
            raise {
                "refuse": ApiError("OUT_OF_STOCK", details={"left": 0}),
                "garble": ApiError("OUT_OF_STOCK", "No \ud800.", details={"\udfff": "\ud800"}),
                "crash": RuntimeError("password=hunter2"),
                "http": HTTPException(404, {"message": "No such shelf.", "shelf": 7}),
                "exit": SystemExit(1),
                "cancel": asyncio.CancelledError(),
            }[task.then]
        return Done(text=task.text, caller=context.caller.id)

    def _add_routes(self):
        surefoot, operations = self.surefoot, self.operations
        guard = [Depends(authenticate)]
        Async = Annotated[AsyncSession, Depends(surefoot.session)]
        Sync = Annotated[Session, Depends(surefoot.sync_session)]

        async def start(name: str, input: Task | list[Task], session: Async) -> Accepted:
            return await operations[name].start(session, input)

        def start_sync(name: str, input: Task | list[Task], session: Sync) -> Accepted:
            return operations[name].start_sync(session, input)

        self.app.post("/v1/starts/{name}", dependencies=guard)(start)
        self.app.post("/v1/syncStarts/{name}", dependencies=guard)(start_sync)
        self.app.post("/v1/realStarts/{name}", dependencies=[*guard, policy(outside_effects=True)])(
            start
        )
        self.app.put("/v1/putStarts/{name}", dependencies=guard)(start)

        @self.app.post("/v1/notes", status_code=201, dependencies=guard)
        async def add_note(task: Task, session: Async, also_start: bool = False) -> int:
            session.add(note := Note(text=task.text, unique=task.unique, parent=task.parent))
            if also_start:
                await operations["async"].start(session, Task(text="follow-up"))
            else:
                await session.commit()
            if task.then:
                raise RuntimeError
            return note.id
