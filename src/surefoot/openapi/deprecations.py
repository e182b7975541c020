"""Describing a deprecated route in the OpenAPI document."""

from copy import deepcopy
from datetime import datetime

from surefoot.openapi.references import Json, add_component, add_paragraph, resolve
from surefoot.rest.deprecation import SINCE_ALWAYS, Deprecation

SUNSET = "x-sunset"

_HEADERS = {
    "Deprecation": "Since when the route is deprecated, as `@` and Unix seconds (RFC 9745).",
    "Sunset": "When the route may stop answering (RFC 8594).",
    "Link": 'Where to read more, as `rel="deprecation"`.',
}


def add_deprecation(document: Json, operation: Json, deprecation: Deprecation) -> None:
    """Mark an operation as deprecated, and add the deprecation headers to all its responses."""
    operation["deprecated"] = True
    names, note = ["Deprecation"], []
    if deprecation is not SINCE_ALWAYS:
        note.append(f"Deprecated since {deprecation.since.date()}.")
    if deprecation.sunset is not None:
        names.append("Sunset")
        note.append(f"It may stop answering on {deprecation.sunset.date()}.")
        operation[SUNSET] = deprecation.sunset.isoformat()
    if deprecation.link is not None:
        names.append("Link")
        note.append(f"See <{deprecation.link}>.")
    add_paragraph(operation, " ".join(note))

    for status, response in operation["responses"].items():
        # Change a copy, because an error response is a component that other routes use too.
        operation["responses"][status] = response = deepcopy(resolve(document, response))
        for name in names:
            header = {"description": _HEADERS[name], "schema": {"type": "string"}}
            response.setdefault("headers", {})[name] = add_component(
                document, "headers", f"Route{name}", header
            )


def sunset_of(operation: Json) -> datetime | None:
    """Return the sunset date that `add_deprecation` has written into an operation, if any."""
    return Deprecation(operation[SUNSET]).since if SUNSET in operation else None
