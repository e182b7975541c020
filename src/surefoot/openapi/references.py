"""Helpers that read and edit an OpenAPI document, mostly its components and `$ref`s."""

from collections.abc import Iterator, Mapping
from typing import Any

Json = dict[str, Any]

METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")
SCHEMAS = "#/components/schemas/"


def operations(document: Json) -> Iterator[tuple[str, str, Json]]:
    """Yield the upper-case method, the path and the content of each operation."""
    for path, item in document.get("paths", {}).items():
        for method in METHODS:
            if method in item:
                yield method.upper(), path, item[method]


def resolve(document: Json, node: Json) -> Json:
    """Follow a local `$ref`. Keywords next to the `$ref` override those of its target."""
    if not str(node.get("$ref")).startswith("#/"):
        return node
    target = document
    for step in node["$ref"].split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~"), {})
    return resolve(document, target) | {key: value for key, value in node.items() if key != "$ref"}


def alternatives(document: Json, schema: Json) -> list[Json]:
    """Return the resolved members of a union. Any other schema counts as a union of one."""
    schema = resolve(document, schema)
    members = schema.get("anyOf") or schema.get("oneOf")
    if not members:
        return [schema]
    shared = {k: v for k, v in schema.items() if k not in ("anyOf", "oneOf", "title")}
    return [shared | each for member in members for each in alternatives(document, member)]


def add_component(document: Json, section: str, name: str, component: Json) -> Json:
    """Add a component to the document, and return a `$ref` to it.

    If a different component already has the name, the new one's name gets a number.
    """
    existing = document.setdefault("components", {}).setdefault(section, {})
    unique, number = name, 1
    while existing.setdefault(unique, component) != component:
        number += 1
        unique = f"{name}{number}"
    return {"$ref": f"#/components/{section}/{unique}"}


def add_paragraph(described: Json, text: str) -> None:
    """Append a paragraph to the `description` of an operation or a response."""
    if text:
        earlier = described.get("description")
        described["description"] = f"{earlier}\n\n{text}" if earlier else text


def rewrite_references(node: Any, targets: Mapping[str, str]) -> None:
    """Change each reference inside `node` that is a key of `targets` to that key's value."""
    for holder, key in _references(node):
        holder[key] = targets.get(holder[key], holder[key])


def schemas_in_use(document: Json) -> set[str]:
    """Return the names of the components that the document refers to, directly or indirectly."""
    components = document.get("components", {})
    used: set[str] = set()
    pending = [{**document, "components": {**components, "schemas": {}}}]
    while pending:
        names = {holder[key].removeprefix(SCHEMAS) for holder, key in _references(pending.pop())}
        pending += [components.get("schemas", {}).get(name, {}) for name in names - used]
        used |= names
    return used


def _references(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each `$ref` and each discriminator mapping's entry."""
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(value, str) and value.startswith("#/components/"):
                yield node, key
            else:
                yield from _references(value)
