"""The shop as a real server's app. A request says at which point its process is to be killed."""

import os
import signal

from fastapi import Depends, Request
from sqlalchemy import event, select

from surefoot import policy
from tests.idempotency.shop import Order, Shop, User, create


def die_at(point, request):
    if request.headers.get("x-die") == point:
        os.kill(os.getpid(), signal.SIGKILL)


def make():
    shop = Shop(None, is_async=True)

    def work(session, request):
        event.listen(session, "after_commit", lambda _: die_at("after the real commit", request))
        die_at("before the write", request)
        made = create(session, request.url.path)
        die_at("after commit()", request)
        return made

    async def authenticate(user: User, session=Depends(shop.surefoot.session)):
        await session.scalar(select(Order.id))
        return user

    async def on_the_loop(request: Request, session=Depends(shop.surefoot.session)):
        return await session.run_sync(work, request)

    def in_a_thread(request: Request, session=Depends(shop.surefoot.sync_session)):
        return work(session, request)

    def with_its_own_session(request: Request):
        with shop.surefoot.open_sync_session() as session:
            return work(session, request)

    shop.surefoot._web.authenticate_with([authenticate], None)
    for path, handler in [
        ("/async", on_the_loop),
        ("/sync", in_a_thread),
        ("/leased", with_its_own_session),
    ]:
        shop.add(handler, Depends(authenticate), path=path)
    shop.add(on_the_loop, Depends(authenticate), policy(ttl="1h"), path="/lasting")
    return shop.app
