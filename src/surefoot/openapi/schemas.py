"""The JSON Schemas of the envelope and of RFC 9457 problems, and readable names for schemas."""

import re

from surefoot.core.errors import MAX_VIOLATIONS
from surefoot.openapi.references import (
    SCHEMAS,
    Json,
    add_component,
    alternatives,
    resolve,
    rewrite_references,
)


def envelope(document: Json, data: Json, has_meta: bool, fallback_name: str) -> Json:
    """Add the schema of a success envelope around the schema `data`, and return a `$ref` to it.

    With `has_meta`, the model is one such as `Page`, which already has `data` and `meta` fields.
    `fallback_name` is used if no name can be made from the model's.
    """
    members = {"data": data, "meta": {"type": "object"}}
    if has_meta and "anyOf" in data:
        return {"anyOf": [envelope(document, m, True, fallback_name) for m in data["anyOf"]]}
    if has_meta and (own := resolve(document, data).get("properties", {})).keys() >= members.keys():
        members = own
    schema = _object({"success": {"type": "boolean", "const": True}, **members})
    return add_component(document, "schemas", f"{_name(data) or fallback_name}Envelope", schema)


def error_envelope(document: Json) -> Json:
    error = _object({**_error_members(document), "message": _text("What went wrong, for people.")})
    members = {
        "success": {"type": "boolean", "const": False},
        "error": add_component(document, "schemas", "ApiError", error),
        "meta": _object({"requestId": _text("The value of `X-Request-Id`.")}),
    }
    return add_component(document, "schemas", "ErrorEnvelope", _object(members))


def problem(document: Json) -> Json:
    members = {
        "type": _text("Always `about:blank`; `code` tells problems apart."),
        "title": _text("The status in words."),
        "status": {"type": "integer"},
        "detail": _text("What went wrong, for people."),
        **_error_members(document),
        "requestId": _text("The value of `X-Request-Id`."),
    }
    return add_component(document, "schemas", "Problem", _object(members))


def is_array(document: Json, schema: Json) -> bool:
    return any(member.get("type") == "array" for member in alternatives(document, schema))


def rename_generics(document: Json) -> None:
    """Rename generic models for generated clients, as from `Page_Order_` to `OrderPage`."""
    schemas, targets = document.get("components", {}).get("schemas", {}), {}
    for name, schema in list(schemas.items()):
        if not re.fullmatch(r"\w+\[.+\]", title := schema.get("title", "")):
            continue
        readable = "".join(pascal_case(part) for part in reversed(title.split("[")))
        new_name = readable + "".join(re.findall("-(?:Input|Output)$", name))
        if new_name not in schemas:
            schemas[new_name] = schemas.pop(name) | {"title": readable}
            targets[SCHEMAS + name] = SCHEMAS + new_name
    rewrite_references(document, targets)


def pascal_case(text: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", text))


def _name(schema: Json) -> str | None:
    """Make a name for a schema, such as `OrderList`. Return None if it has no obvious name."""
    if "$ref" in schema:
        return pascal_case(schema["$ref"].rpartition("/")[2].removesuffix("-Output"))
    if schema.get("type") == "array" and (item := _name(schema.get("items", {}))):
        return f"{item}List"
    if "anyOf" in schema:
        names = [_name(member) or "" for member in schema["anyOf"]]
        return "Or".join(names) if all(names) else None
    if schema.keys() == {"type"} and isinstance(schema["type"], str):
        return pascal_case(schema["type"])
    return None if schema else "Any"


def _error_members(document: Json) -> Json:
    """Return the properties that the error envelope and an RFC 9457 problem have in common."""
    violation = {
        "in": _text("Which part of the request, such as `body` or `query`."),
        "field": _text("Such as `requests[3].title`."),
        "code": {"type": "string"},
        "message": {"type": "string"},
    }
    details = {
        "type": "object",
        "description": "Depends on the code. For `VALIDATION_FAILED`, `field` and `code` repeat "
        "the first violation.",
        "properties": {
            "violations": {
                "type": "array",
                "maxItems": MAX_VIOLATIONS,
                "items": add_component(document, "schemas", "Violation", _object(violation)),
            }
        },
        "additionalProperties": True,
    }
    return {
        # `code` is not an enum, because a generated client would fail on a code added later.
        "code": _text("What went wrong, for programs. Each response lists its codes."),
        "category": {"type": "string"},
        "retryable": {"type": "boolean", "description": "Whether to retry, after `Retry-After`."},
        "details": add_component(document, "schemas", "ErrorDetails", details),
    }


def _object(members: Json) -> Json:
    return {"type": "object", "required": list(members), "properties": members}


def _text(description: str) -> Json:
    return {"type": "string", "description": description}
