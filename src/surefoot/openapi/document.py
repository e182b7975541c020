"""Amending FastAPI's document, one operation at a time."""

import re

from surefoot.core.quantities import format_duration
from surefoot.idempotency.keys import SHORTEST_GUEST_KEY
from surefoot.openapi import facts
from surefoot.openapi.deprecations import add_deprecation
from surefoot.openapi.failures import ERROR_CODES, add_failures
from surefoot.openapi.headers import find_header, header_parameter
from surefoot.openapi.references import (
    METHODS,
    Json,
    add_component,
    add_paragraph,
    operations,
    resolve,
    schemas_in_use,
)
from surefoot.openapi.schemas import rename_generics
from surefoot.openapi.successes import amend_successes
from surefoot.rest import media
from surefoot.web import compat
from surefoot.web.installed_app import InstalledApp
from surefoot.web.routes import RouteInfo

KEY_TTL = "x-ttl-seconds"

_PATCH_NOTE = (
    "The body is plain `application/json`. This is not JSON Merge Patch or JSON Patch: "
    "`application/merge-patch+json` and `application/json-patch+json` get 415."
)
_FIELDS_NOTE = "An absent field is left alone, `null` clears it, and a value replaces it."


def amend(document: Json, installed: InstalledApp) -> Json:
    """Amend FastAPI's document in place, and return it.

    Apps cache the document and edit it, so the same one may come here again. An operation that
    already has `x-error-codes` has been amended, and is skipped.
    """
    routes, envelope = _documented_routes(installed), installed.options.envelope
    pending = [
        (operation, routes[method, path], method)
        for method, path, operation in operations(document)
        if (method, path) in routes and ERROR_CODES not in operation
    ]
    if not pending:
        return document
    service = installed.options.service
    errors, settings = service.errors, service.settings
    if envelope:
        rename_generics(document)
    used_before = schemas_in_use(document)

    for operation, info, method in pending:
        operation.setdefault("responses", {})
        amend_successes(document, operation, info, method, envelope)
        add_failures(document, operation, info, method, errors, envelope, settings.rate_limit)
        operation["responses"] = dict(sorted(operation["responses"].items()))
        if info.is_keyed(method):
            _add_key(document, operation, info, info.policy.ttl or settings.idempotency_ttl)
        if envelope:
            _add_conventions(document, operation, info, method)
        if info.deprecation and (envelope or info.policy.deprecated):
            add_deprecation(document, operation, info.deprecation)
        _add_other_security_schemes(document, operation, info)
        if len(info.methods) > 1:
            _make_id_unique(operation, info, method)

    _tidy(document, orphans=used_before - schemas_in_use(document))
    return document


def _documented_routes(installed: InstalledApp) -> dict[tuple[str, str], RouteInfo]:
    """Return the app's FastAPI routes by their method and their path in the document."""
    routes = [info for info in installed.table.routes if info.has_gates]
    # Put hidden routes first, so that a visible route with the same method and path wins.
    routes.sort(key=lambda info: info.source.include_in_schema)
    return {(method, info.source.path_format): info for info in routes for method in info.methods}


def _add_key(document: Json, operation: Json, info: RouteInfo, ttl: float) -> None:
    """Add the `Idempotency-Key` parameter, in place of any that the handler declares itself."""
    key = header_parameter("Idempotency-Key", required=info.policy.key == "required")
    key["description"] += f" A key expires after {format_duration(ttl)}."
    key[KEY_TTL] = int(ttl) if ttl == int(ttl) else ttl
    if info.policy.guests:
        key["description"] += (
            f" Without authentication, a key needs {SHORTEST_GUEST_KEY} characters or more."
        )
    elif not info.is_authenticated:
        key["description"] += " **This route is anonymous, so it refuses any key with 400.**"
    if (own := find_header(document, operation, "Idempotency-Key")) is not None:
        operation["parameters"].remove(own)
        key["required"] |= resolve(document, own).get("required", False)
    operation.setdefault("parameters", []).append(key)


def _add_conventions(document: Json, operation: Json, info: RouteInfo, method: str) -> None:
    """Add the other request headers that the route reads, and a note on how PATCH works."""
    read = {
        "If-Match": info.evaluates_if_match,
        "If-None-Match": "304" in operation["responses"],
        "X-Api-Version": facts.reads_api_version(info),
    }
    for name, is_read in read.items():
        if is_read and find_header(document, operation, name) is None:
            required = name == "If-Match" and info.requires_if_match_on(frozenset([method]))
            label = f"{name}-Required" if required else name
            parameter = add_component(
                document, "parameters", label, header_parameter(name, required)
            )
            operation.setdefault("parameters", []).append(parameter)

    if method == "PATCH" and set(info.takes) == {media.JSON}:
        add_paragraph(operation, _PATCH_NOTE)
        if facts.takes_patch_model(info):
            add_paragraph(operation, _FIELDS_NOTE)


def _add_other_security_schemes(document: Json, operation: Json, info: RouteInfo) -> None:
    """Add the security schemes of an `AnyAuthenticatorRoute`'s further authenticators.

    Such a route keeps a hidden copy of itself for each of them, which FastAPI does not describe.
    """
    for copy in getattr(info.source, "others", ()):
        for scheme in compat.security_schemes(compat.walk([copy.dependant])):
            definition = scheme.model.model_dump(mode="json", by_alias=True, exclude_none=True)
            name = scheme.scheme_name
            document["components"].setdefault("securitySchemes", {})[name] = definition
            if {name: []} not in operation.setdefault("security", []):
                operation["security"].append({name: []})


def _make_id_unique(operation: Json, info: RouteInfo, method: str) -> None:
    """Give one method of a route with several methods its own `operationId`.

    FastAPI gives them all the same id, and ends it with whichever method a set yields first.
    """
    if "operationId" in operation:
        stem = re.sub(f"_({'|'.join(info.methods).lower()})$", "", operation["operationId"])
        operation["operationId"] = f"{stem}_{method.lower()}"


def _tidy(document: Json, orphans: set[str]) -> None:
    """Drop the schemas that are no longer used, and sort the rest so that snapshots are stable."""
    components = document["components"]
    for name in orphans:
        components["schemas"].pop(name, None)
    for section in components.keys() & {"schemas", "responses", "parameters", "headers"}:
        components[section] = dict(sorted(components[section].items()))
    for item in document["paths"].values():
        for method in METHODS:
            if method in item:
                item[method] = item.pop(method)
