"""Entity tags: `"<hash of the body>"`, or `"<hash>.<row>.<version>"` for a versioned row."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import inspect
from sqlalchemy.orm import InstanceState

from surefoot.rest.sets import with_sorted_sets

_HASH_LENGTH = 24
_TAG = re.compile(r'(?:[Ww]/)?(?:"([^"]*)"|([^\s,"]+))')
# What Apache, Caddy and Jetty add to the tag of a response that they compress.
_CODING = re.compile(r"--?(?:gzip|br|zstd|deflate)$")


class Version(NamedTuple):
    """The row is named too, as version 1 of one row says nothing of another."""

    row: str
    number: str


def hash_body(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:_HASH_LENGTH]


def make_tag(body: bytes, rows: Sequence[Any], model: Any = None) -> bytes:
    """`rows` are the versioned rows that the request has seen; `model` is the response model."""
    shown = _shown_in(body, rows) if rows and body.startswith(b'{"success":true,"data":{') else None
    version = version_of(shown) if shown is not None else None
    suffix = f".{version.row}.{version.number}" if version else ""
    return f'"{hash_body(with_sorted_sets(body, model))}{suffix}"'.encode()


def version_in(tag: str) -> tuple[str, Version | None]:
    """A tag's hash and version."""
    digest, *version = tag.split(".")
    return (digest, Version(*version)) if len(version) == 2 else (tag, None)


class Tags:
    """`If-Match` or `If-None-Match`. A tag is still itself once a proxy has changed it."""

    def __init__(self, header: str) -> None:
        found = _TAG.findall(header)
        sent = [quoted or bare for quoted, bare in found]
        self.values = sent + [_CODING.sub("", tag) for tag in sent]
        self.is_wildcard = ("", "*") in found and "*" in map(str.strip, header.split(","))

    def lists(self, tag: str) -> bool:
        return self.is_wildcard or tag in self.values

    def match(self, version: Version | None, current_hashes: Callable[[], Iterable[str]]) -> bool:
        """Compare the version where a tag has one for this row, and the hash otherwise."""
        hashes = set()
        for digest, stated in map(version_in, self.values):
            if version and stated and stated.row == version.row:
                if stated == version:
                    return True
            elif len(digest) == _HASH_LENGTH:
                hashes.add(digest)
        return self.is_wildcard or (bool(hashes) and not hashes.isdisjoint(current_hashes()))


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
