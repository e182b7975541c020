"""Making and comparing ETags.

A tag is `"<hash of the body>"`. If the body shows an ORM row that has a version column, the tag is
`"<hash>.<row>.<version>"`, so that a write can check `If-Match` against the row's version.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from sqlalchemy import inspect
from sqlalchemy.orm import InstanceState

_HASH_LENGTH = 24
_TAG = re.compile(r'(?:[Ww]/)?(?:"([^"]*)"|([^\s,"]+))')
# The suffix that Apache, Caddy and Jetty add to the tag of a response that they compress.
_COMPRESSION_SUFFIX = re.compile(r"--?(?:gzip|br|zstd|deflate)$")

Schema = dict[str, Any]

# Each response model's schema, or None if it has no set. The key is `id(model)`, as an annotation
# may be unhashable. The entry holds the model too, so that Python cannot reuse that id.
_SCHEMAS: dict[int, tuple[Any, Schema | None]] = {}


class Version(NamedTuple):
    """A row's version. `row` is a hash of its table and id, since every row has a version 1."""

    row: str
    number: str


def hash_body(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:_HASH_LENGTH]


def make_tag(body: bytes, rows: Sequence[Any], model: Any = None) -> bytes:
    """Return the ETag of a response's body.

    `rows` are the versioned rows that the request has seen, and `model` is the response model.
    """
    shown = (
        _row_shown_in(body, rows) if rows and body.startswith(b'{"success":true,"data":{') else None
    )
    version = version_of(shown) if shown is not None else None
    suffix = f".{version.row}.{version.number}" if version else ""
    return f'"{hash_body(with_sorted_sets(body, model))}{suffix}"'.encode()


def version_in(tag: str) -> tuple[str, Version | None]:
    """Split a tag into the hash of the body and, if the tag has one, the row's version."""
    digest, *version = tag.split(".")
    return (digest, Version(*version)) if len(version) == 2 else (tag, None)


class Tags:
    """The tags in an `If-Match` or `If-None-Match` header.

    A tag still matches after a proxy has made it weak or has added a compression suffix.
    """

    def __init__(self, header: str) -> None:
        found = _TAG.findall(header)
        sent = [quoted or bare for quoted, bare in found]
        self.values = sent + [_COMPRESSION_SUFFIX.sub("", tag) for tag in sent]
        self.is_wildcard = ("", "*") in found and "*" in map(str.strip, header.split(","))

    def lists(self, tag: str) -> bool:
        """Whether the header has exactly this tag, or is `*`."""
        return self.is_wildcard or tag in self.values

    def match(self, version: Version | None, current_hashes: Callable[[], Iterable[str]]) -> bool:
        """Whether any tag matches the resource as it is now.

        A tag that has a version of this row is compared by version. Any other is compared by hash.
        """
        hashes = set()
        for digest, stated in map(version_in, self.values):
            if version and stated and stated.row == version.row:
                if stated == version:
                    return True
            elif len(digest) == _HASH_LENGTH:
                hashes.add(digest)
        return self.is_wildcard or (bool(hashes) and not hashes.isdisjoint(current_hashes()))


def version_key(state: InstanceState[Any]) -> str | None:
    """Return the name of the attribute that holds an ORM row's version, if it has one."""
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


def _row_shown_in(body: bytes, rows: Sequence[Any]) -> Any:
    """Return the row that has the most values in common with the body. The first wins a tie."""
    if len(rows) == 1:
        return rows[0]
    shown = {(_folded(name), str(value)) for name, value in json.loads(body)["data"].items()}

    def values_in_common(row: Any) -> int:
        return sum((_folded(name), str(v)) in shown for name, v in inspect(row).dict.items())

    return max(rows, key=values_in_common)


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def with_sorted_sets(body: bytes, model: Any) -> bytes:
    """Return an enveloped body with the members of its sets sorted, ready to be hashed.

    Each process lists a set in a different order, and would otherwise give a different ETag. The
    body is parsed only if its response model, `model`, has a set.
    """
    if id(model) not in _SCHEMAS:
        _SCHEMAS[id(model)] = model, _envelope_schema(model)
    if (schema := _SCHEMAS[id(model)][1]) is None:
        return body
    try:
        return json.dumps(_sort_sets(json.loads(body), [schema], schema["$defs"])).encode()
    except ValueError:
        return body


class _SetMarkingGenerator(GenerateJsonSchema):
    """Generates a JSON Schema in which each set is marked with `x-set`.

    `uniqueItems` cannot be the mark, because an app may put it on a list, whose order matters.
    """

    def set_schema(self, schema: Any) -> Schema:
        return super().set_schema(schema) | {"x-set": True}

    def frozenset_schema(self, schema: Any) -> Schema:
        return super().frozenset_schema(schema) | {"x-set": True}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def emit_warning(self, kind: Any, detail: str) -> None:
        pass


def _envelope_schema(model: Any) -> Schema | None:
    schema = TypeAdapter(model).json_schema(
        mode="serialization", ref_template="{model}", schema_generator=_SetMarkingGenerator
    )
    if "x-set" not in repr(schema):
        return None
    # A page model describes the whole envelope. Any other model describes the envelope's `data`.
    return {"$defs": schema.get("$defs", {}), "anyOf": [schema, {"properties": {"data": schema}}]}


def _sort_sets(value: Any, schemas: list[Any], definitions: Schema) -> Any:
    """Sort the sets in a JSON value. `schemas` are the schemas that the value may have.

    An array is sorted only if every array schema among them is that of a set.
    """
    options = list(_alternatives(schemas, definitions))
    if isinstance(value, dict):
        return {
            name: _sort_sets(
                member,
                [o.get("properties", {}).get(name, o.get("additionalProperties")) for o in options],
                definitions,
            )
            for name, member in value.items()
        }
    if not isinstance(value, list):
        return value
    arrays = [option for option in options if option.get("type", "array") == "array"]
    inner = [each for a in arrays for each in (a.get("items"), *a.get("prefixItems", ()))]
    items = [_sort_sets(item, inner, definitions) for item in value]
    return sorted(items, key=repr) if arrays and all("x-set" in a for a in arrays) else items


def _alternatives(schemas: list[Any], definitions: Schema) -> Iterator[Schema]:
    """Yield the schemas, with references resolved and unions replaced by their members."""
    for schema in schemas:
        if not isinstance(schema, dict):
            continue
        if "$ref" in schema:
            yield from _alternatives([definitions.get(schema["$ref"])], definitions)
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            yield from _alternatives(members, definitions)
        else:
            yield schema
