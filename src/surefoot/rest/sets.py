"""A body with its sets in order. Each process lists a set's members in an order of its own."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]

# By id, as an annotation may be unhashable. Holding the model keeps its id from being used again.
_SCHEMAS: dict[int, tuple[Any, Schema | None]] = {}


def with_sorted_sets(body: bytes, model: Any) -> bytes:
    """`body` is an envelope of `model`. It is parsed only if the model has a set."""
    if id(model) not in _SCHEMAS:
        _SCHEMAS[id(model)] = model, _envelope_schema(model)
    if (schema := _SCHEMAS[id(model)][1]) is None:
        return body
    try:
        return json.dumps(_sort(json.loads(body), [schema], schema["$defs"])).encode()
    except ValueError:
        return body


class _MarkingSets(GenerateJsonSchema):
    """`uniqueItems` will not do: an app may say that of a list, whose order counts."""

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
        mode="serialization", ref_template="{model}", schema_generator=_MarkingSets
    )
    if "x-set" not in repr(schema):
        return None
    # A page is the envelope itself; any other model is its `data`.
    return {"$defs": schema.get("$defs", {}), "anyOf": [schema, {"properties": {"data": schema}}]}


def _sort(value: Any, schemas: list[Any], definitions: Schema) -> Any:
    """`schemas` are those that the value may have. An array is sorted only if all say set."""
    options = list(_options(schemas, definitions))
    if isinstance(value, dict):
        return {
            name: _sort(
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
    items = [_sort(item, inner, definitions) for item in value]
    return sorted(items, key=repr) if arrays and all("x-set" in a for a in arrays) else items


def _options(schemas: list[Any], definitions: Schema) -> Iterator[Schema]:
    for schema in schemas:
        if not isinstance(schema, dict):
            continue
        if "$ref" in schema:
            yield from _options([definitions.get(schema["$ref"])], definitions)
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            yield from _options(members, definitions)
        else:
            yield schema
