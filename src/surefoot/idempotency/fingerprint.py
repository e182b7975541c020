"""Digests of a request's parts, from which its fingerprint is made.

They ignore what carries no meaning, such as the order of a JSON object's keys. Stored keys depend
on them, so their output must never change.
"""

import hashlib
import json
import math
from codecs import BOM_UTF8
from collections.abc import Iterable
from operator import itemgetter
from urllib.parse import parse_qsl

from surefoot.core.keyring import frame

# A JSON number with a fraction is kept as its source text, since a float would merge 0.1 with
# 0.10000000000000001. It is encoded as [NaN, "0.1"]. No client can send a value that encodes the
# same, because a NaN in the input is kept as text too.
_DECODER = json.JSONDecoder(parse_float=str.encode, parse_constant=str.encode)
_ENCODER = json.JSONEncoder(
    sort_keys=True,
    separators=(",", ":"),
    check_circular=False,
    default=lambda spelling: [math.nan, spelling.decode()],
)


def digest_bytes(content: bytes) -> bytes:
    return b"bytes" + hashlib.sha256(content).digest()


def digest_json(content: bytes) -> bytes:
    """Digest JSON, ignoring key order, whitespace and escapes. Invalid JSON counts as bytes."""
    try:
        canonical = _ENCODER.encode(_DECODER.decode(content.removeprefix(BOM_UTF8).decode()))
    except (ValueError, RecursionError):
        return digest_bytes(content)
    return b"json" + hashlib.sha256(canonical.encode()).digest()


def digest_fields(fields: Iterable[tuple[str, str | bytes]]) -> bytes:
    """Digest named values. Only the order of values that have the same name counts."""
    digest = hashlib.sha256()
    for name, value in sorted(fields, key=itemgetter(0)):
        digest.update(frame(name, "text" if isinstance(value, str) else "file", value))
    return b"fields" + digest.digest()


def digest_query(query: bytes) -> bytes:
    # Latin-1 maps every byte to a character of its own, so no two values merge.
    return digest_fields(
        parse_qsl(query.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    )
