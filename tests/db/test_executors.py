"""A greenlet that is used again must carry nothing from one call to the next."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from contextvars import ContextVar

import pytest
from sqlalchemy.util import await_only, greenlet_spawn

from surefoot.db.executors import ThreadExecutor, run_in_greenlet

pytestmark = pytest.mark.anyio

tenant = ContextVar("tenant", default=None)


class Request:
    pass


def tenant_after_a_wait():
    await_only(asyncio.sleep(0.001))
    return tenant.get()


async def test_each_call_sees_the_context_of_its_own_task():
    async def serve(name):
        if name:
            await run_in_greenlet(tenant.set, name)
        return tenant.get(), await run_in_greenlet(tenant_after_a_wait)

    for names in (["a", "b", "c", "d"], [None, "e", None]):
        assert await asyncio.gather(*map(serve, names)) == [(name, name) for name in names]


async def test_a_cancelled_call_cleans_up_and_the_next_one_runs():
    began, cleaned = asyncio.Event(), []

    def hang():
        try:
            began.set()
            await_only(asyncio.Event().wait())
        finally:
            cleaned.append(await_only(asyncio.sleep(0.001, "rolled back")))

    call = asyncio.ensure_future(run_in_greenlet(hang))
    await began.wait()
    call.cancel()
    await asyncio.wait([call])
    assert (call.cancelled(), cleaned) == (True, ["rolled back"])
    assert await run_in_greenlet(sum, [1, 2]) == 3


@pytest.mark.parametrize("fails", [False, True])
async def test_an_idle_greenlet_keeps_nothing_alive(fails):
    def echo(request):
        tenant.set(request)
        if fails:
            raise LookupError(request)
        return request

    request = Request()
    alive, call = weakref.ref(request), asyncio.ensure_future(run_in_greenlet(echo, request))
    await asyncio.wait([call])
    assert (call.exception().args[0] if fails else call.result()) is request
    del request, call
    await asyncio.sleep(0)
    gc.collect()
    assert alive() is None


async def test_a_call_may_come_from_within_another():
    def outer():
        return await_only(run_in_greenlet(tenant_after_a_wait))

    tenant.set("a")
    assert [await run_in_greenlet(outer), await greenlet_spawn(outer)] == ["a", "a"]


async def test_a_cancelled_call_ends_only_when_its_thread_has():
    began, may_end = threading.Event(), threading.Event()
    call = asyncio.create_task(ThreadExecutor(1).run(lambda: began.set() or may_end.wait(30)))
    await asyncio.to_thread(began.wait, 30)
    call.cancel()
    assert not (await asyncio.wait([call], timeout=0.05))[0]
    may_end.set()
    await asyncio.wait([call])
    assert call.cancelled()


@pytest.mark.parametrize("ending", ["thread.join()", "served.wait()"])
def test_a_thread_or_a_process_ends_in_silence_with_idle_greenlets(ending):
    script = f"""if True:
        import asyncio, gc, threading, time
        from sqlalchemy.util import greenlet_spawn
        from surefoot.db.executors import run_in_greenlet

        def serve():
            asyncio.new_event_loop().run_until_complete(run_in_greenlet(int))
            served.set()
            time.sleep({60 if ending == "served.wait()" else 0})

        served = threading.Event()
        (thread := threading.Thread(target=serve, daemon=True)).start()
        {ending}
        asyncio.run(asyncio.wait_for(run_in_greenlet(int), None))
        print(asyncio.run(greenlet_spawn(gc.collect)) >= 0)
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("True\n", "")
