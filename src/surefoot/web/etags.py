"""Entity tags: `"<hash of the body>"`, or `"<hash>.<row>.<version>"` for a versioned row."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import inspect
from sqlalchemy.orm import InstanceState

_TAG = re.compile(r'(?:[Ww]/)?"([^"]*)"|([^\s,"]+)')


class Version(NamedTuple):
    """The row is named too, as version 1 of one row says nothing of another."""

    row: str
    number: str


def hash_body(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:24]


def make_tag(body: bytes, rows: Sequence[Any]) -> bytes:
    """`rows` are the versioned rows that the request has loaded or inserted."""
    shown = _shown_in(body, rows) if rows and body.startswith(b'{"success":true,"data":{') else None
    version = version_of(shown) if shown is not None else None
    return b'"%b"' % ".".join((hash_body(body), *(version or ()))).encode()


def parse_tags(header: str) -> list[str]:
    """A tag that a proxy has weakened, or a client has unquoted, is still that tag."""
    return [quoted or bare for quoted, bare in _TAG.findall(header)]


def version_key(state: InstanceState[Any]) -> str | None:
    column = state.mapper.version_id_col
    return None if column is None else state.mapper.get_property_by_column(column).key


def version_of(row: Any) -> Version | None:
    state = inspect(row)
    number = state.dict.get(version_key(state))
    if number is None or state.identity is None:
        return None
    table = state.mapper.base_mapper.local_table.description
    name = hash_body(repr((table, *map(str, state.identity))).encode())[:8]
    return Version(name, str(number) if type(number) is int else hash_body(str(number).encode()))


def _shown_in(body: bytes, rows: Sequence[Any]) -> Any:
    """The row that has the most values in common with the body; the first, of equals."""
    if len(rows) == 1:
        return rows[0]
    shown = {(_plain(name), str(value)) for name, value in json.loads(body)["data"].items()}

    def likeness(row: Any) -> int:
        return sum((_plain(name), str(v)) in shown for name, v in inspect(row).dict.items())

    return max(rows, key=likeness)


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
