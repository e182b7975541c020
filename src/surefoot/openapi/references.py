"""Finding one's way around an OpenAPI document."""

from collections.abc import Iterator, Mapping
from typing import Any

Json = dict[str, Any]

METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")
SCHEMAS = "#/components/schemas/"


def operations(document: Json) -> Iterator[tuple[str, str, Json]]:
    """Each operation, with its method in upper case and its path."""
    for path, item in document.get("paths", {}).items():
        for method in METHODS:
            if method in item:
                yield method.upper(), path, item[method]


def resolve(document: Json, node: Json) -> Json:
    """What a local `$ref` points at, under the keywords that stand beside it."""
    if not str(node.get("$ref")).startswith("#/"):
        return node
    target = document
    for step in node["$ref"].split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~"), {})
    return resolve(document, target) | {key: value for key, value in node.items() if key != "$ref"}


def alternatives(document: Json, schema: Json) -> list[Json]:
    """The members of a union, resolved; any other schema is its own only member."""
    schema = resolve(document, schema)
    members = schema.get("anyOf") or schema.get("oneOf")
    if not members:
        return [schema]
    shared = {k: v for k, v in schema.items() if k not in ("anyOf", "oneOf", "title")}
    return [shared | each for member in members for each in alternatives(document, member)]


def share(document: Json, section: str, name: str, component: Json) -> Json:
    """Put a component in the document and refer to it. An app's own of that name stays."""
    shelf = document.setdefault("components", {}).setdefault(section, {})
    unique, number = name, 1
    while shelf.setdefault(unique, component) != component:
        number += 1
        unique = f"{name}{number}"
    return {"$ref": f"#/components/{section}/{unique}"}


def add_paragraph(described: Json, text: str) -> None:
    if text:
        earlier = described.get("description")
        described["description"] = f"{earlier}\n\n{text}" if earlier else text


def redirect(node: Any, targets: Mapping[str, str]) -> None:
    for holder, key in _pointers(node):
        holder[key] = targets.get(holder[key], holder[key])


def schemas_in_use(document: Json) -> set[str]:
    components = document.get("components", {})
    used: set[str] = set()
    pending = [{**document, "components": {**components, "schemas": {}}}]
    while pending:
        names = {holder[key].removeprefix(SCHEMAS) for holder, key in _pointers(pending.pop())}
        pending += [components.get("schemas", {}).get(name, {}) for name in names - used]
        used |= names
    return used


def _pointers(node: Any) -> Iterator[tuple[Any, Any]]:
    """Where components are named: in a `$ref`, or in the mapping of a discriminator."""
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(value, str) and value.startswith("#/components/"):
                yield node, key
            else:
                yield from _pointers(value)
