"""Events that are sent to an operation, and kept until the operation takes them.

Sending locks the operation's row until the sender commits. So events have one order, and an
operation cannot end or fall asleep without seeing an event whose `send` returned True.
"""

from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json

from surefoot.core.keyring import Keyring
from surefoot.core.logs import logger
from surefoot.core.signatures import adapter_for
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations import values
from surefoot.operations.journal import read_records
from surefoot.operations.sealing import Seal
from surefoot.operations.store import OperationStore
from surefoot.operations.table import IS_UNFINISHED, WAKE

LARGEST_EVENT = 256 * 1024
_LONGEST_NAME = 200
_UNTAKEN = (
    "Operation %s [%s] has ended without taking %d of its events. "
    "Run `surefoot operations show %s`."
)


class Event(NamedTuple):
    number: int
    sent_ms: int
    name: str
    # JSON text.
    payload: str


_WAKE = Sql(f"""
    UPDATE {{own}}operations SET {WAKE} WHERE id = :id AND {IS_UNFINISHED} RETURNING wakeups
""")
_ADD = Sql("INSERT INTO {own}operation_events VALUES (:id, :number, :name, :content, {now})")
_SELECT = "SELECT number, sent_at, content FROM {own}operation_events WHERE operation = :id"
_NEXT = Sql(f"{_SELECT} AND name = :name AND number > :after ORDER BY number LIMIT 1")
_NEWEST = Sql(f"{_SELECT} ORDER BY number DESC LIMIT 100")
_COUNT = Sql("SELECT count(*) FROM {own}operation_events WHERE operation = :id")


def check_name(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ValueError(f"An event needs a name of 1 to {_LONGEST_NAME} printable characters.")
    return name


def encode(name: str, payload: Any) -> bytes:
    """Return what is stored of an event. Raise if it is too large, or JSON would change it."""
    what = f"The event {check_name(name)}"
    if isinstance(payload, BaseModel):
        encoded = values.encode(adapter_for(type(payload)), payload, what)[0].encode()
    else:
        encoded = values.encode_untyped(payload, what).encode()
    if len(encoded) > LARGEST_EVENT:
        raise ValueError(
            f"{what} has {len(encoded):,} bytes as JSON; the most allowed is 256 KiB. Store the "
            "data elsewhere, and send its id."
        )
    return b"%b\n%b" % (to_json(name), encoded)


def add(connection: DriverConnection, keyring: Keyring, id: str, name: str, event: bytes) -> bool:
    """Store an event and wake its operation. False means that there is no unfinished one."""
    if not (woken := connection.run(_WAKE, id=id)):
        return False
    number = woken[0][0]
    content = Seal(keyring, id).encrypt(f"event {number}", event)
    connection.run(_ADD, id=id, number=number, name=_stored_name(keyring, name), content=content)
    return True


def next_after(
    connection: DriverConnection, keyring: Keyring, id: str, name: str, after: int
) -> Event | None:
    rows = connection.run(_NEXT, id=id, name=_stored_name(keyring, name), after=after)
    return _open(Seal(keyring, id), *rows[0]) if rows else None


def newest(connection: DriverConnection, keyring: Keyring, id: str) -> list[Event]:
    """Return an operation's last 100 events, in the order sent."""
    return [_open(Seal(keyring, id), *row) for row in reversed(connection.run(_NEWEST, id=id))]


async def warn_of_untaken(store: OperationStore, id: str, name: str) -> None:
    """Log an error if an operation has ended without taking an event, such as a late payment."""
    if sent := await store.run(lambda connection: connection.run(_COUNT, id=id)[0][0]):
        records = read_records(store.run, store.keyring, id)
        if left := sent - len({record.event async for _, record in records if record.event}):
            logger.error(_UNTAKEN, name, id, left, id)
            store.telemetry.count("operations.untaken_events", operation=name)


def _stored_name(keyring: Keyring, name: str) -> str:
    return keyring.pseudonym("event", name)


def _open(seal: Seal, number: int, sent_ms: int, content: bytes) -> Event:
    name, _, payload = seal.decrypt(f"event {number}", content).partition(b"\n")
    return Event(number, sent_ms, values.decode(adapter_for(str), name), payload.decode())
