"""Each case imports its own library, so that it meets no other."""

from contextlib import asynccontextmanager, contextmanager
from uuid import UUID

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase

from surefoot import Caller, Surefoot
from tests.web.keyed_write import add_write, assert_written_once
from tests.web.shop import ANA, AUTHENTICATED, Base, Note, Text, authenticate, texts

KEY = {"Idempotency-Key": "k"}


@contextmanager
def set_up(order, surefoot, app, **options):
    """The block sets the neighbour up."""
    if order == "after install":
        surefoot.install(app, **options)
    yield
    if order == "before install":
        surefoot.install(app, **options)


def shop(database, **options):
    surefoot, app = Surefoot(database, authenticate=authenticate, **options), FastAPI()
    Base.metadata.create_all(surefoot.engine)
    add_write(app, surefoot)
    add_write(router := APIRouter(), surefoot)
    app.include_router(router, prefix="/included")
    return surefoot, app


def assert_replayed(send):
    first, retry = send(), send()
    assert first.is_success, first.text
    assert (retry.content, retry.headers["idempotent-replayed"]) == (first.content, "true")
    return first


def fastapi_users(order, url):
    from fastapi_users import BaseUserManager, FastAPIUsers, UUIDIDMixin, schemas
    from fastapi_users.authentication import AuthenticationBackend, BearerTransport, JWTStrategy
    from fastapi_users.db import SQLAlchemyBaseUserTableUUID, SQLAlchemyUserDatabase

    class Tables(DeclarativeBase):
        pass

    class User(SQLAlchemyBaseUserTableUUID, Tables):
        pass

    updates = []

    class Manager(UUIDIDMixin, BaseUserManager):
        async def on_after_update(self, user, update_dict, request=None):
            updates.append(update_dict)

    own_url = url.replace("sqlite:", "sqlite+aiosqlite:").replace("ql:", "ql+asyncpg:")
    sessions = async_sessionmaker(engine := create_async_engine(own_url), expire_on_commit=False)

    async def get_manager():
        async with sessions() as session:
            yield Manager(SQLAlchemyUserDatabase(session, User))

    strategy = JWTStrategy("only-for-tests-" * 3, 3600)
    backend = AuthenticationBackend("jwt", BearerTransport("auth/login"), lambda: strategy)
    users = FastAPIUsers(get_manager, [backend])
    read = schemas.BaseUser[UUID]
    current_user = users.current_user(active=True)
    user_routes = users.get_users_router(read, schemas.BaseUserUpdate)
    optional_user = users.current_user(active=True, optional=True)

    # As docs/howto/adopting.md has it.
    app = FastAPI(dependencies=[Depends(optional_user)])
    surefoot = Surefoot(engine, envelope=False)
    Tables.metadata.create_all(surefoot.engine)
    Base.metadata.create_all(surefoot.engine)
    identity = {"authenticate": optional_user, "identify": lambda user: Caller(str(user.id))}
    with set_up(order, surefoot, app, **identity):
        app.include_router(users.get_auth_router(backend), prefix="/auth")
        app.include_router(users.get_register_router(read, schemas.BaseUserCreate), prefix="/auth")
        app.include_router(user_routes, prefix="/users")

    @app.post("/notes")
    async def create(user=Depends(current_user), session=Depends(surefoot.session)):
        session.add(Note(text=user.email))
        await session.commit()

    with TestClient(app) as client:
        email = "ana@example.com"
        client.post("/auth/register", json={"email": email, "password": "secret"})
        assert client.post("/notes", headers=KEY).json()["code"] == "IDEMPOTENCY_SCOPE_MISSING"
        assert client.post("/notes").status_code == 401
        login = client.post("/auth/login", data={"username": email, "password": "secret"})
        client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        assert_replayed(lambda: client.post("/notes", headers=KEY))
        assert_replayed(lambda: client.patch("/users/me", json={"password": "new"}, headers=KEY))
        assert (texts(surefoot), len(updates)) == ([email], 1)
        client.portal.call(engine.dispose)


def fastapi_pagination(order, url):
    from fastapi_pagination import Page, add_pagination
    from fastapi_pagination.ext.sqlalchemy import paginate

    surefoot, app = shop(url)

    def list_notes(session=Depends(surefoot.sync_session)) -> Page[Text]:
        return paginate(session, select(Note).order_by(Note.id))

    def add_pages(name):
        (router := APIRouter()).get("/included")(list_notes)
        app.include_router(router, prefix=f"/{name}")
        app.get(f"/{name}/own")(list_notes)
        app.post(f"/{name}/own", dependencies=AUTHENTICATED)(list_notes)

    add_pages("early")
    with set_up(order, surefoot, app):
        add_pagination(app)
    # It finds these at start-up.
    add_pages("late")
    with TestClient(app) as client:
        assert_written_once(client, surefoot)
        assert_written_once(client, surefoot, "/included/notes")
        for path in ("/early/own", "/early/included", "/late/own", "/late/included"):
            response = client.get(path, params={"size": 1, "page": 2})
            assert response.json()["data"]["items"] == [{"text": texts(surefoot)[1]}], path
            assert response.headers["x-ratelimit-remaining"] == "599"
            assert "size" in str(app.openapi()["paths"][path]["get"]["parameters"])
        for path in ("/early/own", "/late/own"):
            assert_replayed(lambda path=path: client.post(path, headers=ANA | KEY))


def sqlmodel(order, url):
    from sqlmodel import Field, Session, SQLModel, select

    class Hero(SQLModel, table=True):
        id: int | None = Field(default=None, primary_key=True)
        name: str

    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    surefoot = Surefoot(engine, authenticate=authenticate, sync_session_factory=Session)
    with set_up(order, surefoot, app := FastAPI()):
        SQLModel.metadata.create_all(engine)

        @app.post("/heroes", dependencies=AUTHENTICATED)
        def create(hero: Hero, session=Depends(surefoot.sync_session)) -> list[Hero]:
            session.add(hero)
            session.commit()
            return session.exec(select(Hero)).all()

    with TestClient(app, headers=ANA | KEY) as client:
        first = assert_replayed(lambda: client.post("/heroes", json={"name": "Ana"}))
    assert first.json()["data"] == [{"id": 1, "name": "Ana"}]
    with Session(engine) as session:
        assert session.exec(select(Hero.name)).all() == ["Ana"]


def arq(order, url, redis_url):
    from arq import Worker, create_pool, func
    from arq.connections import RedisSettings

    # Surefoot counts through the release of redis-py that arq holds it to.
    surefoot, app = shop(url, rate_limit_store=redis_url)
    found = []

    async def send_note(_context, id):
        async with surefoot.open_session() as session:
            found.append((await session.get(Note, id)).text)

    @asynccontextmanager
    async def lifespan(app):
        app.state.queue = await create_pool(RedisSettings.from_dsn(redis_url))
        yield
        await app.state.queue.aclose()

    async def work():
        jobs = [func(send_note, name="send_note")]
        await Worker(jobs, redis_pool=app.state.queue, burst=True, handle_signals=False).main()

    with set_up(order, surefoot, app):
        app.router.lifespan_context = lifespan

    @app.post("/sent", dependencies=AUTHENTICATED)
    async def create(session=Depends(surefoot.session)):
        session.add(Note(id=1, text="a"))
        await session.commit()
        await app.state.queue.enqueue_job("send_note", 1)

    with TestClient(app, headers=ANA | KEY) as client:
        first = assert_replayed(lambda: client.post("/sent"))
        client.portal.call(work)
    assert (found, first.headers["x-ratelimit-remaining"]) == (["a"], "599")


def sentry(order, url):
    import sentry_sdk
    from sentry_sdk.transport import Transport

    items = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            items.extend(envelope.items)

    def refuse():
        raise HTTPException(404)

    surefoot, app = shop(url)
    with set_up(order, surefoot, app):
        sentry_sdk.init("http://key@127.0.0.1/1", transport=InMemory, traces_sample_rate=1)
    app.get("/crash")(lambda: 1 / 0)
    app.get("/refused")(refuse)
    with TestClient(app, raise_server_exceptions=False) as client:
        assert_written_once(client, surefoot)
        assert_written_once(client, surefoot, "/included/notes")
        assert [client.get(path).status_code for path in ("/refused", "/crash")] == [404, 500]
        assert client.post("/notes").status_code == 401
    sentry_sdk.flush()
    events = [item.payload.json for item in items if item.type == "event"]
    assert [e["exception"]["values"][-1]["type"] for e in events] == ["ZeroDivisionError"], events
    assert b"/included/notes" in b"".join(item.get_bytes() for item in items)


def tracing():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def opentelemetry(order, url):
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
    from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor
    from opentelemetry.trace import SpanKind

    provider, exporter = tracing()
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    surefoot, app = shop(engine)
    with set_up(order, surefoot, app):
        FastAPIInstrumentor.instrument_app(app, tracer_provider=provider)
        SQLAlchemyInstrumentor().instrument(engine=engine, tracer_provider=provider)
    with TestClient(app) as client:
        exporter.clear()
        assert_written_once(client, surefoot, "/included/notes")
        spans = exporter.get_finished_spans()
    first, replay = (span for span in spans if span.kind is SpanKind.SERVER)
    assert first.name == replay.name == "POST /included/notes"
    assert [span for span in spans if "surefoot.idempotency.replays" in span.attributes] == [replay]
    assert [span.name for span in spans if span.events or not span.status.is_ok] == []
    (insert,) = (span for span in spans if "INSERT INTO notes" in str(dict(span.attributes)))
    assert insert.context.trace_id == first.context.trace_id


def opentelemetry_everywhere(url):
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
    from opentelemetry.trace import SpanKind

    provider, exporter = tracing()
    # It puts a subclass in the place of `fastapi.FastAPI`, which this module imported earlier.
    FastAPIInstrumentor().instrument(tracer_provider=provider)
    import fastapi

    surefoot, inner = shop(url)
    surefoot.install(app := fastapi.FastAPI())
    app.mount("/shop", inner)
    with TestClient(app) as client:
        assert_written_once(client, surefoot, "/shop/notes")
    assert [span.kind for span in exporter.get_finished_spans()].count(SpanKind.SERVER) == 2


def logfire(order, url):
    import logfire
    from logfire.testing import TestExporter
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    processors = [SimpleSpanProcessor(exporter := TestExporter())]
    logfire.configure(send_to_logfire=False, console=False, additional_span_processors=processors)
    surefoot, app = shop(url)
    with set_up(order, surefoot, app):
        logfire.instrument_fastapi(app)
        logfire.instrument_sqlalchemy(engine=surefoot.engine)
    with TestClient(app) as client:
        assert not any(
            "http.route" in span["attributes"] for span in exporter.exported_spans_as_dict()
        )
        assert_written_once(client, surefoot, "/included/notes")
    spans = exporter.exported_spans_as_dict()
    requests = [span["attributes"] for span in spans if span["name"] == "POST /included/notes"]
    assert [each["http.status_code"] for each in requests] == [201, 201]
    error_level = 17
    assert [each for each in requests if each.get("logfire.level_num", 0) >= error_level] == []
    assert any("INSERT INTO notes" in str(span["attributes"]) for span in spans)


def opentelemetry_for_every_engine(url):
    from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor

    provider, exporter = tracing()
    # It wraps SQLAlchemy's functions that make engines, after Surefoot's modules have loaded.
    SQLAlchemyInstrumentor().instrument(tracer_provider=provider)
    surefoot, app = shop(url)
    surefoot.install(app)

    @app.post("/async", dependencies=AUTHENTICATED)
    async def read(session=Depends(surefoot.session)):
        return await session.scalar(select(Note.text).where(Note.parent.is_(None)))

    with TestClient(app) as client:
        assert_written_once(client, surefoot)
        assert_replayed(lambda: client.post("/async", headers=ANA | KEY))
    statements = [str(dict(span.attributes)) for span in exporter.get_finished_spans()]
    for words in ("INSERT INTO notes", "parent IS NULL"):
        assert sum(words in statement for statement in statements) == 1, words
