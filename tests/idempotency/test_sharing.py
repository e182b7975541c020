"""What requests share to save time must carry nothing from one to the next."""

import asyncio
import contextvars
import gc
import subprocess
import sys
import textwrap
import weakref

import pytest
from fastapi import Depends, Request
from sqlalchemy import NullPool, event
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from tests.idempotency.conftest import anywhere, without_pooler
from tests.idempotency.shop import Gate, create, replayed, until, write
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio


@without_pooler
async def test_a_commit_hook_sees_its_own_requests_context(shop):
    current, seen = contextvars.ContextVar("current", default=None), []

    async def note_key(request: Request):
        current.set(request.headers["idempotency-key"])

    def work(session):
        key = current.get()
        event.listen(session, "after_commit", lambda _: seen.append((key, current.get())))
        return create(session)

    shop.route(work, Depends(note_key))
    keys = [f"k{number:02}" for number in range(24)]
    for batch in (keys[:12], keys[12:]):
        await asyncio.gather(*map(shop.post, batch))
    assert sorted(seen) == [(key, key) for key in keys]


@without_pooler
@pytest.mark.parametrize("name", ["before_flush", "after_commit"])
async def test_a_listener_hears_its_own_session_or_all_of_the_class(shop, name):
    heard = []

    def of_the_class(*_):
        heard.append("class")

    def work(session):
        if shop.runs == 1:
            event.listen(session, name, lambda *_: heard.append("session"))
        return create(session)

    shop.route(work)
    await shop.post("first")
    await shop.post("second")
    event.listen(Session, name, of_the_class)
    try:
        await shop.post("third")
    finally:
        event.remove(Session, name, of_the_class)
    assert heard == ["session", "class"]


@anywhere
async def test_a_finished_request_leaves_its_session_to_nobody(shop):
    sessions = []
    shop.route(lambda session: sessions.append(weakref.ref(session)) or create(session))
    await shop.post()
    gc.collect()
    assert [session() for session in sessions] == [None]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_replay_passes_a_crowd_that_waits_for_the_writer(shop):
    gate = Gate()
    shop.route(
        lambda session: write(session, "a") or (shop.runs > 1 and gate.stop()) or session.commit()
    )
    await shop.post("done")
    crowd = [shop.start(f"k{number}") for number in range(8)]
    writer = (await runtime_of(shop.app)).pools.own.writer
    await until(lambda: writer.waiting == 5)
    latecomer = shop.start("late")
    assert replayed(await shop.post("done"))
    gate.open()
    assert {answer.status_code for answer in await asyncio.gather(*crowd, latecomer)} == {201}
    assert len(shop.titles()) == 10


@anywhere
@pytest.mark.parametrize("pool", [{"pool_size": 6, "max_overflow": 0}, {"poolclass": NullPool}])
async def test_a_keyed_write_and_writers_that_fill_the_pool_are_all_served(open_shop, url, pool):
    engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), **pool)
    shop, crowd = await open_shop(engine), []
    shop.route(methods=["POST", "PUT"])
    writer = (await runtime_of(shop.app)).pools.own.writer
    turn = await writer.acquire(None, 1)
    for method in ["POST"] + ["PUT"] * 5:
        crowd.append(shop.start(method=method, token=f"caller{len(crowd)}"))
        await until(lambda: writer.waiting == len(crowd))
    turn.release()
    assert {answer.status_code for answer in await asyncio.gather(*crowd)} == {201}
    assert len(shop.titles()) == 6
    await engine.dispose()


@pytest.mark.parametrize("target", ["Engine", "surefoot.engine"])
@pytest.mark.parametrize("listens", ["before", "after"])
def test_engine_listeners_are_heard_beside_leased_work(sqlite_url, target, listens):
    """In a process of its own, as a listener on `Engine` switches its events on for good."""
    script = f"""
        import gc, sys
        from sqlalchemy import Engine, event, text
        from surefoot import ApiError, Surefoot

        surefoot, heard, runs = Surefoot(sys.argv[1]), [], []
        terms = dict(principal="queue", use_case="work", payload=None)

        def listen():
            event.listen({target}, "before_cursor_execute", lambda *a: heard.append(a[2]))

        def commit_and_refuse(payload, session):
            runs.append(payload)
            with session.bind.execution_options(logging_token="own").begin() as connection:
                connection.execute(text("INSERT INTO notes VALUES (1)"))
            raise ApiError("CONFLICT")

        with surefoot.engine.begin() as connection:
            connection.execute(text("CREATE TABLE notes (n integer)"))
        if "{listens}" == "before":
            listen()
        for _ in range(2):
            try:
                surefoot.run_once_sync(commit_and_refuse, key="a", outside_effects=True, **terms)
            except ApiError:
                pass
        if "{listens}" == "after":
            listen()
        query = lambda payload, session: session.scalar(text("SELECT 42"))
        assert surefoot.run_once_sync(query, key="b", **terms) == 42
        assert "SELECT 42" in heard
        assert len(runs) == 1, "the refusal followed a commit, so it is stored"
        # Never closed: that must not be reported as a pending task either.
        del surefoot
        gc.collect()
    """
    command = [sys.executable, "-c", textwrap.dedent(script), sqlite_url]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
