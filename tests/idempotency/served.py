"""The shop as a real server's app. A request says at which point its process is to be killed."""

import os
import signal

from fastapi import Depends, Request
from sqlalchemy import event, select

from surefoot import policy
from tests.idempotency.shop import Order, Shop, User


def die_at(point, request):
    if request.headers.get("x-die") == point:
        os.kill(os.getpid(), signal.SIGKILL)


def make():
    shop = Shop(None, is_async=True, authenticate=())

    def work(session, request):
        event.listen(session, "before_commit", lambda _: die_at("before the commit", request))
        event.listen(session, "after_commit", lambda _: die_at("after the commit", request))
        die_at("before the write", request)
        session.add(order := Order(title=request.url.path))
        session.flush()
        die_at("after the write", request)
        if not request.url.path.endswith("/flushes"):
            session.commit()
        return {"id": order.id}

    def dying(app):
        async def serve(scope, receive, send):
            async def send_or_die(message):
                if scope["type"] == "http":
                    die_at("before the first byte", Request(scope))
                await send(message)

            await app(scope, receive, send_or_die)

        return serve

    shop.app.add_middleware(dying)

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

    shop.surefoot.install(shop.app, authenticate=authenticate)
    for path, handler in [
        ("/async", on_the_loop),
        ("/sync", in_a_thread),
        ("/leased", with_its_own_session),
    ]:
        shop.add(handler, Depends(authenticate), path=path)
    for path, handler in [("/async/flushes", on_the_loop), ("/sync/flushes", in_a_thread)]:
        shop.add(handler, Depends(authenticate), policy(commit_on_success=True), path=path)
    for path, handler, options in [
        ("/own", with_its_own_session, policy(outside_effects=False)),
        ("/safe", on_the_loop, policy(outside_effects=True, rerun_safe=True)),
        ("/outside", on_the_loop, policy(outside_effects=True)),
    ]:
        shop.add(handler, Depends(authenticate), options, path=path)
    shop.add(on_the_loop, Depends(authenticate), policy(ttl="1h"), path="/lasting")
    return shop.app
