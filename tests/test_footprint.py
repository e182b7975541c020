"""Surefoot keeps to other libraries' public names, and leaves the process as it finds it."""

import ast
import gc
import re
import subprocess
import sys
import weakref
from pathlib import Path

import httpx
import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

import surefoot

PACKAGE = Path(surefoot.__file__).parent
PRIVATE = re.compile(r"_[a-zA-Z]\w*(?<!__)")
# Public, in spite of their underscore.
OF_NAMED_TUPLES_AND_ROWS = {"_asdict", "_fields", "_make", "_mapping", "_replace"}


def names_in(path):
    """The private names that a file defines, and those that it reads from something else."""
    defined, read = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                defined.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                read.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                read.add(name)
            case ast.Import(names):
                read.update(part for each in names for part in each.name.split("."))
            case ast.ImportFrom(str(module), names):
                read.update(module.split("."), (each.name for each in names))
    return defined, set(filter(PRIVATE.fullmatch, read))


def test_other_libraries_private_names_are_in_one_file():
    files = {path.relative_to(PACKAGE).as_posix(): names_in(path) for path in PACKAGE.rglob("*.py")}
    ours = OF_NAMED_TUPLES_AND_ROWS.union(*(defined for defined, _ in files.values()))
    foreign = {name: read - ours for name, (_, read) in files.items() if read - ours}
    assert foreign.keys() == {"core/compat.py"}, foreign


PROGRAM = """
import gc, logging, os, signal, sys
import aiosqlite, alembic.command, anyio.to_thread, sqlalchemy.dialects.sqlite.aiosqlite
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

LIBRARIES = ("fastapi", "starlette", "sqlalchemy", "pydantic", "anyio", "asyncio", "aiosqlite",
             "sqlite3", "logging", "json", "threading")

def snapshot():
    engine = create_engine("sqlite://")
    state = {
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks[:]),
        "interpreter": (sys.getswitchinterval(), sys.getrecursionlimit(), sys.excepthook),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "root logger": (logging.root.level, logging.root.handlers[:]),
        "record factory": logging.getLogRecordFactory(),
        "listeners": [
            [len(getattr(each.dispatch, name)) for name in dir(each.dispatch)
             if hasattr(getattr(each.dispatch, name), "listeners")]
            for each in (engine, engine.pool, Session())
        ],
    }
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES:
            owners = [module, *(v for v in vars(module).values() if type(v) is type)]
            for owner in owners:
                for member, value in list(vars(owner).items()):
                    if callable(value) and not member.startswith("_log"):
                        state[name, owner.__name__, member] = id(value)
    return state

before = snapshot()

from surefoot import Caller, Surefoot

def user():
    return Caller("ana")

surefoot, app = Surefoot("sqlite:///app.db", authenticate=user), FastAPI()
surefoot.install(app)

@app.post("/async", dependencies=[Depends(user)])
async def write(session=Depends(surefoot.session)):
    await session.execute(text("CREATE TABLE a (id int)"))
    await session.commit()
    return anyio.to_thread.current_default_thread_limiter().total_tokens

@app.post("/blocking", dependencies=[Depends(user)])
def write_blocking(session=Depends(surefoot.sync_session)):
    session.execute(text("INSERT INTO a VALUES (1)"))
    session.commit()

app.post("/leased", dependencies=[Depends(user)])(lambda: None)

with TestClient(app, headers={"Idempotency-Key": "k"}) as client:
    assert client.post("/async").json()["data"] == 40
    assert client.post("/blocking").is_success and client.post("/leased").is_success
    after = snapshot()
print([name for name in before if before[name] != after.get(name)])
"""


def test_only_the_log_record_factory_and_the_commit_listener_change_for_the_whole_process(tmp_path):
    command = [sys.executable, "-c", PROGRAM]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout.strip() == "['record factory', 'listeners']", ran.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_request_leaves_nothing_of_its_own_to_the_garbage_collector(sqlite_url, method):
    async def user():
        return surefoot.Caller("ana")

    service = surefoot.Surefoot(sqlite_url)

    async def handle(session=Depends(service.session)):
        return 1

    app = FastAPI(dependencies=[Depends(user)])
    app.add_api_route("/v1/things", handle, methods=[method])
    service.install(app, authenticate=user)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as client:
        await client.request(method, "/v1/things")
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            response = await client.request(method, "/v1/things", headers={"Idempotency-Key": "k"})
            gc.collect()
            left = {type(each).__module__ for each in gc.garbage}
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    await service.aclose()
    assert response.status_code == 200
    assert [module for module in left if str(module).startswith("surefoot.web")] == []


def test_an_app_that_has_shut_down_can_be_freed(sqlite_url):
    """A test suite may build thousands of apps in one process."""

    def serve():
        service, app = surefoot.Surefoot(sqlite_url), FastAPI()
        service.install(app)

        @service.operation("things.make")
        async def make() -> int:
            return 1

        @app.post("/v1/things", dependencies=[surefoot.policy(limits="9/minute")])
        async def create(session=Depends(service.session)) -> int | surefoot.Accepted:
            return await make.start(session, wait="30s")

        with TestClient(app) as client:
            assert client.post("/v1/things").json()["data"] == 1
        return weakref.ref(app.routes[-1]), weakref.ref(service)

    references = serve()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
