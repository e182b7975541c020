"""Random session scripts: the library's session does what a plain one does, and only once."""

import asyncio
import random
import warnings
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, insert, make_url, select, text
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from surefoot import policy
from tests.idempotency.conftest import without_pooler
from tests.idempotency.shop import Order, giving, replayed

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")]

EVENTS = (
    *("after_transaction_create", "after_transaction_end", "after_begin", "before_commit"),
    *("after_commit", "after_rollback", "after_soft_rollback", "before_flush", "after_flush"),
)


def end_savepoint(session, how):
    if nested := session.get_nested_transaction():
        getattr(nested, how)()


MOVES = {
    "add": lambda session, title: session.add(Order(title=title)),
    "insert": lambda session, title: session.execute(insert(Order).values(title=title)),
    "read": lambda session, _: session.scalar(select(Order.id)),
    "flush": lambda session, _: session.flush(),
    "commit": lambda session, _: session.commit(),
    "rollback": lambda session, _: session.rollback(),
    "begin": lambda session, _: session.begin(),
    "begin_nested": lambda session, _: session.begin_nested(),
    "release": lambda session, _: end_savepoint(session, "commit"),
    "undo": lambda session, _: end_savepoint(session, "rollback"),
    "close": lambda session, _: session.close(),
    "options": lambda session, _: session.connection(execution_options={"logging_token": "x"}),
    "isolation": lambda s, _: s.connection(execution_options={"isolation_level": "SERIALIZABLE"}),
    "bad sql": lambda session, _: session.execute(text("SELECT * FROM nowhere")),
    "bad row": lambda session, _: session.add(Order(title=None)),
    "bad commit": lambda session, title: session.add(Order(title=title, parent=-1)),
}
WEIGHTS = {"add": 4, "insert": 3, "commit": 4, "rollback": 2}


def scripts(seed, count):
    pick = random.Random(seed)
    weights = [WEIGHTS.get(name, 1) for name in MOVES]
    return [pick.choices(list(MOVES), weights, k=pick.randint(1, 9)) for _ in range(count)]


def play(session, script):
    """Gives each event that fired, and each move that raised."""
    seen = []
    for name in EVENTS:
        event.listen(session, name, lambda *_, name=name: seen.append(name))
    for number, move in enumerate(script):
        try:
            MOVES[move](session, f"{number}")
        except SQLAlchemyError as error:
            seen.append(f"{move} raised {type(error).__name__}")
    with suppress(SQLAlchemyError):
        session.connection().rollback()
    session.close()
    return list(seen)


def plain_engine(url, is_async):
    address = make_url(url)
    if address.drivername == "sqlite":
        driver = "aiosqlite" if is_async else "pysqlite"
    else:
        driver = "asyncpg" if is_async else "psycopg"
    make = create_async_engine if is_async else create_engine
    made = make(address.set(drivername=f"{address.drivername}+{driver}"))
    engine = getattr(made, "sync_engine", made)
    if engine.name == "sqlite":
        event.listen(engine, "connect", lambda c, _: c.cursor().execute("PRAGMA foreign_keys = ON"))
        # Without these the driver commits at a savepoint's end, and pools a failed COMMIT's lock.
        event.listen(engine, "savepoint", begin_if_needed)
        event.listen(engine, "reset", lambda connection, *_: connection.rollback())
    return made


def begin_if_needed(connection, _name):
    if not connection.connection.driver_connection.in_transaction:
        connection.connection.cursor().execute("BEGIN")


async def play_plainly(engine, script):
    if isinstance(engine, type(create_engine("sqlite://"))):
        with Session(engine, expire_on_commit=False) as session:
            return play(session, script)
    async with AsyncSession(engine, expire_on_commit=False) as session:
        return await session.run_sync(play, script)


@without_pooler
async def test_any_script_leaves_the_rows_and_fires_the_events_of_plain_sqlalchemy(
    shop, open_shop, url, is_async
):
    engine, current = plain_engine(url, is_async), []
    shop.route(lambda session: play(session, current))
    shop.route(lambda s: play(s, current), policy(outside_effects=True), path="/leased")
    makers = async_sessionmaker if is_async else sessionmaker
    own_session = giving(makers(engine, expire_on_commit=False))
    owner = await open_shop(engine)
    owner.route(lambda s: play(s, current), session=own_session, path="/own")
    for number, current[:] in enumerate(scripts(1, 60)):
        expected = await play_plainly(engine, current), shop.titles()
        keyed = [(path, f"{number}") for path in ("/orders", "/leased", "/own")]
        for path, key in ("/orders", None), *keyed:
            shop.query("DELETE FROM orders")
            answer = await (owner if path == "/own" else shop).post(key, path=path)
            assert (answer.json().get("data"), shop.titles()) == expected, (current, path, key)
        shop.query("DELETE FROM orders")
    await engine.dispose() if is_async else engine.dispose()


@without_pooler
@pytest.mark.parametrize("ending", ["succeeds", "fails", "is committed for"])
async def test_no_script_writes_twice_with_a_duplicate_racing_it(open_shop, ending):
    shops, current = [await open_shop(idempotency_wait="50ms") for _ in range(2)], []

    def work(session):
        for number, move in enumerate(current):
            with warnings.catch_warnings(), suppress(Exception):
                MOVES[move](session, f"{number}")
        assert ending != "fails"
        if ending == "succeeds":
            session.rollback()

    for shop in shops:
        shop.route(work, policy(commit_on_success=ending == "is committed for"))
    written = replays = 0
    for number, current[:] in enumerate(scripts(2, 30)):
        answers = await asyncio.gather(*(shop.post(f"{number}") for shop in shops))
        answers += [await shop.post(f"{number}") for shop in shops]
        titles = shops[0].titles()
        assert len(titles) == len(set(titles)), current
        if titles:
            assert replayed(answers[-1]), current
        written, replays = written + len(titles), replays + sum(map(replayed, answers))
        shops[0].query("DELETE FROM orders")
    assert written and replays
