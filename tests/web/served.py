"""The app that the tests run in a real server process."""

import asyncio
import logging
from importlib.util import find_spec
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import StreamingResponse

from surefoot import ApiError, IfMatch, OperationContext, Surefoot, policy
from tests.web.shop import AUTHENTICATED, Base, Note, Text, authenticate

HAS_SSE = find_spec("fastapi.sse") is not None
ORIGIN = "https://shop.example"


def create_app():
    logging.basicConfig(format="%(levelname)s <%(x_request_id)s> %(message)s")
    surefoot = Surefoot(authenticate=authenticate, rate_limit="100000/day")
    Base.metadata.create_all(surefoot.engine)
    app = FastAPI()
    app.add_middleware(CORSMiddleware, allow_origins=[ORIGIN], allow_methods=["*"])
    surefoot.install(app)
    app.add_middleware(GZipMiddleware)
    Session = Annotated[object, Depends(surefoot.session)]
    entered, released, events = asyncio.Event(), asyncio.Event(), asyncio.Queue()

    @app.get("/v1/number")
    async def number(response: Response, n: int = 1):
        response.headers.update({"Date": "Mon, 01 Jan 2001 00:00:00 GMT", "X-Powered-By": "us"})
        return n

    @app.post("/v1/length", status_code=201)
    async def length(note: Text):
        return len(note.text)

    @app.post("/v1/upload")
    async def upload(request: Request):
        return len(await request.body())

    @app.post("/v1/notes", dependencies=[*AUTHENTICATED, policy(key="required")])
    async def create(note: Text, session: Session):
        session.add(Note(text=note.text))
        await session.commit()

    @app.put("/v1/number", dependencies=[policy(if_match="required")])
    async def replace(if_match: IfMatch):
        if_match.check(1)

    @app.api_route("/v1/crash", methods=["GET", "POST"], dependencies=AUTHENTICATED)
    async def crash():
        raise RuntimeError("a fault in the program")

    @app.post("/v1/cancelled", dependencies=AUTHENTICATED)
    async def cancelled():
        raise asyncio.CancelledError

    @app.get("/v1/forbidden")
    async def forbidden():
        raise ApiError("FORBIDDEN")

    @app.post("/v1/locked")
    async def locked(session: Session):
        session.add(Note(text="locked"))
        await session.commit()

    @app.post("/v1/slow", dependencies=AUTHENTICATED)
    async def slow():
        entered.set()
        await released.wait()

    @app.get("/v1/entered")
    async def has_entered():
        await entered.wait()

    @app.post("/v1/release")
    async def release():
        released.set()

    @app.post("/v1/stream", dependencies=AUTHENTICATED)
    async def stream():
        return StreamingResponse(iter([b"a", b"b"]))

    app.delete("/v1/number", status_code=204)(lambda: None)
    app.get("/v1/scarce", dependencies=[policy(limits="1/day")])(lambda: 1)
    app.get("/v1/metered", dependencies=[policy(limits="1/month")])(lambda: 1)

    @app.post("/v1/events")
    async def publish(note: Text):
        events.put_nowait(note.text)

    async def subscribe():
        yield "hello"
        yield await events.get()

    @app.get("/v1/chunks")
    async def chunks():
        return StreamingResponse(f'"{text}"\n' async for text in subscribe())

    if HAS_SSE:
        from fastapi.sse import EventSourceResponse

        app.get("/v1/events", response_class=EventSourceResponse)(subscribe)
        app.get("/v1/lines")(subscribe)

    @app.websocket("/v1/echo")
    async def echo(socket: WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())
        await socket.close()

    @surefoot.operation("endless")
    async def endless(context: OperationContext):
        while True:
            context.check_cancelled()
            await asyncio.sleep(0.02)

    @surefoot.operation("picky", batch=True)
    async def picky(item: int):
        if item:
            raise ApiError("CONFLICT")

    @app.post("/v1/endless", status_code=202, dependencies=AUTHENTICATED)
    async def start_endless(session: Session):
        return await endless.start(session)

    @app.post("/v1/picky", status_code=202, dependencies=AUTHENTICATED)
    async def start_picky(session: Session):
        return await picky.start(session, [0, 1])

    return app
